//! Generate and mutate-existing rules in `apply` and `test`.

use super::*;

const OF_PODS: &str = "match: {any: [{resources: {kinds: [Pod]}}]}";
const STORED: &str = "\
{apiVersion: v1, kind: Secret, metadata: {name: pull, namespace: home}, data: {key: aHVudGVyMg==}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: one}, data: {a: one}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: two}, data: {a: two, seen: two}}
";
const MAP_FOR_EACH: &str = "generate: {apiVersion: v1, kind: ConfigMap, namespace: default, name: '{{ request.name }}', data: {data: {a: b}}}";
const CLONE: &str = "generate: {apiVersion: v1, kind: Secret, namespace: default, name: pull, clone: {namespace: home, name: pull}}";
const MARK: &str = "mutate: {targets: [{apiVersion: v1, kind: ConfigMap}], patchStrategicMerge: {data: {seen: '{{ target.data.a }}'}}}";

fn folder(rule: &str) -> Folder {
    let folder = Folder::new();
    folder.rule(&format!("{OF_PODS}, {rule}"));
    folder.write("stored.yaml", STORED);
    folder
}

fn config_maps(all: &[(&str, &str)]) -> String {
    let labels = "{app.kubernetes.io/managed-by: kyverno, generate.kyverno.io/rule-name: r}";
    let one = |(name, value): &(&str, &str)| {
        format!(
            "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}, labels: {labels}}}, data: {{a: {value}}}}}\n"
        )
    };
    Vec::from_iter(all.iter().map(one)).join("---\n")
}

#[test]
fn a_test_holds_only_if_exactly_the_expected_objects_are_generated() {
    let folder = folder(MAP_FOR_EACH);
    folder.write("good.yaml", config_maps(&[("good", "b")]));
    let result = "results: [{policy: p, kind: Pod, result: pass, generatedResources: [good.yaml, more.yaml]}]";
    for (more, code, text) in [
        (&[("bad", "b")][..], 0, "2 passed"),
        (&[("bad", "c")], 1, "-  a: c"),
        (
            &[],
            1,
            "ConfigMap/default/bad is generated, but is not in good.yaml, more.yaml",
        ),
        (
            &[("bad", "b"), ("third", "b")],
            1,
            "more.yaml:3, is not generated",
        ),
    ] {
        folder
            .write("more.yaml", config_maps(more))
            .test(result)
            .is(code, text);
    }
}

#[test]
fn a_clone_needs_its_source_and_shows_nothing_of_a_secret() {
    let folder = folder(CLONE);
    let copy = STORED.lines().next().unwrap().replace("home", "default");
    let result = |source| {
        folder.test(&format!("results: [{{policy: p, resource: good, result: pass, generatedResource: copy.yaml, {source}}}]"))
    };
    folder.write("copy.yaml", &copy);
    result("").is(1, "failed to read the source Secret home/pull");
    result("cloneSourceResource: stored.yaml").is(0, "1 passed");
    folder.write("copy.yaml", copy.replace("aHVudGVyMg==", "YQ=="));
    let differing = result("cloneSourceResource: stored.yaml");
    differing.is(1, "hidden, and different");
    let applied =
        folder.run("apply policy.yaml -r pods.yaml --target-resource stored.yaml --explain");
    applied.is(
        0,
        "generate Secret/default/pull: a copy of Secret/home/pull",
    );
    let copies = "mutate: {targets: [{kind: Secret}], patchStrategicMerge: {metadata: {labels: {a: '{{ target.data.key }}'}}}}";
    folder.rule(&format!("{OF_PODS}, {copies}"));
    let patched =
        folder.run("apply policy.yaml -r pods.yaml --target-resource stored.yaml --explain");
    patched.is(0, "Secret/home/pull is mutated; details are withheld");
    for run in [differing, applied, patched] {
        assert!(!run.out.contains("aHVudGVyMg"), "{run:#?}");
    }
}

#[test]
fn a_result_names_a_target() {
    let folder = folder(MARK);
    let test = "targetResources: [stored.yaml]\nresults: [{policy: p, resource: one, result: pass, patchedResources: one.yaml}, {policy: p, resource: two, result: skip}]";
    let patched =
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: one}, data: {a: one, seen: one}}";
    folder
        .write("one.yaml", patched)
        .test(test)
        .is(0, "2 passed");
    folder.write("one.yaml", patched.replace("seen: one", "seen: two"));
    folder.test(test).is(1, "the mutated resource differs");
    let run =
        folder.run("apply policy.yaml -r pods.yaml --target-resources stored.yaml -v --explain");
    for text in [
        "skip  p  r  ConfigMap/default/two",
        "+  seen: one",
        "p r (background): pass",
        "target ConfigMap/default/two",
        "change /data/seen: to \"one\"",
    ] {
        run.is(0, text);
    }
}

#[test]
fn apply_prints_or_writes_what_an_admitted_trigger_generates() {
    let folder = Folder::new();
    folder.rule(&format!("{OF_PODS}, {MAP_FOR_EACH}"));
    folder.write("shop.yaml", POLICIES);
    let apply = |output| {
        folder.run(&format!(
            "apply policy.yaml shop.yaml -r pods.yaml -o {output}"
        ))
    };
    let printed = apply("yaml").out;
    assert_eq!(
        (
            printed.matches("kind: ConfigMap").count(),
            printed.contains("bad")
        ),
        (1, false)
    );
    apply("out/").is(1, "+kind: ConfigMap");
    let read = |name| fs::read_to_string(folder.0.path().join(name)).unwrap();
    assert_eq!(
        read("out/good-mutated.yaml") + "---\n" + &read("out/p-generated.yaml"),
        printed
    );
    apply("yml").is(2, "possible values: text, json, junit, yaml");
}
