//! The fallback webhook, its canary and `doctor`.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const REGISTRATION: &str = "/apis/admissionregistration.k8s.io/v1";
const DRY: &str = "/api/v1/namespaces/{ns}/configmaps?dryRun=All";
/// Shows how often it ran.
const TALLY: &str = "
- name: tally
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {data: {color: '{{ request.object.data.color }}+'}}}
";

/// A kubegate in a namespace of its own, whose webhook the API server calls through a firewall.
struct Fallback<'a> {
    lab: &'a Lab<'a>,
    proxy: Proxy,
    firewall: Relay,
    home: String,
    port: u16,
}

impl<'a> Fallback<'a> {
    fn start(
        lab: &'a Lab<'a>,
        is_open: bool,
        configure: impl FnOnce(Serve<'a>) -> Serve<'a>,
    ) -> Self {
        let (home, port) = (format!("{}-home", lab.namespace), free_port());
        lab.direct.create(&namespace(&home)).ok();
        let mut firewall = Relay::to(port);
        if !is_open {
            firewall.swallow();
        }
        let serve = lab
            .serve()
            .set("--namespace", &home)
            .set("--webhook-listen", &format!("127.0.0.1:{port}"))
            .set(
                "--webhook-url",
                &format!("https://127.0.0.1:{}", firewall.port),
            );
        Self {
            lab,
            proxy: configure(serve).start(),
            firewall,
            home,
            port,
        }
    }

    fn path(&self, phase: &str) -> String {
        format!(
            "{REGISTRATION}/{phase}webhookconfigurations/kubegate-{}",
            self.home
        )
    }

    fn command(&self, arguments: &str) -> Output {
        let kubeconfig = self
            .lab
            .server
            .kubeconfig(&self.lab.plane.admin)
            .to_string();
        let file = self.lab.files.write("admin.kubeconfig", kubeconfig);
        let mut command = Command::new(env!("CARGO_BIN_EXE_kubegate"));
        Output::of(command.args(arguments.split(' ')).args([
            "--kubeconfig",
            &file,
            "--namespace",
            &self.home,
        ]))
    }

    fn await_denial(&self, object: &Value) {
        let path = format!("{}?dryRun=All", collection(object));
        eventually("a direct write is denied", || {
            self.lab.direct.post(&path, object).code == 403
        });
    }

    fn await_reach(&self, is_reachable: bool) {
        let line = format!("kubegate_webhook_reachable {}", u8::from(is_reachable));
        eventually(&line, || self.proxy.metrics().contains(&line));
    }
}

/// Its own control plane: a webhook runs every policy in the cluster, other tests' included.
fn plane() -> Plane {
    let plane = Plane::start(&[]);
    plane.install_crds();
    plane
}

fn store(lab: &Lab, through: &Client, rules: &str, spec: Value) {
    through
        .apply(&with(lab.policy(rules), json!({"spec": spec})))
        .ok();
}

fn condition(lab: &Lab) -> Value {
    let policy = lab.direct.get(&path(&lab.policy(NO_PINK))).ok();
    let conditions = policy["status"]["conditions"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    conditions
        .into_iter()
        .find(|c| c["type"] == "WebhookReachable")
        .unwrap_or_default()
}

#[test]
fn direct_writers_meet_the_proxys_verdicts() {
    let plane = plane();
    let lab = Lab::on(&plane).with_client_certificates().proxy_only();
    let mut fallback = Fallback::start(&lab, true, |serve| serve);
    let (admin, pink) = (fallback.proxy.client(&plane.admin), config_map("c", "pink"));
    store(&lab, &lab.direct, NO_PINK, json!({}));
    fallback.await_denial(&pink);

    // Each denial has an id of its own, which finds its log line.
    let mut ids = std::collections::BTreeSet::new();
    let mut verdict = |client: &Client, path: &str| {
        let message = client.create(&pink).failed(403).to_owned();
        let id = denial_id(&message);
        fallback
            .proxy
            .logged(&[&format!("id={id}"), "no-pink=fail", path]);
        assert!(ids.insert(id.clone()));
        message
            .split_once("denied the request: ")
            .unwrap()
            .1
            .replace(&id, "")
    };
    for user in lab.developers() {
        assert_eq!(
            verdict(&fallback.proxy.client(user), "path=\"proxy\""),
            verdict(&lab.direct, "path=\"webhook\"")
        );
    }
    eventually("the Event has the first id", || {
        let events = lab
            .direct
            .get("/api/v1/namespaces/default/events")
            .ok()
            .to_string();
        ids.iter().any(|id| events.contains(id))
    });
    lab.direct.create(&config_map("c", "blue")).ok();
    eventually("the policy says so", || condition(&lab)["status"] == "True");
    assert_mentions(
        &fallback.proxy.metrics(),
        &[r#"rule="no-pink",path="webhook",outcome="fail""#],
    );

    // Just what the policy matches, and restored when it is deleted.
    let hook = lab.direct.get(&fallback.path("validating")).ok()["webhooks"][0].clone();
    assert_eq!(hook["rules"][0]["resources"], json!(["configmaps"]));
    assert_eq!(hook["rules"][0]["operations"], json!(["CREATE", "UPDATE"]));
    lab.direct.delete(&fallback.path("validating")).ok();
    eventually("it is restored", || {
        lab.direct.exists(&fallback.path("validating"))
    });

    // A policy that is written directly is checked too.
    let broken = with(
        lab.policy(&deny_when("r", "{kinds: [Secret]}", "no_such(@)")),
        json!({"metadata": {"name": "broken"}}),
    );
    fallback.await_denial(&broken);
    let id = denial_id(lab.direct.create(&broken).failed(403));
    fallback
        .proxy
        .logged(&[&id, "the policy is invalid", "broken"]);

    // A kind that is defined later, and a rule that sees deletes.
    store(
        &lab,
        &admin,
        &deny_when("none", "{kinds: [Widget]}", "`true`"),
        json!({}),
    );
    fallback.await_denial(&lab.define_widgets(&json!({"type": "object"})));

    eventually("doctor lists both paths", || {
        let report: Value =
            serde_json::from_str(&fallback.command("doctor --output json").ok()).unwrap();
        report["rules"][0]["paths"] == json!(["proxy", "webhook"])
    });

    fallback.proxy.terminate();
    assert!(fallback.proxy.exit_status().success());
    fallback.command("doctor").fails_with("kubegate unregister");
    fallback.command("unregister").ok();
    for phase in ["validating", "mutating"] {
        assert_eq!(
            lab.direct
                .get(&format!("{REGISTRATION}/{phase}webhookconfigurations"))
                .ok()["items"],
            json!([])
        );
    }
}

#[test]
fn a_write_is_mutated_once_even_as_policies_change() {
    let plane = plane();
    let lab = Lab::on(&plane).with_client_certificates().proxy_only();
    let fallback = Fallback::start(&lab, true, |serve| serve);
    let admin = fallback.proxy.client(&plane.admin);
    fallback.await_reach(true);
    for round in 0..3 {
        store(&lab, &admin, TALLY, json!({}));
        // Across the moment at which the registration takes effect.
        for number in 0..10 {
            for user in lab.developers() {
                let reply = fallback.proxy.client(user).create(&config_map(
                    &format!("{}-{round}-{number}", user.name),
                    "red",
                ));
                assert_eq!(reply.warnings(), "");
                assert_eq!(reply.ok()["data"]["color"], "red+");
            }
        }
        let direct = || lab.direct.post(DRY, &config_map("c", "red")).ok()["data"]["color"].clone();
        assert_eq!(direct(), "red+");
        admin.delete(&path(&lab.policy(TALLY))).ok();
        eventually("it is unregistered", || {
            lab.direct.get(&fallback.path("mutating")).ok()["webhooks"].is_null()
        });
        assert_eq!(direct(), "red");
    }

    // The mark that spares a certificate user's write from the webhook is never stored.
    let key = rcgen::KeyPair::generate().unwrap();
    let request = rcgen::CertificateParams::default()
        .serialize_request(&key)
        .unwrap()
        .pem()
        .unwrap();
    let request = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, request);
    let spec =
        json!({"request": request, "signerName": "example.com/signer", "usages": ["client auth"]});
    let signing = json!({"metadata": {"name": "r"}, "spec": spec});
    let stored = admin
        .post(
            "/apis/certificates.k8s.io/v1/certificatesigningrequests",
            &signing,
        )
        .ok();
    assert!(
        !stored["spec"]["extra"].to_string().contains("kubegate"),
        "{stored}"
    );

    let forged = admin
        .header("Impersonate-User", "eve")
        .header("Impersonate-Extra-kubegate.io%2Fjudged", "true");
    assert_mentions(
        forged.create(&config_map("c", "red")).failed(403),
        &["reserved"],
    );
}

#[test]
fn a_firewall_is_reported_and_then_each_failure_policy_decides() {
    let plane = plane();
    let lab = Lab::on(&plane).with_client_certificates().proxy_only();
    let mut fallback = Fallback::start(&lab, false, |serve| serve);
    let admin = fallback.proxy.client(&plane.admin);
    let brief = json!({"webhookConfiguration": {"timeoutSeconds": 2}});
    store(&lab, &admin, NO_PINK, brief.clone());
    let lenient = with(
        lab.policy(&deny_when("none", "{kinds: [Secret]}", "`true`")),
        json!({"metadata": {"name": "lenient"}, "spec": brief}),
    );
    admin
        .create(&with(lenient, json!({"spec": {"failurePolicy": "Ignore"}})))
        .ok();

    // Closed from the start: nothing real is registered, so nothing waits for it.
    let advice = format!("firewall: open TCP port {}", fallback.firewall.port);
    fallback.proxy.logged(&["WARN", &advice]);
    fallback.await_reach(false);
    fallback.command("doctor").fails_with(&advice);
    eventually("the policy says so", || {
        condition(&lab)["reason"] == "Unreachable"
    });
    eventually("an Event says so", || {
        let events = lab
            .direct
            .get("/api/v1/namespaces/default/events?fieldSelector=type=Warning")
            .ok();
        events.to_string().contains(&advice)
    });
    assert!(!lab.direct.exists(&fallback.path("validating")));
    fallback
        .proxy
        .client(&plane.tom)
        .create(&config_map("c", "pink"))
        .denied_by("no-pink");

    fallback.firewall.restore();
    let secret = named("v1", "Secret", "s");
    fallback.await_denial(&secret);

    // Closed after registration.
    fallback.firewall.swallow();
    fallback.await_reach(false);
    assert_mentions(
        lab.direct.create(&config_map("c", "blue")).failed(500),
        &["failed calling webhook"],
    );
    lab.direct.create(&secret).ok();
    lab.direct
        .post(
            "/api/v1/namespaces/default/configmaps",
            &config_map("c", "pink"),
        )
        .ok();
    let carol = fallback.proxy.client(&plane.carol);
    carol.create(&config_map("c", "pink")).denied_by("no-pink");
    carol.create(&config_map("c", "blue")).ok();

    // Deleting the registration is a way out, since it returns only with the canary.
    lab.direct.delete(&fallback.path("validating")).ok();
    eventually("direct writes pass", || {
        lab.direct.post(DRY, &config_map("d", "blue")).succeeded()
    });
    fallback.firewall.restore();
    fallback.await_denial(&config_map("d", "pink"));
}

#[test]
fn bad_reviews_and_unknown_clients_are_refused() {
    let lab = Lab::new().with_client_certificates().proxy_only();
    let authority = lab.files.write("clients.crt", lab.plane.authority.pem());
    let fallback = Fallback::start(&lab, false, |serve| {
        serve.rules(NO_PINK).set("--webhook-client-ca", &authority)
    });
    let endpoint = lab.server.at(fallback.port);
    let client = endpoint.client(&lab.plane.carol);
    let review = |object: Value| {
        let resource = json!({"version": "v1", "resource": "configmaps"});
        let request = json!({"uid": "7", "operation": "CREATE", "resource": resource, "namespace": lab.namespace, "object": object});
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
    };
    let pink = review(config_map("c", "pink"));
    let answer = client.post("/validate", &pink).ok()["response"].clone();
    assert_eq!(
        (
            &answer["uid"],
            &answer["allowed"],
            &answer["status"]["code"]
        ),
        (&json!("7"), &json!(false), &json!(403))
    );

    endpoint
        .client(&lab.plane.tom)
        .post("/validate", &pink)
        .failed(401);
    assert_mentions(
        client
            .post("/validate", &json!({"request": null}))
            .failed(400),
        &["AdmissionReview"],
    );
    client
        .post(
            "/validate",
            &with(pink, json!({"apiVersion": "admission.k8s.io/v1beta1"})),
        )
        .failed(400);
    client
        .post("/validate", &review(json!("x".repeat(9 << 20))))
        .failed(413);
    // Denied, since an HTTP error would be an admission under `failurePolicy: Ignore`.
    let deep = (0..200).fold(json!({}), |inner, _| json!({"a": inner}));
    assert_eq!(
        client.post("/validate", &review(deep)).ok()["response"]["allowed"],
        false
    );
}
