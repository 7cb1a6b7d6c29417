use super::*;

const DENY: &str = "validate: {deny: {}}";
const ERROR: &str = "validate: {pattern: {a: '{{ request.nope }}'}}";

fn blocks(spec: &str, rule: &str) -> bool {
    results(&[policy_with(spec, &[rule])], &create("Thing", "{}"))[0].blocks
}

/// Judges with a policy that has problems, as one found in the cluster may.
fn despite_problems(document: &Value, request: &Request) -> Vec<RuleResult> {
    let compiled = policy::compile(document, &Options::default());
    assert!(!compiled.problems().is_empty(), "{document}");
    validate_in(&World::default(), &PolicySet::new([compiled]), request)
}

#[test]
fn overrides() {
    let gold = "namespaceSelector: {matchLabels: {tier: gold}}";
    for (action, overrides, rule, expected) in [
        ("enforce", String::new(), "", true),
        ("Audit", String::new(), "", false),
        ("Audit", String::new(), "failureAction: Enforce,", true),
        (
            "Enforce",
            "{action: Audit, namespaces: ['te*']}".into(),
            "",
            false,
        ),
        (
            "Enforce",
            "{action: Audit, namespaces: [other]}".into(),
            "",
            true,
        ),
        ("Audit", format!("{{action: Enforce, {gold}}}"), "", true),
        (
            "Audit",
            "{action: Enforce}, {action: Audit, namespaces: [team]}".into(),
            "",
            true,
        ),
        (
            "Audit",
            format!("{{action: Enforce, namespaces: [other], {gold}}}"),
            "",
            false,
        ),
        (
            "Enforce",
            format!("{{action: Audit, namespaces: [other], {gold}}}"),
            "",
            false,
        ),
        (
            "Audit",
            "{action: Enforce}".into(),
            "failureAction: Audit,",
            false,
        ),
        (
            "Audit",
            "{action: Audit}".into(),
            "failureAction: Enforce,",
            false,
        ),
        (
            "Audit",
            "{action: Audit}".into(),
            "failureActionOverrides: [{action: Enforce}],",
            true,
        ),
    ] {
        let spec = format!(
            "{{validationFailureAction: {action}, validationFailureActionOverrides: [{overrides}]}}"
        );
        assert_eq!(
            blocks(&spec, &format!("validate: {{{rule} deny: {{}}}}")),
            expected,
            "{spec} {rule}"
        );
    }
}

#[test]
fn an_error_blocks_only_an_enforcing_rule_that_fails_closed() {
    assert!(blocks("{}", ERROR));
    assert!(!blocks("{validationFailureAction: Audit}", ERROR));
    assert!(!blocks("{failurePolicy: Ignore}", ERROR));
    assert!(blocks("{failurePolicy: Ignore}", DENY));
    assert!(blocks(
        "{failurePolicy: Ignore, webhookConfiguration: {failurePolicy: Fail}}",
        ERROR
    ));
}

#[test]
fn apply_rules_one_stops_enforce_and_audit_rules_separately() {
    let rules = [
        "{name: a, validate: {pattern: {(z): 1}}}",
        "{name: b, validate: {failureAction: Audit, deny: {}}}",
        "{name: c, validate: {pattern: {=(z): 1}}}",
        "{name: d, validate: {deny: {}}}",
        "{name: e, validate: {failureAction: Audit, deny: {}}}",
    ];
    let found = results(
        &[policy_with("{applyRules: One}", &rules)],
        &create("Thing", "{}"),
    );
    assert_eq!(statuses(&found), "skip fail pass");
}

#[test]
fn a_denial_lists_what_blocks_and_warnings_list_the_rest() {
    let rules = [
        "{name: z, validate: {message: \"it's {{ request.object.a }}\", pattern: {a: 2}}}",
        "{name: b, validate: {message: plain, deny: {}}}",
        "{name: c, validate: {message: \"two\\nlines\", deny: {}}}",
        "{name: told, validate: {failureAction: Audit, deny: {}}}",
    ];
    let request = create("Thing", "{a: 1}");
    let found = results(&[policy_with("{}", &rules)], &request);
    assert_eq!(
        denial(&request, &found).unwrap(),
        "\n\nresource Thing/team/x was blocked due to the following policies \n\np:\n  b: plain\n  c: |-\n    two\n    lines\n  \
         z: 'validation error: it''s 1. rule z failed at path /a/'\n"
    );
    assert_eq!(
        warnings(&found),
        ["policy p.told: validation error: rule told failed"]
    );
    assert_eq!(denial(&request, &found[3..]), None);
}

#[test]
fn existing_violations() {
    let bad_to_worse = update("Thing", "{a: 2}", "{a: 3}");
    for (rule, request, expected) in [
        ("validate: {pattern: {a: 1}}", &bad_to_worse, "skip"),
        ("validate: {pattern: {a: 2}}", &bad_to_worse, "fail"),
        (
            "validate: {pattern: {a: 1}}",
            &update("Thing", "{a: 2}", "{a: 1}"),
            "pass",
        ),
        (
            "validate: {pattern: {a: 1}, allowExistingViolations: false}",
            &bad_to_worse,
            "fail",
        ),
        (
            "validate: {pattern: {a: 1}, failureAction: Audit}",
            &bad_to_worse,
            "fail",
        ),
        (
            "{match: {resources: {kinds: [Thing], operations: [UPDATE]}}, validate: {deny: {}}}",
            &bad_to_worse,
            "fail",
        ),
        (
            "{match: {resources: {kinds: [Thing]}, subjects: [{kind: User, name: ann}]}, validate: {deny: {}}}",
            &bad_to_worse,
            "fail",
        ),
        (
            "{match: {resources: {kinds: [Thing/scale]}}, validate: {deny: {}}}",
            &update("Thing/scale", "{}", "{}"),
            "fail",
        ),
        (
            "{preconditions: [{key: '{{request.operation}}', operator: Equals, value: UPDATE}], validate: {deny: {}}}",
            &bad_to_worse,
            "fail",
        ),
    ] {
        assert_eq!(status(rule, request), expected, "{rule}");
    }
}

#[test]
fn a_new_violation_is_not_excused_by_values_taken_from_the_new_object() {
    let pod = |image| format!("{{spec: {{containers: [{{name: c, image: {image}}}]}}}}");
    let by_image = "validate: {deny: {conditions: [{key: '{{ images.containers.c.tag }}', operator: Equals, value: bad}]}}";
    assert_eq!(
        status(by_image, &update("Pod", &pod("a:good"), &pod("a:bad"))),
        "fail"
    );
    assert_eq!(
        status(by_image, &update("Pod", &pod("a:bad"), &pod("b:bad"))),
        "skip"
    );
    let frozen = "context: [{name: before, variable: {jmesPath: \"request.oldObject.a || 'unset'\"}}]
validate: {deny: {conditions: [{key: '{{ request.object.a }}', operator: NotEquals, value: '{{ before }}'}]}}";
    assert_eq!(
        status(frozen, &update("Thing", "{a: old}", "{a: new}")),
        "fail"
    );
}

#[test]
fn a_rule_that_cannot_run_is_an_error_on_what_it_matches() {
    for (spec, rule, blocks) in [
        (
            "{}",
            "validate: {cel: {expressions: [{expression: 'true &&'}]}}",
            true,
        ),
        ("{}", "validate: {patern: {a: 1}}", true),
        (
            "{failurePolicy: Ignore}",
            "validate: {patern: {a: 1}}",
            false,
        ),
        (
            "{validationFailureAction: Audit}",
            "verifyImages: [{imageReferences: ['*'], key: 'awskms://a'}]",
            false,
        ),
        (
            "{validationFailureAction: Audit}",
            "verifyImages: [{failureAction: Enforce}]",
            true,
        ),
        ("{validationFailureAction: Enforced}", DENY, true),
        (
            "{webhookConfiguration: {matchConditions: [{name: a, expression: 'true &&'}]}}",
            DENY,
            true,
        ),
        (
            "{}",
            "{match: {resources: {kinds: [Thing], nmes: [z]}}, validate: {deny: {}}}",
            true,
        ),
        ("{}", "{match: everything, validate: {deny: {}}}", false),
    ] {
        let found = despite_problems(&policy_with(spec, &[rule]), &create("Thing", "{}"));
        assert_eq!(
            (found[0].status, found[0].blocks),
            (Status::Error, blocks),
            "{spec} {rule}"
        );
        assert!(
            found[0]
                .message
                .starts_with("the rule cannot be run: spec."),
            "{}",
            found[0].message
        );
    }
}

#[test]
fn a_broken_rule_leaves_the_rest_alone() {
    let rules = [
        "{name: a, match: {resources: {kinds: Other}}, validate: {deny: {}}}",
        "{name: b, validate: {deny: {}}}",
    ];
    assert_eq!(
        statuses(&despite_problems(
            &policy_with("{}", &rules),
            &create("Thing", "{}")
        )),
        "fail"
    );
    let images = policy("verifyImages: [{imageReferences: ['*'], key: 'awskms://a'}]");
    assert!(despite_problems(&images, &delete("Pod", "{}")).is_empty());
    let own_deletion = delete("kyverno.io/ClusterPolicy", "{metadata: {name: p}}");
    assert!(!despite_problems(&policy("validate: {dney: {}}"), &own_deletion)[0].blocks);
}

#[test]
fn matching_names_the_rules_that_would_intervene() {
    let rules = [
        "{name: guard, validate: {pattern: {=(a): 1}}}",
        "{name: audit, validate: {failureAction: Audit, deny: {}}}",
        "{name: other, exclude: {resources: {names: ['*']}}, validate: {deny: {}}}",
        "{name: patch, mutate: {patchStrategicMerge: {a: 1}}}",
    ];
    let (set, request) = (set(&[policy_with("{}", &rules)]), create("Thing", "{}"));
    let found = matching(&set.select(request.target()), &request, &World::default());
    assert_eq!(
        found.into_iter().map(|(_, rule)| rule).collect::<Vec<_>>(),
        ["guard", "patch"]
    );
}
