//! Cleanup and deleting policies: what they select, and which are refused.

use super::*;

const PODS: &str = "match: {any: [{resources: {kinds: [Pod]}}]}";
const RULES: &str = "resourceRules: [{apiGroups: [''], apiVersions: [v1], resources: ['*']}]";

fn document(kind: &str, fields: &str) -> Value {
    let is_classic = kind.contains("Cleanup");
    let group = if is_classic {
        "kyverno.io/v2"
    } else {
        "policies.kyverno.io/v1"
    };
    let mut spec = parse(&format!(
        "{{{}}}",
        fields.replace("PODS", PODS).replace("RULES", RULES)
    ));
    if kind != "PolicyException" && spec.get("schedule").is_none() {
        spec["schedule"] = "@daily".into();
    }
    json!({"apiVersion": group, "kind": kind, "metadata": {"name": "p", "namespace": "team"}, "spec": spec})
}

fn verdict(documents: &[Value], kind: &str) -> String {
    let compiled = documents
        .iter()
        .map(|it| policy::compile(it, &Options::default()));
    let set = PolicySet::new(compiled);
    let object = "{metadata: {name: a, labels: {app: web, any: '*'}}, spec: {containers: [{name: c, image: 'nginx:1'}]}}";
    let request = create(kind, object);
    assert!(set.select(request.target()).is_empty());
    let selection = set.select_background(request.target());
    let results = background(&selection, &request, &World::default());
    let verdict = statuses(&results);
    assert_eq!(results.iter().any(RuleResult::deletes), verdict == "pass");
    verdict
}

#[test]
fn an_object_is_deleted_only_if_it_matches_and_its_conditions_surely_hold() {
    let table = "
        ClusterCleanupPolicy ; PODS ; pass
        ClusterCleanupPolicy ; match: {any: [{resources: {kinds: [Pod], operations: [DELETE]}}]} ; pass
        ClusterCleanupPolicy ; PODS, exclude: {any: [{resources: {names: [a], operations: [UPDATE]}}]} ; -
        ClusterCleanupPolicy ; PODS, exclude: {any: [{resources: {kinds: [v2/Pod]}}]} ; -
        DeletingPolicy ; matchConstraints: {RULES, excludeResourceRules: [{apiGroups: [''], apiVersions: [v2], resources: [pods]}]} ; -
        DeletingPolicy ; matchConstraints: {RULES, matchPolicy: Exact, excludeResourceRules: [{apiGroups: [''], apiVersions: [v2], resources: [pods]}]} ; pass
        CleanupPolicy ; PODS, conditions: {all: [{key: '{{target.metadata.name}}-{{request.namespace}}-{{images.containers.c.tag}}', operator: Equals, value: a-team-1}]} ; pass
        CleanupPolicy ; PODS, context: [{name: own, variable: {jmesPath: target.metadata.name}}], conditions: {any: [{key: '{{own}}', operator: Equals, value: b}]} ; fail
        CleanupPolicy ; PODS, conditions: {all: [{key: x, operator: Equals, value: '{{target.metadata.labels.any}}'}]} ; fail
        CleanupPolicy ; PODS, conditions: {all: [{key: '{{target.status.phase}}', operator: NotEquals, value: Running}]} ; error
        CleanupPolicy ; PODS, context: [{name: v, apiCall: {urlPath: /api/v1}}], conditions: {all: [{key: '{{v}}', operator: NotEquals, value: x}]} ; error
        CleanupPolicy ; PODS, conditions: {all: [{key: '{{taget}}', operator: NotEquals, value: x}]} ; error
        DeletingPolicy ; matchConstraints: {RULES}, variables: [{name: t, expression: namespaceObject.metadata.labels.tier}], conditions: [{name: c, expression: 'variables.t == \"gold\"'}] ; pass
        DeletingPolicy ; matchConstraints: {RULES}, conditions: [{name: c, expression: 'false'}] ; fail
        DeletingPolicy ; matchConstraints: {RULES}, conditions: [{name: c, expression: 'object.status.done'}] ; error
        DeletingPolicy ; matchConstraints: {RULES, objectSelector: {matchLabels: {app: db}}} ; -
        DeletingPolicy ; matchConstraints: {RULES, excludeResourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [pods], operations: [DELETE]}]} ; -";
    for row in table.trim().lines() {
        let [kind, fields, expected] = row.trim().split(" ; ").collect::<Vec<_>>()[..] else {
            panic!("{row}");
        };
        assert_eq!(
            verdict(&[document(kind, fields)], "Pod"),
            expected.trim_matches('-'),
            "{row}"
        );
    }
    let spared = "match: {any: [{resources: {kinds: [Namespace]}}]}, exclude: {any: [{resources: {namespaceSelector: {matchLabels: {app: web}}}}]}";
    assert_eq!(
        verdict(&[document("ClusterCleanupPolicy", spared)], "Namespace"),
        ""
    );
}

#[test]
fn an_exception_spares_an_object_even_if_it_is_broken() {
    for (fields, expected) in [
        ("matchConditions: [{name: c, expression: 'false'}]", "pass"),
        ("matchConditions: [{name: c, expression: 'true'}]", "skip"),
        ("reportResult: pass", "skip"),
        ("images: [nginx]", "skip"),
        ("expiresAt: '2001-01-01T00:00:00Z'", "pass"),
        (
            "matchConditions: [{name: c, expression: object.status.keep}]",
            "error",
        ),
        (
            "matchConditions: [{name: c, expression: 'true &&'}]",
            "error",
        ),
    ] {
        let fields = format!("policyRefs: [{{kind: DeletingPolicy, name: p}}], {fields}");
        let policy = document("DeletingPolicy", "matchConstraints: {RULES}");
        let exception = document("PolicyException", &fields);
        assert_eq!(verdict(&[policy, exception], "Pod"), expected, "{fields}");
    }
}

#[test]
fn a_policy_with_a_problem_is_refused_and_has_no_schedule() {
    let table = "
        PODS, schedule: '61 * * * *' ; spec.schedule ; not in proper cron format
        PODS, deletionPropagationPolicy: orphan ; spec.deletionPropagationPolicy ; did you mean `Orphan`?
        PODS, exclude: {any: [{resources: {kinds: [Pod]}}]} ; spec.exclude ; empty set
        PODS, exclude: {any: [{clusterRoles: [admin]}]} ; spec.exclude ; user info is not allowed
        PODS, exclude: {resources: {names: [a]}} ; spec.exclude.resources ; under `any` or `all`
        PODS, condition: {} ; spec.condition ; did you mean `conditions`?
        PODS, context: [{name: c, configMap: {name: a}}] ; spec.context[0].configMap ; not allowed
        match: {any: [{resources: {kinds: [Node]}}]} ; spec.match ; cluster-wide kind Node";
    for row in table.trim().lines() {
        let [fields, place, cause] = row.trim().split(" ; ").collect::<Vec<_>>()[..] else {
            panic!("{row}");
        };
        let compiled = policy::compile(&document("CleanupPolicy", fields), &Options::default());
        let problems = compiled.problems();
        assert!(
            matches!(problems, [only] if only.field == place && only.message.contains(cause)),
            "{row}: {problems:?}"
        );
        let set = PolicySet::new([compiled]);
        assert!(
            set.background_rules()
                .all(|it| it.rule.body.cleanup().is_none())
        );
    }
}
