//! The warnings of a reply keep to the API server's budget.

use std::collections::BTreeSet;

use base64::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

const LEFT_OUT: &str = "kubegate left out further warnings, for lack of room: ";

/// Audit rules that fail on the ConfigMap `name`.
fn auditing(name: &str, count: usize, message: &str) -> String {
    let rule = |number| {
        format!(
            "
- name: {name}-{number:03}
  match: {{any: [{{resources: {{kinds: [ConfigMap], names: [{name}]}}}}]}}
  validate: {{failureAction: Audit, message: '{message}', deny: {{}}}}"
        )
    };
    (0..count).map(rule).collect()
}

fn texts(reply: &Reply) -> Vec<String> {
    let values = reply.headers.get_all("Warning").iter();
    let text = |value: &http::HeaderValue| {
        let value = str::from_utf8(value.as_bytes()).unwrap();
        serde_json::from_str(value.strip_prefix("299 - ").unwrap()).unwrap()
    };
    values.map(text).collect()
}

#[test]
fn warnings_fit_the_budget_are_shown_once_and_are_counted_when_left_out() {
    let lab = Lab::new().with_client_certificates();
    let cases = [
        ("whole", 2, "x".repeat(1500)),
        ("cut", 10, "x".repeat(500)),
        ("long", 45, "x".repeat(500)),
        ("many", 120, "x".to_owned()),
        ("wide", 20, "🚫".repeat(300)),
    ];
    let rules = cases
        .iter()
        .map(|(name, count, text)| auditing(name, *count, text));
    let proxy = lab.enforce(&rules.collect::<String>());
    let dry = format!("{CONFIG_MAPS}?dryRun=All");
    eventually("the webhook warns", || {
        !texts(&lab.direct.post(&dry, &config_map("cut", "blue"))).is_empty()
    });

    // The webhook judges a token's write too, and skips a certificate's.
    let [carol, tom] = lab.developers().map(|user| proxy.client(user));
    for (writer, client) in [("carol", &carol), ("tom", &tom), ("direct", &lab.direct)] {
        for (name, count, message) in &cases {
            let object = with(config_map(name, "blue"), json!({"bogus": 1}));
            let reply = client.create(&object);
            let (shown, case) = (texts(&reply), format!("{writer}, {name}"));
            let bytes = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
                name.as_str().len() + value.len() + 4
            };
            assert!(
                reply.headers.iter().map(bytes).sum::<usize>() < 16_000,
                "{case}"
            );
            assert!(reply.headers.len() < 100, "{case}");
            assert!(shown.concat().chars().count() <= 4096, "{case}: {shown:?}");
            assert_eq!(shown[0], "unknown field \"bogus\"", "{case}");
            reply.ok();
            lab.direct.delete(&path(&object)).ok();

            let ours = Vec::from_iter(shown.iter().filter(|text| text.starts_with("policy ")));
            let rules = BTreeSet::from_iter(ours.iter().map(|text| text.split(':').next()));
            assert_eq!(rules.len(), ours.len(), "{case}: {shown:?}");
            let left_out = shown.last().unwrap().strip_prefix(LEFT_OUT);
            let left_out: usize = left_out.map_or(0, |count| count.parse().unwrap());
            assert_eq!(ours.len() + left_out, *count, "{case}: {shown:?}");
            assert_eq!(left_out > 0, *count > 10, "{case}");
            let is_right = |text: &&String| match *name {
                "whole" | "many" => text.ends_with(message),
                _ => text.chars().count() == 256,
            };
            assert!(ours.iter().all(is_right), "{case}: {shown:?}");
        }
    }
}

#[test]
fn a_write_is_mutated_once_when_the_servers_warnings_leave_no_room_for_the_webhooks_proof() {
    const APPEND: &str = "
- name: append
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {data: {color: '{{ request.object.data.color }}!'}}}
";
    let lab = Lab::new();
    let proxy = lab.enforce(APPEND);
    let dry = format!("{CONFIG_MAPS}?dryRun=All");
    eventually("the webhook mutates", || {
        lab.direct.post(&dry, &config_map("c", "blue")).ok()["data"]["color"] == "blue!"
    });
    let mut object = config_map("c", "blue");
    for number in 0..40 {
        object[format!("{number}{}", "x".repeat(200))] = 1.into();
    }
    let tom = proxy.client(&lab.plane.tom);
    for target in [&dry, CONFIG_MAPS] {
        let reply = tom.post(target, &object);
        let warnings = reply.warnings();
        assert_eq!(reply.ok()["data"]["color"], "blue!");
        assert!(warnings.contains("unknown field") && !warnings.contains("kubegate-mutation"));
    }

    // Nothing can quiet another webhook that comes before ours.
    let talker = Stub::https(&lab.plane.authority, |request| {
        let review: Value =
            serde_json::from_str(request.split_once("\r\n\r\n").unwrap().1).unwrap();
        let warnings = Vec::from_iter((0..40).map(|number| format!("{number:0200}")));
        let response =
            json!({"uid": review["request"]["uid"], "allowed": true, "warnings": warnings});
        Answer::Json(
            200,
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
        )
    });
    let authority = BASE64_STANDARD.encode(lab.plane.authority.pem());
    let hooks = json!({"webhooks": [{
        "name": "talker.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": talker.url(), "caBundle": authority},
        "objectSelector": {"matchLabels": {"talk": "yes"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]}],
    }]});
    let registration = named(
        "admissionregistration.k8s.io/v1",
        "MutatingWebhookConfiguration",
        "a-talker",
    );
    lab.direct.create(&with(registration, hooks)).ok();
    let object = labelled(config_map("talked-of", "blue"), "talk", "yes");
    eventually("it talks", || {
        !lab.direct.post(&dry, &object).warnings().is_empty()
    });
    assert_mentions(tom.create(&object).failed(403), &["4,096 characters"]);
}
