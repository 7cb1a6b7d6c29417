//! Which Events a decision gives, and their wording.

use serde_json::{Value, json};

use crate::admission::report::admission_record::Reference;
use crate::admission::report::events::{Topic, is_violation, policy_and_rule};
use crate::admission::report::redact::clipped;
use crate::engine::{Phase, RuleResult, Status};
use crate::k8s::support::is_dns_word;
use crate::policy::Key;

pub(super) const MAX_NOTE: usize = 1024;
const MAX_NAME_STEM: usize = 200;
const BLOCKED: &str = "Resource Blocked";
const PASSED: &str = "Resource Passed";

#[derive(Debug, Hash)]
pub(super) struct Draft {
    pub(super) regarding: Reference,
    related: Option<Reference>,
    topic: Topic,
    pub(super) action: &'static str,
    pub(super) note: String,
}

impl Draft {
    /// Events about objects outside any namespace go to `default`, as the server demands.
    pub(super) fn namespace(&self) -> &str {
        match self.regarding.namespace.as_str() {
            "" => "default",
            namespace => namespace,
        }
    }

    pub(super) fn new_name(&self) -> String {
        let name = self.regarding.name.as_str();
        let fits = name.len() <= MAX_NAME_STEM && name.split('.').all(is_dns_word);
        let stem = if fits { name } else { "kubegate" };
        format!("{stem}.{:016x}", fastrand::u64(..))
    }

    pub(super) fn event(&self, name: &str, controller: &str, instance: &str) -> Value {
        let (kind, reason) = match self.topic {
            Topic::Violations => ("Warning", "PolicyViolation"),
            Topic::Skips => ("Normal", "PolicySkipped"),
            Topic::Successes => ("Normal", "PolicyApplied"),
        };
        json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"name": name},
            "eventTime": format!("{:.6}", jiff::Timestamp::now()),
            "reportingController": controller,
            "reportingInstance": instance,
            "type": kind,
            "reason": reason,
            "action": self.action,
            "note": clipped(&self.note, MAX_NOTE),
            "regarding": self.regarding.to_json(),
            "related": self.related.as_ref().map(Reference::to_json),
        })
    }
}

/// Drafts the Events about one object.
pub(super) struct Drafter<'a> {
    pub(super) object: &'a Reference,
    /// The cluster's object for a policy or exception. One from a file has none.
    pub(super) stored: &'a (dyn Fn(&Key) -> Option<Reference> + Sync),
}

impl Drafter<'_> {
    /// `makers` are the objects on whose behalf the write was attempted.
    pub(super) fn denied(&self, results: &[RuleResult], makers: &[Reference]) -> Vec<Draft> {
        let blocking = || results.iter().filter(|result| result.blocks);
        let mut drafts = Vec::new();
        for (maker, result) in makers.iter().flat_map(|m| blocking().map(move |r| (m, r))) {
            let note = format!(
                "{} was blocked by policy {}: {}",
                self.title(),
                policy_and_rule(result),
                result.message
            );
            drafts.push(self.about(maker.clone(), Topic::Violations, BLOCKED, note));
        }
        drafts.extend(blocking().filter_map(|result| self.violation(result, true)));
        drafts
    }

    pub(super) fn admitted(&self, results: &[RuleResult], topics: &[Topic]) -> Vec<Draft> {
        let mut drafts = Vec::new();
        let together =
            |a: &RuleResult, b: &RuleResult| a.phase == b.phase && a.policy.key() == b.policy.key();
        for results in results.chunk_by(together) {
            if results.iter().any(is_violation) {
                let violations = results.iter().filter(|result| is_violation(result));
                drafts.extend(violations.filter_map(|result| self.violation(result, false)));
                // As in Kyverno, the object also hears of the failing policy's other rules.
                drafts.extend(results.iter().map(|result| self.on_object(result)));
            } else {
                let passed = results.iter().find(|result| result.status == Status::Pass);
                drafts.extend(passed.and_then(|result| self.success(result)));
            }
            for result in results.iter().filter(|r| r.status == Status::Skip) {
                drafts.extend(self.excepted(result));
            }
        }
        drafts.retain(|draft| topics.contains(&draft.topic));
        drafts
    }

    fn title(&self) -> String {
        format!("{} {}", self.object.kind, self.object.path())
    }

    fn about(
        &self,
        regarding: Reference,
        topic: Topic,
        action: &'static str,
        note: String,
    ) -> Draft {
        Draft {
            related: Some(self.object.clone()).filter(|object| *object != regarding),
            regarding,
            topic,
            action,
            note,
        }
    }

    fn violation(&self, result: &RuleResult, is_denied: bool) -> Option<Draft> {
        let (action, mark) = if is_denied {
            (BLOCKED, " (blocked)")
        } else {
            (PASSED, "")
        };
        let rule = match &*result.rule {
            "" => String::new(),
            rule => format!("[{rule}] "),
        };
        let note = format!(
            "{}: {rule}{}{mark}; {}",
            self.title(),
            result.status.as_str(),
            result.message
        );
        let policy = (self.stored)(result.policy.key())?;
        Some(self.about(policy, Topic::Violations, action, note))
    }

    fn on_object(&self, result: &RuleResult) -> Draft {
        let note = format!(
            "policy {} {}: {}",
            policy_and_rule(result),
            result.status.as_str(),
            result.message
        );
        self.about(self.object.clone(), Topic::Violations, PASSED, note)
    }

    fn success(&self, result: &RuleResult) -> Option<Draft> {
        let (action, ending) = match result.phase {
            Phase::Mutate => ("Resource Mutated", " is successfully mutated"),
            Phase::Validate => (PASSED, ": pass"),
        };
        let policy = (self.stored)(result.policy.key())?;
        Some(self.about(policy, Topic::Successes, action, self.title() + ending))
    }

    fn excepted(&self, result: &RuleResult) -> Vec<Draft> {
        if result.exceptions.is_empty() {
            return Vec::new();
        }
        let (policy, rule) = (result.policy.key(), &result.rule);
        let skipped = format!(
            "resource {}/{} was skipped from",
            self.object.kind,
            self.object.path()
        );
        let names: Vec<String> = result.exceptions.iter().map(Key::to_string).collect();
        let on_policy = format!(
            "{skipped} rule {rule} due to policy exceptions {}",
            names.join(", ")
        );
        let on_exception = format!("{skipped} policy rule {}/{rule}", policy.name);
        let notes = result
            .exceptions
            .iter()
            .map(|key| (key, on_exception.clone()));
        std::iter::once((policy, on_policy))
            .chain(notes)
            .filter_map(|(key, note)| {
                Some(self.about((self.stored)(key)?, Topic::Skips, PASSED, note))
            })
            .collect()
    }
}
