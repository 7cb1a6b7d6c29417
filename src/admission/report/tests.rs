//! What is kept of a decision, and what is withheld.

use serde_json::{Value, json};

use super::admission_record::AdmissionRecord;
use super::fixtures::{decision, judge, object, policy, request, set_of};
use super::redact::publishable;
use super::{Created, EnforcementPath};
use crate::k8s::support::clipped;

fn needs_team(action: &str) -> Value {
    policy(&format!(
        "
validationFailureAction: {action}
rules:
- name: team
  match: {{resources: {{kinds: [ConfigMap]}}}}
  validate: {{message: '{{{{ request.object.metadata.name }}}} has no team', deny: {{}}}}"
    ))
}

fn previewed(
    action: &str,
    metadata: Value,
    created: Option<(&str, &str)>,
) -> Option<AdmissionRecord> {
    let mut request = request(object("ConfigMap", metadata), Value::Null);
    let results = judge(&set_of(&[needs_team(action)]), &mut request);
    let created = created.map(|(name, uid)| Created {
        name: name.to_owned(),
        uid: uid.to_owned(),
    });
    AdmissionRecord::of(
        &decision(EnforcementPath::Proxy, &request, &results),
        || created,
    )
}

fn summary(record: Option<AdmissionRecord>) -> Option<String> {
    record.map(|s| {
        format!(
            "{} [{}] {}",
            s.object.name, s.object.uid, s.results[0].message
        )
    })
}

#[test]
fn what_a_preview_generated_is_never_kept() {
    let generated = || json!({"generateName": "web-", "name": "web-abcde", "uid": "made-up"});
    let named = json!({"generateName": "web-", "name": "web-0", "uid": "made-up"});
    for (action, metadata, created, expected) in [
        (
            "Audit",
            generated(),
            Some(("web-x7k2p", "1")),
            Some("web-x7k2p [1] web-x7k2p has no team"),
        ),
        ("Audit", generated(), None, None),
        (
            "Audit",
            named.clone(),
            None,
            Some("web-0 [] web-0 has no team"),
        ),
        (
            "Enforce",
            generated(),
            None,
            Some("web- [] web- has no team"),
        ),
        ("Enforce", named, None, Some("web-0 [] web-0 has no team")),
    ] {
        assert_eq!(
            summary(previewed(action, metadata, created)).as_deref(),
            expected
        );
    }
}

#[test]
fn an_object_that_was_replaced_is_not_the_one_that_was_written() {
    let record = previewed("Audit", json!({"name": "a"}), Some(("a", "1"))).unwrap();
    assert!(record.is_stored_as(&json!({"metadata": {"uid": "1"}})));
    assert!(!record.is_stored_as(&json!({"metadata": {"uid": "2"}})));
}

#[test]
fn a_write_that_the_webhook_saw_counts_only_once_it_is_stored() {
    let seen = |new: Value, old: Value| {
        let old = if old.is_null() {
            old
        } else {
            object("ConfigMap", old)
        };
        let request = request(object("ConfigMap", new), old);
        AdmissionRecord::of(&decision(EnforcementPath::Webhook, &request, &[]), || None).unwrap()
    };
    let live = |version, created| json!({"metadata": {"uid": "1", "resourceVersion": version, "creationTimestamp": created}});
    let (now, long_ago) = (crate::k8s::support::now(), "2001-01-01T00:00:00Z");
    let created = seen(json!({"name": "a"}), Value::Null);
    assert!(created.is_stored_as(&live("5", now.as_str())));
    assert!(!created.is_stored_as(&live("5", long_ago)));
    let old = json!({"name": "a", "uid": "1", "resourceVersion": "5"});
    let updated = seen(json!({"name": "a", "labels": {"new": ""}}), old.clone());
    assert!(updated.is_stored_as(&live("6", long_ago)));
    assert!(!updated.is_stored_as(&live("5", long_ago)));
    assert!(seen(old.clone(), old).is_stored_as(&live("5", long_ago)));
}

fn published(kind: &str, rule: &str) -> String {
    let set = set_of(&[policy(&format!(
        "{{background: false, rules: [{{name: r, match: {{resources: {{kinds: [{kind}]}}}}, {rule}}}]}}"
    ))]);
    let mut written = object(kind, json!({"name": "s"}));
    written["data"] = json!({"key": "aHVudGVyMg=="});
    let mut request = request(written, Value::Null);
    let result = publishable(&judge(&set, &mut request)[0], request.target());
    let properties: String = result.properties.into_values().collect();
    format!("{}{properties}", result.message)
}

#[test]
fn a_secret_is_never_quoted() {
    let key = "{{ request.object.data.key }}";
    let decoded = "{{ base64_decode(request.object.data.key) }}";
    let is_one = "key: 1, operator: Equals";
    for rule in [
        format!("validate: {{message: 'bad {decoded}', pattern: {{data: {{key: x}}}}}}"),
        format!("validate: {{message: bad, pattern: {{data: {{'{decoded}': x}}}}}}"),
        format!("validate: {{deny: {{conditions: [{{{is_one}, value: 1, message: '{key}'}}]}}}}"),
        format!(
            "preconditions: [{{{is_one}, value: 2, message: '{key}'}}], validate: {{deny: {{}}}}"
        ),
        "validate: {cel: {expressions: [{expression: 'false', messageExpression: object.data.key}]}}".to_owned(),
        format!("reportProperties: {{seen: '{key}'}}, validate: {{pattern: {{kind: '*'}}}}"),
    ] {
        let quotes = |text: String| text.contains("aHVudGVyMg") || text.contains("hunter2");
        assert!(quotes(published("ConfigMap", &rule)), "{rule}");
        for kind in ["Secret", "TokenReview", "TokenRequest"] {
            assert!(!quotes(published(kind, &rule)), "{kind}: {rule}");
        }
    }
    for path in [
        "/api/v1/namespaces/ns/secrets/s",
        "/api/v1/namespaces/ns/%73ecrets/s",
        "/api/v1/namespaces/ns/serviceaccounts/a/token",
        "/apis/authentication.k8s.io/v1/tokenreviews",
    ] {
        let looked_up = format!(
            "context: [{{name: s, apiCall: {{urlPath: '{path}'}}}}],
            validate: {{message: 'bad {{{{ s.data.key }}}}', deny: {{}}}}"
        );
        assert_eq!(
            published("ConfigMap", &looked_up),
            "bad {{ s.data.key }} (details are withheld, as they may quote a Secret)"
        );
    }
}

#[test]
fn a_message_without_variables_is_kept_for_a_secret() {
    assert_eq!(
        published(
            "Secret",
            "validate: {message: bad, pattern: {data: {key: x}}}"
        ),
        "validation error: bad. rule r failed at path /data/key/"
    );
}

#[test]
fn text_is_clipped_between_characters() {
    assert_eq!(clipped("ééé", 6), "ééé");
    assert_eq!(clipped("éééé", 6), "é...");
}
