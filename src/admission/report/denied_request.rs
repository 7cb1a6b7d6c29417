//! Who was denied what, as the audit log and `kubegate denials` tell it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::admission_record::AdmissionRecord;
use super::recent_denials::DenialEntry;
use super::{Decision, DenialId, EnforcementPath, publishable};
use crate::engine::RuleResult;
use crate::k8s::attributes::{Operation, Target, UserInfo};
use crate::k8s::collection::Collection;
use crate::k8s::support::clipped;

const MAX_RULES: usize = 20;
const MAX_NAME: usize = 256;
/// For the message, the URI and the user agent.
const MAX_TEXT: usize = 4096;
/// The caller's message quotes the object, so it is not kept.
const NO_RULE: &str = "the object did not pass kubegate's checks of a policy or an exception";

/// It holds nothing of the object but its name, and what a message that is fit to publish says.
pub(crate) struct DeniedRequest {
    pub(crate) verb: &'static str,
    pub(crate) uri: String,
    pub(crate) source_ips: Vec<String>,
    pub(crate) user_agent: String,
    /// Who authenticated, if the request impersonates `user`.
    pub(crate) impersonator: Option<UserInfo>,
    pub(super) is_dry_run: bool,
    user: UserInfo,
    id: Option<DenialId>,
    path: EnforcementPath,
    received: Timestamp,
    denied: Timestamp,
    target: Target,
    name: String,
    rules: Vec<String>,
    message: String,
}

impl DeniedRequest {
    /// With the verb and URI that admission implies. The proxy knows the real ones.
    pub(crate) fn of(decision: &Decision<'_>, id: Option<DenialId>) -> Self {
        let (request, target) = (decision.request, decision.request.target());
        let (name, mut results) = match AdmissionRecord::of(decision, || None) {
            Some(record) => (record.object.name, record.results),
            None => {
                let results = decision.results.iter().map(|it| publishable(it, target));
                (String::new(), results.collect())
            }
        };
        results.retain(|result| result.blocks);
        let rules = blocking_rules(&results);
        let reasons = rules.iter().zip(&results);
        let reasons = Vec::from_iter(reasons.map(|(rule, it)| format!("{rule}: {}", it.message)));
        let collection = Collection::new(&target.group, &target.version, &target.resource)
            .within(target.object_namespace());
        let path = match (target.operation, target.subresource.as_str()) {
            (Operation::Create, "") => collection.path(),
            (_, "") => collection.item(&name),
            (_, subresource) => format!("{}/{subresource}", collection.item(&name)),
        };
        let denied = Timestamp::now();
        Self {
            verb: match target.operation {
                Operation::Create | Operation::Connect => "create",
                Operation::Update => "update",
                Operation::Delete => "delete",
            },
            uri: path + if request.dry_run() { "?dryRun=All" } else { "" },
            source_ips: Vec::new(),
            user_agent: String::new(),
            impersonator: None,
            is_dry_run: request.dry_run(),
            user: request.user().cloned().unwrap_or_default(),
            id,
            path: decision.path,
            received: denied.checked_sub(decision.elapsed).unwrap_or(denied),
            denied,
            target: target.clone(),
            name: clipped(&name, MAX_NAME),
            rules,
            message: match reasons.is_empty() {
                true => NO_RULE.to_owned(),
                false => clipped(&reasons.join("; "), MAX_TEXT),
            },
        }
    }

    /// An Event of `audit.k8s.io/v1` at the level `Metadata`, which has no bodies.
    pub(super) fn audit_event(&self) -> Value {
        let target = &self.target;
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes());
        let message = format!("kubegate denied the request: {}", self.message);
        let mut event = json!({});
        // The merge leaves out what is null.
        let fields = json!({
            "kind": "Event",
            "apiVersion": "audit.k8s.io/v1",
            "level": "Metadata",
            "auditID": id.into_uuid().to_string(),
            "stage": "ResponseComplete",
            "requestURI": clipped(&self.uri, MAX_TEXT),
            "verb": self.verb,
            "user": self.impersonator.as_ref().unwrap_or(&self.user),
            "impersonatedUser": self.impersonator.as_ref().map(|_| &self.user),
            "sourceIPs": Some(&self.source_ips).filter(|all| !all.is_empty()),
            "userAgent": Some(clipped(&self.user_agent, MAX_TEXT)).filter(|it| !it.is_empty()),
            "objectRef": present([
                ("resource", &target.resource),
                ("namespace", &target.namespace),
                ("name", &self.name),
                ("apiGroup", &target.group),
                ("apiVersion", &target.version),
                ("subresource", &target.subresource),
            ]),
            "responseStatus": {
                "metadata": {},
                "status": "Failure",
                "message": DenialId::append(self.id, message),
                "reason": "Forbidden",
                "code": 403,
            },
            "requestReceivedTimestamp": format!("{:.6}", self.received),
            "stageTimestamp": format!("{:.6}", self.denied),
            "annotations": {
                "kubegate.io/denial-id": self.id.map(|id| id.to_string()),
                "kubegate.io/path": self.path.as_str(),
                "kubegate.io/rules": self.rules.join(","),
            },
        });
        json_patch::merge(&mut event, &fields);
        event
    }

    pub(super) fn entry(&self) -> DenialEntry {
        let name = |user: &UserInfo| clipped(&user.username, MAX_NAME);
        DenialEntry {
            first_timestamp: self.denied.to_string(),
            last_timestamp: self.denied.to_string(),
            count: 1,
            user: name(&self.user),
            impersonated_by: self.impersonator.as_ref().map(name).unwrap_or_default(),
            verb: self.verb.to_owned(),
            kind: self.target.kind.clone(),
            subresource: self.target.subresource.clone(),
            namespace: self.target.object_namespace().to_owned(),
            name: self.name.clone(),
            rules: self.rules.clone(),
            message: clipped(&self.message, MAX_NAME),
            id: self.id.map(|id| id.to_string()).unwrap_or_default(),
        }
    }
}

/// Each as `policy/rule`, or a CEL policy alone. A namespaced policy has its namespace in front.
pub(crate) fn blocking_rules(results: &[RuleResult]) -> Vec<String> {
    let name = |result: &RuleResult| {
        let both = format!("{}/{}", result.policy.key(), result.rule);
        clipped(both.trim_end_matches('/'), MAX_NAME)
    };
    let blocking = results.iter().filter(|result| result.blocks);
    blocking.take(MAX_RULES).map(name).collect()
}

fn present<'a>(fields: [(&'a str, &'a String); 6]) -> BTreeMap<&'a str, &'a String> {
    fields.into_iter().filter(|it| !it.1.is_empty()).collect()
}
