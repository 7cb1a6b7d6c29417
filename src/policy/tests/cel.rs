use super::*;

const PODS: &str = "{resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods]}]}";

fn compiled(kind: &str, spec: &str) -> Compiled {
    let spec = yaml::parse(&spec.replace("PODS", PODS)).unwrap();
    let document = json!({"apiVersion": "policies.kyverno.io/v1", "kind": kind, "metadata": {"name": "p"}, "spec": spec});
    compile(&document, &Options::default())
}

fn status(spec: &str) -> Value {
    let Compiled::Policy(policy) = compiled("ValidatingPolicy", spec) else {
        panic!("not a policy");
    };
    assert_eq!(policy.problems, []);
    policy.status()
}

#[test]
fn each_problem_is_told_once_with_its_place() {
    let table = "
        ValidatingPolicy ; validations: [{expression: 'object.spec.a =='}] ; spec.validations[0].expression ; line 1, column 17
        ValidatingPolicy ; validations: [{expression: 'true', messageExpression: '1'}] ; spec.validations[0].messageExpression ; expected type string
        ValidatingPolicy ; validation: [] ; spec.validation ; did you mean `validations`?
        ValidatingPolicy ; validationActions: [deny] ; spec.validationActions[0] ; did you mean `Deny`?
        ValidatingPolicy ; variables: [{name: a, expression: variables.b}, {name: b, expression: variables.a}] ; spec.variables[0].expression ; no variable 'b'
        ValidatingPolicy ; variables: [{name: a, expression: 'true'}], matchConditions: [{name: m, expression: variables.a}] ; spec.matchConditions[0].expression ; no variable 'a'
        NamespacedValidatingPolicy ; validations: [{expression: 'globalContext.Get(\"a\").b'}] ; spec.validations[0].expression ; not available in a namespaced policy
        ValidatingPolicy ; evaluation: {mode: Envoy} ; spec.evaluation.mode ; cannot run
        NamespacedValidatingPolicy ; validations: [{expression: 'http.Get(\"u\").b'}] ; spec.validations[0].expression ; not available in a namespaced policy
        MutatingPolicy ; mutations: [{patchType: JSONPatch, jsonPatch: {expression: 'Object{}'}}] ; spec.mutations[0].jsonPatch.expression ; expected type list
        MutatingPolicy ; mutations: [{patchType: ApplyConfiguration}] ; spec.mutations[0].applyConfiguration ; is required
        MutatingPolicy ; evaluation: {admission: {enabled: false}, mutateExisting: {enabled: false}} ; spec.evaluation ; both off
        MutatingPolicy ; evaluation: {mutateExisting: {enabled: true}}, targetMatchConstraints: {objectSelector: {matchLabels: {a: b}}} ; spec.targetMatchConstraints ; no target is named
        MutatingPolicy ; evaluation: {mutateExisting: {enabled: true}}, targetMatchConditions: [{name: a, expression: '1'}] ; spec.targetMatchConditions[0].expression ; expected type bool
        MutatingPolicy ; evaluation: {mutateExisting: {enabled: true}}, variables: [{name: a, expression: 'generator.Apply(\"a\", [])'}] ; spec.variables[0].expression ; only in a GeneratingPolicy
        GeneratingPolicy ; generate: [{}] ; spec.generate[0] ; exactly one of
        GeneratingPolicy ; generate: [{expression: '[]'}] ; spec.generate[0].expression ; expected type bool
        GeneratingPolicy ; matchConditions: [{name: a, expression: 'generator.Apply(\"a\", [])'}] ; spec.matchConditions[0].expression ; only in a GeneratingPolicy's generate
        GeneratingPolicy ; generate: [{template: {value: 'a: ['}}] ; spec.generate[0].template.value ; line
        GeneratingPolicy ; generate: [{template: {value: 'kind: A'}}] ; spec.generate[0].template.value ; with `apiVersion`
        GeneratingPolicy ; generate: [{template: {interpolate: cel, value: 'a: (( b'}}] ; spec.generate[0].template.value ; no closing
        GeneratingPolicy ; generate: [{template: {interpolate: cel, value: 'a: (( b ))'}}] ; spec.generate[0].template.value ; undeclared reference to 'b'
        GeneratingPolicy ; generate: [{template: {interpolate: cel, value: '(( 1 )): b'}}] ; spec.generate[0].template.value ; has a placeholder
        NamespacedGeneratingPolicy ; generate: [{expression: 'generator.Apply(\"a\", [])'}] ; spec.generate[0].expression ; no such overload
        NamespacedDeletingPolicy ; schedule: daily ; spec.schedule ; it needs five fields
        ImageValidatingPolicy ; attestors: [{name: a, cosign: {key: {data: 'k8s://a/b'}, tuf: {mirror: a}}}] ; spec.attestors[0].cosign.tuf ; `trustedRoot`
        ImageValidatingPolicy ; attestors: [{name: a, cosign: {keyless: {identities: [{issuer: a}]}}}] ; spec.attestors[0].cosign.keyless.identities[0] ; a subject and an issuer
        ImageValidatingPolicy ; validations: [{expression: 'images.container.all(i, true)'}] ; spec.validations[0].expression ; did you mean `containers`?
        ImageValidatingPolicy ; validations: [{expression: 'verifyImageSignatures(\"a\", [attestors.a]) > 0'}] ; spec.validations[0].expression ; `a` is not declared
        NamespacedImageValidatingPolicy ; credentials: {secrets: [kubegate/pull]} ; spec.credentials.secrets[0] ; its own namespace";
    for row in table.trim().lines() {
        let [kind, fields, place, cause] = row.trim().split(" ; ").collect::<Vec<_>>()[..] else {
            panic!("{row}");
        };
        let compiled = compiled(kind, &format!("{{matchConstraints: PODS, {fields}}}"));
        let problems = compiled.problems();
        assert_eq!(problems.len(), 1, "{row}: {:?}", lines(problems));
        assert_eq!(problems[0].field, place, "{row}");
        assert!(
            problems[0].message.contains(cause),
            "{row}: {}",
            problems[0]
        );
    }
}

#[test]
fn autogen_moves_reads_into_the_template_but_not_the_namespace() {
    let status = status(
        "{matchConstraints: PODS, autogen: {podControllers: {controllers: [jobs, cronjobs]}},
          validations: [{expression: 'object.spec.a == object.metadata.namespace', message: object.spec}]}",
    );
    let configs = &status["autogen"]["configs"];
    let targets = json!([{"group": "batch", "version": "v1", "resource": "jobs", "kind": "Job"}]);
    assert_eq!(configs["defaults"]["targets"], targets);
    let moved = "object.spec.jobTemplate.spec.template.spec.a == object.metadata.namespace";
    assert_eq!(
        configs["cronjobs"]["spec"]["validations"],
        json!([{"expression": moved, "message": "object.spec"}])
    );
}

#[test]
fn autogen_needs_a_policy_for_all_pods_and_nothing_else() {
    let picking = |field| PODS.replacen('{', &format!("{{{field}, "), 1);
    for (constraints, more, copies) in [
        (PODS.to_owned(), "", true),
        (
            picking("objectSelector: {}, namespaceSelector: {matchLabels: {a: b}}"),
            "",
            true,
        ),
        (
            PODS.to_owned(),
            "autogen: {podControllers: {controllers: []}}",
            false,
        ),
        (picking("objectSelector: {matchLabels: {a: b}}"), "", false),
        (PODS.replace("[pods]", "[pods, services]"), "", false),
        (
            PODS.replace("[pods]", "[pods], resourceNames: [a]"),
            "",
            false,
        ),
    ] {
        let status = status(&format!("{{matchConstraints: {constraints}, {more}}}"));
        assert_eq!(
            status["autogen"] != json!({}),
            copies,
            "{constraints} {more}"
        );
    }
}

#[test]
fn a_cel_rule_is_copied_with_its_preconditions() {
    let rule = "{celPreconditions: [{name: a, expression: 'has(object.metadata.labels)'}],
                 validate: {cel: {expressions: [{expression: oldObject.spec.a}]}}}";
    let Compiled::Policy(policy) = compile(&document("{}", rule), &Options::default()) else {
        panic!("not a policy");
    };
    let copy = &policy.status()["autogen"]["rules"][0];
    assert_eq!(
        copy["celPreconditions"][0]["expression"],
        "has(object.spec.template.metadata.labels)"
    );
    assert_eq!(
        copy["validate"]["cel"]["expressions"][0]["expression"],
        "oldObject.spec.template.spec.a"
    );
}

#[test]
fn a_policy_has_a_limit_on_all_its_cel() {
    let validations = ["{expression: object.spec.a}"; 2100].join(",");
    let spec = format!("{{matchConstraints: PODS, validations: [{validations}]}}");
    let Compiled::Policy(policy) = compiled("ValidatingPolicy", &spec) else {
        panic!("not a policy");
    };
    assert!(
        policy.problems[0]
            .message
            .contains("more CEL than the limit")
    );
    let guards = |rule: &Rule| {
        rule.body.unrunnable_reason().is_some() && rule.body.enforcement() != Enforcement::Never
    };
    assert_eq!(policy.rules().iter().filter(|rule| guards(rule)).count(), 3);
}
