//! The rules that an object breaks: by the policies that the user may read, and by its report.

use serde::Serialize;
use serde_json::Value;

use super::or_note;
use super::trial::moved;
use crate::admission::judge::{pod_creation, pod_of};
use crate::admission::report::publishable;
use crate::cli::judging::JudgingArgs;
use crate::cli::objects::{Objects, within};
use crate::cluster::api::Api;
use crate::cluster::catalog::ApiResource;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::controllers::reports::ReportApi;
use crate::engine::{self, OFFENDERS_HEADING, Request, RequestParts, RuleResult, Status};
use crate::k8s::attributes::Operation;
use crate::k8s::collection::Collection;
use crate::k8s::documents::InputError;
use crate::k8s::pointer::{items, text};
use crate::k8s::reference::{ObjectReference, is_one_segment};
use crate::policy::{Compiled, PolicySet, Selection, is_same_rule};

#[derive(Serialize)]
pub(super) struct Violation {
    policy: String,
    rule: String,
    result: String,
    message: String,
    offenders: Vec<String>,
    /// Whether it is known to deny the object's Pods.
    pub(super) blocks: bool,
}

impl Violation {
    pub(super) fn text(&self) -> String {
        let name = format!("{}/{}", self.policy, self.rule);
        let message = Vec::from_iter(self.message.lines()).join(" ");
        let offenders = String::from_iter(self.offenders.iter().map(|it| format!("  - {it}\n")));
        format!(
            "{} ({}): {message}\n{offenders}",
            name.trim_end_matches('/'),
            self.result
        )
    }

    /// Whether `denial` lists this rule's offenders already.
    pub(super) fn is_told_by(&self, denial: &str) -> bool {
        let (_, offenders) = denial.rsplit_once(OFFENDERS_HEADING).unwrap_or_default();
        offenders.lines().any(|line| {
            let name = line.strip_suffix(':').unwrap_or_default();
            let (policy, rule) = name.split_once('/').unwrap_or((name, ""));
            self.policy.rsplit('/').next() == Some(policy) && is_same_rule(rule, &self.rule)
        })
    }

    fn is_of(&self, policy: &str, rule: &str) -> bool {
        self.policy == policy && is_same_rule(rule, &self.rule)
    }
}

/// Judges the object's next Pod as admission would, and the object itself as a scan does.
pub(super) fn judged(
    api: &Api,
    judging: &JudgingArgs,
    policies: Vec<Compiled>,
    served: &ApiResource,
    object: &Value,
) -> Result<Vec<Violation>, InputError> {
    let cluster = judging.cluster(api.clone(), None)?.for_a_person(None);
    let lookups = LookupScope::new(&cluster.lookups, Authorization::Confirmed);
    let (set, exclusions) = (PolicySet::new(policies), judging.exclusions(""));
    let mut found: Vec<Violation> = Vec::new();
    let mut judge = |selection: Selection, request: Request, mut results: Vec<RuleResult>| {
        if exclusions.covers(request.target(), Some(request.name())) {
            return;
        }
        let is_tainted = results.iter().any(RuleResult::may_have_copied_credential);
        results.extend(engine::validate(&selection, &request, &lookups));
        engine::find_offenders(&selection, &request, &lookups, &mut results, |_| true);
        // An error may be only that the user may not make a rule's lookup.
        for mut result in results.into_iter().filter(|it| it.status == Status::Fail) {
            let (policy, is_pod) = (result.policy.key().to_string(), !selection.is_scan());
            result.saw_credential |= is_tainted;
            let offender = |it: &String| {
                if is_pod {
                    moved(it, &served.kind)
                } else {
                    it.clone()
                }
            };
            if !found.iter().any(|it| it.is_of(&policy, &result.rule)) {
                found.push(Violation {
                    policy,
                    rule: result.rule.to_string(),
                    result: result.status.as_str().to_owned(),
                    message: publishable(&result, request.target()).message.to_string(),
                    offenders: result.offenders.iter().map(offender).collect(),
                    blocks: result.blocks && is_pod,
                });
            }
        }
    };
    if let Some(mut pod) = pod_of(object).map(pod_creation) {
        let selection = set.select(pod.target());
        let mutations = engine::mutate(&selection, &mut pod, &lookups);
        judge(selection, pod, mutations);
    }
    let target = served.target(Operation::Create).of_object(object);
    let stored = Request::new(RequestParts::of(target, object.clone()));
    judge(set.select_for_scan(stored.target()), stored, Vec::new());
    Ok(found)
}

/// Adds what the object's report has against it, and drops what that says an exception covers.
pub(super) async fn with_reported(
    objects: &Objects,
    object: &ObjectReference,
    mut found: Vec<Violation>,
    notes: &mut Vec<String>,
) -> Vec<Violation> {
    for api in ReportApi::ALL {
        let Collection {
            group, resource, ..
        } = api.collection(&object.namespace);
        let served =
            (objects.served.iter()).find(|it| it.group == group && it.resource == resource);
        let Some(served) = served.filter(|_| is_one_segment(&object.uid)) else {
            continue;
        };
        // A report is named after its object's uid.
        let path = within(served, &object.namespace).item(&object.uid);
        let report = or_note(objects.api.find(&path).await, "its report", notes);
        let report: Value = report.flatten().unwrap_or_default();
        for entry in items(&report, "/results") {
            let [policy, rule, result] = ["/policy", "/rule", "/result"].map(|at| text(entry, at));
            if !text(entry, "/properties/exceptions").is_empty() {
                found.retain(|it| it.blocks || !it.is_of(policy, rule));
            } else if matches!(result, "fail" | "warn" | "error")
                && !found.iter().any(|it| it.is_of(policy, rule))
            {
                found.push(Violation {
                    policy: policy.to_owned(),
                    rule: rule.to_owned(),
                    result: result.to_owned(),
                    message: text(entry, "/message").to_owned(),
                    offenders: Vec::new(),
                    blocks: false,
                });
            }
        }
    }
    found
}
