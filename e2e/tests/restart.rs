//! What follows a restart, or the end of a pause.

use serde_json::{Value, json};

use crate::support::*;

const REPORTS: &str = "/apis/wgpolicyk8s.io/v1alpha2/namespaces/{ns}/policyreports";
const PODS_NEED_A_TEAM: &str = "
- name: team
  match: {any: [{resources: {kinds: [Pod], namespaces: ['{ns}']}}]}
  validate: {pattern: {metadata: {labels: {team: '?*'}}}}
";

/// Its webhook keeps its address over a restart, as it does behind a Service.
fn replica(lab: &Lab, home: &str, webhook_port: u16) -> Proxy {
    let address = format!("127.0.0.1:{webhook_port}");
    let serve = lab.serve().set("--namespace", home);
    let serve = serve.set("--webhook-url", &format!("https://{address}"));
    serve.set("--webhook-listen", &address).start()
}

fn stop(mut proxy: Proxy) {
    proxy.terminate();
    assert!(proxy.exit_status().success());
}

/// Whether the status has these conditions, and all that it has are true.
fn holds(lab: &Lab, policy: &Value, conditions: &[&str]) -> bool {
    let status = lab.direct.get(&path(policy)).ok()["status"].to_string();
    !status.contains("\"False\"") && conditions.iter().all(|name| status.contains(name))
}

#[test]
fn a_restart_writes_no_status() {
    const ALL: [&str; 3] = ["Ready", "WebhookReachable", "Backstop"];
    let lab = Lab::new();
    let (home, port) = (lab.home(), free_port());
    let serve = || replica(&lab, &home, port);
    let matched = json!({
        "apiGroups": [""], "apiVersions": ["v1"], "resources": ["services"], "operations": ["CREATE"],
    });
    let cel = with(
        named("policies.kyverno.io/v1", "ValidatingPolicy", "cel"),
        json!({"spec": {
            "matchConstraints": {"resourceRules": [matched]},
            "validations": [{"expression": "has(object.spec)"}],
        }}),
    );
    let policies = [lab.policy(PODS_NEED_A_TEAM), cel];
    let mut proxy = serve();
    for policy in &policies {
        lab.direct.create(policy).ok();
        eventually("its status is whole", || holds(&lab, policy, &ALL));
    }
    let versions = || {
        let version =
            |policy| lab.direct.get(&path(policy)).ok()["metadata"]["resourceVersion"].clone();
        policies.each_ref().map(version)
    };
    let before = versions();

    for (round, conditions) in [("running", &ALL[..]), ("paused", &ALL[..1])] {
        if round == "paused" {
            let pause = "kubegate pause --for 10m --reason test --namespace";
            Laptop::with(&lab.server.kubeconfig(&lab.plane.admin))
                .run(&format!("{pause} {home}"))
                .ends(0, &[]);
        }
        stop(proxy);
        proxy = serve();
        // Once a new policy has its status, the leader has been through the others.
        let later = with(lab.policy(NO_PINK), json!({"metadata": {"name": round}}));
        lab.direct.create(&later).ok();
        eventually("the leader writes", || holds(&lab, &later, conditions));
        assert_eq!(versions(), before, "{round}");
    }
    lab.kubegate("resume", &home).ok();
    let later = named("kyverno.io/v1", "ClusterPolicy", "paused");
    eventually("the paths are back", || holds(&lab, &later, &ALL));
    assert_eq!(versions(), before);

    // A path that is turned off is still taken out of the status.
    stop(proxy);
    lab.kubegate("unregister", &home).ok();
    let lab = lab.proxy_only();
    let _proxy = lab.serve().set("--namespace", &home).start();
    eventually("the webhook's condition goes", || {
        !holds(&lab, &policies[0], &ALL[1..2])
    });
}

#[test]
fn what_a_pause_let_in_is_reported_when_it_ends() {
    let lab = Lab::new();
    let home = lab.home();
    let policy = with(lab.policy(NO_PINK), json!({"spec": {"background": true}}));
    let is_reported = |name: &str| {
        let reports = lab.direct.get(REPORTS).ok();
        (reports["items"].as_array().unwrap().iter())
            .any(|report| report["scope"]["name"] == name && report["summary"]["fail"] == 1)
    };
    lab.direct.create(&config_map("earlier", "pink")).ok();
    lab.direct.create(&policy).ok();
    let port = free_port();
    let serve = || replica(&lab, &home, port);
    let mut proxy = serve();
    eventually("the first scan is done", || is_reported("earlier"));
    let laptop = Laptop::with(&lab.server.kubeconfig(&lab.plane.admin));
    let pause = format!("/api/v1/namespaces/{home}/configmaps/kubegate-pause");

    for ending in ["resumed", "expired", "handed-over"] {
        let command = format!("kubegate pause --for 10m --reason test --namespace {home}");
        laptop.run(&command).ends(0, &[]);
        if ending == "handed-over" {
            lab.direct
                .create(&config_map("before-handover", "pink"))
                .ok();
            stop(proxy);
            proxy = serve();
            eventually("the new leader scans", || is_reported("before-handover"));
        }
        let tom = proxy.client(&lab.plane.tom);
        tom.create(&config_map(ending, "pink")).ok();
        if ending == "expired" {
            let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(5);
            let patch = json!({"data": {"until": soon.to_string()}});
            lab.direct.merge(&pause, &patch).ok();
        } else {
            lab.kubegate("resume", &home).ok();
        }
        eventually(&format!("it is reported: {ending}"), || is_reported(ending));
    }
}
