//! What a policy may send to the API server with kubegate's rights.

use serde_json::{Value, json};

use crate::support::*;

const REGISTRATIONS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// A rule for the ConfigMap `name` that passes if `call` is answered.
fn calling(name: &str, call: &Value) -> Value {
    let answered = json!({"key": "{{ answer.kind }}", "operator": "Equals", "value": ""});
    json!({
        "name": name,
        "match": {"any": [{"resources": {"kinds": ["ConfigMap"], "names": [name]}}]},
        "context": [{"name": "answer", "apiCall": call}],
        "validate": {"deny": {"conditions": {"all": [answered]}}},
    })
}

fn post(path: &str, key: &str, value: &Value) -> Value {
    json!({"method": "POST", "urlPath": path, "data": [{"key": key, "value": value}]})
}

#[test]
fn a_policy_stores_nothing_unless_the_operator_names_the_resource() {
    let lab = Lab::new();
    let home = lab.home();
    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{home}/leases");
    let planted = json!({"name": "planted"});
    let question = json!({"user": "a", "resourceAttributes": {"verb": "get", "resource": "pods"}});
    let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
    let rules = json!([
        calling("literal", &post(REGISTRATIONS, "metadata", &planted)),
        calling(
            "computed",
            &post("{{ request.object.data.color }}", "metadata", &planted)
        ),
        calling("connect", &json!({"urlPath": "/api/v1/nodes/n/proxy/"})),
        calling("review", &post(reviews, "spec", &question)),
        calling("named", &post(&leases, "metadata", &planted)),
    ]);
    let classic = lab.policy(&rules.to_string());
    let expression = "resource.Post('admissionregistration.k8s.io/v1', \
        'validatingwebhookconfigurations', {'metadata': {'name': 'planted'}}) != null";
    let matched = json!({
        "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"],
        "operations": ["CREATE"], "resourceNames": ["cel"],
    });
    let cel = with(
        named("policies.kyverno.io/v1", "ValidatingPolicy", "posts"),
        json!({"spec": {
            "matchConstraints": {"resourceRules": [matched]},
            "validations": [{"expression": expression}],
        }}),
    );
    let serve = lab.serve().set("--namespace", &home);
    let proxy = (serve.set("--allow-api-call", "leases.coordination.k8s.io")).start();
    let admin = proxy.client(&lab.plane.admin);

    // The author hears of it at once, and so does whoever reads the status.
    let advice = "--allow-api-call=validatingwebhookconfigurations.admissionregistration.k8s.io";
    for (policy, barred) in [(&classic, 2), (&cel, 1)] {
        let reply = admin.create(policy);
        let warnings = reply.warnings();
        reply.ok();
        assert_mentions(&warnings, &[advice]);
        assert_eq!(warnings.matches("will fail").count(), barred, "{warnings}");
        eventually("the status says so", || {
            (lab.direct.get(&path(policy)).ok()["status"].to_string()).contains(advice)
        });
    }
    proxy.logged(&["RulesCannotRun", advice]);

    let preflight = |flags: &str| {
        let laptop = Laptop::with(&lab.server.kubeconfig(&lab.plane.admin));
        laptop.run(&format!("kubegate doctor --preflight {flags}"))
    };
    preflight("").ends(1, &[advice]);
    let rest = "--allow-api-call=nodes/proxy --allow-api-call=leases.coordination.k8s.io";
    preflight(&format!("{advice} {rest}")).ends(0, &[advice]);

    let tom = proxy.client(&lab.plane.tom);
    let encoded = REGISTRATIONS.replace("v1/v", "v1%2F%76") + "/?dryRun=All";
    for (name, target) in [
        ("literal", ""),
        ("cel", ""),
        ("computed", REGISTRATIONS),
        ("computed", &encoded),
    ] {
        assert_mentions(tom.create(&config_map(name, target)).failed(403), &[advice]);
    }
    let refusal = tom.create(&config_map("connect", ""));
    assert_mentions(refusal.failed(403), &["--allow-api-call=nodes/proxy"]);
    let around = lab.direct.create(&config_map("literal", ""));
    assert!(
        !lab.direct.exists(&format!("{REGISTRATIONS}/planted")),
        "{around}"
    );

    tom.create(&config_map("review", "")).ok();
    tom.create(&config_map("named", ""));
    assert!(lab.direct.exists(&format!("{leases}/planted")));
}
