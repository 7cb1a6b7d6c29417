use serde_json::{Value, json};

use super::apply;

fn resource() -> Value {
    json!({"list": [1, 2, 3], "map": {"a/b": 1, "-1": 2}})
}

#[test]
fn operations_follow_the_standard_and_the_leniencies() {
    let cases = [
        (
            json!({"op": "add", "path": "/list/1", "value": 9}),
            json!({"list": [1, 9, 2, 3]}),
        ),
        (
            json!({"op": "add", "path": "/list/-", "value": 9}),
            json!({"list": [1, 2, 3, 9]}),
        ),
        (
            json!({"op": "add", "path": "/list/-1", "value": 9}),
            json!({"list": [1, 2, 3, 9]}),
        ),
        (
            json!({"op": "add", "path": "/list/-2", "value": 9}),
            json!({"list": [1, 2, 9, 3]}),
        ),
        (
            json!({"op": "add", "path": "/new/a~1b/c", "value": 9}),
            json!({"new": {"a/b": {"c": 9}}}),
        ),
        (
            json!({"op": "add", "path": "/new/-", "value": 9}),
            json!({"new": [9]}),
        ),
        (
            json!({"op": "add", "path": "/new/-1", "value": 9}),
            json!({"new": [9]}),
        ),
        (
            json!({"op": "add", "path": "/new/2", "value": 9}),
            json!({"new": [null, null, 9]}),
        ),
        (
            json!({"op": "add", "path": "/list/4/a", "value": 9}),
            json!({"list": [1, 2, 3, null, {"a": 9}]}),
        ),
        (
            json!({"op": "remove", "path": "/list/-1"}),
            json!({"list": [1, 2]}),
        ),
        (
            json!({"op": "remove", "path": "/map/-1"}),
            json!({"map": {"-1": null}}),
        ),
        (json!({"op": "remove", "path": "/list/7"}), json!({})),
        (json!({"op": "remove", "path": "/absent/deeper"}), json!({})),
        (
            json!({"op": "replace", "path": "/list/-1", "value": 9}),
            json!({"list": [1, 2, 9]}),
        ),
        (
            json!({"op": "move", "from": "/list/0", "path": "/list/-"}),
            json!({"list": [2, 3, 1]}),
        ),
        (
            json!({"op": "copy", "from": "/list/-1", "path": "/last"}),
            json!({"last": 3}),
        ),
        (
            json!({"op": "test", "path": "/map/a~1b", "value": 1}),
            json!({}),
        ),
        (
            json!({"op": "test", "path": "/absent", "value": null}),
            json!({}),
        ),
    ];
    for (operation, change) in cases {
        let mut expected = resource();
        json_patch::merge(&mut expected, &change);
        assert_eq!(
            apply(&resource(), &json!([operation])),
            Ok(expected),
            "{operation}"
        );
    }
}

#[test]
fn add_creates_the_lists_and_elements_in_the_middle_of_its_path() {
    let held = json!({"a": [{"b": [1]}, {"b": [2]}]});
    for (before, path, after) in [
        (json!({}), "/a/-1/b/-1", json!({"a": [{"b": [9]}]})),
        (json!({}), "/a/-/b/-", json!({"a": [{"b": [9]}]})),
        (json!({}), "/a/0/b/0", json!({"a": [{"b": [9]}]})),
        (json!({}), "/a/1/b", json!({"a": [null, {"b": 9}]})),
        (json!({}), "/a/-1/-1/-/b", json!({"a": [[[{"b": 9}]]]})),
        (json!({"a": []}), "/a/-1/b", json!({"a": [{"b": 9}]})),
        (json!({"a": null}), "/a/-1/b", json!({"a": [{"b": 9}]})),
        (json!({"a": {}}), "/a/-1/b", json!({"a": {"-1": {"b": 9}}})),
        (
            held.clone(),
            "/a/-1/b/-1",
            json!({"a": [{"b": [1]}, {"b": [2, 9]}]}),
        ),
        (
            held.clone(),
            "/a/-2/b/-1",
            json!({"a": [{"b": [1, 9]}, {"b": [2]}]}),
        ),
        (
            held,
            "/a/-/b/-1",
            json!({"a": [{"b": [1]}, {"b": [2]}, {"b": [9]}]}),
        ),
    ] {
        let operations = json!([{"op": "add", "path": path, "value": 9}]);
        assert_eq!(apply(&before, &operations), Ok(after), "{path} on {before}");
    }
}

#[test]
fn errors_name_the_operation_and_the_cause() {
    let cases = [
        (
            json!({"op": "add", "path": "/list/5", "value": 9}),
            "the list's length is 3",
        ),
        (
            json!({"op": "add", "path": "/list/-5", "value": 9}),
            "the list's length is 3",
        ),
        (
            json!({"op": "add", "path": "/new/-2/a", "value": 9}),
            "the list has no element -2",
        ),
        (
            json!({"op": "add", "path": "/list/0/a", "value": 9}),
            "leads through a number",
        ),
        (
            json!({"op": "add", "path": "/new/999999999999", "value": 9}),
            "past the end",
        ),
        (
            json!({"op": "add", "path": "/list/18446744073709551615/a", "value": 9}),
            "past the end",
        ),
        (
            json!({"op": "add", "path": "/a".repeat(100_000), "value": 9}),
            "levels deep",
        ),
        (
            json!({"op": "add", "path": "spec", "value": 9}),
            "must start with /",
        ),
        (json!({"op": "add", "path": "/a"}), "add needs a `value`"),
        (
            json!({"op": "replace", "path": "/absent", "value": 9}),
            "nothing at /absent",
        ),
        (
            json!({"op": "copy", "from": "/absent", "path": "/a"}),
            "nothing at /absent",
        ),
        (
            json!({"op": "move", "from": "/map", "path": "/map/a"}),
            "into itself",
        ),
        (
            json!({"op": "test", "path": "/list/0", "value": 2}),
            "the test of /list/0 failed",
        ),
        (
            json!({"op": "delete", "path": "/list"}),
            "unknown op \"delete\"",
        ),
        (json!("add"), "`op` must be given"),
    ];
    for (operation, cause) in cases {
        let operations = json!([{"op": "remove", "path": "/absent"}, operation]);
        let error = apply(&resource(), &operations).unwrap_err().to_string();
        assert!(
            error.starts_with("operation 1: ") && error.contains(cause),
            "{error}"
        );
    }
}

#[test]
fn copies_cannot_grow_or_deepen_the_resource_without_bound() {
    let doubling = vec![json!({"op": "copy", "from": "/list", "path": "/list/-"}); 60];
    let error = apply(&resource(), &doubling.into())
        .unwrap_err()
        .to_string();
    assert!(error.contains("more than 32 MiB"), "{error}");

    let deepening = vec![json!({"op": "copy", "from": "/map", "path": "/map/inner"}); 500];
    let error = apply(&resource(), &deepening.into())
        .unwrap_err()
        .to_string();
    assert!(error.contains("128 levels deep"), "{error}");
}

#[test]
fn the_result_is_still_an_object() {
    let error = apply(
        &resource(),
        &json!([{"op": "replace", "path": "", "value": 1}]),
    )
    .unwrap_err();
    assert_eq!(
        error.to_string(),
        "the patch replaces the whole resource with a number"
    );
}
