//! Which image rules get a list, and how it spells an image. The end-to-end tests run the CEL.

use serde_json::{Value, json};

use crate::admission::backstop::{Plan, ServerFacts};
use crate::engine::{Exclusions, ImageRule};
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::yaml;
use crate::policy::{self, Options, PolicySet};

const KEY: &str = "-----BEGIN PUBLIC KEY-----";
const SIGNED: &str = "verifyImageSignatures(i, [attestors.a])";

fn classic(rules: &[String]) -> Value {
    let rule = |(number, body): (usize, &String)| {
        let rule = format!("{{name: r{number}, match: {{resources: {{kinds: [Pod]}}}}, {body}}}");
        yaml::parse(&rule).unwrap()
    };
    let rules = Value::from_iter(rules.iter().enumerate().map(rule));
    json!({
        "apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"},
        "spec": {"validationFailureAction": "Enforce", "background": false, "rules": rules},
    })
}

fn entry(reference: &str, key: &str) -> String {
    let attestors = format!("[{{entries: [{{keys: {{publicKeys: '{key}'}}}}]}}]");
    format!(
        "{{imageReferences: ['{reference}'], skipImageReferences: ['*/spared@*'], attestors: {attestors}}}"
    )
}

fn verifies(key: &str) -> String {
    format!("verifyImages: [{}]", entry("*", key))
}

fn cel(expression: &str) -> Value {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]});
    json!({
        "apiVersion": "policies.kyverno.io/v1", "kind": "ImageValidatingPolicy", "metadata": {"name": "p"},
        "spec": {
            "matchConstraints": {"resourceRules": [rule]},
            "attestors": [{"name": "a", "cosign": {"key": {"data": KEY}}}],
            "variables": [{"name": "all", "expression": "images.containers + images.initContainers"}],
            "validations": [{"expression": expression.replace("SIGNED", SIGNED)}],
        },
    })
}

fn set(document: &Value) -> PolicySet {
    let set = PolicySet::new([policy::compile(document, &Options::default())]);
    assert_eq!(
        set.rules().find_map(|it| it.rule.body.unrunnable_reason()),
        None
    );
    set
}

fn plan(set: &PolicySet, has_server: bool) -> Plan {
    let [group, subresource, namespace] = Default::default();
    let [version, kind, resource] = ["v1", "Pod", "pods"].map(str::to_owned);
    let operation = Operation::Create;
    let pods = Target {
        group,
        version,
        kind,
        resource,
        subresource,
        namespace,
        operation,
    };
    let facts = ServerFacts {
        served: Some(pods).into_iter().filter(|_| has_server).collect(),
        mutation_version: Some("v1"),
        ..ServerFacts::default()
    };
    let exclusions = Exclusions::new("kubegate", true, &[], &[], &[]);
    Plan::new(set, &exclusions, "kubegate", &facts)
}

#[test]
fn a_rule_gets_one_list_unless_its_verdict_depends_on_the_request() {
    let one = |body: String| classic(&[body]);
    let through = |value: &str| {
        format!(
            "context: [{{name: k, variable: {{value: '{value}'}}}}], {}",
            verifies("{{ k }}")
        )
    };
    let extractors = "imageExtractors: {Pod: [{path: /spec/containers/*/image}]}";
    let (request, plain) = ("depends on the request", "not a plain test of each image");
    for (document, reason) in [
        (one(verifies(KEY)), ""),
        (one(through(KEY)), ""),
        (
            one(format!(
                "context: [{{name: k, apiCall: {{urlPath: /api}}}}], verifyImages: [{{imageReferences: ['*'], key: '{KEY}', attestations: [{{type: t, conditions: [{{all: [{{key: '{{{{ k }}}}', operator: Equals, value: a}}]}}]}}]}}]"
            )),
            "depends on a lookup",
        ),
        (one(through("{{ request.namespace }}")), request),
        (
            one(verifies("{{ request.object.metadata.annotations.key }}")),
            request,
        ),
        (
            one(format!("{extractors}, {}", verifies(KEY))),
            "`imageExtractors`",
        ),
        (cel("images.containers.all(i, SIGNED > 0)"), ""),
        (cel("variables.all.map(i, SIGNED).all(e, e > 0)"), ""),
        (
            cel(
                "!images.containers.exists(i, SIGNED == 0) && !images.initContainers.exists(i, SIGNED == 0)",
            ),
            "",
        ),
        (cel("images.containers.exists(i, SIGNED > 0)"), plain),
        (cel("!images.containers.all(i, SIGNED == 0)"), plain),
        (
            cel("images.containers.all(i, SIGNED > 0) || size(images.containers) > 1"),
            plain,
        ),
        (
            cel("images.containers.all(i, SIGNED > 0 || i in images.initContainers)"),
            plain,
        ),
        (
            cel("images.containers.all(i, SIGNED > 0 || object.metadata.name == 'a')"),
            request,
        ),
        (
            cel("variables.all.all(i, SIGNED > 0) && images.containers.all(i, SIGNED > 1)"),
            "in different ways",
        ),
        (
            cel("images.containers.all(i, i != '')"),
            "leaves that to other policies",
        ),
    ] {
        let plan = plan(&set(&document), true);
        let covers = plan.validating.coverage.values().next().unwrap();
        let cover = covers[0].cover.to_string();
        assert!(cover.contains(reason), "{cover}: {document}");
        assert!(
            covers
                .iter()
                .all(|it| it.is_complete() == reason.is_empty()),
            "{cover}: {document}"
        );
        assert_eq!(plan.image_lists.len(), usize::from(reason.is_empty()));
    }
    let printed = plan(&set(&one(verifies(KEY))), false);
    assert!(
        printed.validating.natives.is_empty(),
        "nobody would keep its list"
    );
}

#[test]
fn a_list_keeps_the_tag_only_where_a_verdict_may_depend_on_it() {
    let digest = format!("@sha256:{:064}", 7);
    let two = |other: &str| {
        classic(&[format!(
            "verifyImages: [{}, {}]",
            entry("docker.io/*", KEY),
            entry(other, KEY)
        )])
    };
    for (document, image, expected) in [
        (classic(&[verifies(KEY)]), "app:1", Some("docker.io/app")),
        (classic(&[verifies(KEY)]), "spared:1", None),
        (two("r.example/app:*"), "app:1", Some("docker.io/app")),
        (two("r.example/app:*"), "r.example/other", None),
        (
            two("docker.io/app:prod-*"),
            "app:1",
            Some("docker.io/app:1"),
        ),
        (
            cel("images.containers.all(i, SIGNED > 0)"),
            "r:5000/app:1",
            Some("r:5000/app"),
        ),
        (
            cel("images.containers.all(i, SIGNED > 0 || i.contains(':dev'))"),
            "app:1",
            Some("app:1"),
        ),
    ] {
        let set = set(&document);
        let rule = set.rules().find_map(ImageRule::of).unwrap();
        assert_eq!(
            rule.entry(&format!("{image}{digest}")),
            expected.map(|it| format!("{it}{digest}"))
        );
        assert_eq!(rule.entry(image), None);
    }
}

#[test]
fn pinning_and_mutation_leave_out_no_validate_rule() {
    let sets = |field: &str| {
        format!(
            "mutate: {{patchStrategicMerge: {{spec: {{containers: [{{(name): '*', {field}}}]}}}}}}"
        )
    };
    let no_latest = "validate: {pattern: {spec: {containers: [{image: '!*:latest'}]}}}".to_owned();
    let set_of = |rules: &[String]| plan(&set(&classic(rules)), true);
    let plan = set_of(&[verifies(KEY), no_latest, sets("tty: true")]);
    let mut covers = (plan.validating.coverage.values()).chain(plan.mutating.coverage.values());
    assert!(covers.all(|all| all.iter().all(|it| it.is_complete())));

    let plan = set_of(&[verifies(KEY), sets("image: app")]);
    assert!(
        plan.mutating.natives.is_empty(),
        "it would undo the proxy's pin"
    );
    assert_eq!(plan.image_lists.len(), 1);
}

#[test]
fn the_command_tries_only_rules_that_may_match_in_the_namespace() {
    let namespace = json!({"metadata": {"labels": {"stage": "test"}}});
    for (block, filter, expected) in [
        (
            "match",
            "namespaceSelector: {matchLabels: {stage: live}}",
            false,
        ),
        (
            "match",
            "namespaces: ['sh*'], selector: {matchLabels: {a: b}}",
            true,
        ),
        (
            "exclude",
            "namespaceSelector: {matchLabels: {stage: test}}",
            false,
        ),
        ("exclude", "namespaces: [shop], names: [a]", true),
    ] {
        let mut document = classic(&[verifies(KEY)]);
        document["spec"]["rules"][0][block] =
            yaml::parse(&format!("resources: {{kinds: [Pod], {filter}}}")).unwrap();
        let set = set(&document);
        assert_eq!(
            set.rules()
                .next()
                .unwrap()
                .rule
                .may_match_in("shop", &namespace),
            expected,
            "{filter}"
        );
    }
}
