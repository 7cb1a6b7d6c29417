//! GeneratingPolicy, and MutatingPolicy under `mutateExisting`.

use super::*;
use crate::k8s::kinds::plural;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;

const OBJECTS: &str = "
- {kind: ConfigMap, metadata: {name: a, namespace: team, labels: {tier: web}, ownerReferences: [{name: o}]}, data: {k: v}}
- {kind: ConfigMap, metadata: {name: b, namespace: team}}
- {kind: ConfigMap, metadata: {name: c, namespace: plain, labels: {tier: web}}}
- {kind: ConfigMap, metadata: {name: d, namespace: kube-system}}
- {kind: Secret, metadata: {name: s, namespace: team}, data: {key: hunter2}}
- {kind: Pod, metadata: {name: p, namespace: team}}
- {kind: Node, metadata: {name: n1}}";
const LABEL: &str = "mutations: [{patchType: ApplyConfiguration, applyConfiguration:
    {expression: \"Object{metadata: Object.metadata{labels: {'by': SOURCE}}}\"}}]";

/// Serves `OBJECTS`, and has no cache of ConfigMaps.
#[derive(Default)]
struct Stored(World);

fn objects() -> Vec<Value> {
    let mut all = parse(OBJECTS).as_array().unwrap().clone();
    for object in &mut all {
        let uid = format!("uid-{}", text(object, "/metadata/name"));
        let rest = json!({"apiVersion": "v1", "metadata": {"uid": uid, "resourceVersion": "7"}});
        json_patch::merge(object, &rest);
    }
    all
}

impl Lookups for Stored {
    fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError> {
        self.0.namespace(name)
    }

    fn config_map(&self, _: &str, _: &str) -> Result<Arc<Value>, LookupError> {
        panic!("a cached ConfigMap may be stale")
    }

    fn api_call(&self, url: &str, _: Option<&Value>) -> Result<Value, LookupError> {
        let path = url.split('?').next().unwrap();
        if path == "/api/v1" || path == "/apis" {
            let served = |kind| json!({"name": plural(kind), "kind": kind, "namespaced": kind != "Node", "verbs": ["list", "update"]});
            return Ok(json!({"resources": (["ConfigMap", "Secret", "Pod", "Node"].map(served))}));
        }
        self.0.asked.borrow_mut().push(path.to_owned());
        let mut listed = Vec::new();
        for object in objects() {
            let it = ObjectReference::to(&object);
            let all = format!("/api/v1/{}", plural(&it.kind));
            let within = all.replace("v1", &format!("v1/namespaces/{}", it.namespace));
            if path == format!("{within}/{}", it.name) {
                return Ok(object);
            }
            listed.extend((path == all || path == within).then_some(object));
        }
        match path.rsplit('/').next().unwrap() {
            "down" => Err(LookupError::Failed("timed out".into())),
            _ if listed.is_empty() => Err(LookupError::NotFound("not found".into())),
            _ => Ok(json!({"kind": "List", "items": listed})),
        }
    }

    fn service_call(&self, call: &ServiceCall) -> Result<Value, LookupError> {
        self.0.service_call(call)
    }

    fn roles(&self, user: &UserInfo, namespace: &str) -> Result<Roles, LookupError> {
        self.0.roles(user, namespace)
    }

    fn is_excluded(&self, target: &Target, _: &str) -> bool {
        target.namespace == "kube-system"
    }
}

fn rules(resource: &str, more: &str) -> String {
    format!(
        "{{resourceRules: [{{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [{resource}]}}], {more}}}"
    )
}

/// Pods are its triggers, unless it says otherwise.
fn document(kind: &str, spec: &str) -> Value {
    let mut spec = parse(&format!("{{{spec}}}"));
    if kind != "PolicyException" && spec.get("matchConstraints").is_none() {
        spec["matchConstraints"] = parse(&rules("pods", ""));
    }
    json!({"apiVersion": "policies.kyverno.io/v1", "kind": kind, "metadata": {"name": "p", "namespace": "team"}, "spec": spec})
}

fn generating(kind: &str, entries: Value) -> Value {
    let mut policy = document(kind, "");
    policy["spec"]["generate"] = entries;
    policy
}

fn existing(kind: &str, source: &str, more: &str) -> Value {
    let label = LABEL.replace("SOURCE", source);
    document(
        kind,
        &format!("evaluation: {{mutateExisting: {{enabled: true}}}}, {label}, {more}"),
    )
}

fn written(name: &str) -> Request {
    let object = (objects().into_iter())
        .find(|it| it["metadata"]["name"] == name)
        .unwrap();
    let it = ObjectReference::to(&object);
    let mut parts = parts(
        target(Operation::Create, &it.kind, &it.namespace),
        object,
        Value::Null,
    );
    parts.name = it.name;
    Request::new(parts)
}

/// The results, and the objects and lists that were read.
fn fire(documents: &[Value], request: &Request) -> (Vec<RuleResult>, Vec<String>) {
    let (set, stored) = (set(documents), Stored::default());
    let selection = set
        .select_background(request.target())
        .only(|it| match request.is_pass() {
            true => it.rule.background.fires_on_existing,
            false => it.rule.background.fires_on_write,
        });
    (
        background(&selection, request, &stored),
        stored.0.asked.take(),
    )
}

fn downstreams(result: &RuleResult) -> Vec<&Downstream> {
    let generated = result.effects.iter().filter_map(|effect| match effect {
        Effect::Generate(downstream) => Some(downstream),
        _ => None,
    });
    generated.collect()
}

/// Each result, with the objects that it generates, or its target and the label that it gets.
fn outline(documents: &[Value], request: &Request) -> String {
    let line = |result: &RuleResult| {
        let mut words = vec![result.status.as_str().to_owned()];
        words.extend(result.target.iter().map(|it| it.name.clone()));
        words.extend(result.effects.iter().map(|effect| match effect {
            Effect::Generate(it) => ObjectReference::to(&it.object).path(),
            Effect::Patch {
                patched,
                subresource,
                ..
            } => text(patched, "/metadata/labels/by").to_owned() + subresource,
            Effect::PatchAdmitted(_) => panic!("nothing is under admission"),
        }));
        words.join(" ")
    };
    Vec::from_iter(fire(documents, request).0.iter().map(line)).join(", ")
}

#[test]
fn apply_collects_objects_and_a_hidden_failure_is_still_an_error() {
    let (wide, own) = ("GeneratingPolicy", "NamespacedGeneratingPolicy");
    for (kind, expression, expected) in [
        (
            wide,
            "['x', 'y', 'x'].all(n, generator.apply(n, [MAP]))",
            "pass y/m x/m",
        ),
        (wide, "generator.Apply('', [MAP, NODE])", "pass else/m n"),
        (wide, "generator.Apply('x', [NODE]) && false", "pass n"),
        (
            wide,
            "generator.Apply('plain', [resource.List('v1', 'configmaps', '')])",
            "pass plain/a plain/b plain/d",
        ),
        (
            wide,
            "generator.Apply('x', [MAP]) && object.absent",
            "error x/m",
        ),
        (
            wide,
            "generator.Apply('x', [resource.Get('v1', 'secrets', 'team', 'gone')])",
            "error",
        ),
        (
            wide,
            "generator.Apply('x', [resource.Get('v1', 'secrets', 'team', 'gone')]) || true",
            "pass",
        ),
        (
            wide,
            "generator.Apply('x', [resource.Get('v1', 'secrets', 'team', 'down')]) || true",
            "error",
        ),
        (wide, "generator.Apply('x', ['text']) || true", "error"),
        (wide, "generator.Apply('x/../y', [MAP])", "error"),
        (own, "generator.Apply([MAP])", "pass team/m"),
        (own, "generator.Apply([NODE])", "error"),
    ] {
        let expression = expression
            .replace("MAP", "{'apiVersion': 'v1', 'kind': 'ConfigMap', 'metadata': {'name': 'm', 'namespace': 'else'}}")
            .replace("NODE", "{'apiVersion': 'v1', 'kind': 'Node', 'metadata': {'name': 'n'}}");
        let policy = generating(kind, json!([{"expression": expression}]));
        assert_eq!(outline(&[policy], &written("p")), expected, "{expression}");
    }
}

#[test]
fn a_clone_names_its_source_and_loses_what_the_server_set() {
    let clone = "generator.Apply('x', [resource.Get('v1', 'configmaps', 'team', 'a')])";
    let mut policy = generating("GeneratingPolicy", json!([{"expression": clone}]));
    policy["spec"]["auditAnnotations"] =
        parse("[{key: of, valueExpression: object.metadata.name}]");
    let (results, _) = fire(&[policy], &written("p"));
    let [copy] = downstreams(&results[0])[..] else {
        panic!()
    };
    assert_eq!(copy.source.as_ref().unwrap().uid, "uid-a");
    assert_eq!(
        copy.object["metadata"],
        parse("{name: a, namespace: x, labels: {tier: web}}")
    );
    assert_eq!(results[0].properties["of"], "p");
}

#[test]
fn a_template_is_parsed_before_its_placeholders_are_filled() {
    let value = r#"
apiVersion: v1
kind: ConfigMap
metadata:
  name: (( object.metadata.name ))-(( (1 + 2) * size('))') ))
  labels: "(( {'a': 'b'} ))"
data:
  text: "(( 'x\\nkind: Secret' ))"
  escaped: \(( kept )) (( true ))
"#;
    let template = |value: &str, mode| {
        let entries = json!([{"template": {"value": value, "interpolate": mode}}]);
        [generating("NamespacedGeneratingPolicy", entries)]
    };
    let (results, _) = fire(&template(value, "cel"), &written("p"));
    let expected = json!({
        "apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {"name": "p-6", "namespace": "team", "labels": {"a": "b"}},
        "data": {"text": "x\nkind: Secret", "escaped": "(( kept )) true"},
    });
    assert_eq!(downstreams(&results[0])[0].object, expected);
    let named =
        |metadata| format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{{metadata}}}}}\n");
    for (value, mode, expected) in [
        (
            named("name: (( a ))") + "---\n" + &named("name: b"),
            "none",
            "pass team/(( a )) team/b",
        ),
        (named("name: 'a(( [1] ))'"), "cel", "error"),
        (named("name: a, namespace: plain"), "cel", "error"),
    ] {
        assert_eq!(
            outline(&template(&value, mode), &written("p")),
            expected,
            "{value}"
        );
    }
}

#[test]
fn exceptions_and_conditions_come_before_generating() {
    let make = "generator.Apply('x', exceptions.allowedValues.map(n, {'apiVersion': 'v1', 'kind': 'Pod', 'metadata': {'name': n}}))";
    let policy = generating("GeneratingPolicy", json!([{"expression": make}]));
    let exception = |more| {
        document(
            "PolicyException",
            &format!("policyRefs: [{{name: p, kind: GeneratingPolicy}}], {more}"),
        )
    };
    assert_eq!(
        outline(&[policy.clone(), exception("")], &written("p")),
        "skip"
    );
    assert_eq!(
        outline(
            &[policy.clone(), exception("allowedValues: [v]")],
            &written("p")
        ),
        "pass x/v"
    );
    for (condition, expected) in [("false", "skip"), ("object.absent", "error")] {
        let mut policy = policy.clone();
        policy["spec"]["failurePolicy"] = "Ignore".into();
        policy["spec"]["matchConditions"] = json!([{"name": "c", "expression": condition}]);
        assert_eq!(outline(&[policy], &written("p")), expected);
    }
}

#[test]
fn a_policy_tells_what_it_needs() {
    let mut policy = document(
        "GeneratingPolicy",
        r#"evaluation: {synchronize: {enabled: true}, orphanDownstreamOnPolicyDelete: {enabled: false}},
        variables: [{name: s, expression: "resource.Get('v1', 'secrets', 'team', request.userInfo.username)"},
                    {name: m, expression: "[{'apiVersion': dyn('v1'), 'kind': dyn('Pod'), 'spec': variables.s.data}]"}],
        generate: [{expression: "generator.Apply(request.namespace, variables.m)"},
                   {template: {value: '{apiVersion: a.io/v1, kind: A, metadata: {namespace: x}}'}}]"#,
    );
    let compiled = set(std::slice::from_ref(&policy));
    let rule = &compiled.policies()[0].rules()[0];
    let line = |it: &policy::BackgroundAccess| {
        format!("{} {:?} {}", it.kind, it.namespace, it.verbs.len())
    };
    let access = Vec::from_iter(rule.background.access.iter().map(line));
    assert_eq!(
        access,
        ["Secret Some(\"team\") 1", "Pod None 4", "A Some(\"x\") 4"]
    );
    assert!(rule.background.reads_user && !rule.background.reads_old_object);
    assert_eq!(rule.body.generation().unwrap().orphans_downstream, None);
    policy["spec"]["variables"][0]["expression"] = "oldObject".into();
    let changed = set(&[policy]);
    let changed = &changed.policies()[0].rules()[0].background;
    assert!(!changed.reads_user && changed.reads_old_object);
    assert_ne!(changed.digest, rule.background.digest);
}

#[test]
fn a_trigger_mutates_its_targets() {
    let (wide, own) = ("MutatingPolicy", "NamespacedMutatingPolicy");
    let given = |source: &str| format!("{{expression: \"{source}\"}}");
    let not_b = "excludeResourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [DELETE], resources: [configmaps], resourceNames: [b]}]";
    let made_up = |namespace| {
        given(&format!(
            "{{'apiVersion': 'v1', 'kind': 'ConfigMap', 'metadata': {{'name': 'c', 'namespace': '{namespace}'}}}}"
        ))
    };
    for (kind, targets, expected) in [
        (
            wide,
            rules("configmaps", ""),
            "pass a p, pass b p, pass c p",
        ),
        (wide, rules("configmaps", not_b), "pass a p, pass c p"),
        (
            wide,
            rules(
                "configmaps",
                "objectSelector: {matchLabels: {tier: web}}, namespaceSelector: {matchLabels: {tier: gold}}",
            ),
            "pass a p",
        ),
        (
            wide,
            rules("pods/resize, 'n*'", ""),
            "pass p presize, pass n1 p",
        ),
        (
            wide,
            rules("configmaps", "")
                + ", targetMatchConditions: [{name: c, expression: 'has(object.data)'}]",
            "pass a p, skip b, skip c",
        ),
        (
            wide,
            given("resource.List('v1', 'configmaps', object.metadata.namespace)"),
            "pass a p, pass b p",
        ),
        (
            wide,
            given("resource.Get('v1', 'configmaps', 'team', 'gone')"),
            "error",
        ),
        (wide, made_up("plain"), "pass c p"),
        (own, made_up("plain"), "error"),
        (own, rules("configmaps, nodes", ""), "pass a p, pass b p"),
    ] {
        let policy = [existing(
            kind,
            "request.name",
            &format!("targetMatchConstraints: {targets}"),
        )];
        assert_eq!(outline(&policy, &written("p")), expected, "{targets}");
        assert!(set(&policy).select(written("p").target()).is_empty());
    }
    let targets = format!("targetMatchConstraints: {}", rules("configmaps", ""));
    let exception = "policyRefs: [{name: p, kind: MutatingPolicy}], matchConditions: [{name: c, expression: \"object.metadata.name in ['p', 'b']\"}]";
    let documents = [
        existing(wide, "'x'", &targets),
        document("PolicyException", exception),
    ];
    assert_eq!(
        outline(&documents, &written("p")),
        "pass a x, skip b, pass c x"
    );
    let mut renaming = existing(wide, "'x'", &targets);
    renaming["spec"]["mutations"][0]["applyConfiguration"]["expression"] =
        "Object{metadata: Object.metadata{namespace: 'team'}}".into();
    assert_eq!(
        outline(&[renaming], &written("p")),
        "pass a, pass b, error c"
    );
}

#[test]
fn match_conditions_filter_the_targets_of_match_constraints() {
    let more = format!(
        "matchConstraints: {}, matchConditions: [{{name: c, expression: 'has(object.metadata.labels)'}}]",
        rules("configmaps", "")
    );
    let policy = |source| [existing("MutatingPolicy", source, &more)];
    assert_eq!(
        outline(&policy("request.name"), &written("a")),
        "pass a a, skip b, pass c a"
    );
    assert_eq!(outline(&policy("request.name"), &written("b")), "");
    // The others would come out as they did when they were last written.
    assert_eq!(outline(&policy("'x'"), &written("a")), "pass a x");
    assert!(set(&policy("'x'")).select(written("a").target()).mutates());
}

#[test]
fn a_pass_visits_each_target_once_and_lists_nothing() {
    let targets = format!("targetMatchConstraints: {}", rules("configmaps", ""));
    let policy = [existing(
        "MutatingPolicy",
        "request.operation + request.name",
        &targets,
    )];
    assert_eq!(outline(&policy, &written("b").as_pass()), "pass b UPDATEb");
    assert_eq!(fire(&policy, &written("b").as_pass()).1, [""; 0]);
    assert_eq!(outline(&policy, &written("p").as_pass()), "");
    let of_user = [existing(
        "MutatingPolicy",
        "request.userInfo.username",
        &targets,
    )];
    assert_eq!(outline(&of_user, &written("b").as_pass()), "");
    let given =
        "targetMatchConstraints: {expression: \"resource.Get('v1', 'secrets', 'team', 's')\"}";
    let policy = [existing("MutatingPolicy", "request.name", given)];
    assert_eq!(outline(&policy, &written("p").as_pass()), "pass s p");
    let quoting = [existing("MutatingPolicy", "object[object.data.key]", given)];
    let (results, _) = fire(&quoting, &written("p"));
    assert!(results[0].saw_credential && !results[0].message.contains("hunter2"));
}
