//! Warns the writer of an admitted workload whose Pods the policies would deny.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Judge, RequestScope};
use crate::admission::report::{policy_and_rule, publishable};
use crate::cluster::lookup_scope::LookupScope;
use crate::engine::{self, Lookups, Request, RequestParts, RuleResult, Status};
use crate::k8s::attributes::{Target, UserInfo, service_account_groups, service_account_username};
use crate::k8s::forecast::fill_defaults;
use crate::k8s::json::at_path;
use crate::k8s::pod_controllers::PodController;
use crate::k8s::pointer::{items, text};
use crate::k8s::reference::is_terminating;
use crate::policy::{Phase, PolicySet, Selected, Selection};

/// Stands for the part of a name that a controller makes up.
const SUFFIX: &str = "xxxxx";
/// These have the form of real ones, since an exception knows a workload's Pods by their owner's name.
const TEMPLATE_HASH: &str = "bbbbbbbbbb";
const SCHEDULED_MINUTE: &str = "00000000";
/// A warning must not make the API server give up on the webhook.
const LOOKUPS_WITHIN: Duration = Duration::from_secs(1);

/// The rules that can deny a new Pod in `namespace`.
pub(crate) fn pod_rules<'s>(set: &'s PolicySet, namespace: &str) -> Selection<'s> {
    let denies =
        |it: &Selected| it.rule.phase == Phase::Validate && it.policy.can_intervene(it.rule);
    set.select(&Target::pod(namespace)).only(denies)
}

/// The Pod that a built-in controller makes of `workload`, before any admission.
pub(crate) fn pod_of(workload: &Value) -> Option<Value> {
    let controller = PodController::of_object(workload)?;
    let template = at_path(workload, controller.template)?;
    let own = text(workload, "/metadata/name");
    let name = format!("{own}-{SUFFIX}");
    let (version, kind, owner, labels) = match controller.kind {
        "Deployment" => (
            "apps/v1",
            "ReplicaSet",
            format!("{own}-{TEMPLATE_HASH}"),
            json!({"pod-template-hash": TEMPLATE_HASH}),
        ),
        "CronJob" => (
            "batch/v1",
            "Job",
            format!("{own}-{SCHEDULED_MINUTE}"),
            json!({"job-name": SUFFIX}),
        ),
        kind @ ("DaemonSet" | "StatefulSet") => (
            "apps/v1",
            kind,
            own.to_owned(),
            json!({"controller-revision-hash": SUFFIX}),
        ),
        kind => (
            text(workload, "/apiVersion"),
            kind,
            own.to_owned(),
            json!({}),
        ),
    };
    let claims = items(workload, "/spec/volumeClaimTemplates").iter();
    let claims = Vec::from_iter(claims.map(|claim| text(claim, "/metadata/name")));
    let volumes = items(template, "/spec/volumes").iter().cloned();
    let volumes = volumes.filter(|it| !claims.contains(&text(it, "/name")));
    let claimed =
        |it| json!({"name": it, "persistentVolumeClaim": {"claimName": format!("{it}-{name}")}});
    let volumes = Vec::from_iter(volumes.chain(claims.iter().map(claimed)));
    let mut pod = template.clone();
    let made = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": name, "generateName": format!("{own}-"), "labels": labels,
            "namespace": text(workload, "/metadata/namespace"),
            "ownerReferences": [{
                "apiVersion": version, "kind": kind, "name": owner, "controller": true,
                "uid": text(workload, "/metadata/uid"),
            }],
        },
        "spec": {"volumes": (!volumes.is_empty()).then_some(volumes)},
    });
    json_patch::merge(&mut pod, &made);
    Some(pod)
}

/// The request with which its controller creates a Pod of [`pod_of`].
pub(crate) fn pod_creation(mut pod: Value) -> Request {
    fill_defaults(&mut pod, None);
    let controller = match text(&pod, "/metadata/ownerReferences/0/kind") {
        "DaemonSet" => "daemon-set".to_owned(),
        "ReplicationController" => "replication".to_owned(),
        kind => kind.to_lowercase(),
    };
    let mut groups = Vec::from(service_account_groups("kube-system"));
    groups.push("system:authenticated".to_owned());
    let target = Target::pod(text(&pod, "/metadata/namespace"));
    Request::new(RequestParts {
        user: Some(UserInfo {
            username: service_account_username("kube-system", &format!("{controller}-controller")),
            groups,
            ..UserInfo::default()
        }),
        dry_run: true,
        ..RequestParts::of(target, pod)
    })
}

impl RequestScope<'_> {
    /// `results` are those of the write that left `workload`, which RBAC must have allowed.
    ///
    /// A rule whose autogen copy has just accepted the template is not run again, so most writes
    /// cost nothing more.
    pub(crate) fn pod_warnings(&self, workload: &Value, results: &[RuleResult]) -> Vec<String> {
        if PodController::of_object(workload).is_none() {
            return Vec::new();
        }
        let namespace = self.collection.namespace;
        let all = pod_rules(self.set, namespace);
        let doubtful = all.clone().only(|selected| {
            match results.iter().find(|it| is_of_copy(it, selected)) {
                Some(result) if result.is_excused() => true,
                Some(result) if result.status != Status::Skip => false,
                // A write does not wait for lookups that only a warning needs.
                _ => !all.footprint(*selected).looks_up,
            }
        });
        if doubtful.is_empty() || is_terminating(workload) {
            return Vec::new();
        }
        let lookups = LookupScope::brief(&self.cluster.lookups, LOOKUPS_WITHIN);
        // A command that explains would take the Pod's steps for the workload's.
        let Some(pod) = pod_of(workload).filter(|_| lookups.explainer().is_none()) else {
            return Vec::new();
        };
        // Long evaluations take turns by user, and these must not hold up the real controller's.
        let user = UserInfo {
            username: format!("the Pods of {namespace}"),
            ..UserInfo::default()
        };
        let judge = Judge {
            scope: *self,
            user: &user,
            lookups: &lookups,
        };
        let (kind, name) = (text(workload, "/kind"), text(workload, "/metadata/name"));
        let denials = match judge.evaluate(|it| self.denials(&doubtful, pod.clone(), it)) {
            Ok(denials) => denials,
            Err(error) => {
                return vec![format!("the Pods of this {kind} were not checked: {error}")];
            }
        };
        let warning = |result: &RuleResult| {
            let (rule, message) = (policy_and_rule(result), &result.message);
            format!("new Pods of this {kind} would be denied by policy {rule}: {message}")
        };
        let advice = format!(
            "`kubegate why {}/{name} -n {namespace}` says what to change",
            kind.to_lowercase()
        );
        let advice = (!denials.is_empty()).then_some(advice);
        denials.iter().map(warning).chain(advice).collect()
    }

    fn denials(&self, rules: &Selection, pod: Value, lookups: &dyn Lookups) -> Vec<RuleResult> {
        let mut pod = pod_creation(pod);
        if self.exclusions.covers(pod.target(), Some(pod.name()))
            || (pod.user()).is_some_and(|user| self.exclusions.covers_user(user))
        {
            return Vec::new();
        }
        // An error may come only of what this Pod lacks beside a real one.
        let denials = |pod: &Request| {
            let mut results = engine::validate(rules, pod, lookups);
            results.retain(|it| it.blocks && it.status == Status::Fail);
            results
        };
        if denials(&pod).is_empty() {
            return Vec::new();
        }
        // A rule that mutates Pods may yet mend it.
        let mutations = engine::mutate(&self.set.select(pod.target()), &mut pod, lookups);
        if mutations.iter().any(|it| it.status == Status::Error) {
            return Vec::new();
        }
        let is_tainted = mutations.iter().any(RuleResult::may_have_copied_credential);
        let fit = |mut result: RuleResult| {
            result.saw_credential |= is_tainted;
            publishable(&result, pod.target())
        };
        denials(&pod).into_iter().map(fit).collect()
    }
}

/// Whether `result` is that of the autogen copy of a rule for Pods.
fn is_of_copy(result: &RuleResult, selected: &Selected) -> bool {
    let is_named = |name: &str| {
        let own = &*selected.rule.name;
        name == own || name.strip_prefix("cronjob-") == Some(own)
    };
    Arc::ptr_eq(&result.policy, selected.policy)
        && result.phase == Phase::Validate
        && match selected.policy.key().kind.is_cel() {
            true => result.rule.starts_with("autogen") || !result.exceptions.is_empty(),
            false => result.rule.strip_prefix("autogen-").is_some_and(is_named),
        }
}
