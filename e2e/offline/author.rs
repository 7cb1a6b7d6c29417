//! What helps a policy's author: warnings of typos, the reasons for skips, and brief explanations.

use super::*;

const ON_PODS: &str = "match: {any: [{resources: {kinds: [Pod]}}]}";

#[test]
fn apply_and_test_warn_of_typos_and_keep_their_exit_code() {
    let folder = Folder::new();
    folder.rule("match: {any: [{resources: {kinds: [Pod]}}]}, exclude: {any: [{resources: {kinds: [Deploymnet]}}]}, \
         validate: {pattern: {metadata: {=(lables): {team: x}}}}");
    let tested = folder.test("results: [{policy: p, resource: good, result: pass}]");
    for run in [folder.run("apply policy.yaml -r pods.yaml"), tested] {
        run.is(
            0,
            "policy.yaml:1: no kind `Deploymnet` is known; did you mean `Deployment`?",
        );
        run.is(0, "Pod has no field `metadata.lables`; did you mean `labels`? (ClusterPolicy p, rule r, at spec.rules[0].validate.pattern.metadata.=(lables))");
    }
}

#[test]
fn a_skip_shows_its_reason() {
    let folder = Folder::new();
    let fields = "matchConditions: [{name: never, expression: 'false'}], validations: [{expression: 'false'}]";
    folder.write(
        "policy.yaml",
        cel_policy("ValidatingPolicy", &format!("{CEL_PODS}, {fields}")),
    );
    let tested = folder.test("results: [{policy: p, resource: good, result: skip}]");
    for run in [folder.run("apply policy.yaml -r pods.yaml"), tested] {
        run.is(0, "Pod/default/good  matchConditions not met\n");
    }
}

#[test]
fn an_explanation_leads_with_what_failed_and_folds_the_rest() {
    let folder = Folder::new();
    let policy = |name: &str, rule: &str| {
        json!({"apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": name}, "spec": {"rules": ["RULE"]}})
            .to_string()
            .replace("\"RULE\"", &format!("{{name: r, {rule}}}"))
    };
    let passes = policy(
        "a",
        &format!("{ON_PODS}, validate: {{pattern: {{metadata: {{labels: {{a: b}}}}}}}}"),
    );
    let other = policy(
        "b",
        "match: {any: [{resources: {kinds: [Service]}}]}, validate: {deny: {}}",
    );
    folder.write("policy.yaml", [&*passes, &other, POLICIES].join("\n---\n"));
    folder.write("d.yaml", "{apiVersion: apps/v1, kind: Deployment, metadata: {name: d}, spec: {template: {metadata: {labels: {a: b}}}}}");
    let brief = folder.run("apply policy.yaml -r d.yaml --explain");
    brief.is(1, "rule by rule:\n    shop autogen-need-team (validate): fail, and blocks\n      no  pattern /spec/template/metadata/labels/team");
    brief.is(
        1,
        "    1 rule passed: a autogen-r\n    1 rule did not apply\n    --verbose shows",
    );
    assert!(!brief.out.contains("cronjob"), "{brief:#?}");
    let whole = folder.run("apply policy.yaml -r d.yaml --explain -v");
    whole.is(
        1,
        "shop autogen-cronjob-need-team (validate): does not apply",
    );

    folder.write("policy.yaml", other);
    let lone = folder.run("apply policy.yaml -r d.yaml --explain");
    lone.is(0, "no  match kind: expected [\"Service\"]");
}

#[test]
fn test_explains_the_results_that_do_not_hold() {
    let folder = Folder::new();
    let plain = folder.test("results: [{policy: shop, rule: need-team, resources: [good, bad, front], result: pass, operation: CREATE}]");
    assert!(!plain.out.contains("expected \"?*\""), "{plain:#?}");
    let run = folder.run("test . --explain");
    run.is(
        1,
        "pattern /metadata/labels/team: expected \"?*\", actual null",
    );
    run.is(1, "match kind: expected [\"Pod\"], actual \"v1/Service\"");
    for folded in ["add-tier", "autogen", "(validate): pass"] {
        assert!(!run.out.contains(folded), "{run:#?}");
    }
    folder
        .run("test . --explain -v")
        .is(1, "shop need-team (validate): pass");
    let report = folder.run("test . --explain -o json").json();
    assert_eq!(report["results"][1]["rules"][0]["result"], "fail");
}
