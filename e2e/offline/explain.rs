//! `kubegate apply --explain`, and the flags that describe a request.

use super::*;

const POD: &str = "
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop, labels: {app: web}}
spec:
  containers:
  - {name: app, image: 'good.io/app:1'}
  - {name: side, image: 'evil.io/side:latest'}
";
const ON_PODS: &str = "match: {any: [{resources: {kinds: [Pod]}}]}";
const HUNTER2: &str = "aHVudGVyMg==";

impl Folder {
    /// The text output, with each run of spaces as one.
    fn explained(&self, flags: &str) -> Run {
        let mut run = self.run(format!("apply policy.yaml --explain --verbose {flags}").trim_end());
        let line = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ") + "\n";
        run.out = run.out.lines().map(line).collect();
        run
    }

    fn explained_pod(&self, flags: &str) -> Run {
        self.write("pod.yaml", POD)
            .explained(&format!("-r pod.yaml {flags}"))
    }
}

#[test]
fn each_clause_of_match_and_exclude_is_named_with_both_sides() {
    let folder = Folder::new();
    let flags = "--user ada --group devs --role shop:editor --namespace-label stage=test";
    for (filter, line) in [
        (
            "resources: {kinds: [apps/v1/Job]}",
            r#"kind: expected ["apps/v1/Job"], actual "v1/Pod""#,
        ),
        (
            "resources: {kinds: [Pod], operations: [UPDATE]}",
            r#"operation: expected ["UPDATE"], actual "CREATE""#,
        ),
        (
            "resources: {kinds: [Pod], namespaces: ['team-*']}",
            r#"namespace: expected ["team-*"], actual "shop""#,
        ),
        (
            "resources: {kinds: [Pod], names: [db]}",
            r#"name: expected ["db"], actual "web""#,
        ),
        (
            "resources: {kinds: [Pod], annotations: {a: b}}",
            r#"annotations: expected ["a=b"], actual {}"#,
        ),
        (
            "resources: {kinds: [Pod], selector: {matchExpressions: [{key: app, operator: NotIn, values: [web]}]}}",
            r#"selector: expected "app notin (web)", actual {"app":"web"}"#,
        ),
        (
            "resources: {kinds: [Pod], namespaceSelector: {matchLabels: {stage: live}}}",
            r#"namespaceSelector: expected "stage=live", actual {"stage":"test"}"#,
        ),
        (
            "resources: {kinds: [Pod]}, subjects: [{kind: Group, name: ops}]",
            r#"subjects: expected ["group ops"], actual {"groups":["system:authenticated","devs"],"user":"ada"}"#,
        ),
        (
            "resources: {kinds: [Pod]}, roles: ['shop:owner']",
            r#"roles: expected ["shop:owner"], actual ["shop:editor"]"#,
        ),
    ] {
        let rule = format!("match: {{any: [{{{filter}}}]}}, validate: {{deny: {{}}}}");
        let run = folder.rule(&rule).explained_pod(flags);
        run.is(0, "p r (validate): does not apply\n");
        run.is(0, &format!("\nno match {line}\n"));
    }
    let excludes =
        "exclude: {any: [{resources: {names: [db]}}, {subjects: [{kind: User, name: 'a*'}]}]}";
    let run = folder
        .rule(&format!("{ON_PODS}, {excludes}, validate: {{deny: {{}}}}"))
        .explained_pod(flags);
    run.is(0, "no exclude any[0] name: expected [\"db\"], actual \"web\"\nyes exclude any[1] subjects: expected [\"user a*\"]");
}

#[test]
fn conditions_and_variables_come_with_their_values() {
    let context = "context: [{name: app, variable: {jmesPath: request.object.metadata.labels.app}}, {name: spare, variable: {value: 1}}]";
    let conditions =
        r#"preconditions: {all: [{key: "{{ app }}", operator: AnyIn, value: [db, cache]}]}"#;
    let run = Folder::new()
        .rule(&format!(
            "{ON_PODS}, {context}, {conditions}, validate: {{deny: {{}}}}"
        ))
        .explained_pod("");
    run.is(
        0,
        r#"p r (validate): skip
yes match kind: expected ["Pod"], actual "v1/Pod"
variable app: value "web"
no precondition all[0]: {{ app }} AnyIn ["db","cache"]; key "web", value ["db","cache"]
variable spare: not loaded, as nothing asked for it
message: preconditions not met
"#,
    );
}

#[test]
fn a_pattern_gives_its_path_with_the_expected_and_actual_values() {
    let folder = Folder::new();
    for (check, lines) in [
        (
            "pattern: {spec: {containers: [{image: '!*:latest'}]}}",
            r#"no pattern /spec/containers/1/image: expected "!*:latest", actual "evil.io/side:latest""#,
        ),
        (
            "pattern: {metadata: {labels: {team: '*'}}}",
            r#"no pattern /metadata/labels/team: expected "*", actual null"#,
        ),
        (
            "pattern: {metadata: {X(labels): 'null'}}",
            r#"no pattern /metadata/labels: expected "no such key", actual {"app":"web"}"#,
        ),
        (
            "pattern: {spec: {containers: [{(name): side, image: '{{ request.namespace }}/*'}]}}",
            "variable {{ request.namespace }}/*: value \"shop/*\"\nno pattern /spec/containers/1/image: expected \"shop/*\"",
        ),
        (
            "anyPattern: [{metadata: {name: db}}, {spec: {hostPID: true}}]",
            "expected \"db\", actual \"web\"\nno pattern /spec/hostPID: expected true, actual null",
        ),
        (
            "podSecurity: {level: restricted, version: latest}",
            "no podSecurity Privilege Escalation: spec.containers[0].securityContext.allowPrivilegeEscalation",
        ),
    ] {
        let rule = format!("{ON_PODS}, validate: {{{check}}}");
        folder.rule(&rule).explained_pod("").is(1, lines);
    }
}

#[test]
fn a_foreach_shows_each_element_and_an_error_that_it_passes_over() {
    let unless = r#"preconditions: [{key: "{{ element.absent }}", operator: NotEquals, value: x}]"#;
    let deny = r#"deny: {conditions: {any: [{key: "{{ element.image }}", operator: NotEquals, value: "good.io/*"}]}}"#;
    let list = "list: request.object.spec.containers";
    let rule = format!(
        "{ON_PODS}, validate: {{foreach: [{{{list}, {unless}, deny: {{}}}}, {{{list}, {deny}}}]}}"
    );
    let run = Folder::new().rule(&rule).explained_pod("");
    run.is(1, "foreach request.object.spec.containers: 2 elements\nelement 0: value {\"image\":\"good.io/app:1\",");
    run.is(1, "\nerror: Unknown key \"absent\" in path\nelement 1: value {\"image\":\"evil.io/side:latest\",");
    run.is(1, "\nyes deny any[0]: {{ element.image }} NotEquals \"good.io/*\"; key \"evil.io/side:latest\"");
}

#[test]
fn a_large_value_is_cut_and_cannot_steer_the_terminal() {
    let pod = POD.replace("app: web", &format!("app: \"\\e[2J{}\"", "é".repeat(5000)));
    let folder = Folder::new();
    folder
        .rule(&denies("{{ request.object.metadata.labels.app }}"))
        .write("pod.yaml", pod);
    for (format, limit) in [("text", 2000), ("json", 6000)] {
        let run = folder.explained(&format!("-r pod.yaml -o {format}"));
        run.is(0, "ééé");
        assert!(
            run.out.len() < limit && !run.out.contains('\x1b'),
            "{run:?}"
        );
    }
}

#[test]
fn exceptions_say_why_they_apply_or_not() {
    let exception = |name: &str, more: &str| {
        format!(
            "{{apiVersion: kyverno.io/v2, kind: PolicyException, metadata: {{name: {name}, namespace: shop}}, spec: {{exceptions: [{{policyName: p, ruleNames: [r]}}], {more}}}}}\n---\n"
        )
    };
    let condition = r#"conditions: {all: [{key: "{{ request.object.metadata.labels.app }}", operator: Equals, value: web}]}"#;
    let exceptions = exception(
        "a",
        "match: {any: [{resources: {kinds: [Pod], names: [db]}}]}",
    ) + &exception("b", &format!("{ON_PODS}, {condition}"));
    Folder::new()
        .rule(&format!("{ON_PODS}, validate: {{deny: {{}}}}"))
        .write("exceptions.yaml", exceptions)
        .explained_pod("-e exceptions.yaml")
        .is(
            0,
            r#"no exception shop/a
yes match kind: expected ["Pod"], actual "v1/Pod"
no match name: expected ["db"], actual "web"
yes exception shop/b
yes match kind: expected ["Pod"], actual "v1/Pod"
yes condition: {{ request.object.metadata.labels.app }} Equals "web"; key "web", value "web"
message: rule is skipped due to policy exceptions: shop/b
"#,
        );
}

#[test]
fn mutations_and_the_copies_for_controllers_are_explained_in_every_format() {
    let deployment = "{apiVersion: apps/v1, kind: Deployment, metadata: {name: d}, spec: {template: {metadata: {labels: {a: b}}}}}";
    let folder = Folder::new();
    folder.write("d.yaml", deployment);
    let text = folder.explained("-r d.yaml");
    text.is(1, "shop add-tier (mutate): does not apply\nno match kind: expected [\"Pod\"], actual \"apps/v1/Deployment\"");
    text.is(1, "change /spec/template/metadata/labels/tier: to \"web\"");
    text.is(1, "shop autogen-need-team (validate): fail, and blocks");

    let report = folder
        .run("apply policy.yaml -r d.yaml --explain -o json")
        .json();
    let explained = &report["explanations"][0];
    assert_eq!(explained["resource"], "Deployment/default/d");
    let mut rules = explained["rules"].as_array().unwrap().iter();
    let failed = rules.find(|rule| rule["result"] == "fail").unwrap();
    assert_eq!(
        failed["steps"][1],
        json!({
            "step": "pattern", "at": "/spec/template/metadata/labels/team",
            "holds": false, "expected": "?*", "actual": null, "depth": 0,
        })
    );
    let plain = folder.run("apply policy.yaml -r d.yaml -o json").json();
    assert_eq!(plain["results"], report["results"]);
    assert_eq!(plain.get("explanations"), None);

    let junit = folder.explained("-r d.yaml -o junit");
    junit.is(1, "<system-out>Deployment/default/d, rule by rule:&#10;");
    junit.is(1, "labels/team: expected &quot;?*&quot;, actual null");
    let yaml = folder.explained("-r d.yaml -o yaml");
    assert!(yaml.out.is_empty() && yaml.err.contains("labels/team: expected"));
}

#[test]
fn cel_gives_its_conditions_variables_and_the_part_that_failed() {
    let folder = Folder::new();
    let spec = format!(
        r#"{CEL_PODS}, matchConditions: [{{name: shop, expression: "request.namespace == 'shop'"}}],
        variables: [{{name: registry, expression: "'good' + '.io/'"}}],
        validations: [{{expression: "has(object.spec) && object.spec.containers.all(c, c.image.startsWith(variables.registry) || has(c.command))"}}]"#
    );
    folder.write("policy.yaml", cel_policy("ValidatingPolicy", &spec));
    let run = folder.explained_pod("");
    run.is(1, "yes matchCondition shop: request.namespace == 'shop'\nvariable registry: value \"good.io/\"\nno validation: has(");
    run.is(
        1,
        r#"no part: object.spec.containers[1].image.startsWith(variables.registry)
path object.spec.containers[1].image: actual "evil.io/side:latest"
path variables.registry: actual "good.io/"
no part: has(object.spec.containers[1].command)
path object.spec.containers[1].command: absent
"#,
    );
    folder.explained("-r pods.yaml").is(
        0,
        "no matchCondition shop: request.namespace == 'shop'\nno part: request.namespace == \"shop\"\npath request.namespace: actual \"default\"",
    );

    let exception = "{apiVersion: policies.kyverno.io/v1, kind: PolicyException, metadata: {name: e, namespace: shop}, spec: {
        policyRefs: [{kind: ValidatingPolicy, name: p}], matchConditions: [{name: web, expression: \"object.metadata.name == 'web'\"}]}}";
    let run = folder.write("e.yaml", exception).explained_pod("-e e.yaml");
    run.is(0, "p (validate): skip\n");
    run.is(0, "yes exception shop/e\nyes matchCondition web:");

    let mutation = r#"mutations: [{patchType: JSONPatch, jsonPatch: {expression: "[JSONPatch{op: 'replace', path: '/metadata/labels/app', value: 'x'}]"}}]"#;
    let policy = cel_policy("MutatingPolicy", &format!("{CEL_PODS}, {mutation}"));
    let run = folder.write("policy.yaml", policy).explained_pod("");
    run.is(0, "change /metadata/labels/app: from \"web\", to \"x\"");
}

#[test]
fn no_format_shows_the_data_of_a_secret_that_is_judged_or_looked_up() {
    let secret = format!(
        "{{apiVersion: v1, kind: Secret, data: {{key: {HUNTER2}}}, metadata: {{name: s, namespace: shop, labels: {{app: web}},
        annotations: {{kubectl.kubernetes.io/last-applied-configuration: {HUNTER2}}}}}}}"
    );
    let own = (
        "Secret",
        "secret.yaml",
        "request.object",
        "object",
        "{name: unused, variable: {value: 1}}",
    );
    let lookup = "{name: found, apiCall: {urlPath: /api/v1/namespaces/shop/secrets/s}}";
    let looked_up = (
        "Pod",
        "pod.yaml",
        "found",
        "resource.Get('v1', 'secrets', 'shop', 's')",
        lookup,
    );
    let folder = Folder::new();
    folder.write("secret.yaml", secret).write("pod.yaml", POD);
    for (kind, file, jmespath, cel, context) in [own, looked_up] {
        let rules = r#"
apiVersion: kyverno.io/v1
kind: ClusterPolicy
metadata: {name: p}
spec:
  rules:
  - name: quote
    match: &match {any: [{resources: {kinds: [KIND]}}]}
    context: &context [CONTEXT, {name: plain, variable: {jmesPath: base64_decode(SECRET.data.key)}}]
    preconditions:
    - {key: "{{ SECRET.data.key }}", operator: NotEquals, value: ""}
    - {key: "{{ request.object.metadata.labels.app }}", operator: Equals, value: web}
    validate: {message: "it is {{ plain }}", pattern: {metadata: {name: "{{ plain }}"}}}
  - {name: value, match: *match, validate: {pattern: {=(data): {key: other}}}}
  - {name: anchor, match: *match, validate: {pattern: {=(data): {(key): other}}}}
  - {name: path, match: *match, context: *context, validate: {pattern: {metadata: {"{{ plain }}": x}}}}
  - {name: noted, match: {any: [{resources: {kinds: [KIND], annotations: {a: b}}}]}, validate: {deny: {}}}
  - name: loop
    match: *match
    context: *context
    validate:
      foreach:
      - {list: "[SECRET.data]", preconditions: [{key: "{{ divide(element.key, plain) }}", operator: Equals, value: 1}], deny: {}}
      - {list: "[SECRET.data]", pattern: {key: other}}
---
apiVersion: policies.kyverno.io/v1
kind: ValidatingPolicy
metadata: {name: cel}
spec:
  matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], resources: ['*'], operations: [CREATE]}]}
  variables: [{name: data, expression: "CEL.data"}]
  validations: [{expression: "variables.data.all(k, v, v == 'x') || CEL.data.key == 'x'", messageExpression: "string(variables.data.key)"}]
"#;
        let copy = r#"  - {name: copy, match: *match, context: *context, mutate: {foreach: [
      {list: "[`1`]", patchStrategicMerge: {metadata: {labels: {app: "{{ plain }}", "{{ plain }}": x}}}},
      {list: "[request.object.metadata.labels]", patchStrategicMerge: {metadata: {labels: {seen: x}}}}]}}
---"#;
        for rules in [rules.to_owned(), rules.replace("---", copy)] {
            let rules = (rules.replace("KIND", kind).replace("CONTEXT", context))
                .replace("SECRET", jmespath)
                .replace("CEL", cel);
            folder.write("policy.yaml", &rules);
            for format in ["text", "json", "junit"] {
                let run =
                    folder.explained(&format!("-r {file} --context-file secret.yaml -o {format}"));
                run.is(1, "(withheld)");
                let printed = format!("{}{}", run.out, run.err);
                assert!(
                    !printed.contains("hunter2") && !printed.contains(HUNTER2),
                    "{printed}"
                );
                if format == "text" && !rules.contains("name: copy") {
                    run.is(1, "Equals \"web\"; key \"web\", value \"web\"");
                }
            }
        }
    }
}

#[test]
fn flags_give_the_user_and_the_namespaces_labels() {
    let folder = Folder::new();
    let on = |more: &str| {
        format!(
            "match: {{any: [{{resources: {{kinds: [Pod]}}, {more}}}]}}, validate: {{deny: {{}}}}"
        )
    };
    folder.write("ada.yaml", "userInfo: {username: ada, groups: [devs]}");
    for (who, matching, other) in [
        (
            "subjects: [{kind: User, name: bob}]",
            "-u ada.yaml --user bob",
            "--user ada",
        ),
        (
            "subjects: [{kind: Group, name: devs}]",
            "-u ada.yaml --group ops",
            "--user ada --group ops",
        ),
        (
            "subjects: [{kind: Group, name: 'system:serviceaccounts:ci'}]",
            "--user system:serviceaccount:ci:bot",
            "--user bot",
        ),
        (
            "roles: ['shop:editor']",
            "--role shop:editor",
            "--role shop:viewer",
        ),
        (
            "clusterRoles: [admin]",
            "--user ada --cluster-role admin",
            "--user ada",
        ),
    ] {
        folder.rule(&on(who));
        assert_eq!(folder.verdicts(matching), "fail fail", "{who}");
        assert_eq!(folder.verdicts(other), "", "{who}");
    }

    let selector = "namespaceSelector: {matchLabels: {stage: live, a.io/tier: gold}}";
    folder.rule(&format!(
        "match: {{any: [{{resources: {{kinds: [Pod], {selector}}}}}]}}, validate: {{deny: {{}}}}"
    ));
    folder.write(
        "values.yaml",
        "namespaceSelector: [{name: default, labels: {stage: test, a.io/tier: gold}}]",
    );
    for (flags, verdicts) in [
        ("--namespace-label stage=live,a.io/tier=gold", "fail fail"),
        (
            "-f values.yaml --namespace-label default:stage=live --namespace-label stage=x",
            "fail fail",
        ),
        ("-f values.yaml --namespace-label other:stage=live", ""),
    ] {
        assert_eq!(folder.verdicts(flags), verdicts, "{flags}");
    }
    for (flags, code, cause) in [
        ("--namespace-label stage", 2, "expected KEY=VALUE"),
        ("--namespace-label Shop:a=b", 2, "not a namespace's name"),
        ("--role admin", 2, "--cluster-role"),
        ("--cluster --set a=b", 2, "cannot be used with"),
        ("--context prod", 0, "nothing without --cluster"),
    ] {
        folder
            .run(&format!("apply policy.yaml -r pods.yaml {flags}"))
            .is(code, cause);
    }
}

#[test]
fn an_assertion_tree_shows_where_it_failed_and_what_it_found() {
    let folder = Folder::new();
    folder.rule("match: {resources: {kinds: [Pod]}}, validate: {assert: {object: {metadata: {name: good}}}}");
    let run = folder.explained("-r pods.yaml");
    run.is(1, "yes assert\n");
    run.is(
        1,
        r#"no assert object.metadata.name: expected "good", actual "bad""#,
    );
}
