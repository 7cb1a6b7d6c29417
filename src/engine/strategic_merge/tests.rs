use serde_json::{Value, json};

use super::apply_with_template;
use crate::expr::glob;
use crate::k8s::patch::PatchError;

/// The part of the validate matcher that these patches need.
fn matches(pattern: &Value, value: &Value) -> bool {
    match (pattern, value) {
        (Value::String(pattern), Value::String(text)) => glob::matches(pattern, text),
        (Value::Object(pattern), Value::Object(_)) => pattern
            .iter()
            .all(|(key, inner)| matches(inner, &value[key])),
        _ => false,
    }
}

fn patched_spec(spec: &Value, patch: &Value) -> Result<Option<Value>, PatchError> {
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": spec});
    Ok(
        apply_with_template(&pod, &json!({"spec": patch}), &[], &matches)?
            .map(|pod| pod["spec"].clone()),
    )
}

/// Each row is a Pod's spec, a patch of it, and the result (null for none).
fn assert_rows(rows: Value) {
    for row in rows.as_array().unwrap() {
        let result = patched_spec(&row[0], &row[1]).unwrap();
        assert_eq!(result.unwrap_or_default(), row[2], "patch {}", row[1]);
    }
}

#[test]
fn maps_merge() {
    assert_rows(json!([
        [{"a": {"b": 1}}, {"a": {"c": 2}}, {"a": {"b": 1, "c": 2}}],
        [{"a": 1}, {"a": 1}, null],
        [{"a": 1, "b": 2}, {"a": null}, {"b": 2}],
        [{}, {"a": {"b": null}}, {"a": {}}],
        [{"a": {}}, {"a": {"b": null}}, null],
        [{"a": null}, {"a": {"b": 1}}, {"a": {"b": 1}}],
        [{"a": {"b": 1}}, {"a": {"$patch": "replace", "c": 2}}, {"a": {"c": 2}}],
        [{"a": {"b": 1}}, {"a": {"$patch": "delete"}}, {}],
        [{}, {"a": {}, "b": []}, {"b": []}],
    ]));
}

#[test]
fn lists_merge_by_key_or_are_replaced() {
    assert_rows(json!([
        [{"containers": [{"name": "a"}, {"name": "b", "tty": true}]},
         {"containers": [{"name": "new"}, {"name": "b", "image": "x"}]},
         {"containers": [{"name": "new"}, {"name": "b", "image": "x", "tty": true}, {"name": "a"}]}],
        [{"containers": [{"name": "a", "args": ["1"], "volumeMounts": [{"mountPath": "/a", "name": "v"}]}]},
         {"containers": [{"name": "a", "args": ["2"], "volumeMounts": [{"mountPath": "/b", "name": "v"}]}]},
         {"containers": [{"name": "a", "args": ["2"], "volumeMounts": [{"mountPath": "/b", "name": "v"}, {"mountPath": "/a", "name": "v"}]}]}],
        [{"containers": [{"name": "a", "ports": [{"containerPort": 53, "protocol": "UDP"}, {"containerPort": 53, "protocol": "TCP"}]}]},
         {"containers": [{"name": "a", "ports": [{"containerPort": 53, "name": "dns"}]}]},
         {"containers": [{"name": "a", "ports": [{"containerPort": 53, "protocol": "TCP", "name": "dns"}, {"containerPort": 53, "protocol": "UDP"}]}]}],
        [{"containers": [{"name": "a", "env": [{"name": "E", "value": "1"}, {"name": "E", "value": "2"}]}]},
         {"containers": [{"name": "a", "env": [{"name": "E", "value": "3"}]}]},
         {"containers": [{"name": "a", "env": [{"name": "E", "value": "3"}, {"name": "E", "value": "3"}]}]}],
        [{"tolerations": [{"key": "a"}]}, {"tolerations": [{"key": "b"}]}, {"tolerations": [{"key": "b"}]}],
        [{"tolerations": [{"key": "a"}]}, {"tolerations": []}, {"tolerations": []}],
        [{"volumes": [{"name": "a"}]}, {"volumes": []}, null],
        [{"volumes": [{"name": "a"}, {"name": "b"}]}, {"volumes": [{"name": "a", "$patch": "delete"}]}, {"volumes": [{"name": "b"}]}],
        [{}, {"volumes": [{"name": "a", "$patch": "delete"}]}, null],
        [{"volumes": [{"name": "a"}]}, {"volumes": [{"name": "b"}, {"$patch": "replace"}]}, {"volumes": [{"name": "b"}]}],
    ]));
}

#[test]
fn anchors_in_maps() {
    assert_rows(json!([
        [{"a": 1, "b": null}, {"+(a)": 2, "+(b)": 2, "+(c)": {"+(d)": 2}}, {"a": 1, "b": null, "c": {"d": 2}}],
        [{"on": true}, {"(on)": true, "a": 1}, {"on": true, "a": 1}],
        [{"port": 8080}, {"<(port)": "80*", "a": 1}, {"port": 8080, "a": 1}],
        [{"inner": {"on": "no"}}, {"inner": {"(on)": "yes"}, "a": 1}, null],
        [{}, {"<(absent)": "*", "a": 1}, null],
        [{"dir": {"a": 1}}, {"(dir)": {"+(a)": 2, "+(b)": 2}}, {"dir": {"a": 1, "b": 2}}],
        [{}, {"(dir)": {"+(a)": 2}}, null],
    ]));
}

#[test]
fn anchored_entries_are_templates() {
    let two = json!({"containers": [{"name": "a", "image": "web", "tty": false}, {"name": "b", "image": "db"}]});
    assert_rows(json!([
        [two, {"containers": [{"(image)": "db", "name": "ignored", "stdin": true}]},
         {"containers": [{"name": "b", "image": "db", "stdin": true}, {"name": "a", "image": "web", "tty": false}]}],
        [two, {"containers": [{"(name)": "a", "stdin": true}, {"(name)": "*", "tty": true}]},
         {"containers": [{"name": "a", "image": "web", "stdin": true, "tty": true}, {"name": "b", "image": "db", "tty": true}]}],
        [two, {"containers": [{"(image)": "db", "$patch": "delete"}]}, {"containers": [{"name": "a", "image": "web", "tty": false}]}],
        [two, {"containers": [{"(name)": "c", "stdin": true}]}, null],
        [two, {"initContainers": [{"(name)": "*", "stdin": true}]}, null],
        // The first element has `tty`, and that decides for the second too.
        [two, {"containers": [{"(name)": "*", "+(tty)": true}]}, null],
        [{"tolerations": [{"key": "a"}]}, {"tolerations": [{"(key)": "a", "value": "1"}]}, null],
        [{"steps": [{"name": "a", "run": 1}, {"name": "b", "run": 2}]}, {"steps": [{"(name)": "b", "user": 7}]},
         {"steps": [{"name": "a", "run": 1}, {"name": "b", "run": 2, "user": 7}]}],
    ]));
}

#[test]
fn a_global_anchor_in_a_list_only_tests() {
    let patch = json!({"volumes": [{"<(emptyDir)": {}, "ignored": 1}], "a": 1});
    assert_rows(json!([
        [{"volumes": [{"name": "x"}, {"name": "y", "emptyDir": {}}]}, patch, {"volumes": [{"name": "x"}, {"name": "y", "emptyDir": {}}], "a": 1}],
        [{"volumes": [{"name": "x"}]}, patch, null],
        [{"volumes": []}, patch, {"volumes": [], "a": 1}],
        [{}, patch, null],
    ]));
}

#[test]
fn merge_keys_depend_on_the_kind() {
    let shaped = |name: &str| json!({"metadata": {"finalizers": [name, "both"]}, "spec": {"template": {"spec": {"containers": [{"name": name}]}}}});
    let cases: [(&str, &str, &[&str], Value, usize); 3] = [
        (
            "apps/v1",
            "Deployment",
            &[],
            json!(["new", "both", "old"]),
            2,
        ),
        (
            "example.com/v1",
            "Deployment",
            &[],
            json!(["new", "both"]),
            1,
        ),
        (
            "example.com/v1",
            "Rollout",
            &["spec", "template"],
            json!(["new", "both"]),
            2,
        ),
    ];
    for (api_version, kind, template, finalizers, containers) in cases {
        let mut resource = shaped("old");
        resource["apiVersion"] = api_version.into();
        resource["kind"] = kind.into();
        let patched = apply_with_template(&resource, &shaped("new"), template, &matches)
            .unwrap()
            .unwrap();
        assert_eq!(patched["metadata"]["finalizers"], finalizers);
        assert_eq!(
            patched["spec"]["template"]["spec"]["containers"]
                .as_array()
                .unwrap()
                .len(),
            containers
        );
    }
}

#[test]
fn errors_give_the_cause() {
    let many = json!({"containers": vec![json!({"name": "a"}); 1000]});
    let cases = [
        (
            json!({"containers": [{"name": "a", "env": "x"}]}),
            json!({"containers": [{"name": "a", "env": [1]}]}),
            "the patch has a list at /spec/containers/0/env/, where the resource has a string",
        ),
        (
            json!({}),
            json!({"$patch": "drop"}),
            "`$patch` must be merge, replace or delete",
        ),
        (
            many.clone(),
            json!({"containers": [{"(name)": "*", "image": "x".repeat(100_000)}]}),
            "the patch produces more than 32 MiB of data",
        ),
        (
            many,
            json!({"containers": [{"name": "a", "image": "x".repeat(100_000)}]}),
            "the patch produces more than 32 MiB of data",
        ),
    ];
    for (spec, patch, expected) in cases {
        assert_eq!(
            patched_spec(&spec, &patch).unwrap_err().to_string(),
            expected
        );
    }
}
