//! CEL: agreement with the API server's own, and the CEL policy kinds through the proxy.

use serde_json::{Value, json};

use crate::support::*;

/// The unit tests hold kubegate to the same table.
const SHARED_CASES: &str = include_str!("../../src/expr/cel/shared_cases.txt");
const NATIVE: &str = "admissionregistration.k8s.io/v1";

/// A CEL policy on `resource` in the lab's namespace, for which `{ns}` stands in `spec`.
fn cel_policy(lab: &Lab, kind: &str, resource: &str, spec: &str) -> Value {
    let (group, resource) = resource.split_once('/').unwrap_or(("", resource));
    let constraints = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": lab.namespace}},
        "resourceRules": [{"apiGroups": [group], "apiVersions": ["v1"], "resources": [resource], "operations": ["CREATE", "UPDATE"]}],
    });
    let spec = with(
        yaml(&spec.replace("{ns}", &lab.namespace)),
        json!({"matchConstraints": constraints}),
    );
    with(
        named("policies.kyverno.io/v1", kind, &lab.namespace),
        json!({"spec": spec}),
    )
}

fn no_pink(lab: &Lab, kind: &str) -> Value {
    let spec = "validations: [{expression: object.data.color != 'pink', message: pink is taken}]";
    cel_policy(lab, kind, "configmaps", spec)
}

fn attempt(client: &Client, color: &str) -> Reply {
    client.post(
        &format!("{CONFIG_MAPS}?dryRun=All"),
        &config_map("c", color),
    )
}

/// Waits for the policy's readiness to be reported, and gives the whole status.
fn status_of(lab: &Lab, policy: &Value) -> Value {
    let status = || lab.direct.get(&path(policy)).ok()["status"].clone();
    eventually("the status is written", || {
        status()["conditionStatus"]["ready"].is_boolean()
    });
    status()
}

#[test]
fn the_api_server_gives_the_answers_of_the_shared_table() {
    // Its own plane, since every policy here would slow the other tests' writes.
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane);
    let lines = SHARED_CASES
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut stored = Vec::new();
    for (number, line) in lines.enumerate() {
        let (expected, source) = (line.split_once(": "))
            .filter(|(prefix, _)| ["error", "invalid"].contains(prefix))
            .unwrap_or(("true", line));
        let name = format!("case-{number}");
        // A second validation that always fails shows that the policy is in force.
        let spec = json!({
            "matchConstraints": {
                "objectSelector": {"matchLabels": {"case": name}},
                "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]}],
            },
            "validations": [{"expression": source, "message": "it is false"}, {"expression": "false", "message": "it is true"}],
        });
        let policy = with(
            named(NATIVE, "ValidatingAdmissionPolicy", &name),
            json!({"spec": spec}),
        );
        let reply = lab.direct.create(&policy);
        assert_eq!(
            reply.code,
            if expected == "invalid" { 422 } else { 201 },
            "{line}: {reply}"
        );
        if reply.succeeded() {
            let spec = json!({"spec": {"policyName": name, "validationActions": ["Deny"]}});
            lab.direct
                .create(&with(
                    named(NATIVE, "ValidatingAdmissionPolicyBinding", &name),
                    spec,
                ))
                .ok();
            stored.push((
                name,
                line,
                if expected == "error" {
                    "resulted in error"
                } else {
                    "it is true"
                },
            ));
        }
    }
    assert!(stored.len() > 100);
    for (name, line, answer) in stored {
        let fields =
            json!({"metadata": {"finalizers": ["x.io/y"]}, "data": {"a": "1", "b": "two"}});
        let sample = labelled(
            with(named("v1", "ConfigMap", "sample"), fields),
            "case",
            &name,
        );
        let write = || {
            lab.direct
                .post(&format!("{CONFIG_MAPS}?dryRun=All"), &sample)
        };
        eventually("the policy is in force", || !write().succeeded());
        let reply = write();
        assert!(reply.failed(422).contains(answer), "{line}: {reply}");
    }
}

#[test]
fn a_validating_policy_applies_to_the_very_next_request_in_every_version() {
    let lab = Lab::new();
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.admin);
    for (version, kind) in [
        ("v1", "ValidatingPolicy"),
        ("v1alpha1", "ValidatingPolicy"),
        ("v1beta1", "NamespacedValidatingPolicy"),
    ] {
        let api_version = format!("policies.kyverno.io/{version}");
        let policy = with(no_pink(&lab, kind), json!({"apiVersion": api_version}));
        client.create(&policy).ok();
        let denial = attempt(&client, "pink").failed(403).to_owned();
        let expected = format!(
            "kubegate denied the request: Policy {} failed: pink is taken",
            lab.namespace
        );
        let (sentence, rest) = denial.split_once("\n\nWhat to change:\n").unwrap();
        assert_eq!(sentence, expected);
        let id = format!("(id {})", denial_id(&denial));
        assert_mentions(rest, &["/data/color/ is \"pink\"", &id]);
        attempt(&client, "blue").ok();
        assert_eq!(status_of(&lab, &policy)["conditionStatus"]["ready"], true);
        client.delete(&path(&policy)).ok();
        attempt(&client, "pink").ok();
    }
}

#[test]
fn an_expression_that_does_not_compile_is_refused_or_fails_closed() {
    let lab = Lab::new().proxy_only();
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.admin);
    let spec = "validations: [{expression: object.data.color.startWith('p')}]";
    let policy = cel_policy(&lab, "ValidatingPolicy", "configmaps", spec);
    let told = [
        "spec.validations[0].expression",
        "line 1, column 19",
        "did you mean 'startsWith'?",
    ];
    assert_mentions(client.create(&policy).failed(403), &told);
    lab.direct.create(&policy).ok();
    let status = status_of(&lab, &policy);
    assert_eq!(status["conditionStatus"]["ready"], false);
    assert_mentions(
        status["conditionStatus"]["message"].as_str().unwrap(),
        &told,
    );
    eventually("it denies what it matches", || {
        !attempt(&client, "blue").succeeded()
    });
    client.delete(&path(&policy)).ok();
}

#[test]
fn a_runaway_is_an_error_under_the_failure_policy() {
    let lab = Lab::new().proxy_only();
    let serve = |failure_policy: &str| {
        let expression = "cel.bind(l, lists.range(1000), l.all(a, l.all(b, l.all(c, true))))";
        let spec = format!(
            "{{failurePolicy: {failure_policy}, validations: [{{expression: '{expression}'}}]}}"
        );
        lab.serve()
            .policy(&cel_policy(&lab, "ValidatingPolicy", "configmaps", &spec))
            .start()
    };
    let reply = attempt(&serve("Fail").client(&lab.plane.tom), "blue");
    assert_mentions(reply.failed(403), &["evaluation steps"]);
    let reply = attempt(&serve("Ignore").client(&lab.plane.tom), "blue");
    assert_mentions(&reply.warnings(), &["evaluation steps"]);
    reply.ok();
}

#[test]
fn an_exception_exempts_what_its_conditions_match() {
    let lab = Lab::new();
    let serve = lab.serve().policy(&no_pink(&lab, "ValidatingPolicy"));
    let proxy = serve.set("--exception-namespace", &lab.namespace).start();
    let spec = json!({"spec": {
        "policyRefs": [{"name": lab.namespace, "kind": "ValidatingPolicy"}],
        "matchConditions": [{"name": "only-c", "expression": "object.metadata.name == 'c'"}],
    }});
    let client = proxy.client(&lab.plane.tom);
    attempt(&client, "pink").failed(403);
    client
        .create(&with(
            named("policies.kyverno.io/v1", "PolicyException", "e"),
            spec,
        ))
        .ok();
    attempt(&client, "pink").ok();
    client.create(&config_map("d", "pink")).failed(403);
}

#[test]
fn a_mutating_policy_reaches_pods_and_their_templates() {
    let lab = Lab::new();
    let spec = r#"
mutations:
  - patchType: ApplyConfiguration
    applyConfiguration:
      expression: "Object{spec: Object.spec{containers: object.spec.containers.map(c, {'name': c.name, 'workingDir': '/' + c.name})}}"
  - patchType: JSONPatch
    jsonPatch:
      expression: "[JSONPatch{op: 'add', path: '/spec/hostname', value: request.userInfo.username}]"
"#;
    let proxy = lab
        .serve()
        .policy(&cel_policy(&lab, "MutatingPolicy", "pods", spec))
        .start();
    let client = proxy.client(&lab.plane.tom);
    let (pod, deployment) = (
        client.create(&pod("p")).ok(),
        client.apply(&deployment("d")).ok(),
    );
    for spec in [&pod["spec"], &deployment["spec"]["template"]["spec"]] {
        assert_eq!(spec["hostname"], lab.plane.tom.name.as_str());
        assert_eq!(spec["containers"][0]["workingDir"], "/app");
        assert_eq!(spec["containers"][0]["image"], "registry.example/app:1");
    }
}

#[test]
fn an_apply_configuration_merges_a_custom_list_by_its_keys() {
    let lab = Lab::new();
    let part =
        "{type: object, required: [id], properties: {id: {type: string}, size: {type: integer}}}";
    let parts = format!(
        "{{type: array, x-kubernetes-list-type: map, x-kubernetes-list-map-keys: [id], items: {part}}}"
    );
    let widget = lab.define_widgets(&yaml(&format!(
        "{{type: object, properties: {{parts: {parts}}}}}"
    )));
    let spec = r#"mutations: [{patchType: ApplyConfiguration, applyConfiguration: {
        expression: "Object{spec: Object.spec{parts: [Object.spec.parts{id: 'b', size: 2}]}}"}}]"#;
    let resource = format!("{}.example/widgets", lab.namespace);
    let proxy = lab
        .serve()
        .policy(&cel_policy(&lab, "MutatingPolicy", &resource, spec))
        .start();
    let sent = with(
        widget,
        json!({"spec": {"parts": [{"id": "a"}, {"id": "b"}]}}),
    );
    let stored = proxy.client(&lab.plane.tom).create(&sent).ok();
    assert_eq!(
        stored["spec"]["parts"],
        json!([{"id": "a"}, {"id": "b", "size": 2}])
    );
}

#[test]
fn expressions_look_up_resources_and_call_only_allowed_services() {
    let lab = Lab::new().proxy_only();
    lab.direct
        .create(&labelled(service("grey"), "bans", "color"))
        .ok();
    lab.direct.create(&service("blue")).ok();
    let stub = Stub::http(|_| Answer::Json(200, json!({"color": "pink"})));
    let spec = format!(
        r#"
validations:
  - expression: "!resource.List('v1', 'services', '{{ns}}', {{'bans': 'color'}}).items.exists(s, s.kind == 'Service' && s.metadata.name == object.data.color)"
    message: listed
  - expression: "http.Get('{}banned').color != object.data.color"
    message: called
"#,
        stub.url()
    );
    let serve = || {
        lab.serve()
            .policy(&cel_policy(&lab, "ValidatingPolicy", "configmaps", &spec))
    };
    let closed = serve().start();
    assert_mentions(
        attempt(&closed.client(&lab.plane.tom), "blue").failed(403),
        &["--allow-service-url"],
    );
    assert!(stub.requests().is_empty());
    let open = serve().set("--allow-service-url", &stub.url()).start();
    let client = open.client(&lab.plane.tom);
    assert_mentions(attempt(&client, "grey").failed(403), &["listed"]);
    assert_mentions(attempt(&client, "pink").failed(403), &["called"]);
    attempt(&client, "blue").ok();
}

#[test]
fn a_cel_rule_takes_params_and_asks_the_authorizer() {
    let lab = Lab::new().with_client_certificates();
    lab.direct.create(&config_map("reserved", "pink")).ok();
    let proxy = lab.enforce(
        "
- name: reserved-color
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  validate:
    cel:
      paramKind: {apiVersion: v1, kind: ConfigMap}
      paramRef: {name: reserved, parameterNotFoundAction: Deny}
      expressions:
        - expression: object.data.color != params.data.color || authorizer.group('').resource('nodes').check('list').allowed()
",
    );
    for developer in lab.developers() {
        attempt(&proxy.client(developer), "pink").denied_by("failed expression");
        attempt(&proxy.client(developer), "blue").ok();
    }
    attempt(&proxy.client(&lab.plane.admin), "pink").ok();
}

#[test]
fn a_broken_match_condition_denies_in_the_servers_words_and_names_its_policy() {
    let lab = Lab::new();
    let conditions =
        json!({"spec": {"matchConditions": [{"name": "broken", "expression": "1 % 0 == 0"}]}});
    let proxy = lab
        .serve()
        .policy(&with(no_pink(&lab, "ValidatingPolicy"), conditions))
        .start();
    let reply = proxy
        .client(&lab.plane.tom)
        .create(&config_map("c", "blue"));
    let opening = "configmaps \"c\" is forbidden: expression '1 % 0 == 0' resulted in error";
    assert!(reply.failed(403).starts_with(opening), "{reply}");
    assert_mentions(&reply.warnings(), &[&format!("policy {}", lab.namespace)]);
    let id = denial_id(&reply.warnings());
    assert!(!reply.failed(403).contains(&id), "{reply}");
    proxy.logged(&[&id, "denied"]);
}
