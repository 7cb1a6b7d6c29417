//! Every offender of a failed rule, in one denial.

use super::*;

const THREE: &str = "
metadata: {name: api}
spec:
  template:
    spec:
      initContainers: [{name: init, image: 'a:latest'}]
      containers:
      - {name: good, image: 'b:1', resources: {limits: {memory: 1Gi}}}
      - {name: web, image: 'c:latest', env: [{name: KEY, value: hunter2}]}
      - {name: side, image: 'd:latest', securityContext: {privileged: true}}
";
const FOR_PODS: &str = "match: {any: [{resources: {kinds: [Pod]}}]}";
const EACH: &str = "list: 'request.object.spec.[initContainers, containers][]'";

fn judged(policy: Value, request: &Request) -> Vec<RuleResult> {
    let (set, world) = (set(&[policy]), World::default());
    let selection = set.select(request.target());
    let mut results = validate(&selection, request, &world);
    find_offenders(&selection, request, &world, &mut results, |it| it.blocks);
    results
}

/// Those in the Deployment `THREE`, with the path of its Pod's spec left out.
fn offenders(rule: &str) -> Vec<String> {
    let request = create("apps/Deployment", THREE);
    let results = judged(policy(&format!("{{{FOR_PODS}, {rule}}}")), &request);
    let short = |line: &String| line.replace("/spec/template/spec/", "");
    results[0].offenders.iter().map(short).collect()
}

#[test]
fn three_faulty_containers_are_all_named_however_the_rule_is_written() {
    let image = "{image: '!*:latest'}";
    let deny = |key: &str, rest: &str| {
        format!("foreach: [{{{EACH}, deny: {{conditions: {{any: [{{key: '{key}', {rest}}}]}}}}}}]")
    };
    let cel = "(object.spec.initContainers + object.spec.containers).all(c, !c.image.endsWith(':latest'))";
    for (check, expected) in [
        (
            format!("pattern: {{spec: {{initContainers: [{image}], containers: [{image}]}}}}"),
            r#""!*:latest""#,
        ),
        (
            format!("foreach: [{{{EACH}, pattern: {image}}}]"),
            r#""!*:latest""#,
        ),
        (
            deny(
                "{{ element.image }}",
                "operator: AnyIn, value: ['*:latest']",
            ),
            r#"none of ["*:latest"]"#,
        ),
        (
            format!("cel: {{expressions: [{{expression: \"{cel}\"}}]}}"),
            r#"image.endsWith(":latest") to be false"#,
        ),
    ] {
        let mut found = offenders(&format!("validate: {{{check}}}"));
        found.sort();
        let wanted = [
            r#"container "init": initContainers/0/image/ is "a:latest""#,
            r#"container "side": containers/2/image/ is "d:latest""#,
            r#"container "web": containers/1/image/ is "c:latest""#,
        ];
        assert_eq!(
            found,
            wanted.map(|it| format!("{it}, expected {expected}")),
            "{check}"
        );
    }
}

#[test]
fn each_kind_of_check_says_what_it_expects() {
    let limits = "{spec: {containers: [{resources: {limits: {memory: '?*'}}}]}}";
    let drop = "key: [ALL], operator: AnyNotIn, value: '{{ element.securityContext.capabilities.drop || `[]` }}'";
    let guarded =
        "object.spec.containers.all(c, !has(c.securityContext) || !c.securityContext.privileged)";
    let unguarded = "object.spec.containers.all(c, c.resources.limits.memory != '')";
    for (check, count, last) in [
        (
            format!("anyPattern: [{{spec: {{hostPID: true}}}}, {limits}]"),
            3,
            r#"for anyPattern[1], container "side": containers/2/resources/limits/memory/ is not set, expected "?*" (any value)"#,
        ),
        (
            "pattern: {spec: {containers: [{(image): '*:latest', X(securityContext): 'null'}]}}"
                .into(),
            1,
            r#"container "side": containers/2/securityContext/ is set, expected no such field"#,
        ),
        (
            "podSecurity: {level: baseline}".into(),
            1,
            r#"container "side": containers/2/securityContext/privileged/ is true, expected false, or no such field"#,
        ),
        (
            format!("foreach: [{{{EACH}, deny: {{conditions: {{all: [{{{drop}}}]}}}}}}]"),
            4,
            r#"container "side": containers/2/securityContext/capabilities/drop/ is not set, expected a list with ["ALL"]"#,
        ),
        (
            "foreach: [{list: 'values(images.containers)', pattern: {tag: '1'}}]".into(),
            2,
            r#"container "web": at containers/1/image/, element[2].tag is "latest", expected "1""#,
        ),
        (
            format!(
                "cel: {{expressions: [{{expression: 'false'}}, {{expression: '{guarded}', message: no root}}]}}"
            ),
            2,
            r#"container "side": containers/2/securityContext/privileged/ is true, expected privileged to be false"#,
        ),
        (
            format!("cel: {{expressions: [{{expression: \"{unguarded}\"}}]}}"),
            2,
            r#"container "side": containers/2/resources/limits/memory/ is not set, expected memory != "" to be true"#,
        ),
    ] {
        let found = offenders(&format!("validate: {{{check}}}"));
        assert_eq!(
            (found.len(), found.last().map(String::as_str)),
            (count, Some(last)),
            "{found:#?}"
        );
    }
}

#[test]
fn no_env_value_secret_or_lookup_is_quoted() {
    let deny = |list: &str, key: &str| {
        let condition = format!("{{key: \"{{{{ {key} }}}}\", operator: NotEquals, value: x}}");
        format!(
            "validate: {{foreach: [{{list: \"{list}\", deny: {{conditions: [{condition}]}}}}]}}"
        )
    };
    let (web, env) = (
        "request.object.spec.containers[?env]",
        "request.object.spec.containers[].env[]",
    );
    let with = |entry: &str, rule: String| format!("context: [{{name: it, {entry}}}], {rule}");
    let named = |variable: &str| {
        format!("validate: {{pattern: {{spec: {{hostname: '{{{{ {variable} }}}}'}}}}}}")
    };
    for rule in [
        "validate: {pattern: {spec: {containers: [{=(env): [{value: x}]}]}}}".to_owned(),
        "validate: {cel: {expressions: [{expression: \"object.spec.containers[1].env.all(e, e.value == 'x')\"}]}}".to_owned(),
        deny(env, "element.value"),
        deny(env, "to_upper(element.value)"),
        deny(&format!("{env}.value"), "to_upper(element)"),
        deny(&format!("map(&to_upper(value), {env})"), "element"),
        deny(web, "to_string(element)"),
        with(&format!("variable: {{jmesPath: 'to_upper({env}.value | [0])'}}"), deny(web, "it")),
        with("apiCall: {urlPath: /api/v1/namespaces/team/secrets/s}", named("it.data.key")),
        with("configMap: {name: settings, namespace: team}", named("it.data.registries")),
    ] {
        let found = offenders(&rule).join("\n").to_lowercase();
        assert!(found.contains("expected"), "{rule}");
        assert!(!found.contains("hunter2") && !found.contains("good.io"), "{found}");
    }
    let secret = create("Secret", "{type: Opaque, data: {key: hunter2}}");
    let results = judged(
        policy("validate: {pattern: {type: tls, data: {key: x}}}"),
        &secret,
    );
    assert_eq!(
        results[0].offenders,
        [
            r#"/data/key/ is set (value withheld), expected "x""#,
            r#"/type/ is "Opaque", expected "tls""#
        ]
    );
}

#[test]
fn a_denial_starts_with_all_of_kyvernos_words_and_is_bounded() {
    let container = |n| json!({"name": format!("c{n}"), "image": "x\n".repeat(500)});
    let pod = json!({"spec": {"containers": Value::from_iter((0..300).map(container))}});
    let request = create("Pod", &pod.to_string());
    let policy = policy("validate: {pattern: {spec: {containers: [{image: y}]}}}");
    let plain = denial(&request, &results(std::slice::from_ref(&policy), &request)).unwrap();
    let full = denial(&request, &judged(policy, &request)).unwrap();
    let added = full.strip_prefix(&plain).unwrap();
    assert!(
        added.starts_with("\nWhat to change:\np/r:\n  - container \"c0\": "),
        "{added}"
    );
    assert!(added.ends_with("  - and 280 more\n"), "{added}");
    assert!(added.lines().count() == 24 && added.len() < 8000, "{added}");
}
