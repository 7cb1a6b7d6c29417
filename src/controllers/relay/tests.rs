use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::failed_creates::{Counts, is_recent};
use super::quote::Quote;
use crate::admission::backstop::Plan;
use crate::admission::report::fixtures::{policy, set_of};
use crate::engine::Exclusions;
use crate::k8s::pointer::text;

const RULES: &str = "
validationFailureAction: Enforce
rules:
- {name: a, match: &created {resources: {kinds: [Pod, Job], names: ['*']}}, validate: {message: no good, deny: {}}}
- {name: 'a: b  c', match: *created, validate: {message: worse, deny: {}}}
- {name: audit, match: *created, validate: {failureAction: Audit, deny: {}}}
- {name: maps, match: {resources: {kinds: [ConfigMap]}}, validate: {deny: {}}}
";
const NATIVE: &str = "kubegate.clusterpolicy.p";
const POD: &str = "pods \"web-x7k2p\"";

fn exclusions() -> Exclusions {
    Exclusions::new("kubegate", true, &[], &[], &[])
}

fn plan_of(policy: &Value) -> Plan {
    let set = set_of(std::slice::from_ref(policy));
    Plan::new(&set, &exclusions(), "kubegate", &Default::default())
}

fn event(subject: &str, native: &str, reason: &str) -> Value {
    json!({
        "metadata": {"namespace": "ns"},
        "involvedObject": {"apiVersion": "apps/v1", "kind": "ReplicaSet", "namespace": "ns", "name": "web", "uid": "1"},
        "message": format!(
            "Error creating: {subject} is forbidden: ValidatingAdmissionPolicy '{native}' with binding '{native}' denied request: {reason}"
        ),
    })
}

fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

fn read(policy: &Value, event: &Value) -> Option<String> {
    let set = set_of(std::slice::from_ref(policy));
    let denial = Quote::in_event(event)?.denial(&set, &exclusions(), &plan_of(policy))?;
    let (object, result) = (denial.object, denial.result);
    let parts = [&*object.kind, &object.path(), &result.rule, &result.message];
    Some(parts.join("|"))
}

#[test]
fn the_messages_of_the_translation_lead_back_to_their_rules() {
    let policy = policy(RULES);
    let native = plan_of(&policy).validating.natives[NATIVE].policy();
    let found = [0, 1].map(|index| {
        let pointer = format!("/spec/validations/{index}/message");
        let reason = text(&native, &pointer);
        read(&policy, &event(POD, NATIVE, reason)).unwrap()
    });
    assert_eq!(
        found,
        ["Pod|ns/web-|a|no good", "Pod|ns/web-|a: b  c|worse"]
    );
}

#[test]
fn only_a_generated_name_loses_its_end() {
    let policy = policy(RULES);
    let of_pod = event(POD, NATIVE, "policy p rule a: not web-x7k2p");
    assert_eq!(read(&policy, &of_pod).unwrap(), "Pod|ns/web-|a|not web-");
    let of_job = with(
        event("jobs.batch \"web-2912\"", NATIVE, "policy p rule a: no"),
        json!({"involvedObject": {"apiVersion": "batch/v1", "kind": "CronJob"}}),
    );
    assert_eq!(read(&policy, &of_job).unwrap(), "Job|ns/web-2912|a|no");
}

#[test]
fn what_the_backstop_cannot_have_said_is_ignored() {
    let (policy, reason) = (policy(RULES), "policy p rule a: no");
    let about = |patch| with(event(POD, NATIVE, reason), json!({"involvedObject": patch}));
    assert!(read(&policy, &about(json!({}))).is_some());
    for forged in [
        about(json!({"namespace": "other"})),
        about(json!({"kind": "Deployment"})),
        about(json!({"uid": null})),
        event(POD, "another-tool", reason),
        event(POD, NATIVE, "policy q rule a: no"),
        event(POD, NATIVE, "policy p rule absent: no"),
        event(POD, NATIVE, "policy p rule audit: no"),
        event(POD, NATIVE, "policy p rule maps: no"),
        event("configmaps \"settings\"", NATIVE, "policy p rule maps: no"),
        event("pods \"call this number\"", NATIVE, reason),
    ] {
        assert_eq!(read(&policy, &forged), None, "{forged}");
    }
}

#[test]
fn a_namespaced_policy_hears_only_from_its_namespace() {
    let is_read = |namespace: &str| {
        let own = json!({"kind": "Policy", "metadata": {"namespace": namespace}});
        let native = format!("kubegate.policy.{namespace}.p");
        let event = event(POD, &native, &format!("policy {namespace}/p rule a: no"));
        read(&with(policy(RULES), own), &event).is_some()
    };
    assert!(is_read("ns") && !is_read("other"));
}

#[test]
fn a_message_is_one_short_line() {
    let reason = format!("policy p rule a: one\ntwo\u{1b}{}", "x".repeat(9000));
    let line = read(&policy(RULES), &event(POD, NATIVE, &reason)).unwrap();
    assert!(line.contains("|one two x") && line.len() < 550, "{line}");
}

#[test]
fn only_a_rise_in_an_events_count_is_news() {
    let mut counts = Counts::default();
    let increases = [7, 7, 10, 1_000_000]
        .map(|count| counts.increase(&json!({"metadata": {"uid": "1"}, "count": count})));
    assert_eq!(increases, [1, 0, 3, 100]);
}

#[test]
fn neither_an_old_event_nor_one_from_the_future_is_recent() {
    let now = Timestamp::now();
    let at =
        |minutes| json!({"lastTimestamp": (now + SignedDuration::from_mins(minutes)).to_string()});
    let events = [at(-1), at(-3), at(60), json!({})];
    assert_eq!(
        events.map(|it| is_recent(&it, now)),
        [true, false, false, false]
    );
}
