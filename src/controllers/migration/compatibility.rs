//! What becomes of a rule that Kyverno ran, once kubegate has it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::cluster::service_calls::AllowedUrl;
use crate::expr::glob::Glob;
use crate::k8s::support::one_line;
use crate::policy::{
    ApiCall, Endpoint, EntrySource, FailurePolicy, Filter, KindSelector, Policy, Rule,
};

const MAX_PART_CHARS: usize = 400;

/// Why a rule cannot run, and what it does instead.
pub(crate) struct UnsupportedRule {
    pub(crate) reason: String,
    /// The writes that it denies, if it does.
    pub(crate) denies: Option<String>,
}

pub(crate) fn obstacle(
    policy: &Policy,
    rule: &Rule,
    allowed: &[AllowedUrl],
) -> Option<UnsupportedRule> {
    let reason = match rule.body.unrunnable_reason() {
        Some(reason) => reason.to_owned(),
        None => api_calls(rule)
            .filter(|call| call.default.is_none())
            .find_map(|call| barred_service(call, allowed))
            .or_else(|| rule.barred_call.clone())?,
    };
    let denies = policy.admission()
        && policy.can_intervene(rule)
        && policy.failure_policy() == FailurePolicy::Fail;
    Some(UnsupportedRule {
        reason,
        denies: denies.then(|| matched(policy, rule)),
    })
}

/// A line for each rule that would deny writes because it cannot run.
pub(crate) fn denials(policies: &[Arc<Policy>], allowed: &[AllowedUrl]) -> Vec<String> {
    let line = |policy: &Policy, rule: &Rule| {
        let UnsupportedRule { reason, denies } = obstacle(policy, rule, allowed)?;
        let key = policy.key();
        let name = format!("{} {key}/{}", key.kind.kind(), rule.name);
        let [name, writes, reason] = [name.trim_end_matches('/'), &denies?, &reason]
            .map(|part| one_line(part, MAX_PART_CHARS));
        Some(format!(
            "{name} cannot run, so enforcing it denies {writes} ({reason})"
        ))
    };
    let of_policy = |policy: &Arc<Policy>| {
        Vec::from_iter(policy.rules().iter().filter_map(|rule| line(policy, rule)))
    };
    policies.iter().flat_map(of_policy).collect()
}

/// Why a call to a service is sure to be refused.
pub(crate) fn barred_service(call: &ApiCall, allowed: &[AllowedUrl]) -> Option<String> {
    let Endpoint::Service { url, .. } = &call.endpoint else {
        return None;
    };
    let shown = match url.template.as_literal().map(url::Url::parse) {
        Some(Ok(url)) if allowed.iter().any(|allowed| allowed.covers(&url)) => return None,
        // The query and user info may hold credentials.
        Some(Ok(url)) => format!("{}{}", url.origin().ascii_serialization(), url.path()),
        _ if allowed.is_empty() => "a service".to_owned(),
        _ => return None,
    };
    Some(format!(
        "it calls {shown}, which --allow-service-url does not allow"
    ))
}

pub(crate) fn api_calls(rule: &Rule) -> impl Iterator<Item = &ApiCall> {
    rule.context_entries()
        .filter_map(|entry| match &entry.source {
            EntrySource::ApiCall(call) => Some(call),
            _ => None,
        })
}

/// The writes that a rule matches, in a few words.
fn matched(policy: &Policy, rule: &Rule) -> String {
    let describe = |filter: &Filter| {
        let operations = filter.operations.iter().map(|each| each.as_str());
        let mut text = match listed(operations) {
            Some(operations) => operations,
            None if rule.runs_on_deletion() => "every write".to_owned(),
            None => "CREATE, UPDATE".to_owned(),
        };
        let kinds = listed(filter.kinds.iter().map(kind_name));
        text += &format!(" of {}", kinds.as_deref().unwrap_or("any kind"));
        let own = policy.key().namespace.as_deref();
        if let Some(names) = listed(filter.namespaces.iter().map(Glob::as_str).chain(own)) {
            text += &format!(" in {names}");
        }
        if filter.needs_request() {
            text += " that its filters match";
        }
        text
    };
    let joint = if rule.matches.needs_all {
        ", and also "
    } else {
        "; "
    };
    let text = Vec::from_iter(rule.matches.filters.iter().map(describe)).join(joint);
    match rule.excludes.filters.iter().all(Filter::is_empty) {
        true => text,
        false => format!("{text}, less what it excludes"),
    }
}

fn kind_name(kind: &KindSelector) -> String {
    let name = kind.resource.as_ref().unwrap_or(&kind.kind).as_str();
    let both = format!("{name}/{}", kind.subresource.as_str());
    both.trim_end_matches('/').to_owned()
}

fn listed(names: impl Iterator<Item = impl Into<String>>) -> Option<String> {
    let names: BTreeSet<String> = names.map(Into::into).collect();
    (!names.is_empty()).then(|| Vec::from_iter(names).join(", "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::policy::{Compiled, Options, compile};

    #[test]
    fn deletes_are_named_only_for_a_rule_that_runs_on_them() {
        let pattern = json!({"pattern": {"metadata": {"name": "{{ answer }}"}}});
        let deny = json!({"deny": {"conditions": [{"key": "{{ answer }}", "operator": "Equals", "value": "no"}]}});
        for (check, writes) in [
            (pattern, "CREATE, UPDATE of Pod"),
            (deny, "every write of Pod"),
        ] {
            let document = json!({
                "apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"},
                "spec": {"validationFailureAction": "Enforce", "rules": [{
                    "name": "r", "match": {"resources": {"kinds": ["Pod"]}}, "validate": check,
                    "context": [{"name": "answer", "apiCall": {"service": {"url": "https://a.example"}}}],
                }]},
            });
            let Compiled::Policy(policy) = compile(&document, &Options::default()) else {
                panic!("not a policy")
            };
            let found = obstacle(&policy, &policy.rules()[0], &[]).unwrap();
            assert_eq!(found.denies.as_deref(), Some(writes));
        }
    }
}
