//! No printout quotes a Secret, a TokenReview or a TokenRequest.

use super::*;

/// Each kind, its API version, and the place of its credential.
const HOLDERS: [(&str, &str, [&str; 2]); 3] = [
    ("Secret", "v1", ["data", "key"]),
    ("TokenReview", "authentication.k8s.io/v1", ["spec", "token"]),
    (
        "TokenRequest",
        "authentication.k8s.io/v1",
        ["status", "token"],
    ),
];
const TOKEN: &str = "aHVudGVy";
const RULES: [&str; 8] = [
    "validate: {message: 'it is {{ HELD.PART.KEY }}', deny: {}}",
    "validate: {assert: {object: {PART: {KEY: other}}}}",
    "validate: {assert: {object: {PART: {'~.(object_from_lists([KEY], [KEY]))': other}}}}",
    "validate: {pattern: {PART: {KEY: other}}}",
    "validate: {pattern: {metadata: {'{{ HELD.PART.KEY }}': x}}}",
    "validate: {deny: {conditions: [{key: '{{ request.object.\"{{ HELD.PART.KEY }}\" }}', operator: Equals, value: x}]}}",
    "mutate: {patchStrategicMerge: {metadata: {labels: {copy: '{{ HELD.PART.KEY }}'}}}}",
    "mutate: {patchStrategicMerge: {PART: {added: YQ==}}}",
];

fn holder(kind: &str, api_version: &str, [part, key]: [&str; 2]) -> Value {
    let metadata = json!({"name": "s", "annotations": {"kapp.k14s.io/original": TOKEN}});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, part: {key: TOKEN}})
}

fn written(rule: &str, held: &str, [part, key]: [&str; 2]) -> String {
    (rule.replace("HELD", held).replace("PART", part)).replace("KEY", key)
}

/// What `apply` prints of `m.yaml`, in each format that is not the manifest itself, and `test`.
fn printed(folder: &Folder, kind: &str, test: &str) -> String {
    let expected = format!("{{policy: p, rule: r, kind: {kind}, resources: [s], result: warn}}");
    let head = "policies: [policy.yaml], resources: [m.yaml]";
    folder.write(
        "kyverno-test.yaml",
        format!("{{{head}, results: [{expected}], {test}}}"),
    );
    let commands = ["-v", "-o json", "-o junit", "--explain"]
        .map(|flags| format!("apply policy.yaml -r m.yaml {flags}"));
    let run = |command: &str| {
        let run = folder.run(command);
        assert!(run.code < 2 && run.out.contains(kind), "{run:#?}");
        run.out + &run.err
    };
    (commands.iter().map(String::as_str).chain(["test ."]))
        .map(run)
        .collect()
}

#[test]
fn a_credential_that_is_judged_is_not_quoted() {
    let open = ("Widget", "example.com/v1", ["spec", "token"]);
    for (kind, api_version, place) in HOLDERS.into_iter().chain([open]) {
        for rule in RULES {
            let folder = Folder::new();
            let rule = written(rule, "request.object", place);
            folder
                .rule(&format!(
                    "match: {{resources: {{kinds: [{kind}]}}}}, {rule}"
                ))
                .write("m.yaml", holder(kind, api_version, place).to_string());
            let printed = printed(&folder, kind, "");
            assert_eq!(printed.contains(TOKEN), kind == open.0, "{rule}: {printed}");
        }
    }
}

#[test]
fn a_credential_that_a_service_returns_is_not_quoted() {
    const URL: &str = "https://vault.example/held";
    let open = ("Widget", "example.com/v1", ["spec", "token"]);
    for (kind, api_version, place) in HOLDERS.into_iter().chain([open]) {
        let folder = Folder::new();
        let context = format!("context: [{{name: found, apiCall: {{service: {{url: '{URL}'}}}}}}]");
        let rule = written(RULES[0], "found", place);
        folder
            .rule(&format!(
                "match: {{resources: {{kinds: [Pod]}}}}, {context}, {rule}"
            ))
            .write("m.yaml", "{apiVersion: v1, kind: Pod, metadata: {name: s}}");
        let body = holder(kind, api_version, place);
        let replies = format!("apiCallResponses: [{{url: '{URL}', response: {{body: {body}}}}}]");
        let printed = printed(&folder, "Pod", &replies);
        assert_eq!(printed.contains(TOKEN), kind == open.0, "{printed}");
    }
}
