//! Seeded searches for input that breaks the parsers and mergers on the write path.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::body;
use crate::k8s::patch::carry::tests::schema;
use crate::k8s::patch::carry::{Mode, carry};
use crate::k8s::patch::{apply, json, merge, retain, strategic};
use crate::proxy::classify::Route;
use crate::proxy::query::Query;

fn word(words: &'static [&'static str]) -> impl Strategy<Value = String> {
    prop::sample::select(words).prop_map(str::to_owned)
}

fn tree(keys: &'static [&'static str], null: Value) -> impl Strategy<Value = Value> {
    let leaves = vec![
        null,
        json!(1),
        json!(80),
        json!("a"),
        json!("TCP"),
        json!("replace"),
        json!("delete"),
    ];
    let node = prop::sample::select(leaves).prop_recursive(3, 24, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::Array),
            prop::collection::vec((word(keys), inner), 0..4).prop_map(Value::from_iter),
        ]
    });
    prop::collection::vec((word(keys), node), 0..4).prop_map(Value::from_iter)
}

fn object() -> impl Strategy<Value = Value> {
    tree(
        &[
            "containers",
            "ports",
            "finalizers",
            "selector",
            "name",
            "port",
            "protocol",
        ],
        json!(false),
    )
}

fn patch() -> impl Strategy<Value = Value> {
    const KEYS: &[&str] = &[
        "containers",
        "finalizers",
        "name",
        "$patch",
        "$retainKeys",
        "$setElementOrder/containers",
        "$deleteFromPrimitiveList/finalizers",
    ];
    tree(KEYS, Value::Null)
}

fn joined(words: &'static [&'static str], joint: &'static str) -> impl Strategy<Value = String> {
    prop::collection::vec(word(words), 0..9)
        .prop_map(move |parts| parts.iter().map(|part| format!("{joint}{part}")).collect())
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_change_carried_onto_its_own_start_gives_its_end(before in object(), after in object()) {
        let mut onto = before.clone();
        carry(&before, &after, &mut onto, schema().root(), Mode::Whole);
        prop_assert_eq!(onto, after);
    }

    #[test]
    fn a_merge_patch_between_two_objects_joins_them(mut before in object(), after in object()) {
        let patch = merge::between(&before, &after);
        json_patch::merge(&mut before, &patch);
        prop_assert_eq!(before, after);
    }

    #[test]
    fn any_patch_leaves_an_object_or_an_error(stored in object(), other in object(), patch in patch()) {
        let schema = schema();
        prop_assert!(strategic::apply(stored.clone(), &patch, schema.root()).map_or(true, |patched| patched.is_object()));
        let mut result = apply::overlay(stored.clone(), &patch, schema.root());
        carry(&stored, &other, &mut result, schema.root(), Mode::Apply);
        retain::additions(&patch, &other, &stored, &mut result, schema.root());
        prop_assert!(result.is_object());
    }

    #[test]
    fn a_json_patch_that_only_tests_changes_nothing(
        stored in object(),
        op in word(&["add", "remove", "replace", "move", "copy", "test", "other"]),
        path in joined(&["containers", "name", "0", "-", "-1", "-0", "-99999999999999999999", "~", "~1", ""], "/"),
        from in joined(&["containers", "0", "-1"], "/"),
    ) {
        let patched = json::server::apply(stored.clone(), &[json!({"op": op, "path": path, "from": from, "value": null})]);
        prop_assert!(op != "test" || patched.map_or(true, |patched| patched == stored));
    }

    #[test]
    fn a_post_under_the_resource_api_is_never_waved_through(
        rest in joined(&["namespaces", "pods", "a", "exec", "proxy", "status", "watch", "", "..", "%2F", "%ff", "%"], "/"),
    ) {
        for root in ["/api/v1/pods", "/apis/apps/v1/namespaces"] {
            let route = Route::parse(&http::Method::POST, &format!("{root}{rest}"), false);
            prop_assert!(!matches!(route, Ok(None)));
        }
    }

    #[test]
    fn a_preview_query_is_always_dry(raw in joined(&["dryRun", "=", "&", "%52", "%", "+", ";", "All", "%26", "#", "é"], "")) {
        if let Ok(query) = Query::parse(&raw) {
            let sent = Query::parse(&query.with("dryRun", &["All"]).encode()).unwrap();
            prop_assert_eq!(sent.all("dryRun").collect::<Vec<_>>(), ["All"]);
        }
    }

    #[test]
    fn a_body_is_an_object_or_an_error(text in joined(&["{", "}", "[", "\"a\"", ":", ",", "- ", "\n", "&a ", "*a", "<<", " ", "\\u"], "")) {
        for media_type in ["application/json", "application/yaml", body::PROTOBUF] {
            prop_assert!(body::object(media_type, text.as_bytes()).map_or(true, |value| value.is_object()));
        }
    }
}
