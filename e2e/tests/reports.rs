//! Policy reports, from admission and from scans.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};

use crate::events::{await_event, events_on};
use crate::support::*;

const REPORTS: &str = "/apis/wgpolicyk8s.io/v1alpha2/namespaces/{ns}/policyreports";
const MARK: &str = "
- name: mark
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {marked: x}}}}
";

/// A scan removes the results of every policy that it does not know, so these tests take turns
/// on a control plane of their own. It has no garbage collector.
fn exclusive_plane() -> MutexGuard<'static, Plane> {
    static PLANE: LazyLock<Mutex<Plane>> = LazyLock::new(|| {
        let plane = Plane::start(&[]);
        plane.install_crds();
        Mutex::new(plane)
    });
    PLANE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn scanning(lab: &Lab, rules: &str) -> Value {
    with(
        lab.policy(rules),
        json!({"spec": {"validationFailureAction": "Audit", "background": true}}),
    )
}

fn address(object: &Value) -> String {
    format!("{REPORTS}/{}", object["metadata"]["uid"].as_str().unwrap())
}

/// As in `mark=pass no-pink=fail`. Empty without a report.
fn verdicts(lab: &Lab, object: &Value) -> String {
    let reply = lab.direct.get(&address(object));
    if !reply.succeeded() {
        return String::new();
    }
    let verdict =
        |result: &Value| format!("{}={}", result["rule"], result["result"]).replace('"', "");
    let report = reply.ok();
    Vec::from_iter(report["results"].as_array().unwrap().iter().map(verdict)).join(" ")
}

#[track_caller]
fn await_verdicts(lab: &Lab, object: &Value, expected: &str) {
    eventually(&format!("the report says {expected:?}"), || {
        verdicts(lab, object) == expected
    });
}

/// Returns once a whole scan has run after the call.
fn await_scan(lab: &Lab) {
    let marker = lab.direct.create(&config_map("marker", "pink")).ok();
    await_verdicts(lab, &marker, "no-pink=fail");
    lab.direct.delete(&path(&marker)).ok();
    await_verdicts(lab, &marker, "");
}

#[test]
fn a_scan_finds_what_went_around_and_follows_policies_and_exceptions() {
    let plane = exclusive_plane();
    let lab = Lab::on(&plane).proxy_only();
    let stored: Vec<Value> = (0..120)
        .map(|n| {
            lab.direct
                .create(&config_map(&format!("c{n:03}"), "blue"))
                .ok()
        })
        .collect();
    let pink = lab.direct.create(&config_map("pink", "pink")).ok();
    let _proxy = lab.serve().set("--exception-namespace", "{ns}").start();
    let annotations = json!({"policies.kyverno.io/severity": "high"});
    let policy = with(
        scanning(&lab, NO_PINK),
        json!({"metadata": {"annotations": annotations}}),
    );
    lab.direct.create(&policy).ok();
    await_verdicts(&lab, &pink, "no-pink=fail");
    assert!(
        stored
            .iter()
            .all(|object| verdicts(&lab, object) == "no-pink=pass")
    );

    let report = lab.direct.get(&address(&pink)).ok();
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "pink", "uid": pink["metadata"]["uid"]});
    assert_eq!(report["metadata"]["ownerReferences"], json!([owner]));
    assert_eq!(
        report["scope"],
        with(owner, json!({"namespace": lab.namespace}))
    );
    assert_eq!(
        report["summary"],
        json!({"pass": 0, "fail": 1, "warn": 0, "error": 0, "skip": 0})
    );
    assert_eq!(report["results"][0]["severity"], "high");
    eventually("the scan's Event is written", || {
        let events = "/api/v1/namespaces/{ns}/events?fieldSelector=involvedObject.name=pink";
        lab.direct.get(events).ok()["items"][0]["reportingComponent"] == "kubegate-scan"
    });

    let spec = json!({
        "exceptions": [{"policyName": lab.namespace, "ruleNames": ["no-pink"]}],
        "match": {"any": [{"resources": {"names": ["pink"]}}]},
    });
    let exception = with(
        named("kyverno.io/v2", "PolicyException", "e"),
        json!({"spec": spec}),
    );
    lab.direct.create(&exception).ok();
    await_verdicts(&lab, &pink, "no-pink=skip");
    lab.direct.delete(&path(&exception)).ok();
    await_verdicts(&lab, &pink, "no-pink=fail");
    lab.direct.delete(&path(&policy)).ok();
    eventually("no report is left", || {
        lab.direct.get(REPORTS).ok()["items"] == json!([])
    });
}

#[test]
fn scans_keep_what_admission_found_and_leave_the_rest_untouched() {
    let plane = exclusive_plane();
    let lab = Lab::on(&plane).proxy_only();
    let claimed = lab.direct.create(&config_map("claimed", "pink")).ok();
    let uid = claimed["metadata"]["uid"].as_str().unwrap();
    let foreign = named("wgpolicyk8s.io/v1alpha2", "PolicyReport", uid);
    let foreign = labelled(foreign, "app.kubernetes.io/managed-by", "kyverno");
    let foreign = lab.direct.create(&foreign).ok();
    let policy = scanning(&lab, &format!("{NO_PINK}{MARK}"));
    let proxy = lab
        .serve()
        .policy(&policy)
        .set("--scan-interval", "1s")
        .start();
    let tom = proxy.client(&lab.plane.tom);
    let generated = json!({"metadata": {"name": null, "generateName": "c-"}});
    let object = tom.create(&with(config_map("", "pink"), generated)).ok();
    await_verdicts(&lab, &object, "mark=pass no-pink=fail");
    tom.merge(&path(&claimed), &json!({"data": {"size": "1"}}))
        .ok();

    let report = lab.direct.get(&address(&object)).ok();
    await_scan(&lab);
    assert_eq!(lab.direct.get(&address(&object)).ok(), report);
    assert_eq!(lab.direct.get(&address(&claimed)).ok(), foreign);

    lab.direct
        .merge(&path(&object), &json!({"data": {"color": "blue"}}))
        .ok();
    await_verdicts(&lab, &object, "mark=pass no-pink=pass");
}

#[test]
fn without_scans_only_stored_writes_are_reported_and_stale_reports_still_go() {
    let plane = exclusive_plane();
    let lab = Lab::on(&plane).proxy_only();
    let around = lab.direct.create(&config_map("around", "pink")).ok();
    let serve = lab
        .serve()
        .policy(&scanning(&lab, NO_PINK))
        .flag("--no-scans");
    let proxy = serve.set("--scan-interval", "1s").start();
    let tom = proxy.client(&lab.plane.tom);
    tom.create(&config_map("around", "blue")).failed(409);
    tom.put(&with(
        around.clone(),
        json!({"metadata": {"resourceVersion": "1"}}),
    ))
    .failed(409);
    let object = tom.create(&config_map("through", "pink")).ok();
    await_verdicts(&lab, &object, "no-pink=fail");
    tom.merge(&path(&object), &json!({"data": {"color": "blue"}}))
        .ok();
    await_verdicts(&lab, &object, "no-pink=pass");
    lab.direct.delete(&path(&object)).ok();
    await_verdicts(&lab, &object, "");
    assert_eq!(verdicts(&lab, &around), "");
}

#[test]
fn a_policy_with_admission_off_follows_objects_between_scans() {
    let plane = exclusive_plane();
    let lab = Lab::on(&plane).proxy_only();
    let policy = with(
        scanning(&lab, NO_PINK),
        json!({"spec": {"admission": false}}),
    );
    let object = lab.direct.create(&config_map("c", "pink")).ok();
    let _proxy = lab.serve().policy(&policy).start();
    await_verdicts(&lab, &object, "no-pink=fail");
    lab.direct
        .merge(&path(&object), &json!({"data": {"color": "blue"}}))
        .ok();
    await_verdicts(&lab, &object, "no-pink=pass");
}

#[test]
fn a_page_of_large_objects_is_read_in_smaller_ones() {
    let plane = exclusive_plane();
    let lab = Lab::on(&plane).proxy_only();
    // JSON spells each of these bytes with six.
    let color = "\u{1}".repeat(400_000);
    let large: Vec<Value> = (0..15)
        .map(|n| {
            lab.direct
                .create(&config_map(&format!("c{n:02}"), &color))
                .ok()
        })
        .collect();
    let _proxy = lab.serve().policy(&scanning(&lab, NO_PINK)).start();
    await_verdicts(&lab, &large[14], "no-pink=pass");
    lab.direct.delete(CONFIG_MAPS).ok();
}

#[test]
fn missing_definitions_or_rights_cost_one_log_line_each() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).proxy_only();
    let account = lab.service_account("kubegate");
    let subject = json!({"kind": "User", "name": account.name});
    let rules =
        json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}]);
    let role = named("rbac.authorization.k8s.io/v1", "ClusterRole", "reader");
    lab.direct.create(&with(role, json!({"rules": rules}))).ok();
    lab.direct
        .create(&binding("ClusterRoleBinding", "reader", "reader", subject))
        .ok();
    let serve = lab.serve().kubeconfig(&lab.server.kubeconfig(&account));
    let proxy = serve.policy(&scanning(&lab, NO_PINK)).start();
    let write = |name: &str| {
        proxy
            .client(&plane.tom)
            .create(&config_map(name, "pink"))
            .ok()
    };
    let objects = [write("a"), write("b")];
    proxy.logged(&["policy reports are off", "CRDs"]);
    proxy.logged(&["cannot write Events"]);
    plane.install_crds();
    eventually("the missing right is logged", || {
        proxy
            .client(&plane.tom)
            .merge(&path(&objects[0]), &json!({}))
            .ok();
        proxy.log().contains("may not create policyreports")
    });
    lab.make_administrator(&account);
    await_verdicts(&lab, &objects[1], "no-pink=fail");
    let log = proxy.log();
    assert_eq!(log.matches("policy reports are off").count(), 2, "{log}");
    assert_eq!(log.matches("cannot write Events").count(), 1, "{log}");
}

const GENERATES: &str = r#"
apiVersion: policies.kyverno.io/v1
kind: GeneratingPolicy
metadata: {name: quota}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE]}]
    objectSelector: {matchLabels: {role: trigger}}
  generate:
    - template:
        interpolate: cel
        value: |
          apiVersion: v1
          kind: ResourceQuota
          metadata:
            name: (( object.metadata.name ))
            namespace: (( object.metadata.namespace ))
          spec:
            hard:
              pods: (( object.data.pods ))
"#;
const MUTATES: &str = r#"
apiVersion: policies.kyverno.io/v1
kind: MutatingPolicy
metadata: {name: seen}
spec:
  evaluation: {mutateExisting: {enabled: true}}
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE]}]
    objectSelector: {matchLabels: {role: trigger}}
  targetMatchConstraints:
    resourceRules: [{apiGroups: ["*"], apiVersions: ["*"], resources: [limitranges]}]
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration: {expression: "Object{metadata: Object.metadata{labels: {'by': request.name}}}"}
"#;

#[test]
fn what_rules_generate_and_mutate_is_told_in_reports_events_and_metrics() {
    let plane = exclusive_plane();
    let lab = Lab::on(&plane).firewalled();
    let limits = named("v1", "LimitRange", "limits");
    let excluded = "/api/v1/namespaces/kube-system/limitranges";
    lab.direct.post(excluded, &limits).ok();
    let target = lab.direct.create(&limits).ok();
    let proxy = lab.serve().set("--events", "violations,successes").start();
    let policies = |plural| format!("/apis/policies.kyverno.io/v1/{plural}");
    let (generating, mutating) = (policies("generatingpolicies"), policies("mutatingpolicies"));
    let generates = lab.direct.post(&generating, &yaml(GENERATES)).ok();
    let mutates = lab.direct.post(&mutating, &yaml(MUTATES)).ok();
    let result = |object| lab.direct.get(&address(object)).ok()["results"][0].take();
    let mutator = || lab.direct.get(&path(&target)).ok()["metadata"]["labels"]["by"].take();

    // The pass reaches a target that has no trigger.
    await_verdicts(&lab, &target, "null=pass");
    assert_eq!(result(&target)["properties"]["process"], "background scan");
    assert_eq!(mutator(), "limits");
    let event = await_event(&lab, &mutates, "resource mutated");
    assert_eq!(event["related"]["uid"], target["metadata"]["uid"]);
    assert_eq!(event["reportingComponent"], "kubegate-mutate");

    let trigger = labelled(config_map("web", "blue"), "role", "trigger");
    let trigger = with(trigger, json!({"data": {"pods": "many"}}));
    let trigger = lab.direct.create(&trigger).ok();
    await_verdicts(&lab, &trigger, "quota=error");
    assert_eq!(
        result(&trigger)["properties"].get("generated-resources"),
        None
    );
    let event = await_event(&lab, &generates, "policy quota error: cannot ");
    assert_eq!(
        [&event["type"], &event["reason"]],
        ["Warning", "PolicyError"]
    );
    eventually("the trigger mutates the target", || mutator() == "web");
    let spared = lab.direct.get(&format!("{excluded}/limits")).ok();
    assert_eq!(spared["metadata"].get("labels"), None);

    let set = |pods| {
        lab.direct
            .merge(&path(&trigger), &json!({"data": {"pods": pods}}))
            .ok()
    };
    set("5");
    await_verdicts(&lab, &trigger, "quota=pass");
    let listed = format!(
        "/v1, Kind=ResourceQuota Name=web Namespace={}",
        lab.namespace
    );
    assert_eq!(
        result(&trigger)["properties"]["generated-resources"],
        listed
    );
    let quota = lab
        .direct
        .get("/api/v1/namespaces/{ns}/resourcequotas/web")
        .ok();
    await_event(
        &lab,
        &quota,
        "Created ResourceQuota web as a result of applying policy quota",
    );
    let changes = |change| {
        proxy.count(&format!(
            "kubegate_background_changes_total{{change=\"{change}\"}}"
        ))
    };
    assert_eq!((changes("generated"), changes("mutated")), (1, 2));

    // A scan takes away the results of one policy, and leaves those of the other as they are.
    let before = lab.direct.get(&address(&trigger)).ok();
    set("6");
    lab.direct.delete(&format!("{mutating}/seen")).ok();
    await_verdicts(&lab, &target, "");
    assert_eq!(lab.direct.get(&address(&trigger)).ok(), before);
    assert_eq!(events_on(&lab, &quota).len(), 1);
    lab.direct.delete(&format!("{generating}/quota")).ok();
    await_verdicts(&lab, &trigger, "");
}
