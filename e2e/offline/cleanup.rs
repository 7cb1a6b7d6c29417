//! Cleanup and deleting policies, which delete nothing here.

use super::*;

const HEAD: &str = "metadata: {name: sweep}, spec: {schedule: '@daily'";

#[test]
fn apply_says_what_a_cleanup_policy_would_delete_and_why() {
    let folder = Folder::new();
    let unowned = "{key: \"{{ target.metadata.labels.team || '' }}\", operator: Equals, value: ''}";
    folder.write(
        "policy.yaml",
        format!("{{apiVersion: kyverno.io/v2, kind: ClusterCleanupPolicy, {HEAD}, match: {{any: [{{resources: {{kinds: [Pod]}}}}]}}, conditions: {{all: [{unowned}]}}}}}}"),
    );
    assert_eq!(folder.verdicts(""), "fail pass");
    assert_eq!(
        folder.verdicts("--set request.operation=DELETE"),
        "fail pass"
    );
    let run = folder.run("apply policy.yaml -r pods.yaml --explain");
    run.is(1, "Pod/default/bad would be deleted by sweep");
    run.is(1, "the conditions spare this resource");
    run.is(1, "target.metadata.labels.team");
}

#[test]
fn a_test_expects_pass_for_what_a_deleting_policy_deletes() {
    let folder = Folder::new();
    let rules = "resourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [pods]}]";
    folder.write(
        "policy.yaml",
        format!("{{apiVersion: policies.kyverno.io/v1, kind: DeletingPolicy, {HEAD}, matchConstraints: {{{rules}}}, conditions: [{{name: unowned, expression: '!has(object.metadata.labels)'}}]}}}}"),
    );
    let test = |name: &str, result: &str| {
        let fields = format!("isDeletingPolicy: true, resources: [{name}], result: {result}");
        folder
            .test(&format!("results: [{{policy: sweep, {fields}}}]"))
            .code
    };
    assert_eq!(
        [
            test("bad", "pass"),
            test("good", "fail"),
            test("front", "skip")
        ],
        [0; 3]
    );
    assert_eq!([test("bad", "fail"), test("good", "pass")], [1; 2]);
    folder
        .run("apply policy.yaml -r pods.yaml --explain")
        .is(1, "!has(object.metadata.labels)");
}
