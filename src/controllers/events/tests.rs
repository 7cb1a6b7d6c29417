use super::*;
use crate::admission::report::events::{Topic, claimed_owner};
use crate::admission::report::fixtures::{judge, object, policy, request, set_of};
use crate::k8s::reference::is_one_segment;

const ALL: [Topic; 3] = [Topic::Violations, Topic::Skips, Topic::Successes];
const RULES: &str = "
rules:
- {name: a, match: &all {resources: {kinds: [ConfigMap]}}, validate: {pattern: {kind: '*'}}}
- {name: b, match: *all, validate: {message: no good, deny: {conditions: [{key: '{{ request.name }}', operator: Equals, value: bad}]}}}
";

fn reference(kind: &str, name: &str) -> ObjectReference {
    ObjectReference {
        kind: kind.to_owned(),
        name: name.to_owned(),
        ..ObjectReference::default()
    }
}

/// One line for each Event that writing the ConfigMap `name` gives.
fn events(documents: &[Value], name: &str, topics: &[Topic]) -> Vec<String> {
    let mut request = request(object("ConfigMap", json!({ "name": name })), Value::Null);
    let results = judge(&set_of(documents), &mut request);
    let drafter = Drafter {
        object: &ObjectReference::to(request.object()),
        stored: &|key| Some(reference(key.kind.kind(), &key.name)),
    };
    let events = if results.iter().any(|result| result.blocks) {
        drafter.denied(&results, &[reference("Widget", "w")])
    } else {
        drafter.admitted(&results, topics)
    };
    let line = |event: &Event| {
        let event = event.object(Value::Null);
        let fields = [
            "/regarding/kind",
            "/related/kind",
            "/type",
            "/reason",
            "/action",
            "/note",
        ];
        fields.map(|pointer| text(&event, pointer)).join("|")
    };
    events.iter().map(line).collect()
}

#[test]
fn a_denial_is_told_to_the_owner_and_the_policy() {
    let enforcing = policy(&format!("validationFailureAction: Enforce{RULES}"));
    assert_eq!(
        events(&[enforcing], "bad", &ALL),
        [
            "Widget|ConfigMap|Warning|PolicyViolation|Resource Blocked|ConfigMap ns/bad was blocked by policy p/b: no good",
            "ClusterPolicy|ConfigMap|Warning|PolicyViolation|Resource Blocked|ConfigMap ns/bad: [b] fail (blocked); no good",
        ]
    );
}

#[test]
fn an_audit_failure_is_told_to_the_policy_and_the_object() {
    assert_eq!(
        events(&[policy(RULES)], "bad", &ALL),
        [
            "ClusterPolicy|ConfigMap|Warning|PolicyViolation|Resource Passed|ConfigMap ns/bad: [b] fail; no good",
            "ConfigMap||Warning|PolicyViolation|Resource Passed|policy p/a pass: validation rule 'a' passed.",
            "ConfigMap||Warning|PolicyViolation|Resource Passed|policy p/b fail: no good",
        ]
    );
}

#[test]
fn successes_and_skips_are_told_if_wanted() {
    let exception = crate::k8s::yaml::parse(
        "{apiVersion: kyverno.io/v2, kind: PolicyException, metadata: {name: e, namespace: x},
          spec: {exceptions: [{policyName: p, ruleNames: [b]}], match: {any: [{resources: {names: [bad]}}]}}}",
    );
    let documents = [policy(RULES), exception.unwrap()];
    assert_eq!(
        events(&documents, "bad", &ALL),
        [
            "ClusterPolicy|ConfigMap|Normal|PolicyApplied|Resource Passed|ConfigMap ns/bad: pass",
            "ClusterPolicy|ConfigMap|Normal|PolicySkipped|Resource Passed|resource ConfigMap/ns/bad was skipped from rule b due to policy exceptions x/e",
            "PolicyException|ConfigMap|Normal|PolicySkipped|Resource Passed|resource ConfigMap/ns/bad was skipped from policy rule p/b",
        ]
    );
    assert_eq!(events(&documents, "bad", &[Topic::Violations]), [""; 0]);
}

#[test]
fn a_long_note_is_cut_to_what_the_server_takes() {
    let long = policy(&RULES.replace("no good", &"x".repeat(2000)));
    let lines = events(&[long], "bad", &ALL);
    let note = lines[0].rsplit('|').next().unwrap();
    assert!(note.len() == 1024 && note.ends_with("x..."), "{note}");
}

#[test]
fn the_user_outlasts_a_long_message() {
    let long = "x".repeat(2000);
    let mut events = [Event::warning(reference("K", "k"), "", "", &long)];
    draft::requested_by("tom", &mut events);
    let stored = events[0].object(Value::Null);
    assert!(text(&stored, "/note").ends_with("x... (requested by tom)"));
}

#[test]
fn a_count_is_published_ever_less_often_until_it_is_current() {
    let (mut series, start) = (SeriesCache::default(), Instant::now());
    let seen = |seconds| Occurrence {
        path: Some(EnforcementPath::Proxy),
        sender: 1,
        at: start + Duration::from_secs(seconds),
    };
    assert!(!series.repeat(1, seen(0)));
    series.open(1, String::new(), seen(0));
    let mut updates = Vec::new();
    for second in 0..300 {
        assert!(second >= 20 || series.repeat(1, seen(second)));
        if let Some(update) = series.next_update(seen(second).at) {
            series.published(&update);
            updates.push((second, update.count));
        }
    }
    assert_eq!(updates, [(2, 4), (6, 8), (14, 16), (30, 21)]);
    assert!(!series.repeat(1, seen(3600)));
}

#[test]
fn a_write_that_passes_both_paths_counts_once() {
    use EnforcementPath::{Proxy, Webhook};
    let count = |records: &[(EnforcementPath, u64)]| {
        let (mut series, at) = (SeriesCache::default(), Instant::now());
        for &(path, sender) in records {
            let seen = Occurrence {
                path: Some(path),
                sender,
                at,
            };
            if !series.repeat(1, seen) {
                series.open(1, String::new(), seen);
            }
        }
        series
            .next_update(at + Duration::from_secs(60))
            .map_or(1, |update| update.count)
    };
    assert_eq!(count(&[(Webhook, 1), (Proxy, 1)]), 1);
    assert_eq!(count(&[(Webhook, 1), (Proxy, 2)]), 2);
    assert_eq!(
        count(&[
            (Webhook, 1),
            (Webhook, 1),
            (Proxy, 1),
            (Proxy, 1),
            (Proxy, 1)
        ]),
        3
    );
}

#[test]
fn the_managing_owner_is_followed_and_only_plain_names_are_read() {
    let owner = |name, manages| json!({"apiVersion": "v1", "kind": "K", "name": name, "uid": "1", "controller": manages});
    let owned = |owners| json!({"metadata": {"ownerReferences": owners}});
    let claimed = |owners| claimed_owner(&owned(owners), "ns").map(|owner| owner.path());
    assert_eq!(
        claimed(json!([owner("a", false), owner("b", true)])).as_deref(),
        Some("ns/b")
    );
    assert_eq!(claimed(json!([owner("a", false)])).as_deref(), Some("ns/a"));
    assert_eq!(
        claimed(json!([{"apiVersion": "v1", "kind": "K", "name": "a"}])),
        None
    );
    for name in ["", "..", "a/status", "a%2Fb"] {
        assert!(!is_one_segment(name), "{name}");
    }
}
