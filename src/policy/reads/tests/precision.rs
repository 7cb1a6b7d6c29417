//! What is read no more than it has to be, and what stays within bounds.

use serde_json::{Value, json};

use super::{leaves, parse, set, target};
use crate::k8s::attributes::Operation;

/// The footprint on a Pod, or on `kind` of `apps/v1`, with `lookup` if it looks something up.
fn read_of(kind: &str, body: &Value) -> String {
    let version = if kind == "Pod" { "v1" } else { "apps/v1" };
    let object = json!({"apiVersion": version, "kind": kind});
    let set = set(body);
    let selection = set.select(&target(&object, Operation::Create));
    let footprint = selection.footprints().next().unwrap();
    let mut words = leaves(&footprint.object);
    words.extend(footprint.looks_up.then(|| "lookup".to_owned()));
    words.join(" ")
}

#[test]
fn common_rules_read_just_what_they_name() {
    let cases = parse(include_str!("precision.yaml"));
    let wrong = cases.as_array().unwrap().iter().filter_map(|case| {
        let read = read_of(case["on"].as_str().unwrap_or("Pod"), &case["rule"]);
        (case["reads"] != read).then(|| format!("{case}\n{read}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn pod_security_leaves_alone_what_the_server_adds_to_containers() {
    let read = read_of(
        "Pod",
        &parse("validate: {podSecurity: {level: restricted}}"),
    );
    assert!(read.contains("spec.containers.*.securityContext!"));
    for unread in [
        "metadata!",
        "spec!",
        "*!",
        "containers.*.*",
        "volumeMounts",
        "resources",
    ] {
        assert!(!read.contains(unread), "{unread} in {read}");
    }
}

/// A rule whose message shows the last of `count` variables, each made from the one before.
fn chained(count: usize, step: &str) -> Value {
    let entry = |index: usize| {
        let before = index
            .checked_sub(1)
            .map_or("request.object.spec".to_owned(), |it| format!("v{it}"));
        json!({"name": format!("v{index}"), "variable": {"jmesPath": step.replace('$', &before)}})
    };
    let message = format!("{{{{ v{} }}}}", count - 1);
    json!({"context": Value::from_iter((0..count).map(entry)), "validate": {"message": message, "deny": {}}})
}

#[test]
fn long_chains_of_variables_take_bounded_work_and_depth() {
    assert_eq!(read_of("Pod", &chained(200, "[$, $]")), "spec!");
    let deep = format!("spec{}!", ".a".repeat(31));
    assert_eq!(read_of("Pod", &chained(200, "$.a")), deep);
    assert_eq!(read_of("Pod", &chained(40, "$.a || $.b")), "! lookup");
}

#[test]
fn the_deepest_expressions_fit_the_stack() {
    let message = format!("{{{{ request.object.spec{} }}}}", " || a".repeat(60));
    let rule = json!({"validate": {"message": message, "deny": {}}});
    assert_eq!(read_of("Pod", &rule), "spec!");
    let expression = format!("object.spec.a{} == 1", " + 1".repeat(150));
    let policy = json!({"validations": [{"expression": expression}]});
    assert_eq!(read_of("Pod", &policy), "spec.a");
}
