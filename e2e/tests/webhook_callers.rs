//! The webhook answers the API server, and nobody else who reaches its port.

use std::io::Read;

use serde_json::{Value, json};

use crate::support::*;

const REGISTRATIONS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
const DRY: &str = "/api/v1/namespaces/{ns}/configmaps?dryRun=All";
/// The backstop cannot run it, so only the webhook denies a direct write.
const LOOKUP: &str = "
- name: lookup
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  context: [{name: word, apiCall: {urlPath: '/api/v1/namespaces/{ns}/configmaps/word', jmesPath: data.color}}]
  validate: {message: 'the word is {{ word }}', pattern: {data: {color: '{{ word }} | blue'}}}
";

/// An installation whose webhook the API server calls through a relay.
struct Installation<'a> {
    lab: &'a Lab<'a>,
    home: String,
    port: u16,
    relay: Relay,
}

impl<'a> Installation<'a> {
    fn new(lab: &'a Lab<'a>) -> Self {
        lab.direct.create(&config_map("word", "swordfish")).ok();
        lab.direct.create(&lab.policy(LOOKUP)).ok();
        let (home, port) = (lab.home(), free_port());
        let relay = Relay::to(port);
        Self {
            lab,
            home,
            port,
            relay,
        }
    }

    fn replica(&self, port: u16) -> Serve<'a> {
        (self.lab.serve().set("--namespace", &self.home))
            .set("--webhook-listen", &format!("127.0.0.1:{port}"))
            .set(
                "--webhook-url",
                &format!("https://127.0.0.1:{}", self.relay.port),
            )
    }

    fn start(&self) -> Proxy {
        let proxy = self.replica(self.port).start();
        eventually("the webhook judges", || self.write("pink").code == 403);
        proxy
    }

    fn write(&self, color: &str) -> Reply {
        self.lab.direct.post(DRY, &config_map("c", color))
    }

    fn registration(&self, suffix: &str) -> String {
        format!("{REGISTRATIONS}/kubegate-{}{suffix}", self.home)
    }

    /// What comes before the route in the first webhook's path.
    fn secret(&self, suffix: &str) -> String {
        let stored = self.lab.direct.get(&self.registration(suffix)).ok();
        let url = stored["webhooks"][0]["clientConfig"]["url"].as_str();
        url.unwrap().split('/').nth(3).unwrap().to_owned()
    }

    fn review(&self, port: u16, path: &str) -> Reply {
        let request = json!({
            "uid": "7", "operation": "CREATE", "resource": {"version": "v1", "resource": "configmaps"},
            "namespace": self.lab.namespace, "object": config_map("c", "pink"),
        });
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        (self.lab.server.at(port).client(&self.lab.plane.tom)).post(path, &review)
    }

    /// Sends writes until `is_over`, and asserts that each gets the right verdict.
    fn judges_until(&self, what: &str, mut is_over: impl FnMut() -> bool) {
        eventually(what, || {
            self.write("blue").ok();
            self.write("pink").denied_by("swordfish");
            is_over()
        });
    }
}

#[test]
fn a_stranger_is_refused_unread_and_every_replica_knows_the_api_server() {
    let lab = Lab::new();
    let installation = Installation::new(&lab);
    let leader = installation.start();
    let (port, other_port) = (installation.port, free_port());
    let _follower = installation.replica(other_port).start();
    let registered = format!("/{}/validate", installation.secret(""));
    for port in [port, other_port] {
        let answer = installation.review(port, &registered).ok();
        assert_mentions(&answer.to_string(), &["the word is swordfish"]);
    }

    let decisions = || leader.log().matches("decision").count();
    let before = decisions();
    for path in [
        "/",
        "/validate",
        "/mutate",
        "/policy",
        "/links",
        "/canary",
        &format!("/{}/validate", "0".repeat(40)),
        &format!("/{}/validate", installation.secret("-canary")),
        &registered.replace("validate", "mutate"),
    ] {
        installation.review(port, path).failed(401);
    }
    // The refusal does not wait for the body.
    let mut unfinished = (lab.server.at(port)).begin_post(&lab.plane.tom, "/validate", 1000);
    let mut status = [0; 12];
    unfinished.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 401");
    assert_eq!(decisions(), before);
    assert_eq!(leader.log().matches("refused a").count(), 1);
}

#[test]
fn a_path_that_an_outage_gave_away_is_replaced_and_kubegate_repeats_none() {
    let lab = Lab::new();
    let mut installation = Installation::new(&lab);
    let proxy = installation.start();
    let secrets = [installation.secret(""), installation.secret("-canary")];
    installation.relay.cut();
    assert_mentions(installation.write("blue").failed(500), &[&secrets[0]]);
    let shown = |path: &str| lab.direct.get(path).ok().to_string();
    let (policy, events) = (path(&lab.policy(LOOKUP)), "/api/v1/events");
    let redacted = format!("{}/***", installation.relay.port);
    eventually("the outage is reported", || {
        shown(&policy).contains(&redacted) && shown(events).contains(&redacted)
    });
    lab.kubegate("doctor", &installation.home)
        .fails_with(&redacted);
    let all = [
        shown(&policy),
        shown(events),
        shown("/api/v1/configmaps"),
        proxy.log(),
        proxy.metrics(),
    ];
    assert!(!secrets.iter().any(|secret| all.concat().contains(secret)));

    installation.relay.restore();
    installation.judges_until("the secret is replaced", || {
        installation.secret("") != secrets[0]
    });
    lab.plane.await_admission();
    installation.judges_until("the new one works", || true);
}

#[test]
fn a_review_that_runs_out_of_time_does_not_give_the_path_away() {
    let lab = Lab::new();
    let mut service = Relay::to(free_port());
    service.swallow();
    let url = format!("http://127.0.0.1:{}/", service.port);
    let rules = LOOKUP.replace(
        "urlPath: '/api/v1/namespaces/{ns}/configmaps/word'",
        &format!("service: {{url: '{url}'}}"),
    );
    let brief = json!({"spec": {"webhookConfiguration": {"timeoutSeconds": 3}}});
    let serve = lab.serve().set("--allow-service-url", &url);
    let _proxy = serve.policy(&with(lab.policy(&rules), brief)).start();
    let refusal = lab.direct.post(DRY, &config_map("c", "blue"));
    assert_mentions(&refusal.to_string(), &["could not judge the write within"]);
    assert!(!refusal.to_string().contains("/validate"), "{refusal}");
}

/// Release 0.1.0 registered paths with no secret.
#[test]
fn a_registration_without_secrets_is_answered_only_until_the_leader_replaces_it() {
    let lab = Lab::new();
    let installation = Installation::new(&lab);
    drop(installation.start());
    let lease = format!(
        "/apis/coordination.k8s.io/v1/namespaces/{}/leases/kubegate-leader",
        installation.home
    );
    let held_by = |holder: Value| {
        let spec = json!({"holderIdentity": holder, "renewTime": "2999-01-01T00:00:00.000000Z"});
        lab.direct.merge(&lease, &json!({"spec": spec})).ok();
    };
    for suffix in ["", "-canary"] {
        let path = installation.registration(suffix);
        let stored = lab.direct.get(&path).ok().to_string();
        let plain = stored.replace(&format!("/{}", installation.secret(suffix)), "");
        lab.direct
            .send("PUT", &path, "application/json", plain)
            .ok();
    }
    lab.plane.await_admission();
    held_by("an-older-replica".into());
    let _proxy = installation.start();
    assert_eq!(installation.secret(""), "validate");

    held_by(Value::Null);
    installation.judges_until("the plain path is closed", || {
        installation.review(installation.port, "/validate").code == 401
    });
}

#[test]
fn the_registration_moves_only_to_an_address_that_the_api_server_reaches() {
    let lab = Lab::new();
    let installation = Installation::new(&lab);
    let mut first = installation.start();
    first.terminate();
    first.exit_status();
    let stored =
        |suffix| lab.direct.get(&installation.registration(suffix)).ok()["webhooks"].to_string();
    let port = free_port();
    let mut firewall = Relay::to(port);
    firewall.cut();
    let url = format!("https://127.0.0.1:{}/", firewall.port);
    let moved = installation
        .replica(port)
        .set("--webhook-url", &url)
        .start_unready();
    eventually("the canary has moved", || stored("-canary").contains(&url));
    // Meanwhile it still lets go of what no policy matches.
    lab.direct.delete(&path(&lab.policy(LOOKUP))).ok();
    eventually("ConfigMaps are let go", || {
        !stored("").contains("configmaps")
    });
    assert_mentions(
        &stored(""),
        &[&format!("127.0.0.1:{}/", installation.relay.port)],
    );
    assert!(!stored("").contains(&url));

    lab.direct.create(&lab.policy(LOOKUP)).ok();
    firewall.restore();
    eventually("it has moved", || stored("").contains(&url));
    eventually("the webhook judges", || {
        installation.write("pink").code == 403
    });
    drop(moved);
}
