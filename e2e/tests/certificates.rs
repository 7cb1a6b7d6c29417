//! Generated certificates, and given ones that change while the proxy serves.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::support::*;

const GIVEN: &[&str] = &["--tls-cert", "--tls-key", "--tls-ca"];

fn generating<'a>(lab: &'a Lab<'a>, home: &str) -> Serve<'a> {
    lab.serve().unset(GIVEN).set("--namespace", home)
}

/// Whether a new connection by a client that trusts `authority` works.
fn is_trusted(lab: &Lab<'_>, proxy: &Proxy, authority: &str) -> bool {
    let client = proxy.trusting(authority).client(&lab.plane.tom);
    client.try_send("GET", "/version", "", "").is_ok()
}

#[test]
fn replicas_share_one_generated_authority_through_renewal_and_deletion() {
    let lab = Lab::new().proxy_only();
    let home = lab.home();
    let replicas = std::thread::scope(|scope| {
        let start = |name| generating(&lab, &home).set("--tls-name", name).start();
        let starting = ["a.example", "b.example"].map(|name| scope.spawn(move || start(name)));
        starting.map(|thread| thread.join().unwrap())
    });
    let authority = lab.published_authority(&home, "");
    assert!(!authority.contains("PRIVATE"));
    let version = |proxy: &Proxy, name: &str| {
        let arguments = format!("get --raw /version --tls-server-name {name}");
        proxy
            .trusting(&authority)
            .kubectl(&lab.plane.tom, &arguments)
    };
    version(&replicas[0], "a.example").ok();
    version(&replicas[1], "b.example").ok();
    version(&replicas[1], &format!("kubegate.{home}.svc")).ok();
    version(&replicas[0], "c.example").fails_with("not c.example");

    let secret = format!("/api/v1/namespaces/{home}/secrets/kubegate-tls");
    let stored = |key: &str| lab.direct.get(&secret).body["data"][key].take();
    let (key, loads) = (stored("ca.key"), |proxy: &Proxy| {
        proxy.log().matches("serving the certificate").count()
    });
    lab.direct.delete(&secret).ok();
    eventually("the Secret is restored", || stored("ca.key") == key);

    let before = loads(&replicas[0]);
    lab.direct
        .merge(&secret, &json!({"data": {"tls.crt": null}}))
        .ok();
    eventually("it is renewed", || {
        loads(&replicas[0]) > before && !stored("tls.crt").is_null()
    });
    assert!(
        replicas
            .iter()
            .all(|proxy| is_trusted(&lab, proxy, &authority))
    );

    lab.direct.merge(&secret, &json!({"data": null})).ok();
    let next = lab.published_authority(&home, &authority);
    eventually("both serve under the new CA", || {
        replicas.iter().all(|proxy| is_trusted(&lab, proxy, &next))
    });
    assert!(!is_trusted(&lab, &replicas[0], &authority));
}

#[test]
fn a_secret_that_cannot_be_used_stops_start_up_and_is_left_alone() {
    let lab = Lab::new().proxy_only();
    assert_mentions(
        &generating(&lab, "{ns}-absent").by_hand().refusal(),
        &["kubegate-tls", "--tls-cert", "not found"],
    );
    let data = json!({"data": {"ca.crt": BASE64_STANDARD.encode(lab.plane.authority.pem())}});
    let foreign = lab
        .direct
        .create(&with(named("v1", "Secret", "kubegate-tls"), data))
        .ok();
    assert_mentions(
        &generating(&lab, "{ns}").refusal(),
        &["kubegate-tls", "other than a CA that kubegate made"],
    );
    assert_eq!(lab.direct.get(&path(&foreign)).ok(), foreign);
    assert_mentions(
        &lab.serve().set("--tls-name", "a.example").refusal(),
        &["--tls-name", "--tls-cert"],
    );
    assert_mentions(&lab.serve().unset(&["--tls-key"]).refusal(), &["--tls-key"]);
}

#[test]
fn a_given_certificate_is_reloaded_whole_and_open_connections_go_on() {
    let lab = Lab::new().proxy_only();
    let home = lab.home();
    let (old, new) = (&lab.plane.authority, Authority::new());
    let (first, second) = (old.serving(), new.serving());
    let proxy = lab
        .serve()
        .set("--namespace", &home)
        .set("--tls-cert", &lab.files.write("tls.crt", first.certificate))
        .set("--tls-key", &lab.files.write("tls.key", first.key))
        .set("--tls-ca", &lab.files.write("ca.crt", old.pem()))
        .rules(NO_PINK)
        .webhook()
        .start();
    let published = lab.published_authority(&home, "");
    assert!(is_trusted(&lab, &proxy, &published));
    let dry = format!("{CONFIG_MAPS}?dryRun=All");
    let webhook_denies = || {
        lab.direct
            .post(&dry, &config_map("c", "pink"))
            .to_string()
            .contains("pink is taken")
    };
    eventually("the webhook judges", webhook_denies);
    let mut watch = proxy
        .client(&lab.plane.tom)
        .follow(&format!("{CONFIG_MAPS}?watch=true"));

    lab.files.write("ca.crt", new.pem());
    lab.files.write("tls.crt", &second.certificate);
    proxy.logged(&["cannot reload --tls-cert", "does not match"]);
    assert!(is_trusted(&lab, &proxy, &old.pem()));

    lab.files.write("tls.key", &second.key);
    let published = lab.published_authority(&home, &published);
    assert!(is_trusted(&lab, &proxy, &published) && !is_trusted(&lab, &proxy, &old.pem()));
    let registration = format!(
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/kubegate-{home}"
    );
    eventually("the caBundle follows", || {
        lab.direct.get(&registration).ok()["webhooks"][0]["clientConfig"]["caBundle"]
            == BASE64_STANDARD.encode(&published)
    });
    eventually("the webhook judges again", webhook_denies);
    lab.direct.create(&config_map("later", "blue")).ok();
    assert_mentions(&watch.next().unwrap(), &["later"]);
    drop(proxy);
    lab.kubegate("unregister", &home).ok();
}

#[test]
fn a_client_authority_that_is_removed_stops_vouching_on_open_connections() {
    let lab = Lab::new().with_client_certificates().proxy_only();
    let home = lab.home();
    let (old, new) = (&lab.plane.authority, Authority::new());
    let file = lab.files.write("clients.crt", old.pem());
    let proxy = lab
        .serve()
        .set("--namespace", &home)
        .set("--client-ca", &file)
        .start();
    let (carol, dave) = (
        proxy.client(&lab.plane.carol),
        proxy.client(&new.user("dave", "dev", DAY)),
    );
    carol.get(CONFIG_MAPS).ok();
    dave.get(CONFIG_MAPS).failed(401);

    lab.files.write("clients.crt", new.pem().split_at(100).0);
    proxy.logged(&["cannot reload --client-ca", "cut short"]);
    carol.get(CONFIG_MAPS).ok();

    lab.files.write("clients.crt", new.pem());
    proxy.logged(&["reloaded --client-ca"]);
    carol.get(CONFIG_MAPS).failed(401);
    dave.get(CONFIG_MAPS).ok();

    let mut brief = rcgen::CertificateParams::default();
    brief.not_after = rcgen::date_time_ymd(2001, 2, 3);
    let expired = brief
        .self_signed(&rcgen::KeyPair::generate().unwrap())
        .unwrap();
    lab.files.write("clients.crt", expired.pem());
    let instances = format!("/api/v1/namespaces/{home}/configmaps/kubegate-instances");
    eventually("the new expiry is reported", || {
        lab.direct.get(&instances).to_string().contains("981158400")
    });
    lab.kubegate("doctor", &home)
        .fails_with("the client CA expired at 2001-02-03");
}

#[test]
fn the_clusters_own_client_authority_is_used_only_when_asked_for() {
    let lab = Lab::new().proxy_only();
    let without = lab.serve().start();
    let lab = lab.with_client_certificates();
    let with = lab.serve().start();
    assert_mentions(
        without
            .client(&lab.plane.carol)
            .get(CONFIG_MAPS)
            .failed(401),
        &["--client-ca-from-cluster"],
    );
    with.client(&lab.plane.carol).get(CONFIG_MAPS).ok();
    let stranger = Authority::new().user("carol", "dev", DAY);
    with.client(&stranger).get(CONFIG_MAPS).failed(401);
}
