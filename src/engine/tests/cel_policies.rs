//! ValidatingPolicy, MutatingPolicy and their exceptions.

use super::cel_rules::RUNAWAY;
use super::*;

const ANY: &str = "apiGroups: ['*'], apiVersions: ['*'], operations: ['*']";
const PODS: &str = "matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods]}]}";

/// Named `p`, and in `team` if namespaced. A policy matches every resource unless it says otherwise.
pub(super) fn document(kind: &str, spec: &str) -> Value {
    let mut spec = parse(&format!("{{{spec}}}"));
    if kind != "PolicyException" && spec.get("matchConstraints").is_none() {
        spec["matchConstraints"] = parse(&format!("resourceRules: [{{{ANY}, resources: ['*']}}]"));
    }
    json!({"apiVersion": "policies.kyverno.io/v1", "kind": kind, "metadata": {"name": "p", "namespace": "team"}, "spec": spec})
}

fn validating(expression: &str, more: &str) -> Value {
    document(
        "ValidatingPolicy",
        &format!("validations: [{{expression: \"{expression}\"}}], {more}"),
    )
}

/// A list of patches is a JSON patch, and anything else an apply configuration.
fn mutating(expressions: &[&str], more: &str) -> Value {
    let mut policy = document("MutatingPolicy", more);
    let mutation = |expression: &&str| match expression.contains("JSONPatch") {
        true => json!({"patchType": "JSONPatch", "jsonPatch": {"expression": expression}}),
        false => {
            json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}})
        }
    };
    policy["spec"]["mutations"] = expressions.iter().map(mutation).collect();
    policy
}

fn mutated(documents: &[Value], mut request: Request) -> (String, Value) {
    let set = set(documents);
    let results = mutate(
        &set.select(request.target()),
        &mut request,
        &World::default(),
    );
    (statuses(&results), request.into_object())
}

#[test]
fn constraints_follow_kubernetes() {
    let namespace = Request::new(parts(
        target(Operation::Create, "Namespace", "x"),
        parse("metadata: {labels: {tier: lead}}"),
        Value::Null,
    ));
    let node = Request::new(parts(
        target(Operation::Create, "Node", ""),
        json!({}),
        Value::Null,
    ));
    let (pod, debug) = (create("Pod", "{}"), create("Pod/ephemeralcontainers", "{}"));
    let unlabelled = update("Pod", "metadata: {labels: {a: b}}", "metadata: {}");
    let gold = "namespaceSelector: {matchLabels: {tier: gold}}";
    for (rule, more, request, matches) in [
        ("resources: [pods]", "", &pod, true),
        ("resources: [pods]", "", &debug, false),
        ("resources: ['*']", "", &debug, false),
        ("resources: ['pods/*']", "", &debug, true),
        ("resources: ['pods/*']", "", &pod, true),
        ("resources: ['*'], scope: Cluster", "", &pod, false),
        ("resources: ['*'], scope: Cluster", "", &namespace, true),
        ("resources: ['*'], resourceNames: [x]", "", &pod, true),
        ("resources: ['*'], resourceNames: [z]", "", &pod, false),
        (
            "resources: ['*']",
            "objectSelector: {matchLabels: {a: b}}",
            &unlabelled,
            true,
        ),
        (
            "resources: ['*']",
            "objectSelector: {matchLabels: {a: b}}",
            &pod,
            false,
        ),
        ("resources: ['*']", gold, &pod, true),
        ("resources: ['*']", gold, &node, true),
        ("resources: ['*']", gold, &namespace, false),
        (
            "resources: ['*']",
            &format!("excludeResourceRules: [{{{ANY}, resources: [pods]}}]"),
            &pod,
            false,
        ),
    ] {
        let constraints =
            format!("matchConstraints: {{resourceRules: [{{{ANY}, {rule}}}], {more}}}");
        let found = results(&[validating("false", &constraints)], request);
        assert_eq!(
            !found.is_empty(),
            matches,
            "{rule} {more} on {:?}",
            request.target()
        );
    }
}

#[test]
fn actions_and_the_failure_policy_decide_what_blocks() {
    const IGNORE: &str = "failurePolicy: Ignore";
    const BROKEN: &str = "matchConditions: [{name: m, expression: object.a}]";
    let request = create("apps/Deployment", "metadata: {name: web}");
    for (expression, more, status, told) in [
        (
            "false",
            "",
            "fail",
            "denied: Policy p failed: CEL expression validation failed at index 0",
        ),
        (
            "false",
            "validationActions: [Warn, Audit]",
            "fail",
            "warned: Policy p failed: CEL",
        ),
        (
            "object.a",
            IGNORE,
            "error",
            "denied: Policy p error: expression 'object.a' resulted in error: no such key: a",
        ),
        (RUNAWAY, IGNORE, "error", "warned: Policy p error:"),
        (RUNAWAY, "", "error", "denied: Policy p error:"),
        (
            "true",
            BROKEN,
            "error",
            "denied: deployments.apps \"web\" is forbidden: expression 'object.a'",
        ),
        ("false", &format!("{BROKEN}, {IGNORE}"), "skip", "warned: "),
    ] {
        let found = results(&[validating(expression, more)], &request);
        let said = match denial(&request, &found) {
            Some(message) => format!("denied: {message}"),
            None => format!("warned: {}", warnings(&found).concat()),
        };
        assert_eq!(statuses(&found), status, "{expression} {more}");
        assert!(said.starts_with(told), "{said}");
    }
}

#[test]
fn audit_annotations_become_properties() {
    let more = "auditAnnotations: [{key: who, valueExpression: request.userInfo.username}, {key: none, valueExpression: \"''\"}]";
    let found = results(&[validating("false", more)], &create("Pod", "{}"));
    assert_eq!(json!(found[0].properties), json!({"who": "ann"}));
}

#[test]
fn exceptions_exempt_in_full_or_allow_values() {
    const REF: &str = "policyRefs: [{name: p, kind: ValidatingPolicy}]";
    let policy = validating("object.image in exceptions.allowedImages", "");
    for (spec, expected) in [
        (REF.to_owned(), "skip"),
        (format!("{REF}, reportResult: pass"), "pass"),
        (format!("{REF}, evaluationMode: Kubernetes"), "skip"),
        (format!("{REF}, evaluationMode: JSON"), "fail"),
        (format!("{REF}, images: [a]"), "pass"),
        (format!("{REF}, images: [b]"), "fail"),
        (format!("{REF}, expiresAt: '2001-01-01T00:00:00Z'"), "fail"),
        (format!("{REF}, expiresAt: '2999-01-01T00:00:00Z'"), "skip"),
        (
            format!("{REF}, matchConditions: [{{name: m, expression: object.absent}}]"),
            "fail",
        ),
        (
            format!(
                "{REF}, matchConditions: [{{name: m, expression: \"has(resource.Get('v1', 'configmaps', 'default', 'settings').data)\"}}]"
            ),
            "fail",
        ),
        (REF.replace("Validating", "Mutating"), "fail"),
    ] {
        let found = results(
            &[policy.clone(), document("PolicyException", &spec)],
            &create("Pod", "{image: a}"),
        );
        assert_eq!(statuses(&found), expected, "{spec}");
    }
    let classic = parse("{apiVersion: kyverno.io/v2, kind: PolicyException, metadata: {name: e}, spec: {
        exceptions: [{policyName: p, ruleNames: ['*']}], match: {any: [{resources: {kinds: [Pod]}}]}}}");
    assert_eq!(
        statuses(&results(&[policy, classic], &create("Pod", "{image: a}"))),
        "fail"
    );
}

#[test]
fn lookups_stay_on_the_path_that_the_policy_wrote() {
    let asked = |kind: &str, call: &str, name: &str| {
        let policy = document(
            kind,
            &format!("validations: [{{expression: \"resource.{call} != null\"}}]"),
        );
        let world = World::default();
        validate_in(
            &world,
            &set(&[policy]),
            &create("Pod", &json!({"name": name}).to_string()),
        );
        world.asked.take().concat()
    };
    let own = |call, name| asked("NamespacedValidatingPolicy", call, name);
    assert_eq!(
        own("Get('v1', 'pods', object.name)", "a?b"),
        "/api/v1/namespaces/team/pods/a%3Fb"
    );
    assert_eq!(
        own("List('apps/v1', 'sets', {'k': object.name})", "v"),
        "/apis/apps/v1/namespaces/team/sets?labelSelector=k%3Dv"
    );
    assert_eq!(own("List('v1', 'pods', {'k': object.name})", "v,x"), "");
    for name in ["", "..", "../../other/secrets", "%2e%2e"] {
        assert_eq!(own("Get('v1', 'pods', object.name)", name), "");
        assert_eq!(own("List(object.name, 'pods')", name), "");
    }
    assert_eq!(
        asked("ValidatingPolicy", "List('v1', 'pods', '')", ""),
        "/api/v1/pods"
    );
}

#[test]
fn mutations_see_each_other_but_variables_keep_their_first_value() {
    let steps = [
        "Object{count: variables.count + 1}",
        "[JSONPatch{op: 'add', path: '/seen', value: [variables.count, object.count]}]",
    ];
    let policy = mutating(
        &steps,
        "variables: [{name: count, expression: object.count}]",
    );
    let (status, object) = mutated(&[policy], create("Service", "{count: 1}"));
    assert_eq!(
        (status.as_str(), object),
        ("pass", json!({"count": 2, "seen": [1, 2]}))
    );
}

#[test]
fn json_patches_are_strict_and_an_error_undoes_the_policy() {
    for (operations, expected, object) in [
        (
            "JSONPatch{op: 'add', path: '/x/y', value: 1}",
            "error",
            json!({}),
        ),
        ("JSONPatch{op: 'remove', path: '/x'}", "error", json!({})),
        (
            "JSONPatch{op: 'remove', path: '/a'}, JSONPatch{op: 'test', path: '/a', value: 2}",
            "pass",
            json!({"a": 1}),
        ),
    ] {
        let policy = mutating(&["Object{a: 1}", &format!("[{operations}]")], "");
        assert_eq!(
            mutated(&[policy], create("Service", "{}")),
            (expected.to_owned(), object)
        );
    }
}

#[test]
fn a_template_is_mutated_unless_the_patch_would_act_again_on_its_pods() {
    let deployment = |spec: &str| {
        format!("{{apiVersion: apps/v1, kind: Deployment, spec: {{template: {{spec: {spec}}}}}}}")
    };
    let append = "[JSONPatch{op: 'add', path: '/spec/args/-', value: 'b'}]";
    for (expression, status, spec) in [
        (
            "Object{spec: Object.spec{size: size(object.spec.args)}}",
            "pass",
            "{args: [a], size: 1}",
        ),
        (
            &format!("'b' in object.spec.args ? [] : {append}"),
            "pass",
            "{args: [a, b]}",
        ),
        (append, "skip", "{args: [a]}"),
        (
            "[JSONPatch{op: 'add', path: '/kind', value: 'b'}]",
            "skip",
            "{args: [a]}",
        ),
    ] {
        let found = mutated(
            &[mutating(&[expression], PODS)],
            create("apps/Deployment", &deployment("{args: [a]}")),
        );
        assert_eq!(
            found,
            (status.to_owned(), parse(&deployment(spec))),
            "{expression}"
        );
    }
}

#[test]
fn a_policy_that_asks_is_run_again_after_a_later_change() {
    for (reinvocation, copy) in [("Never", 0), ("IfNeeded", 1)] {
        let first = mutating(
            &["Object{copy: object.a}"],
            &format!("reinvocationPolicy: {reinvocation}"),
        );
        let mut second = mutating(&["Object{a: 1}"], "");
        second["metadata"]["name"] = "q".into();
        let found = mutated(&[first, second], create("Service", "{a: 0}"));
        assert_eq!(
            found,
            ("pass pass".to_owned(), json!({"a": 1, "copy": copy}))
        );
    }
}

#[test]
fn a_stored_policy_that_cannot_run_denies_only_if_it_would_have_guarded() {
    for (document, expected) in [
        (validating("true &&", ""), vec![true]),
        (validating("true &&", "failurePolicy: Ignore"), vec![false]),
        (
            validating("true &&", "validationActions: [Audit]"),
            vec![false],
        ),
        (
            document("ImageValidatingPolicy", "attestors: [{}]"),
            vec![true],
        ),
        (document("GeneratingPolicy", "generate: [{}]"), vec![]),
        (document("DeletingPolicy", ""), vec![]),
    ] {
        let set = PolicySet::new([policy::compile(&document, &Options::default())]);
        let found = validate_in(&World::default(), &set, &create("Pod", "{}"));
        assert_eq!(
            Vec::from_iter(found.iter().map(|result| result.blocks)),
            expected,
            "{document}"
        );
    }
}
