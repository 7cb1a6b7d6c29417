use serde_json::{Value, json};

use super::entry::{self, ReportEntry};
use super::rules::{self, ReportScope};
use super::*;
use crate::admission::report::EnforcementPath;
use crate::admission::report::admission_record::AdmissionRecord;
use crate::admission::report::backlog::BackgroundResult;
use crate::admission::report::fixtures::{
    SecretLookups, decision, judge, object, policy, request, set_of,
};
use crate::cluster::catalog::ListableResource;
use crate::engine::{Exclusions, RuleResult, Status};
use crate::k8s::pointer::{items, text};
use crate::k8s::reference::ObjectReference;

const RULES: &str = "
rules:
- {name: blue, match: {resources: {kinds: [ConfigMap]}}, validate: {pattern: {metadata: {labels: {color: blue}}}}}
- {name: mark, match: {resources: {kinds: [ConfigMap]}}, mutate: {patchStrategicMerge: {metadata: {labels: {marked: x}}}}}
- name: update
  match: {resources: {kinds: [ConfigMap], operations: [UPDATE], selector: {matchLabels: {color: pink}}}}
  validate: {deny: {}}
";

fn config_map(labels: Value) -> Value {
    object(
        "ConfigMap",
        json!({"name": "c", "uid": "1", "labels": labels}),
    )
}

fn write(policy: &Value, object: Value, old: Value) -> AdmissionRecord {
    let mut request = request(object, old);
    let results = judge(&set_of(std::slice::from_ref(policy)), &mut request);
    AdmissionRecord::of(
        &decision(EnforcementPath::Proxy, &request, &results),
        || None,
    )
    .unwrap()
}

/// What the report of `live` should hold.
fn merged(
    policy: &Value,
    stored: &[ReportEntry],
    writes: &[&AdmissionRecord],
    live: &Value,
) -> Vec<ReportEntry> {
    let scope = ReportScope {
        set: &set_of(std::slice::from_ref(policy)),
        exclusions: &Exclusions::new("kubegate", true, &[], &[], &[]),
        scans: true,
    };
    let served = ListableResource::of(request(live.clone(), Value::Null).target());
    let rules = scope.rules(&served, text(live, "/metadata/namespace"), "c");
    let judge = |(target, selection): &(_, _)| {
        rules::judge(target, selection, live.clone(), &SecretLookups)
    };
    let scanned: Vec<_> = rules.scanned.iter().flat_map(judge).collect();
    rules.merge(stored, writes, &scanned)
}

fn report(entries: &[ReportEntry], previous: &Value) -> Value {
    entry::report(
        ReportApi::WgPolicy,
        &ObjectReference::to(&config_map(Value::Null)),
        entries,
        previous,
        "kubegate",
    )
}

fn verdicts(entries: &[ReportEntry]) -> String {
    let report = report(entries, &Value::Null);
    let verdict = |result| format!("{}={}", text(result, "/rule"), text(result, "/result"));
    Vec::from_iter(items(&report, "/results").iter().map(verdict)).join(" ")
}

#[test]
fn results_of_admission_last_until_a_write_or_a_policy_ends_them() {
    let policy = policy(RULES);
    let [blue, pink] =
        ["blue", "pink"].map(|color| config_map(json!({"color": color, "marked": "x"})));
    let created = write(&policy, config_map(json!({"color": "blue"})), Value::Null);
    let first = merged(&policy, &[], &[&created], &blue);
    assert_eq!(verdicts(&first), "blue=pass mark=pass");

    let updated = write(&policy, pink.clone(), blue.clone());
    let second = merged(&policy, &first, &[&updated], &pink);
    assert_eq!(verdicts(&second), "blue=fail mark=pass update=fail");
    assert_eq!(merged(&policy, &second, &[], &pink), second);

    let mended = write(&policy, blue.clone(), pink.clone());
    assert_eq!(merged(&policy, &second, &[&mended], &blue), first);

    let renamed = self::policy(&RULES.replace("name: update", "name: other"));
    assert_eq!(
        verdicts(&merged(&renamed, &second, &[], &pink)),
        "blue=fail mark=pass"
    );
    let elsewhere = self::policy(&RULES.replace("ConfigMap", "Service"));
    assert_eq!(merged(&elsewhere, &second, &[&updated], &pink), []);
}

#[test]
fn an_excluded_object_has_no_report() {
    let mut live = config_map(Value::Null);
    assert_eq!(
        verdicts(&merged(&policy(RULES), &[], &[], &live)),
        "blue=fail"
    );
    live["metadata"]["namespace"] = json!("kube-system");
    assert_eq!(merged(&policy(RULES), &[], &[], &live), []);
}

fn findings(policy: &Value, live: &Value) -> String {
    let report = report(&merged(policy, &[], &[], live), &Value::Null);
    let finding = |result| format!("{}: {}", text(result, "/result"), text(result, "/message"));
    Vec::from_iter(items(&report, "/results").iter().map(finding)).join("\n")
}

#[test]
fn a_scan_says_which_anchors_made_it_skip() {
    let policy = policy(
        "rules: [{name: r, match: {resources: {kinds: [ConfigMap]}}, validate: {pattern: {ports: [{(name): 'web*', port: 80}]}}}]",
    );
    let mut live = config_map(Value::Null);
    live["ports"] = json!([{"name": "db"}, {}]);
    assert_eq!(
        findings(&policy, &live),
        "skip: conditional anchor mismatch: resource value 'db' does not match 'web*' at path /ports/0/name/; \
         conditional anchor mismatch: the key is not in the resource at path /ports/1/name/"
    );
}

#[test]
fn a_mutating_policy_fails_a_stored_object_that_it_would_change() {
    let mut policy = policy(
        r#"
matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}]}
mutations:
- patchType: ApplyConfiguration
  applyConfiguration: {expression: 'Object{metadata: Object.metadata{labels: {"color": "blue"}}}'}"#,
    );
    policy["apiVersion"] = json!("policies.kyverno.io/v1");
    policy["kind"] = json!("MutatingPolicy");
    let [blue, pink] = ["blue", "pink"].map(|color| config_map(json!({ "color": color })));
    assert_eq!(findings(&policy, &blue), "pass: success");
    assert_eq!(findings(&policy, &pink), "fail: mutation is not applied");
}

#[test]
fn annotations_rate_a_result() {
    let rated = |severity, scored| {
        let mut policy = policy(RULES);
        policy["metadata"]["annotations"] = json!({
            "policies.kyverno.io/category": "Colors",
            "policies.kyverno.io/severity": severity,
            "policies.kyverno.io/scored": scored,
        });
        let report = report(
            &merged(&policy, &[], &[], &config_map(Value::Null)),
            &Value::Null,
        );
        let result = &report["results"][0];
        json!([
            result["category"],
            result["severity"],
            result["scored"],
            result["result"],
            report["summary"]["warn"]
        ])
    };
    assert_eq!(
        rated("High", "true"),
        json!(["Colors", "high", true, "fail", 0])
    );
    assert_eq!(
        rated("dire", "false"),
        json!(["Colors", null, false, "warn", 1])
    );
}

#[test]
fn a_report_reads_back_as_written_and_keeps_its_times() {
    let entries = merged(&policy(RULES), &[], &[], &config_map(Value::Null));
    let mut stored = report(&entries, &Value::Null);
    assert!(entry::is_ours(&stored));
    assert_eq!(entry::entries(&stored), entries);
    stored["results"][0]["timestamp"]["seconds"] = json!(7);
    assert_eq!(report(&entries, &stored), stored);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_gathers_by_object_and_keeps_room_for_violations() {
    let policy = policy(RULES);
    let [good, bad] = ["blue", "pink"].map(|color| {
        let object = object(
            "ConfigMap",
            json!({"name": color, "labels": {"color": color}}),
        );
        Arc::new(write(&policy, object, Value::Null))
    });
    let backlog = Backlog::new();
    let fill = |write: &Arc<AdmissionRecord>| {
        (0..100_000)
            .filter(|_| backlog.offer(Arc::clone(write)))
            .count()
    };
    let (passes, failures) = (fill(&good), fill(&bad));
    assert!(
        passes > 500 && failures > 2 * passes && failures < 4096,
        "{passes} {failures}"
    );
    assert_eq!(backlog.queue.next().await.items.len(), passes);
    assert_eq!(backlog.queue.next().await.items.len(), failures);
    assert!(backlog.queue.weight() == 0 && backlog.offer(good));
}

#[test]
fn a_background_result_stays_until_its_rule_gives_another_or_is_gone() {
    let rule = "- {name: patch, match: {resources: {kinds: [ConfigMap]}}, mutate: {targets: [{apiVersion: v1, kind: Pod}], patchStrategicMerge: {a: b}}}";
    let (both, live) = (policy(&format!("{RULES}{rule}")), config_map(Value::Null));
    let like = write(&both, live.clone(), Value::Null).results.remove(0);
    let added = |mut entries: Vec<ReportEntry>, results: &[(Status, &str)]| {
        let found = |(status, target): &(Status, &str)| {
            let property = ("patched-target".to_owned(), (*target).to_owned());
            let result = RuleResult {
                rule: "patch".into(),
                status: *status,
                properties: [property].into(),
                ..like.clone()
            };
            let is_idle = *status == Status::Skip;
            BackgroundResult {
                result,
                is_on_target: false,
                is_idle,
                is_first: false,
            }
        };
        let has_room = background::add(&mut entries, &results.iter().map(found).collect());
        (entries, has_room)
    };
    let (failed, _) = added(merged(&both, &[], &[], &live), &[(Status::Error, "")]);
    assert_eq!(verdicts(&failed), "blue=fail patch=error");
    let (mixed, _) = added(failed, &[(Status::Pass, "a"), (Status::Error, "b")]);
    assert_eq!(verdicts(&mixed), "blue=fail patch=error patch=pass");
    assert_eq!(added(mixed.clone(), &[(Status::Pass, "a")]).0, mixed);
    let (mended, _) = added(mixed, &[(Status::Skip, "a"), (Status::Skip, "b")]);
    assert_eq!(verdicts(&mended), "blue=fail patch=pass");

    assert_eq!(merged(&both, &mended, &[], &live), mended);
    let updated = write(&both, live.clone(), live.clone());
    let later = merged(&both, &mended, &[&updated], &live);
    assert_eq!(verdicts(&later), "blue=fail mark=pass patch=pass");
    assert_eq!(
        verdicts(&merged(&policy(RULES), &mended, &[], &live)),
        "blue=fail"
    );

    let names = Vec::from_iter((0..150).map(|it| it.to_string()));
    let many = Vec::from_iter(names.iter().map(|it| (Status::Pass, it.as_str())));
    let (full, has_room) = added(Vec::new(), &many);
    assert_eq!((full.len(), has_room), (100, false));
}
