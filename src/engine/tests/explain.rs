//! An explanation must change nothing, and must agree with the verdict.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed};

use super::*;

/// Each clause in a form that holds for the requests below, and in one that does not.
#[rustfmt::skip]
const CLAUSES: &[&str] = &[
    "resources: {kinds: [Pod, Namespace]}", "resources: {kinds: [Service]}",
    "resources: {operations: [CREATE]}", "resources: {operations: [UPDATE]}",
    "resources: {namespaces: ['te*', x]}", "resources: {namespaces: [other]}",
    "resources: {names: [x]}", "resources: {names: [z]}",
    "resources: {annotations: {a: '*'}}", "resources: {annotations: {z: '*'}}",
    "resources: {selector: {matchLabels: {app: web}}}", "resources: {selector: {matchLabels: {app: db}}}",
    "resources: {namespaceSelector: {matchLabels: {tier: gold}}}", "resources: {namespaceSelector: {matchLabels: {tier: tin}}}",
    "subjects: [{kind: Group, name: devs}]", "subjects: [{kind: User, name: bob}]",
    "roles: ['team:editor']", "roles: ['team:owner']",
    "clusterRoles: [view]", "clusterRoles: [admin]",
];
const BODIES: &[&str] = &[
    "validate: {pattern: {spec: {containers: [{image: '!*:latest'}]}}}",
    "validate: {assert: {object: {spec: {~.containers: {image: 'a:1'}}}}}",
    "validate: {anyPattern: [{metadata: {name: z}}, {metadata: {X(labels): null}}]}",
    "context: [{name: pods, apiCall: {urlPath: /api/v1/namespaces/team/pods}}]
validate: {foreach: [{list: pods.items, deny: {conditions: [{key: '{{ element.name }}', operator: Equals, value: b}]}}]}",
    "validate: {cel: {expressions: [{expression: \"object.spec.containers.all(c, c.image.endsWith(':1'))\"}]}}",
    "mutate: {patchStrategicMerge: {metadata: {labels: {by: '{{ request.userInfo.username }}'}}}}",
];
const OBJECT: &str = "
metadata: {name: x, labels: {app: web}, annotations: {a: b}}
spec: {containers: [{name: a, image: 'a:1'}, {name: b, image: 'b:latest'}]}";

fn block() -> impl Strategy<Value = Value> {
    let filter = subsequence(CLAUSES, 1..4).prop_map(|clauses| {
        let mut filter = json!({"resources": {"kinds": ["*"]}});
        (clauses.iter()).for_each(|clause| json_patch::merge(&mut filter, &parse(clause)));
        filter
    });
    let filters = prop::collection::vec(filter, 1..3);
    (select(&["any", "all"][..]), filters).prop_map(|(key, filters)| json!({key: filters}))
}

fn judged(world: &World, set: &PolicySet, kind: &str) -> (Request, Vec<RuleResult>) {
    let mut request = create(kind, OBJECT);
    let selection = set.select(request.target());
    let mut results = mutate(&selection, &mut request, world);
    results.extend(validate(&selection, &request, world));
    (request, results)
}

proptest! {
    #![proptest_config(Config {
        cases: 1500,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn the_last_clause_decides_as_the_engine_did_and_listening_changes_nothing(
        (matches, excludes) in (block(), prop::option::of(block())),
        body in select(BODIES),
        kind in select(&["Pod", "Namespace"][..]),
    ) {
        let mut document = policy(body);
        document["spec"]["rules"][0]["match"] = matches;
        document["spec"]["rules"][0]["exclude"] = excludes.unwrap_or_default();
        let set = PolicySet::new([policy::compile(&document, &Options::default())]);
        let (silent, loud) = (World::default(), World { explainer: Some(Explainer::default()), ..World::default() });
        let [(plain, expected), (request, results)] = [&silent, &loud].map(|world| judged(world, &set, kind));
        let summary = |results: &[RuleResult]| Vec::from_iter(results.iter().map(|r| (r.status, r.message.clone())));
        prop_assert_eq!(summary(&results), summary(&expected));
        prop_assert_eq!(request.object(), plain.object());
        prop_assert_eq!(&loud.asked, &silent.asked);

        let explainer = loud.explainer.as_ref().unwrap();
        let explanation = &explainer.explain(set.rules(), request.target(), &results, |_| None)[0];
        let mut clauses = explanation.steps.iter().filter(|step| ["match", "exclude"].contains(&step.kind));
        let last = clauses.next_back().unwrap();
        prop_assert_eq!(explanation.matched, explanation.result.is_some(), "{}", explanation);
        prop_assert_eq!(last.holds == Some(last.kind == "match"), explanation.matched, "{}", explanation);
    }
}

#[test]
fn a_long_account_keeps_the_step_that_failed() {
    let rule = "validate: {foreach: [{list: request.object.items, pattern: {num: '<999'}}]}";
    let items: Vec<Value> = (0..1000).map(|n| json!({"num": n})).collect();
    let request = create("Pod", &json!({"items": items}).to_string());
    let world = World {
        explainer: Some(Explainer::default()),
        ..World::default()
    };
    let set = set(&[policy(rule)]);
    let results = validate_in(&world, &set, &request);
    let explainer = world.explainer.as_ref().unwrap();
    let text = explainer.explain(set.rules(), request.target(), &results, |_| None)[0].to_string();
    assert!(text.lines().count() < 410 && text.contains("1602 steps are left out"));
    assert!(text.contains("pattern /num: expected \"<999\", actual 999"));
}
