use super::*;

const PRIVILEGED: &str = "{spec: {hostPID: true, containers: [{name: c, image: tool, securityContext: {privileged: true}}]}}";

fn exception(name: &str, spec: &str) -> Value {
    let mut full = parse(
        "{exceptions: [{policyName: p, ruleNames: ['r*']}], match: {any: [{resources: {kinds: [Pod]}}]}}",
    );
    full.as_object_mut()
        .unwrap()
        .extend(parse(spec).as_object().unwrap().clone());
    json!({"apiVersion": "kyverno.io/v2", "kind": "PolicyException", "metadata": {"name": name, "namespace": "ops"}, "spec": full})
}

#[test]
fn messages() {
    let condition = |holds: bool, text| {
        format!("{{key: true, operator: Equals, value: {holds}, message: {text}}}")
    };
    let (yes, no) = (
        condition(true, "'is {{ request.object.a }}'"),
        condition(false, "unmet"),
    );
    for (rule, expected) in [
        (
            "validate: {pattern: {a: 1}}".to_owned(),
            "validation rule 'r' passed.",
        ),
        (
            "validate: {pattern: {a: 2}}".into(),
            "validation error: rule r failed at path /a/",
        ),
        (
            "validate: {message: Two., pattern: {a: 2}}".into(),
            "validation error: Two. rule r failed at path /a/",
        ),
        (
            "validate: {message: '{{ request.nope }}', deny: {}}".into(),
            "{{ request.nope }}",
        ),
        (
            format!("validate: {{message: m, deny: {{conditions: {{any: [{no}, {yes}]}}}}}}"),
            "m; is 1",
        ),
        (
            format!("{{preconditions: [{yes}, {no}], validate: {{deny: {{}}}}}}"),
            "preconditions not met; unmet",
        ),
        (
            "validate: {pattern: {a: '{{ request.nope }}'}}".into(),
            "variable substitution failed: Unknown key \"nope\" in path",
        ),
    ] {
        assert_eq!(message(&rule, &create("Thing", "{a: 1}")), expected);
    }
}

#[test]
fn in_a_deletion_braces_see_the_old_object_and_bare_expressions_do_not() {
    let request = delete("Thing", "{a: kept, list: [{b: 1}]}");
    assert_eq!(
        message(
            "validate: {message: '{{ request.object.a }}', deny: {}}",
            &request
        ),
        "kept"
    );
    assert_eq!(
        status(
            "validate: {foreach: [{list: request.object.list, deny: {}}]}",
            &request
        ),
        ""
    );
    assert_eq!(
        status(
            "validate: {foreach: [{list: request.oldObject.list, pattern: {b: 2}}]}",
            &request
        ),
        "fail"
    );
    let guarded =
        "{preconditions: [{key: 1, operator: Equals, value: 1}], validate: {pattern: {a: other}}}";
    assert_eq!(status(guarded, &request), "");
}

#[test]
fn foreach() {
    let unmet = "[{key: 1, operator: Equals, value: 2}]";
    let broken = "[{key: '{{ element.nope }}', operator: Equals, value: 2}]";
    let request = create(
        "Thing",
        "{top: 1, one: {v: 1}, maps: [{v: 1}, null, {v: 2}], words: [a]}",
    );
    for (entries, expected) in [
        ("{list: request.object.maps, pattern: {v: '<3'}}".to_owned(), "pass"),
        ("{list: request.object.maps, pattern: {v: 1}}".into(), "fail"),
        ("{list: request.object.one, pattern: {v: 1}}".into(), "pass"),
        ("{list: request.object.maps, pattern: {(v): 9}}".into(), ""),
        ("{list: request.object.maps, elementScope: false, pattern: {top: 1}}".into(), "pass"),
        ("{list: request.object.words, anyPattern: [{top: 1}]}".into(), "pass"),
        ("{list: request.object.words, elementScope: true, pattern: {top: 1}}".into(), "error"),
        ("{list: request.object.nope, deny: {}}".into(), ""),
        ("{list: 'length(request.object.top)', deny: {}}".into(), "error"),
        ("{list: 'length(request.object.top)', deny: {}}, {list: request.object.one, pattern: {v: 1}}".into(), "pass"),
        (format!("{{list: request.object.maps, preconditions: {unmet}, deny: {{}}}}"), ""),
        (format!("{{list: request.object.maps, preconditions: {broken}, deny: {{}}}}"), ""),
        (format!("{{list: request.object.maps, deny: {{conditions: {broken}}}}}"), "error"),
    ] {
        assert_eq!(status(&format!("validate: {{foreach: [{entries}]}}"), &request), expected, "{entries}");
    }
}

#[test]
fn nested_foreach_names_each_level() {
    let rule = "validate:
  message: '{{ element0.name }} {{ elementIndex0 }} {{ element1 }} {{ elementIndex }} {{ loud }}'
  foreach:
  - list: request.object.groups
    context: [{name: loud, variable: {jmesPath: to_upper(element.name)}}]
    foreach:
    - list: element.items
      deny: {conditions: [{key: '{{ element }}', operator: Equals, value: bad}]}";
    let request = create(
        "Thing",
        "{groups: [{name: a, items: [ok]}, {name: b, items: [null, ok, bad]}]}",
    );
    assert_eq!(
        message(rule, &request),
        "validation failure: validation failure: b 1 bad 2 B"
    );
}

#[test]
fn a_spent_budget_does_not_hide_an_element() {
    let rule = "validate:
  foreach:
  - list: request.object.items
    preconditions: [{key: '{{ request.object.items }}', operator: AnyIn, value: '{{ request.object.others }}'}]
    deny: {}";
    let object = json!({"items": vec!["a"; 3000], "others": vec!["b"; 3000]});
    assert_eq!(status(rule, &create("Thing", &object.to_string())), "error");
}

#[test]
fn exceptions() {
    let condition = |key| {
        format!("{{conditions: {{all: [{{key: '{key}', operator: AnyIn, value: [blue]}}]}}}}")
    };
    let rule = policy("{context: [{name: colour, variable: {value: blue}}], validate: {deny: {}}}");
    for (spec, expected) in [
        ("{}".to_owned(), "skip"),
        (
            "{exceptions: [{policyName: q, ruleNames: ['*']}]}".into(),
            "fail",
        ),
        (
            "{exceptions: [{policyName: p, ruleNames: [autogen-r]}]}".into(),
            "fail",
        ),
        ("{match: {}}".into(), "fail"),
        (
            "{match: {all: [{resources: {names: [other]}}]}}".into(),
            "fail",
        ),
        (
            "{match: {any: [{resources: {operations: [DELETE]}}]}}".into(),
            "fail",
        ),
        ("{match: {any: [{resources: {operations: [CREATE]}}]}}".into(), "skip"),
        (
            "{background: false, match: {any: [{subjects: [{kind: User, name: ann}]}]}}".into(),
            "skip",
        ),
        (condition("{{ colour }}"), "skip"),
("{background: false, conditions: [{key: view, operator: AnyIn, value: '{{ request.clusterRoles }}'}]}".into(), "skip"),
        (condition("{{ request.nope }}"), "fail"),
        (condition("{{ request.object.star }}"), "fail"),
    ] {
        let found = results(
            &[rule.clone(), exception("e", &spec)],
            &create("Pod", "{star: '*'}"),
        );
        assert_eq!(statuses(&found), expected, "{spec}");
    }
    let own = [
        namespaced(rule, "team"),
        exception("e", "{exceptions: [{policyName: team/p, ruleNames: [r]}]}"),
    ];
    assert_eq!(
        results(&own, &create("Pod", "{}"))[0].exceptions[0].to_string(),
        "ops/e"
    );
}

#[test]
fn an_exception_comes_after_preconditions_and_can_stay_out_of_scans() {
    let failing = policy(
        "{preconditions: [{key: '{{ request.nope }}', operator: Equals, value: 1}], validate: {deny: {}}}",
    );
    let request = create("Pod", "{}");
    assert_eq!(
        statuses(&results(&[failing, exception("e", "{}")], &request)),
        "error"
    );
    let scanned = policy_with(
        "{background: true}",
        &["{match: {resources: {kinds: [Pod]}}, validate: {deny: {}}}"],
    );
    let set = set(&[scanned, exception("e", "{background: false}")]);
    assert_eq!(
        statuses(&validate_in(&World::default(), &set, &request)),
        "skip"
    );
    assert_eq!(
        statuses(&validate(
            &set.select_for_scan(request.target()),
            &request,
            &World::default()
        )),
        "fail"
    );
}

#[test]
fn pod_security_exceptions_lift_only_their_controls() {
    let rule = policy("validate: {podSecurity: {level: baseline, version: latest}}");
    let hosts = exception("hosts", "{podSecurity: [{controlName: Host Namespaces}]}");
    let tools = exception(
        "tools",
        "{podSecurity: [{controlName: Privileged Containers, images: ['to*']}]}",
    );
    let request = create("Pod", PRIVILEGED);
    let partly = &results(&[rule.clone(), hosts.clone()], &request)[0];
    assert!(
        partly.blocks
            && partly.message.contains("privileged")
            && !partly.message.contains("hostPID")
    );
    assert_eq!(
        json!(partly.properties),
        json!({
            "standard": "baseline", "version": "latest", "controls": "privileged",
            "controlsJSON": r#"[{"ID":"privileged","Name":"Privileged Containers","Images":["docker.io/tool:latest"]}]"#,
        })
    );
    let wholly = &results(&[rule, tools, hosts], &request)[0];
    assert_eq!(
        (wholly.status, wholly.properties["exceptions"].as_str()),
        (Status::Skip, "hosts,tools")
    );
}

#[test]
fn report_properties_are_expanded() {
    let rule = policy(
        "{reportProperties: {did: '{{ request.operation }}'}, validate: {pattern: {=(a): 1}}}",
    );
    assert_eq!(
        results(&[rule], &create("Thing", "{}"))[0].properties["did"],
        "CREATE"
    );
}

#[test]
fn generated_rules_guard_the_template_of_built_in_and_further_controllers() {
    let options = Options {
        controllers: vec!["example.com/Fleet=spec.pod".parse().unwrap()],
        ..Options::default()
    };
    let by_image = "foreach: [{list: request.object.spec.containers, deny: {conditions: [{key: '{{ images.containers.c.name }}', operator: Equals, value: '{{ element.image }}'}]}}]";
    for check in [
        "pattern: {spec: {hostPID: false}}",
        "podSecurity: {level: baseline}",
        by_image,
    ] {
        let document = policy(&format!(
            "{{match: {{resources: {{kinds: [Pod]}}}}, validate: {{{check}}}}}"
        ));
        let set = PolicySet::new([policy::compile(&document, &options)]);
        for (address, object, rule) in [
            (
                "apps/Deployment",
                format!("{{spec: {{template: {PRIVILEGED}}}}}"),
                "autogen-r",
            ),
            (
                "batch/CronJob",
                format!("{{spec: {{jobTemplate: {{spec: {{template: {PRIVILEGED}}}}}}}}}"),
                "autogen-cronjob-r",
            ),
            (
                "example.com/Fleet",
                format!("{{spec: {{pod: {PRIVILEGED}}}}}"),
                "autogen-fleet-r",
            ),
        ] {
            let found = validate_in(&World::default(), &set, &create(address, &object));
            assert_eq!(
                (statuses(&found).as_str(), &*found[0].rule),
                ("fail", rule),
                "{check}: {}",
                found[0].message
            );
        }
    }
}

#[test]
fn an_exception_tests_a_namespace_by_its_own_labels() {
    let selecting =
        "{match: {any: [{resources: {namespaceSelector: {matchLabels: {tier: gold}}}}]}}";
    let documents = [policy("validate: {deny: {}}"), exception("e", selecting)];
    for (tier, expected) in [("gold", "skip"), ("tin", "fail")] {
        let request = create(
            "Namespace",
            &format!("metadata: {{labels: {{tier: {tier}}}}}"),
        );
        assert_eq!(statuses(&results(&documents, &request)), expected);
    }
}

#[test]
fn an_exception_ends_with_its_ttl() {
    let an_hour_ago = jiff::Timestamp::now() - jiff::SignedDuration::from_hours(1);
    for (ttl, expected, told) in [
        ("30m", "fail", ""),
        ("1d", "skip", ""),
        ("2001-01-01", "fail", ""),
        ("2999-01-01T000000Z", "skip", ""),
        ("soon", "fail", "`soon` is not a TTL"),
    ] {
        let mut exception = exception("e", "{}");
        exception["metadata"]["labels"] = json!({"cleanup.kyverno.io/ttl": ttl});
        exception["metadata"]["creationTimestamp"] = an_hour_ago.to_string().into();
        let compiled = [exception, policy("validate: {deny: {}}")]
            .map(|it| policy::compile(&it, &Options::default()));
        let findings = [compiled[0].problems(), compiled[0].warnings()].concat();
        assert!(
            findings.len() == usize::from(!told.is_empty())
                && findings.iter().all(|it| it.message.contains(told)),
            "{findings:?}"
        );
        let found = validate_in(
            &World::default(),
            &PolicySet::new(compiled),
            &create("Pod", "{}"),
        );
        assert_eq!(statuses(&found), expected, "{ttl}");
    }
}
