//! Deletion on a schedule and by the TTL label.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

const TTL: &str = "cleanup.kyverno.io/ttl";
const PAST: &str = "2001-01-01";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

fn yearly(lab: &Lab<'_>, api_version: &str, kind: &str, spec: &str) -> Value {
    let spec = with(yaml(&lab.server.fill(spec)), json!({"schedule": "@yearly"}));
    with(
        named(api_version, kind, &lab.namespace),
        json!({"spec": spec}),
    )
}

/// As if the policy had missed many ticks.
fn make_due(lab: &Lab<'_>, policy: &Value) {
    let status = json!({"status": {"lastExecutionTime": "2001-01-01T00:00:00Z"}});
    (lab.direct
        .merge(&format!("{}/status", path(policy)), &status))
    .ok();
}

/// The policy's status after its first run.
fn run(lab: &Lab<'_>, policy: &Value) -> String {
    make_due(lab, policy);
    let status = || lab.direct.get(&path(policy)).ok()["status"].to_string();
    eventually("the policy has run", || status().contains("Executed"));
    let status = status();
    assert!(
        status.contains("lastExecutionTime") && !status.contains("2001-"),
        "{status}"
    );
    status
}

fn names(lab: &Lab<'_>, collection: &str) -> String {
    let list = lab.direct.get(collection).ok();
    let items = list["items"].as_array().unwrap().iter();
    Vec::from_iter(items.map(|it| it["metadata"]["name"].as_str().unwrap())).join(" ")
}

fn exception(name: &str, spec: &str) -> Value {
    let exception = named("policies.kyverno.io/v1", "PolicyException", name);
    with(exception, json!({"spec": yaml(spec)}))
}

#[test]
fn a_policy_deletes_only_what_it_selects_as_it_is_now() {
    let lab = Lab::new().firewalled();
    let mut policy = yearly(
        &lab,
        "kyverno.io/v2",
        "ClusterCleanupPolicy",
        "
match: {any: [{resources: {kinds: [ConfigMap, Secret], namespaces: ['{ns}', '{ns}-home']}}]}
deletionPropagationPolicy: Orphan
conditions:
  all:
  - {key: '{{ target.data.color }}', operator: Equals, value: old}
  - {key: '{{ answer }}', operator: Equals, value: true}",
    );
    // The service is called between an object's read and its deletion, and changes things then.
    let (admin, policy_path) = (lab.direct.clone(), path(&policy));
    let service = Stub::http(move |request| {
        if request.contains("/racing ") {
            let saved = config_map("racing", "new");
            admin.merge(&path(&saved), &saved).ok();
        } else if request.contains("/z ") {
            admin.delete(&policy_path).ok();
            std::thread::sleep(Duration::from_secs(1));
        }
        Answer::Json(200, json!(true))
    });
    let url = format!("{}{{{{ target.metadata.name }}}}", service.url());
    policy["spec"]["context"] = json!([{"name": "answer", "apiCall": {"service": {"url": url}}}]);
    let home = lab.home();
    let at_home = CONFIG_MAPS.replace("{ns}", &home);
    lab.direct
        .post(&at_home, &config_map("filtered", "old"))
        .ok();
    lab.direct.create(&named("v1", "ConfigMap", "blank")).ok();
    for (name, color) in [("new", "new"), ("old", "old"), ("racing", "old")] {
        lab.direct.create(&config_map(name, color)).ok();
    }
    lab.direct.create(&policy).ok();
    let serve = lab.serve().set("--namespace", &home);
    let serve = serve.set("--exception-namespace", &lab.namespace);
    let proxy = serve.set("--allow-service-url", &service.url()).start();

    assert_mentions(
        &run(&lab, &policy),
        &[
            "deleted 1, failed 3",
            "/blank: failed to evaluate conditions",
            "Add this ClusterRole",
        ],
    );
    // No collector runs here to end the orphaning.
    let old = path(&config_map("old", ""));
    assert_eq!(
        lab.direct.get(&old).ok()["metadata"]["finalizers"],
        json!(["orphan"])
    );
    (lab.direct
        .merge(&old, &json!({"metadata": {"finalizers": null}})))
    .ok();
    assert_eq!(names(&lab, CONFIG_MAPS), "blank new racing");
    assert_eq!(proxy.count("kubegate_cleanup_deletions_total"), 2);
    let events = lab
        .direct
        .get("/apis/events.k8s.io/v1/namespaces/default/events");
    let note = "failed to clean up the target resource ConfigMap/{ns}/blank";
    assert_mentions(&events.ok().to_string(), &[&lab.server.fill(note)]);

    lab.direct.create(&config_map("z", "old")).ok();
    make_due(&lab, &policy);
    eventually("the policy is deleted in its run", || {
        !lab.direct.exists(&path(&policy))
    });
    std::thread::sleep(Duration::from_millis(1500));
    assert_eq!(names(&lab, CONFIG_MAPS), "blank new racing z");
    assert_eq!(
        lab.direct.get(&path(&config_map("z", ""))).ok()["metadata"].get("finalizers"),
        None
    );

    // More than a page.
    for number in 0..110 {
        lab.direct
            .create(&config_map(&format!("c{number}"), "old"))
            .ok();
    }
    let client = proxy.client(&lab.plane.tom);
    let keep = "{policyRefs: [{kind: NamespacedDeletingPolicy, name: '{ns}'}], matchConditions: [{name: z, expression: 'object.metadata.name == \"z\"'}]}";
    client
        .create(&exception("keep", &lab.server.fill(keep)))
        .ok();
    let policy = yearly(
        &lab,
        "policies.kyverno.io/v1",
        "NamespacedDeletingPolicy",
        "matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [configmaps]}]}",
    );
    let unscheduled = with(policy.clone(), json!({"spec": {"schedule": "daily"}}));
    assert_mentions(client.create(&unscheduled).failed(403), &["cron format"]);
    let of_secrets = yaml(&policy.to_string().replace("configmaps", "secrets"));
    assert_mentions(
        client.create(&of_secrets).failed(403),
        &["aggregate-to-cleanup-controller"],
    );
    client.create(&policy).ok();
    assert_mentions(&run(&lab, &policy), &["\"deleted 113\""]);
    assert_eq!(names(&lab, CONFIG_MAPS), "z");
    assert_mentions(&names(&lab, &at_home), &["filtered"]);
}

#[test]
fn the_label_deletes_the_kinds_of_the_cleanup_role_for_those_who_could_delete_them() {
    let lab = Lab::new().firewalled();
    let home = lab.home();
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/chart");
    let guard = ["template", chart, "--show-only", "templates/ttl-guard.yaml"];
    let guard = Output::of(Command::new("helm").args(guard)).standard_output();
    for object in serde_saphyr::from_multiple::<Value>(&guard).unwrap() {
        lab.direct.create(&object).ok();
    }
    let lapsed = exception("lapsed", "policyRefs: [{kind: ValidatingPolicy, name: p}]");
    for object in [pod("missed"), config_map("c", "blue"), lapsed.clone()] {
        lab.direct.create(&labelled(object, TTL, PAST)).ok();
    }
    let proxy = lab.serve().set("--namespace", &home).rules(NO_PINK).start();
    eventually("the exception is deleted", || {
        !lab.direct.exists(&path(&lapsed))
    });
    assert_eq!(names(&lab, PODS), "missed");
    // What aggregation would put in the chart's role.
    let rule =
        json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch", "delete"]});
    let role = format!("/apis/{RBAC}/clusterroles/kubegate-{home}:cleanup-controller");
    lab.direct.merge(&role, &json!({"rules": [rule]})).ok();
    eventually("what expired earlier is deleted", || {
        names(&lab, PODS).is_empty()
    });

    for (name, ttl) in [
        ("extended", "2s"),
        ("freed", "2s"),
        ("short", "3s"),
        ("unread", "soon"),
    ] {
        lab.direct.create(&labelled(pod(name), TTL, ttl)).ok();
        let label = match name {
            "extended" => json!("1d"),
            "freed" => Value::Null,
            _ => continue,
        };
        (lab.direct.merge(
            &path(&pod(name)),
            &json!({"metadata": {"labels": {TTL: label}}}),
        ))
        .ok();
    }
    let bad = labelled(config_map("bad", "blue"), TTL, "soon");
    assert_mentions(
        &proxy.client(&lab.plane.tom).create(&bad).warnings(),
        &["`soon` is not a TTL"],
    );

    let user = lab.service_account("editor");
    let rule =
        json!({"apiGroups": [""], "resources": ["pods", "pods/status"], "verbs": ["get", "patch"]});
    let role = with(
        named(RBAC, "ClusterRole", &lab.namespace),
        json!({"rules": [rule]}),
    );
    lab.direct.create(&role).ok();
    let subject = json!({"kind": "User", "name": user.name});
    (lab.direct
        .create(&binding("RoleBinding", "editor", &lab.namespace, subject)))
    .ok();
    let (editor, freed, extended) = (
        lab.server.client(&user),
        path(&pod("freed")),
        path(&pod("extended")),
    );
    eventually("the editor has its rights", || {
        editor.get(&freed).succeeded()
    });
    lab.plane.await_admission();
    let label = |key: &str| json!({"metadata": {"labels": {key: PAST}}});
    let orphan =
        json!({"metadata": {"annotations": {"cleanup.kyverno.io/propagation-policy": "Orphan"}}});
    for (target, patch) in [
        (&freed, label(TTL)),
        (&format!("{freed}/status"), label(TTL)),
        (&extended, label(TTL)),
        (&extended, orphan.clone()),
    ] {
        assert_mentions(
            editor.merge(target, &patch).failed(403),
            &["only those who may delete it"],
        );
    }
    editor.merge(&extended, &label("other")).ok();
    // An object outside any namespace, and one with no labels before.
    let node = named("v1", "Node", &lab.namespace);
    lab.direct.create(&node).ok();
    lab.direct.merge(&path(&node), &label(TTL)).ok();
    lab.direct.delete(&path(&node)).ok();

    eventually("the short TTL is over", || {
        !names(&lab, PODS).contains("short")
    });
    assert_eq!(names(&lab, PODS), "extended freed unread");
    (lab.server
        .client(&lab.plane.tom)
        .merge(&freed, &with(orphan, label(TTL))))
    .ok();
    eventually("it is deleted as annotated", || {
        lab.direct.get(&freed).ok()["metadata"]["finalizers"] == json!(["orphan"])
    });
    // The chart lets kubegate delete ConfigMaps, but not for this.
    assert_eq!(names(&lab, CONFIG_MAPS), "bad c");
    // Another test's kubegate would find them.
    lab.direct.delete(PODS).ok();
    lab.direct.delete(CONFIG_MAPS).ok();
}

#[test]
fn an_identity_of_its_own_goes_by_its_rights_and_need_not_read_cleanup_policies() {
    let lab = Lab::new().proxy_only();
    let own = lab.service_account("own");
    let groups = [
        "apiextensions.k8s.io",
        "apiregistration.k8s.io",
        "coordination.k8s.io",
        "policies.kyverno.io",
    ];
    let rules = json!([
        {"apiGroups": groups, "resources": ["*"], "verbs": ["get", "list", "watch", "create", "update"]},
        {"apiGroups": ["kyverno.io"], "resources": ["clusterpolicies", "policies", "policyexceptions", "globalcontextentries"], "verbs": ["list", "watch"]},
        {"apiGroups": ["rbac.authorization.k8s.io"], "resources": ["clusterroles"], "verbs": ["get"]},
        {"apiGroups": [""], "resources": ["serviceaccounts"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": ["configmaps", "namespaces"], "verbs": ["get", "create"]},
    ]);
    (lab.direct.create(&with(
        named(RBAC, "ClusterRole", &own.name),
        json!({"rules": rules}),
    )))
    .ok();
    let subject = json!({"kind": "User", "name": own.name});
    (lab.direct.create(&binding(
        "ClusterRoleBinding",
        &own.name,
        &own.name,
        subject,
    )))
    .ok();
    let expired = labelled(named("v1", "ServiceAccount", "expired"), TTL, PAST);
    lab.direct.create(&expired).ok();
    let proxy = lab.serve().kubeconfig(&lab.server.kubeconfig(&own)).start();
    proxy.logged(&["no ClusterCleanupPolicy runs until kubegate may list them"]);
    eventually("it is deleted", || !lab.direct.exists(&path(&expired)));
}
