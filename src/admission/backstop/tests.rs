//! What is left out, and why. The end-to-end tests show that the rest means what the engine does.

use serde_json::{Value, json};

use super::{Plan, ServerFacts};
use crate::engine::Exclusions;
use crate::k8s::yaml;
use crate::policy::{self, Options, PolicySet};

const PULLS_ALWAYS: &str = "validate: {pattern: {spec: {containers: [{imagePullPolicy: Always}]}}}";

fn policy(name: &str, body: &str) -> Value {
    let rule = format!("{{name: r, match: {{resources: {{kinds: [Pod]}}}}, {body}}}");
    json!({
        "apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": name},
        "spec": {"validationFailureAction": "Enforce", "background": false, "rules": [yaml::parse(&rule).unwrap()]},
    })
}

fn plan(documents: &[Value]) -> Plan {
    let compile = |document| policy::compile(document, &Options::default());
    let exclusions = Exclusions::new("kubegate", true, &[], &[], &[]);
    Plan::new(
        &PolicySet::new(documents.iter().map(compile)),
        &exclusions,
        "kubegate",
        &ServerFacts::default(),
    )
}

/// Of the first rule of the first enforcing policy.
fn cover(documents: &[Value]) -> String {
    plan(documents).validating.coverage.values().next().unwrap()[0]
        .cover
        .to_string()
}

#[test]
fn a_rule_that_is_left_out_says_why() {
    let deny = |key: &str| {
        format!(
            "validate: {{deny: {{conditions: [{{key: \"{{{{ {key} }}}}\", operator: Equals, value: a}}]}}}}"
        )
    };
    for (body, reason) in [
        (deny("images.containers"), "it reads `images`"),
        (
            deny("request.userInfo.extra"),
            "it reads `request.userInfo.extra`",
        ),
        (deny("time_now()"), "it calls `time_now`"),
        (
            deny("keys(request.object.spec) | [0]"),
            "it picks by position",
        ),
        (
            "validate: {assert: {object: {spec: {hostPID: true}}}}".to_owned(),
            "it uses `assert`",
        ),
        (
            "validate: {podSecurity: {level: baseline, exclude: [{controlName: Sysctls, \
                restrictedField: 'spec.securityContext.sysctls[0].name', values: [a]}]}}"
                .to_owned(),
            "a `restrictedField` may depend on a position",
        ),
        (
            format!("exclude: {{clusterRoles: [admin]}}, {PULLS_ALWAYS}"),
            "it needs a RoleBinding from the cluster",
        ),
        (
            "validate: {cel: {expressions: [{expression: \"isIP(object.spec.a)\"}]}}".to_owned(),
            "it uses `isIP`",
        ),
    ] {
        let found = cover(&[policy("p", &body)]);
        assert!(
            found.starts_with(&format!("left out because {reason}")),
            "{body}: {found}"
        );
    }
}

#[test]
fn the_bindings_of_every_filter_are_asked_for_at_once() {
    let filters = Value::from_iter((0..6).map(|it| json!({"clusterRoles": [format!("r{it}")]})));
    let body = format!("exclude: {{any: {filters}}}, {PULLS_ALWAYS}");
    let wanted = plan(&[policy("p", &body)]).facts.inputs.wanted();
    let shared = wanted.iter().filter(|it| it.kind == "ClusterRoleBinding");
    assert_eq!(shared.count(), 6);
}

#[test]
fn only_a_mutation_of_what_a_rule_reads_keeps_it_out() {
    let merge = |patch: &str| format!("mutate: {{patchStrategicMerge: {patch}}}");
    for (mutation, field) in [
        (merge("{metadata: {labels: {a: b}}}"), None),
        (
            merge("{spec: {containers: [{(name): '*', tty: true}]}}"),
            None,
        ),
        (
            merge("{spec: {containers: [{(name): '*', imagePullPolicy: Always}]}}"),
            Some("spec.containers.imagePullPolicy"),
        ),
        (
            merge("{spec: {containers: [{name: sidecar, image: a}]}}"),
            Some("spec.containers"),
        ),
        (
            "mutate: {patchesJson6902: '[{op: remove, path: /spec/containers/1}]'}".to_owned(),
            Some("spec.containers"),
        ),
    ] {
        let expected = field.map_or("enforced".to_owned(), |field| {
            format!("left out because policy m rule r may mutate `{field}`")
        });
        let found = cover(&[policy("p", PULLS_ALWAYS), policy("m", &mutation)]);
        assert!(found.starts_with(&expected), "{mutation}: {found}");
    }
}

#[test]
fn pod_security_is_left_out_only_for_a_mutation_of_what_it_reads() {
    let baseline = "validate: {podSecurity: {level: baseline}}";
    for (patch, is_enforced) in [
        ("{metadata: {annotations: {team: a}}}", true),
        ("{spec: {containers: [{(name): '*', image: a}]}}", true),
        (
            "{metadata: {annotations: {container.apparmor.security.beta.kubernetes.io/a: b}}}",
            false,
        ),
        (
            "{spec: {containers: [{(name): '*', securityContext: {privileged: false}}]}}",
            false,
        ),
        ("{spec: {containers: [{name: a}]}}", false),
        ("{spec: {hostPID: false}}", false),
    ] {
        let mutation = format!("mutate: {{patchStrategicMerge: {patch}}}");
        let found = cover(&[policy("p", baseline), policy("m", &mutation)]);
        assert_eq!(found == "enforced", is_enforced, "{patch}: {found}");
    }
}

#[test]
fn an_exception_that_is_not_translated_waives_only_its_controls() {
    let exception = yaml::parse(
        "{apiVersion: kyverno.io/v2, kind: PolicyException, metadata: {name: e, namespace: kubegate}, spec: {
          exceptions: [{policyName: p, ruleNames: [r]}], match: {any: [{resources: {kinds: [Pod]}}]},
          conditions: {all: [{key: '{{ time_now() }}', operator: Equals, value: a}]},
          podSecurity: [{controlName: Sysctls}]}}",
    );
    let documents = [
        policy("p", "validate: {podSecurity: {level: baseline}}"),
        exception.unwrap(),
    ];
    assert!(cover(&documents).starts_with("not enforced where the exception"));
    let native = plan(&documents)
        .validating
        .natives
        .into_values()
        .next()
        .unwrap();
    assert!(native.policy().to_string().contains("hostPID"));
}

#[test]
fn a_tenants_mutation_opens_only_its_own_namespace() {
    let mut own = policy(
        "m",
        "mutate: {patchStrategicMerge: {spec: {containers: [{name: a}]}}}",
    );
    json_patch::merge(
        &mut own,
        &json!({"kind": "Policy", "metadata": {"namespace": "shop"}}),
    );
    assert_eq!(
        cover(&[policy("p", PULLS_ALWAYS), own]),
        "not enforced in the namespaces where policy shop/m rule r may mutate `spec.containers`"
    );
}

#[test]
fn a_rule_that_would_grow_without_bound_is_left_out() {
    let pattern = (0..24).fold("'>1'".to_owned(), |inner, _| {
        format!("{{(a): [{inner}], b: [{{(c): d}}]}}")
    });
    assert_eq!(
        cover(&[policy("p", &format!("validate: {{pattern: {pattern}}}"))]),
        "left out because its CEL would be larger than the API server accepts"
    );
}

#[test]
fn the_same_policies_give_the_same_objects_under_valid_names() {
    let documents = [policy("p", PULLS_ALWAYS), policy("Not Valid", PULLS_ALWAYS)];
    let objects = || {
        Vec::from_iter(
            plan(&documents)
                .validating
                .natives
                .into_values()
                .map(|native| native.policy()),
        )
    };
    assert_eq!(objects(), objects());
    let names = Vec::from_iter(plan(&documents).validating.natives.into_keys());
    assert!(
        names[0].starts_with("kubegate.clusterpolicy-") && !names[0].contains(' '),
        "{names:?}"
    );
    assert_eq!(names[1], "kubegate.clusterpolicy.p");
}

#[test]
fn a_native_policy_selects_only_the_namespaces_that_all_its_rules_ask_for() {
    let selector = |kind: &str, blocks: &[(&str, &[&Value])]| {
        let filter = |labels| json!({"resources": {"kinds": [kind], "namespaceSelector": {"matchLabels": labels}}});
        let rules = blocks.iter().enumerate().map(|(number, (mode, labels))| {
            let filters = Vec::from_iter(labels.iter().map(|it| filter(Value::clone(it))));
            json!({"name": format!("r{number}"), "match": {*mode: filters}, "validate": {"deny": {}}})
        });
        let spec = json!({"validationFailureAction": "Enforce", "rules": Vec::from_iter(rules)});
        let policy = json!({"apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}, "spec": spec});
        let (_, native) = plan(&[policy]).validating.natives.pop_first().unwrap();
        native.policy()["spec"]["matchConstraints"]["namespaceSelector"]["matchExpressions"].clone()
    };
    let (team, live) = (&json!({"team": "a"}), &json!({"stage": "live"}));
    let (both, wild) = (
        &json!({"team": "a", "stage": "live"}),
        &json!({"stage": "l*"}),
    );
    let only_team = json!([{"key": "team", "operator": "In", "values": ["a"]}]);
    assert_eq!(selector("Pod", &[("any", &[both, team])]), only_team);
    assert_eq!(
        selector("Pod", &[("any", &[both]), ("all", &[team, wild])]),
        only_team
    );
    assert!(selector("Pod", &[("any", &[team, live])]).is_null());
    assert!(selector("Pod", &[("any", &[team]), ("any", &[live])]).is_null());
    assert!(selector("*", &[("any", &[team])]).is_null());
}
