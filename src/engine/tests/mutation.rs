use super::*;

fn run(documents: &[Value], mut request: Request) -> (Value, Vec<RuleResult>) {
    let set = set(documents);
    let selection = set.select(request.target());
    let results = mutate(&selection, &mut request, &World::default());
    (request.into_object(), results)
}

/// The object after one rule, or the status if that is not a pass.
fn after(mutation: &str, object: &str) -> Value {
    let (object, results) = run(
        &[policy(&format!("mutate: {mutation}"))],
        create("Pod", object),
    );
    match results[0].status {
        Status::Pass => object,
        other => other.as_str().into(),
    }
}

fn json_patch(text: &str) -> String {
    json!({"foreach": [{"list": "request.object.keys || ['k']", "patchesJson6902": text}]})
        .to_string()
}

#[test]
fn a_patch_that_fails_quotes_no_secret() {
    let message = |path: &str, query: &str| {
        let rule = format!(
            "context: [{{name: found, apiCall: {{urlPath: /api/v1/namespaces/team/{path}, jmesPath: '{query}'}}}}]
mutate: {{patchesJson6902: '[{{\"op\": \"move\", \"from\": \"/{{{{ found }}}}\", \"path\": \"/z\"}}]'}}"
        );
        let (_, results) = run(&[policy(&rule)], create("Pod", "{b: 1}"));
        results[0].message.to_string()
    };
    assert!(message("pods", "items[0].name").contains("/a"));
    assert_eq!(
        message("secrets/s", "data.key"),
        format!(
            "failed to apply the patch: {}",
            crate::k8s::credential::WITHHELD
        )
    );
}

#[test]
fn merge_patches_fill_variables_in_values_and_keys() {
    for (patch, object, expected) in [
        (
            "{b: '{{ request.object.a }}'}",
            "{a: [1]}",
            "{a: [1], b: [1]}",
        ),
        (
            "{b: 'is {{ request.object.a }}'}",
            "{a: [1]}",
            "{a: [1], b: 'is [1]'}",
        ),
        ("{'+({{ request.object.a }})': 1}", "{a: b}", "{a: b, b: 1}"),
        ("{'{{ request.object.a }}': 1}", "{a: 5}", "error"),
        (
            "{m: {a.b/c: \"{{ to_upper('{{ @ }}') }}\"}}",
            "{m: {a.b/c: low}}",
            "{m: {a.b/c: LOW}}",
        ),
        ("{a: '\\$(HOME) \\{{ x }}'}", "{}", "{a: '$(HOME) {{ x }}'}"),
        ("{a: null}", "{a: 1, b: 2}", "{b: 2}"),
        ("{(a): 'x*', b: 1}", "{a: xz}", "{a: xz, b: 1}"),
        ("{(a): 'x*', b: 1}", "{a: z}", "skip"),
        ("{a: 1}", "{a: 1}", "skip"),
    ] {
        assert_eq!(
            after(&format!("{{patchStrategicMerge: {patch}}}"), object),
            parse(expected),
            "{patch}"
        );
    }
}

#[test]
fn request_text_stays_data_in_a_merge_patch() {
    let copy = "{patchStrategicMerge: {b: '{{ request.object.a }}'}}";
    assert_eq!(
        after(copy, "{a: {k: '{{ request.name }} $(x)'}}")["b"],
        json!({"k": "{{ request.name }} $(x)"})
    );
    for object in ["{a: {$patch: delete}, b: {k: 1}}", "{a: [{(k): 1}]}"] {
        assert_eq!(after(copy, object), "error");
    }
    for key in ["(b)", "$patch"] {
        assert_eq!(
            after(
                "{patchStrategicMerge: {'{{ request.object.a }}': delete}}",
                &format!("{{a: {key}}}")
            ),
            "error"
        );
    }
}

#[test]
fn a_json_patch_value_has_the_type_that_its_quoting_implies() {
    for (written, sent, expected) in [
        ("{{ request.object.v }}", "{k: [1]}", "{k: [1]}"),
        ("{{ request.object.v }}", "3", "3"),
        ("{{ request.object.v }}", "'3'", "3"),
        ("{{ request.object.v }}", "'[3]'", "'[3]'"),
        ("{{ request.object.v }} # note", "true", "true"),
        ("\"{{ request.object.v }}\"", "3", "'3'"),
        ("\"{{ request.object.v }}\"", "[3]", "[3]"),
        ("'{{ request.object.v }}'", "[3]", "'[3]'"),
        ("{{ request.object.v }}Mi", "3", "3Mi"),
        (
            "{ {{ request.object.v }}: [{{ request.name }}, \"{{ \"request\".name }}\"] }",
            "k",
            "{k: [x, x]}",
        ),
        (
            "{{ request.object.v }}",
            r#""a\n- {op: remove, path: /v}""#,
            r#""a\n- {op: remove, path: /v}""#,
        ),
        ("\"{{ request.object.v }}\"", r#"'a", "b'"#, r#"'a", "b'"#),
    ] {
        let patch = json_patch(&format!("- op: add\n  path: /out\n  value: {written}"));
        assert_eq!(
            after(&patch, &format!("{{v: {sent}}}")),
            json!({"v": parse(sent), "out": parse(expected)}),
            "{written}"
        );
    }
    let as_json = json_patch(r#"[{"op":"add","path":"/out","value":{{ request.object.v }}}]"#);
    assert_eq!(after(&as_json, "{v: {k: 1}}")["out"], json!({"k": 1}));
}

#[test]
fn a_slash_from_the_request_stays_inside_its_path_segment() {
    for (path, expected) in [
        ("/m/{{ element }}", "{a/b: 1}"),
        ("/m/{{ replace_all(element, '/', '~1') }}", "{a/b: 1}"),
        ("/m/{{ 'a/b' }}", "{a: {b: 1}}"),
        ("{{ join('/', ['', 'm', element]) }}", "{a: {b: 1}}"),
    ] {
        let patch = json_patch(&format!("- op: add\n  value: 1\n  path: {path}"));
        assert_eq!(
            after(&patch, "{keys: [a/b]}")["m"],
            parse(expected),
            "{path}"
        );
    }
}

#[test]
fn a_json_patch_can_be_computed_whole() {
    for ending in ["", " | to_string(@)"] {
        let patch = json_patch(&format!(
            "{{{{ [{{op: 'add', path: '/out', value: element}}]{ending} }}}}"
        ));
        assert_eq!(after(&patch, "{}"), json!({"out": "k"}));
    }
    assert_eq!(
        after(&json_patch("[{op: replace, path: '', value: 1}]"), "{}"),
        "error"
    );
}

#[test]
fn foreach_order_and_refreshing() {
    let append = "patchesJson6902: '[{op: add, path: /out/-, value: \"{{elementIndex}}/{{length(request.object.out)}}\"}]'";
    for (entries, expected) in [
        (
            format!("{{list: request.object.l, {append}}}"),
            "[0/0, 2/0]",
        ),
        (
            format!("{{list: request.object.l, order: Descending, {append}}}"),
            "[2/0, 0/0]",
        ),
        (
            format!("{{list: request.object.l, {append}}}, {{list: request.object.out, {append}}}"),
            "[0/0, 2/0, 0/2, 1/2]",
        ),
        (
            format!("{{list: \"['once']\", foreach: [{{list: request.object.l, {append}}}]}}"),
            "[0/0, 2/0]",
        ),
        (
            "{list: request.object.l, patchStrategicMerge: {out: '{{ element }}'}}".to_owned(),
            "a",
        ),
    ] {
        let object = if expected == "a" {
            "{l: [a, null, b]}"
        } else {
            "{l: [a, null, b], out: []}"
        };
        assert_eq!(
            after(&format!("{{foreach: [{entries}]}}"), object)["out"],
            parse(expected),
            "{entries}"
        );
    }
    assert_eq!(
        after(
            "{foreach: [{list: request.object.nope, patchStrategicMerge: {a: 1}}]}",
            "{}"
        ),
        "error"
    );
    assert_eq!(
        after(
            "{foreach: [{list: request.object.l, patchStrategicMerge: {a: 1}}]}",
            "{l: []}"
        ),
        "skip"
    );
}

#[test]
fn rules_and_policies_see_what_came_before() {
    let adding = |text: &str| {
        format!("mutate: {{patchStrategicMerge: {{log: '{{{{ request.object.log }}}}{text}'}}}}")
    };
    let mut second = policy(&adding("2"));
    second["metadata"]["name"] = "q".into();
    let first = policy_with(
        "{emitWarning: true}",
        &[&adding("0"), &format!("name: s\n{}", adding("1"))],
    );
    let (object, results) = run(
        &[namespaced(policy(&adding("3")), "team"), second, first],
        create("Pod", "{log: x, metadata: {name: n1}}"),
    );
    assert_eq!(object["log"], "x0123");
    assert_eq!(
        warnings(&results),
        ["r", "s"].map(|rule| format!("policy p.{rule}: mutated Pod/n1 in namespace team"))
    );

    let only_one = policy_with(
        "{applyRules: One}",
        &[&adding("0"), &format!("name: s\n{}", adding("1"))],
    );
    assert_eq!(run(&[only_one], create("Pod", "{log: x}")).0["log"], "x0");
}

#[test]
fn an_error_blocks_or_else_undoes_its_policy() {
    let rules = [
        "mutate: {patchStrategicMerge: {a: 1}}",
        "{name: s, mutate: {patchStrategicMerge: {b: '{{ request.nope }}'}}}",
    ];
    let (_, results) = run(
        &[policy_with("{validationFailureAction: Audit}", &rules)],
        create("Pod", "{}"),
    );
    assert_eq!(
        denial(&create("Pod", "{}"), &results).unwrap(),
        "mutation policy p error: failed to apply policy p rules [s: variable substitution failed: Unknown key \"nope\" in path]"
    );
    let (object, results) = run(
        &[policy_with("{failurePolicy: Ignore}", &rules)],
        create("Pod", "{}"),
    );
    assert_eq!(
        (object, statuses(&results), warnings(&results).len()),
        (json!({}), "skip error".to_owned(), 1)
    );
}

#[test]
fn a_rule_without_foreach_is_expanded_whole() {
    let rule = "preconditions: {any: [{key: 1, operator: Equals, value: 1}, {key: '{{ request.nope }}', operator: Equals, value: 1}]}
mutate: {patchStrategicMerge: {a: 1}}";
    assert_eq!(
        statuses(&run(&[policy(rule)], create("Pod", "{}")).1),
        "error"
    );
}

#[test]
fn json_patches_reach_the_template_of_a_controller() {
    let rule = r#"
match: {all: [{resources: {kinds: [Pod]}}]}
mutate:
  foreach:
  - list: request.object.spec.containers
    preconditions: [{key: '{{images.containers."{{element.name}}".path}}', operator: AnyNotIn, value: [exempt]}]
    patchesJson6902: |-
      - path: /spec/containers/{{elementIndex}}/securityContext
        op: add
        value: {runAsUser: {{ request.object.spec.uid }}, note: "{{ request.object.spec.uid }}", text: '{{ [elementIndex] }}'}"#;
    let pod = "{spec: {uid: 7, containers: [{name: a, image: exempt}, {name: b, image: app}]}}";
    for (address, object, pointer) in [
        ("Pod", pod.to_owned(), ""),
        (
            "apps/Deployment",
            format!("{{spec: {{template: {pod}}}}}"),
            "/spec/template",
        ),
        (
            "batch/CronJob",
            format!("{{spec: {{jobTemplate: {{spec: {{template: {pod}}}}}}}}}"),
            "/spec/jobTemplate/spec/template",
        ),
    ] {
        let (object, _) = run(&[policy(rule)], create(address, &object));
        let containers = &object.pointer(pointer).unwrap()["spec"]["containers"];
        assert_eq!(containers[0].get("securityContext"), None);
        assert_eq!(
            containers[1]["securityContext"],
            json!({"runAsUser": 7, "note": "7", "text": "[1]"}),
            "{address}"
        );
    }
}

#[test]
fn a_json_patch_that_does_not_suit_a_template_is_left_to_its_pods() {
    let pod = "{metadata: {labels: {a: b}}, spec: {image: app}}";
    let named =
        "{metadata: {name: web, labels: {a: b}}, spec: {image: app, serviceAccountName: default}}";
    let deployment = format!("{{metadata: {{name: web}}, spec: {{template: {pod}}}}}");
    let rule = |mutation: Value| {
        json!({"name": "j", "match": {"resources": {"kinds": ["Pod"]}}, "mutate": mutation})
            .to_string()
    };
    for patch in [
        "[{op: move, from: /metadata/labels/a, path: /metadata/labels/c}]",
        "[{op: test, path: /spec/image, value: app}, {op: replace, path: /spec/image, value: new}]",
        "[{op: replace, path: /spec/image, value: 'mirror/{{ request.object.spec.image }}'}]",
        "[{op: replace, path: /spec/serviceAccountName, value: own}]",
        "[{op: add, path: /metadata/labels/pod, value: '{{ request.object.metadata.name }}'}]",
    ] {
        let documents = [policy(&rule(json!({"patchesJson6902": patch})))];
        let (object, results) = run(&documents, create("apps/Deployment", &deployment));
        assert_eq!(object, parse(&deployment), "{patch}");
        assert_eq!(statuses(&results), "skip", "{patch}");
        assert!(!results[0].blocks && results[0].message.contains("Pods only"));
        assert_eq!(statuses(&run(&documents, create("Pod", named)).1), "pass");
    }
    let merge = "match: {resources: {kinds: [Pod]}}
mutate: {patchStrategicMerge: {spec: {hostname: '{{ request.object.metadata.name }}'}}}";
    let patch = rule(json!({"patchesJson6902": "[{op: add, path: /spec/a, value: 1}]"}));
    for (rules, expected) in [(&[merge][..], "error"), (&[merge, &patch], "skip pass")] {
        let request = create("apps/Deployment", &deployment);
        assert_eq!(
            statuses(&run(&[policy_with("{}", rules)], request).1),
            expected
        );
    }
}

#[test]
fn a_node_affinity_term_is_made_where_there_is_none_and_extended_where_there_is_one() {
    const TERMS: &str = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
    let patch = json_patch(&format!(
        "- {{op: add, path: {TERMS}/-1/matchExpressions/-1, value: {{key: '{{{{ element }}}}'}}}}"
    ));
    assert_eq!(
        after(&patch, "{keys: [zone, arch], spec: {}}").pointer(TERMS),
        Some(&parse("[{matchExpressions: [{key: zone}, {key: arch}]}]"))
    );
}

#[test]
fn a_patch_that_makes_a_list_reaches_a_template_unless_it_would_grow_it_again() {
    let patched = |path: &str| {
        let rule = format!(
            "{{match: {{all: [{{resources: {{kinds: [Pod]}}}}]}},
              mutate: {{patchesJson6902: '[{{op: add, path: {path}, value: a}}]'}}}}"
        );
        let deployment = create("apps/Deployment", "{spec: {template: {spec: {}}}}");
        let (object, results) = run(&[policy(&rule)], deployment);
        (
            object["spec"]["template"]["spec"].clone(),
            statuses(&results),
        )
    };
    assert_eq!(
        patched("/spec/tolerations/-1/key"),
        (parse("{tolerations: [{key: a}]}"), "pass".to_owned())
    );
    // No copy is generated, so there is no result.
    assert_eq!(
        patched("/spec/tolerations/-/key"),
        (json!({}), String::new())
    );
}
