use super::*;

fn policy(document: &Value, options: &Options) -> Arc<Policy> {
    match compile(document, options) {
        Compiled::Policy(policy) => policy,
        Compiled::Exception(_) => panic!("not a policy"),
    }
}

fn copies(rule: &str) -> Value {
    policy(&document("{}", rule), &Options::default()).status()["autogen"]["rules"].take()
}

/// Each generated rule as `name: kinds`.
fn targets(annotation: Option<&str>, further: &[&str]) -> Vec<String> {
    let mut document = document("{}", "{}");
    document["metadata"]["annotations"] =
        json!({"pod-policies.kyverno.io/autogen-controllers": annotation});
    let controllers = further.iter().map(|text| text.parse().unwrap()).collect();
    let status = policy(
        &document,
        &Options {
            controllers,
            ..Options::default()
        },
    )
    .status();
    let describe = |rule: &Value| {
        format!(
            "{}: {}",
            rule["name"], rule["match"]["any"][0]["resources"]["kinds"]
        )
        .replace('"', "")
    };
    status["autogen"]["rules"]
        .as_array()
        .into_iter()
        .flatten()
        .map(describe)
        .collect()
}

#[test]
fn the_annotation_and_the_operator_choose_the_controllers() {
    let cron = "autogen-cronjob-r: [batch/v1/CronJob]";
    let usual = "apps/v1/DaemonSet,apps/v1/Deployment,batch/v1/Job,apps/v1/ReplicaSet,v1/ReplicationController,apps/v1/StatefulSet";
    let further = [
        "argoproj.io/Rollout=spec.template",
        "example.com/Fleet=spec.pod",
    ];
    assert_eq!(targets(None, &[]), [&format!("autogen-r: [{usual}]"), cron]);
    assert_eq!(targets(Some("all"), &[]), targets(None, &[]));
    assert!(targets(Some("none"), &further).is_empty());
    assert_eq!(
        targets(Some("CronJob,Job,CloneSet"), &further),
        ["autogen-r: [batch/v1/Job]", cron]
    );
    assert_eq!(targets(Some("CloneSet"), &[]), ["autogen-r: [CloneSet]"]);
    assert_eq!(
        targets(None, &further),
        [
            &format!("autogen-r: [{usual},argoproj.io/*/Rollout]"),
            cron,
            "autogen-fleet-r: [example.com/*/Fleet]"
        ]
    );
    assert!(
        "Rollout"
            .parse::<AutogenController>()
            .unwrap_err()
            .contains("GROUP/KIND=PATH")
    );
}

#[test]
fn rules_that_are_not_copied() {
    for rule in [
        "match: {resources: {kinds: [Pod, Deployment]}}",
        "match: {resources: {kinds: ['*']}}",
        "match: {resources: {kinds: [v1/Pod]}}",
        "match: {resources: {kinds: [Pod], names: [a]}}",
        "exclude: {any: [{resources: {selector: {matchLabels: {a: b}}}}]}",
        "exclude: {resources: {kinds: [Job]}}",
        "name: autogen-r",
    ] {
        assert_eq!(copies(rule), Value::Null, "{rule}");
    }
}

#[test]
fn expressions_and_patterns_move_but_literals_do_not() {
    let rule = r#"
context: [{name: v, variable: {jmesPath: "request.object.spec.a[?b=='{{ request.object.spec.c }}']"}}]
validate:
  message: request.object.spec is {{ request.oldObject.metadata.name }} in {{ request.namespace }}
  anyPattern: [{spec: {a: "{{ request.object.spec.b || 'request.object.spec' }}"}}]"#;
    let copy = &copies(rule)[0];
    assert_eq!(
        copy["context"][0]["variable"]["jmesPath"],
        "request.object.spec.template.spec.a[?b=='{{ request.object.spec.template.spec.c }}']"
    );
    assert_eq!(
        copy["validate"],
        json!({
            "message": "request.object.spec is {{ request.oldObject.spec.template.metadata.name }} in {{ request.namespace }}",
            "anyPattern": [{"spec": {"template": {"spec": {"a": "{{ request.object.spec.template.spec.b || 'request.object.spec' }}"}}}}],
        })
    );
    assert_eq!(
        copies("validate: {foreach: [{list: request.object.spec.containers, pattern: {a: b}}]}")[1]
            ["validate"]["foreach"],
        json!([{"list": "request.object.spec.jobTemplate.spec.template.spec.containers", "pattern": {"a": "b"}}])
    );
}

#[test]
fn a_json_patch_is_copied_unless_it_changes_the_length_of_a_list() {
    for (op, path, is_copied) in [
        ("add", "/spec/containers/{{elementIndex}}/tty", true),
        ("replace", "/spec/containers/{{elementIndex}}", true),
        ("add", "/metadata/labels/{{element}}", true),
        ("add", "/spec/tolerations/-", false),
        ("add", "/spec/volumes/0", false),
        ("remove", "/spec/volumes/{{elementIndex}}", false),
        ("add", "/status/phase", false),
        ("add", "{{element}}", false),
    ] {
        let patch = format!("- op: {op}\n  path: {path}\n  value: 1");
        let rule = json!({"mutate": {"foreach": [{"list": "request.object.spec.containers", "patchesJson6902": patch}]}});
        let policy = policy(&document("{}", &rule.to_string()), &Options::default());
        let copy =
            &policy.status()["autogen"]["rules"][0]["mutate"]["foreach"][0]["patchesJson6902"];
        if is_copied {
            assert!(
                copy.as_str()
                    .unwrap()
                    .contains(&format!("\"/spec/template{path}\"")),
                "{copy}"
            );
        } else {
            assert!(
                copy.is_null() && policy.warnings[0].message.contains("applied to Pods only"),
                "{path}"
            );
        }
        assert_eq!(policy.problems, []);
    }
}

#[test]
fn status_counts_written_rules_and_copies_have_short_names() {
    let policy = policy(
        &document("{}", &format!("name: {}", "é".repeat(31))),
        &Options::default(),
    );
    assert_eq!(
        policy.status()["rulecount"],
        json!({"validate": 1, "mutate": 0, "generate": 0, "verifyimages": 0})
    );
    assert_eq!(
        policy
            .rules()
            .iter()
            .map(|rule| rule.name.len())
            .collect::<Vec<_>>(),
        [62, 62, 62]
    );
}
