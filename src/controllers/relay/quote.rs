//! Reads a native denial out of a controller's `FailedCreate` Event.
//!
//! Anyone who may write Events can forge one. So it must name a controller in its own namespace,
//! and a rule in force that can deny such an object there.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::admission::backstop::Plan;
use crate::admission::report::events::QuotedDenial;
use crate::engine::{Exclusions, Phase, RuleResult, Status};
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::collection::api_version;
use crate::k8s::names::is_dns_subdomain;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::one_line;
use crate::policy::{PolicySet, Selected};

/// Each with whether the server makes up the names of what it creates.
const CONTROLLERS: [(&str, &str, bool); 6] = [
    ("apps/v1", "DaemonSet", true),
    ("apps/v1", "ReplicaSet", true),
    ("apps/v1", "StatefulSet", false),
    ("batch/v1", "CronJob", false),
    ("batch/v1", "Job", true),
    ("v1", "ReplicationController", true),
];
/// The group, resource and kind of what they create.
const CREATED: [(&str, &str, &str); 3] = [
    ("", "pods", "Pod"),
    ("", "persistentvolumeclaims", "PersistentVolumeClaim"),
    ("batch", "jobs", "Job"),
];
/// The length of what the server adds to a `generateName`.
const RANDOM_SUFFIX: usize = 5;
const MAX_NAME: usize = 253;
const MAX_MESSAGE: usize = 512;

/// The parts of the server's refusal, which reads `pods "NAME" is forbidden:
/// ValidatingAdmissionPolicy 'NATIVE' with binding 'NATIVE' denied request: REASON`.
pub(super) struct Quote<'a> {
    event: &'a Value,
    /// With its group, as in `jobs.batch`.
    resource: &'a str,
    name: &'a str,
    native: &'a str,
    reason: &'a str,
}

impl<'a> Quote<'a> {
    pub(super) fn in_event(event: &'a Value) -> Option<Self> {
        let (subject, rest) =
            text(event, "/message").split_once("\" is forbidden: ValidatingAdmissionPolicy '")?;
        let (start, name) = subject.rsplit_once(" \"")?;
        let (native, rest) = rest.split_once("' with binding '")?;
        let (_, reason) = rest.split_once("' denied request: ")?;
        Some(Self {
            event,
            resource: start.rsplit(' ').next()?,
            name,
            native,
            reason,
        })
    }

    /// `None` unless one of our native policies can have said this.
    pub(super) fn denial(
        &self,
        set: &PolicySet,
        exclusions: &Exclusions,
        plan: &Plan,
    ) -> Option<QuotedDenial> {
        let (controller, generates_names) = self.controller()?;
        let namespace = controller.namespace.as_str();
        let target = self.target(namespace)?;
        let key = &plan.validating.natives.get(self.native)?.key;
        let is_foreign = key.namespace.as_ref().is_some_and(|own| own != namespace);
        if !is_dns_subdomain(self.name) || is_foreign || exclusions.covers(&target, Some(self.name))
        {
            return None;
        }

        let reason = with_single_spaces(self.reason);
        let selection = set.select(&target).of_phase(Phase::Validate);
        // One rule's name can be the start of another's, so the longest that fits is meant.
        let (selected, message) = (selection.rules().iter())
            .filter(|it| it.policy.key() == key && it.policy.can_intervene(it.rule))
            .filter_map(|it| Some((it, reason.strip_prefix(&heading(it))?)))
            .min_by_key(|(_, message)| message.len())?;

        // Each attempt has a name of its own, and would not count as a repetition.
        let name = match generates_names {
            true => (self.name).get(..self.name.len().checked_sub(RANDOM_SUFFIX)?)?,
            false => self.name,
        };
        let result = RuleResult {
            policy: Arc::clone(selected.policy),
            rule: Arc::clone(&selected.rule.name),
            phase: Phase::Validate,
            status: Status::Fail,
            message: one_line(&message.replace(self.name, name), MAX_MESSAGE).into(),
            offenders: Vec::new(),
            blocks: true,
            exceptions: Vec::new(),
            properties: BTreeMap::new(),
            saw_credential: false,
            target: None,
            effects: Vec::new(),
        };
        let api_version = api_version(&target.group, &target.version);
        Some(QuotedDenial {
            object: ObjectReference::new(&api_version, &target.kind, namespace, name),
            controller,
            result,
        })
    }

    fn controller(&self) -> Option<(ObjectReference, bool)> {
        let involved = self.event.get("involvedObject")?;
        let field = |pointer| {
            Some(text(involved, pointer)).filter(|text| (1..=MAX_NAME).contains(&text.len()))
        };
        let claimed = (field("/apiVersion")?, field("/kind")?);
        let (api_version, kind, generates_names) =
            (CONTROLLERS.into_iter()).find(|(version, kind, _)| (*version, *kind) == claimed)?;
        // The server does not hold every Event to this.
        let own = text(self.event, "/metadata/namespace");
        let namespace = field("/namespace").filter(|namespace| *namespace == own)?;
        let controller = ObjectReference::new(api_version, kind, namespace, field("/name")?);
        Some((controller.with_uid(field("/uid")?), generates_names))
    }

    fn target(&self, namespace: &str) -> Option<Target> {
        let claimed = self.resource.split_once('.').unwrap_or((self.resource, ""));
        let (group, resource, kind) =
            (CREATED.into_iter()).find(|(group, resource, _)| (*resource, *group) == claimed)?;
        Some(Target {
            group: group.to_owned(),
            version: "v1".to_owned(),
            kind: kind.to_owned(),
            resource: resource.to_owned(),
            subresource: String::new(),
            namespace: namespace.to_owned(),
            operation: Operation::Create,
        })
    }
}

/// How the translation begins each of a rule's messages.
fn heading(selected: &Selected<'_>) -> String {
    let policy = selected.policy.key();
    with_single_spaces(&match &*selected.rule.name {
        "" => format!("policy {policy}:"),
        rule => format!("policy {policy} rule {rule}:"),
    })
}

fn with_single_spaces(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}
