//! Finds where an exception exempts less than its author meant.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::checks::MAX_NAME;
use super::diagnostic::closest;
use super::{Exception, Key, KindSelector, Policy, Rule};
use crate::expr::glob::Glob;
use crate::k8s::support::clipped;

const MAX_FINDINGS: usize = 10;

/// Says that none of `policies` has this name, and which was probably meant.
pub(crate) fn no_such_policy<'k>(name: &str, policies: impl Iterator<Item = &'k Key>) -> String {
    let known = Vec::from_iter(policies.map(Key::to_string));
    let name = clipped(name, 320);
    format!(
        "kubegate has no policy named `{name}`{}",
        hint(&name, known.iter().map(String::as_str))
    )
}

fn hint<'k>(name: &str, known: impl Iterator<Item = &'k str>) -> String {
    let likely = closest(name, &Vec::from_iter(known));
    likely.map_or_else(String::new, |it| format!("; did you mean `{it}`?"))
}

impl Policy {
    /// The name of the rule of which `rule` is an `autogen-` copy, or else its own.
    pub(crate) fn written_name<'r>(&'r self, rule: &'r Rule) -> &'r str {
        if rule.pod_template.is_empty() {
            return &rule.name;
        }
        let kinds = rule.matches.kinds().filter_map(KindSelector::name);
        let labels = kinds.map(|kind| format!("{}-", kind.to_lowercase()));
        let labels = Vec::from_iter(labels.chain([String::new()]));
        let is_original = |written: &&Rule| {
            written.pod_template.is_empty()
                && labels.iter().any(|label| {
                    let mut name = format!("autogen-{label}{}", written.name);
                    name.truncate(name.floor_char_boundary(MAX_NAME));
                    *name == *rule.name
                })
        };
        &self.rules().iter().find(is_original).unwrap_or(rule).name
    }
}

impl Exception {
    /// Its likely mistakes, beside `policies`. `unseen` names the others that are known to exist.
    pub(crate) fn review(
        &self,
        policies: &[Arc<Policy>],
        unseen: &BTreeSet<String>,
    ) -> Vec<String> {
        let mut found = Vec::new();
        if let Some(end) = self.expires.filter(|_| self.has_expired()) {
            found.push(format!("it expired at {end}"));
        }
        let keys = || policies.iter().map(|it| it.key());
        let references = self.exemption.iter().flat_map(|it| &it.policies);
        for (kind, name) in references.take(MAX_FINDINGS * 10) {
            let namesakes = || keys().filter(|it| it.name == *name);
            if namesakes().any(|it| it.kind == *kind) || unseen.contains(name) {
                continue;
            }
            found.push(match namesakes().next() {
                Some(other) => wrong_kind(other, kind.kind()),
                None => no_such_policy(name, keys().filter(|it| it.kind == *kind)),
            });
        }
        let names = BTreeSet::from_iter(self.covered.iter().map(|(name, _)| name));
        for name in names.into_iter().take(MAX_FINDINGS * 10) {
            let is_classic = |key: &Key| !(key.kind.is_cel() || key.kind.deletes());
            let mut namesakes = policies.iter().filter(|it| it.key().to_string() == *name);
            match (
                namesakes.clone().find(|it| is_classic(it.key())),
                namesakes.next(),
            ) {
                (Some(policy), _) => found.extend(self.review_rules(policy, name)),
                _ if unseen.contains(name) => {}
                (_, Some(other)) => found.push(wrong_kind(other.key(), "ClusterPolicy or Policy")),
                _ => found.push(no_such_policy(name, keys().filter(|it| is_classic(it)))),
            }
        }
        let found = found.into_iter().take(MAX_FINDINGS);
        found
            .map(|it| format!("the exception {}: {it}", self.key))
            .collect()
    }

    fn review_rules(&self, policy: &Policy, name: &str) -> Vec<String> {
        let entries = self.covered.iter().filter(|(policy, _)| policy == name);
        let (globs, rules) = (entries.flat_map(|(_, globs)| globs), policy.rules());
        let is_idle = |glob: &&Glob| !rules.iter().any(|rule| glob.matches(&rule.name));
        // A copy that was never made is listed out of habit, and does no harm.
        let is_spare = |glob: &Glob| {
            let original =
                ["autogen-cronjob-", "autogen-"].map(|it| glob.as_str().strip_prefix(it));
            let mut listed = globs.clone().filter(|it| !is_idle(it));
            listed.any(|it| original.contains(&Some(it.as_str())))
        };
        let unknown = |glob: &Glob| {
            let rule = clipped(glob.as_str(), 320);
            let hint = hint(&rule, rules.iter().map(|it| &*it.name));
            format!("{name} has no rule named `{rule}`{hint}")
        };
        let idle = globs.clone().filter(is_idle).take(MAX_FINDINGS);
        let mut found = Vec::from_iter(idle.filter(|it| !is_spare(it)).map(unknown));
        let (lifted, others): (Vec<&Rule>, Vec<&Rule>) =
            (rules.iter()).partition(|rule| self.covers(policy.key(), &rule.name));
        let meant = BTreeSet::from_iter(lifted.iter().map(|rule| policy.written_name(rule)));
        // A rule that pins images has the name of the one that verifies them.
        let mut told = BTreeSet::new();
        for rule in others
            .into_iter()
            .filter(|it| meant.contains(policy.written_name(it)))
        {
            let mut kinds = rule.matches.kinds().filter_map(KindSelector::name);
            if let Some(kind) = kinds.find(|kind| self.may_match(kind))
                && told.insert(&rule.name)
            {
                found.push(format!(
                    "a {kind} is still judged by the rule `{}` of {name}; add that to ruleNames",
                    rule.name
                ));
            }
        }
        found
    }

    fn may_match(&self, kind: &str) -> bool {
        (self.matches).holds(|filter| {
            filter.kinds.is_empty() || filter.kinds.iter().any(|it| it.kind.matches(kind))
        })
    }
}

fn wrong_kind(policy: &Key, expected: &str) -> String {
    let (kind, group) = (policy.kind.kind(), policy.kind.group());
    let fix = match policy.kind.deletes() && !policy.kind.is_cel() {
        true => "no exception applies to one".to_owned(),
        false => format!("name it as such in a PolicyException of {group}"),
    };
    format!("{policy} is a {kind}, not a {expected}; {fix}")
}
