//! Which Events a decision gives, and their wording.

use crate::admission::report::events::{Performed, Topic, is_violation, policy_and_rule};
use crate::cluster::events::{Event, MAX_NOTE};
use crate::engine::{Phase, RuleResult, Status};
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::clipped;
use crate::policy::Key;

pub(crate) const BLOCKED: &str = "Resource Blocked";
const PASSED: &str = "Resource Passed";

fn reason(topic: Topic) -> &'static str {
    match topic {
        Topic::Violations => "PolicyViolation",
        Topic::Skips => "PolicySkipped",
        Topic::Successes => "PolicyApplied",
    }
}

/// For a link's source whose product would be denied.
pub(super) fn predicted(source: &ObjectReference, notes: &[String]) -> Vec<Event> {
    let reason = reason(Topic::Violations);
    let event = |note: &String| Event::warning(source.clone(), reason, BLOCKED, note);
    notes.iter().map(event).collect()
}

/// Puts the user last, where Kyverno's words stay whole and no message can stand in for it.
pub(super) fn requested_by(user: &str, events: &mut [Event]) {
    let ending = format!(" (requested by {user})");
    for event in events {
        event.note = clipped(&event.note, MAX_NOTE.saturating_sub(ending.len())) + &ending;
    }
}

/// Drafts the Events about one object.
pub(super) struct Drafter<'a> {
    pub(super) object: &'a ObjectReference,
    /// The cluster's object for a policy or exception. One from a file has none.
    pub(super) stored: &'a (dyn Fn(&Key) -> Option<ObjectReference> + Sync),
}

impl Drafter<'_> {
    /// `owners` are the objects on whose behalf the write was attempted.
    pub(super) fn denied(&self, results: &[RuleResult], owners: &[ObjectReference]) -> Vec<Event> {
        let blocking = || results.iter().filter(|result| result.blocks);
        let mut events = Vec::new();
        for (owner, result) in owners.iter().flat_map(|m| blocking().map(move |r| (m, r))) {
            let note = format!(
                "{} was blocked by policy {}: {}",
                self.title(),
                policy_and_rule(result),
                result.message
            );
            events.push(self.about(owner.clone(), Topic::Violations, BLOCKED, note));
        }
        events.extend(blocking().filter_map(|result| self.violation(result, true)));
        events
    }

    pub(super) fn admitted(&self, results: &[RuleResult], topics: &[Topic]) -> Vec<Event> {
        let mut events = Vec::new();
        let together =
            |a: &RuleResult, b: &RuleResult| a.phase == b.phase && a.policy.key() == b.policy.key();
        for results in results.chunk_by(together) {
            if results.iter().any(is_violation) {
                let violations = results.iter().filter(|result| is_violation(result));
                events.extend(violations.filter_map(|result| self.violation(result, false)));
                // As in Kyverno, the object also hears of the failing policy's other rules.
                events.extend(results.iter().map(|result| self.on_object(result)));
            } else {
                let passed = results.iter().find(|result| result.status == Status::Pass);
                events.extend(passed.and_then(|result| self.success(result)));
            }
            for result in results.iter().filter(|r| r.status == Status::Skip) {
                events.extend(self.excepted(result));
            }
        }
        events.retain(|event| topics.iter().any(|topic| reason(*topic) == event.reason));
        events
    }

    pub(super) fn performed(&self, performed: &Performed, topics: &[Topic]) -> Vec<Event> {
        let (result, stored) = (&performed.result, self.stored);
        let (controller, action, note) = match performed.mutates {
            true => ("kubegate-mutate", "Resource Mutated", "resource mutated"),
            false => (
                "kubegate-generate",
                "Resource Generated",
                "resource generated",
            ),
        };
        let (policy, mut events) = (stored(result.policy.key()), self.excepted(result));
        let rule = match result.policy.key().kind.is_cel() {
            true => result.policy.key().name.clone(),
            false => policy_and_rule(result),
        };
        if let Some(policy) = policy
            .clone()
            .filter(|_| is_violation(result) && topics.contains(&Topic::Violations))
        {
            let note = format!("policy {rule} error: {}", result.message);
            let event = self.about(policy, Topic::Violations, "None", note);
            events.push(Event {
                reason: "PolicyError",
                ..event
            });
        }
        for (object, is_created) in &performed.changed {
            let drafter = Drafter { object, stored };
            let applied = |on, action, note| drafter.about(on, Topic::Successes, action, note);
            events.extend(
                policy
                    .clone()
                    .map(|on| applied(on, action, note.to_owned())),
            );
            if *is_created {
                let ObjectReference { kind, name, .. } = object;
                let note = format!("Created {kind} {name} as a result of applying policy {rule}");
                events.push(applied(object.clone(), "None", note));
            }
        }
        (events.into_iter().map(|event| Event {
            controller,
            ..event
        }))
        .collect()
    }

    fn title(&self) -> String {
        format!("{} {}", self.object.kind, self.object.path())
    }

    fn about(
        &self,
        regarding: ObjectReference,
        topic: Topic,
        action: &'static str,
        note: String,
    ) -> Event {
        Event {
            related: Some(self.object.clone()).filter(|object| *object != regarding),
            regarding,
            controller: "kubegate-admission",
            is_warning: topic == Topic::Violations,
            reason: reason(topic),
            action,
            note,
        }
    }

    fn violation(&self, result: &RuleResult, is_denied: bool) -> Option<Event> {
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

    fn on_object(&self, result: &RuleResult) -> Event {
        let note = format!(
            "policy {} {}: {}",
            policy_and_rule(result),
            result.status.as_str(),
            result.message
        );
        self.about(self.object.clone(), Topic::Violations, PASSED, note)
    }

    fn success(&self, result: &RuleResult) -> Option<Event> {
        let (action, ending) = match result.phase {
            Phase::Mutate => ("Resource Mutated", " is successfully mutated"),
            Phase::Validate | Phase::Background => (PASSED, ": pass"),
        };
        let policy = (self.stored)(result.policy.key())?;
        Some(self.about(policy, Topic::Successes, action, self.title() + ending))
    }

    fn excepted(&self, result: &RuleResult) -> Vec<Event> {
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
