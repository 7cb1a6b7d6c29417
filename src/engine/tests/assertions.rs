//! `validate.assert`.

use super::*;

const POD: &str =
    "{spec: {serviceAccountName: default, containers: [{image: 'a:1'}, {image: 'b:latest'}]}}";
const NO_LATEST: &str =
    "{object: {spec: {~.containers: {\"(ends_with(image, ':latest'))\": false}}}}";

fn asserting(tree: &str) -> String {
    format!("validate: {{assert: {tree}}}")
}

#[test]
fn a_tree_that_does_not_hold_blocks_and_names_the_place() {
    let rule = format!("validate: {{message: 'pin {{{{ request.name }}}}', assert: {NO_LATEST}}}");
    let found = &results(&[policy(&rule)], &create("Pod", POD))[0];
    assert_eq!(
        (found.status, found.blocks, &*found.message),
        (
            Status::Fail,
            true,
            "validation error: pin x. rule r failed at path object.spec.containers[1].(ends_with(image, ':latest')): expected false"
        )
    );
    assert_eq!(
        status(&rule, &create("Pod", &POD.replace("latest", "2"))),
        "pass"
    );
    let broken = asserting("{object: {(length(absent)): 0}}");
    assert_eq!(status(&broken, &create("Pod", POD)), "error");
}

#[test]
fn a_context_entry_is_a_binding_that_is_loaded_when_it_is_read() {
    let rule = |name: &str| {
        format!(
            "{{context: [{{name: cm, configMap: {{name: {name}, namespace: team}}}}, {{name: unused, apiCall: {{urlPath: /nowhere}}}}],
              validate: {{assert: {{object: {{team: ($cm.data.team)}}}}}}}}"
        )
    };
    assert_eq!(
        status(&rule("settings"), &create("Pod", "{team: 'a-*'}")),
        "pass"
    );
    assert_eq!(
        message(&rule("settings"), &create("Pod", "{team: a-1}")),
        "validation error: rule r failed at path object.team: expected ($cm.data.team)"
    );
    assert_eq!(
        status(&rule("absent"), &create("Pod", "{team: null}")),
        "error"
    );
}

#[test]
fn an_update_sees_both_objects_and_a_deletion_only_what_is_not_about_the_new_one() {
    let frozen = "{match: {resources: {kinds: [Pod], operations: [UPDATE]}},
        validate: {assert: {(object.a == oldObject.a): true}}}";
    assert_eq!(status(frozen, &update("Pod", "{a: 1}", "{a: 1}")), "pass");
    assert_eq!(status(frozen, &update("Pod", "{a: 1}", "{a: 2}")), "fail");
    let one = asserting("{object: {a: 1}}");
    assert_eq!(status(&one, &update("Pod", "{a: 1}", "{a: 2}")), "fail");
    assert_eq!(status(&one, &update("Pod", "{a: 3}", "{a: 2}")), "skip");
    for (tree, expected) in [
        ("{object: {a: 1}, (object.a): 1}", ""),
        ("{object: {a: 1}, oldObject: {a: 1}}", "pass"),
        ("{object: {a: 1}, oldObject: {a: 2}}", "fail"),
        ("{(operation != 'DELETE' || object.a): true}", "fail"),
    ] {
        assert_eq!(
            status(&asserting(tree), &delete("Pod", "{a: 1}")),
            expected,
            "{tree}"
        );
    }
}

#[test]
fn a_tree_for_pods_judges_the_template_of_a_controller() {
    for tree in [
        NO_LATEST,
        "{object->object: {\"($object.spec.containers[-1].image)\": 'b:2'}}",
        "{\"~.(object.spec.containers[1:])\": {image: 'b:2'}}",
        "{\"(object.spec.containers[1].image == 'b:2' && !oldObject)\": true}",
    ] {
        let rule = format!(
            "{{match: {{resources: {{kinds: [Pod]}}}}, {}}}",
            asserting(tree)
        );
        for (address, holder) in [
            ("Pod", "POD"),
            ("apps/Deployment", "{spec: {template: POD}}"),
            (
                "batch/CronJob",
                "{spec: {jobTemplate: {spec: {template: POD}}}}",
            ),
        ] {
            for (tag, expected) in [("latest", "fail"), ("2", "pass")] {
                let object = holder.replace("POD", &POD.replace("latest", tag));
                assert_eq!(
                    status(&rule, &create(address, &object)),
                    expected,
                    "{tree} on {object}"
                );
            }
        }
    }
}

#[test]
fn a_tree_that_cannot_be_run_is_refused_and_denies_what_it_matches() {
    for (tree, cause) in [
        ("{spec: {a: 1}}", "cannot run an assertion on `spec`"),
        ("{(admissionInfo.roles): []}", "on `admissionInfo`"),
        ("{(@): {}}", "on `@`"),
        ("{object: {a: '{{ request.name }}'}}", "is not expanded"),
        ("{object: {'{{ request.name }}': a}}", "is not expanded"),
        ("{object: {a: ($payload)}}", "nothing binds `$payload`"),
        ("{object: {(a + a): 2}}", "invalid expression"),
        ("[{object: {}}]", "expected a map"),
    ] {
        let compiled = policy::compile(&policy(&asserting(tree)), &Options::default());
        assert!(
            matches!(compiled.problems(), [only] if only.message.contains(cause)
                && only.field.starts_with("spec.rules[0].validate.assert")),
            "{tree}: {:?}",
            compiled.problems()
        );
        let set = PolicySet::new([compiled]);
        let found = &validate_in(&World::default(), &set, &create("Pod", "{a: 1}"))[0];
        assert_eq!(
            (found.status, found.blocks),
            (Status::Error, true),
            "{tree}"
        );
    }
}
