//! Says what is held and why: in each policy's status, Events, the log, a metric and for `doctor`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tracing::{info, warn};

use super::upgrade::{TTL, full_name};
use super::{Hold, Holds, Job};
use crate::admission::policies::StatusCondition;
use crate::cluster::events::Event;
use crate::controllers::migration::Migration;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::{Reminder, clipped, digest};
use crate::policy::{Key, Phase, Policy};

/// An Event lasts an hour.
const REMIND: Duration = Duration::from_secs(1800);
/// For the names in one line, which a ConfigMap holds for each replica.
const MAX_NAMES_BYTES: usize = 2000;
const REASONS: [&str; 3] = ["AwaitingApproval", "KyvernoRunning", "Unknown"];

/// Every replica runs it, since each has a log and metrics of its own.
pub(super) struct Announcer {
    holds: Arc<Holds>,
    migration: Arc<Migration>,
    /// By the name of what is held.
    told: BTreeMap<String, Reminder<Hold>>,
}

impl Hold {
    fn reason(&self) -> &'static str {
        let [approval, kyverno, unknown] = REASONS;
        match self {
            Self::Approval => approval,
            Self::Kyverno(_) => kyverno,
            Self::Unknown(_) | Self::Paused => unknown,
        }
    }

    /// `name` is what to approve, or empty for everything.
    fn message(&self, name: &str, namespace: &str) -> String {
        let place = match namespace {
            "kubegate" => String::new(),
            other => format!(" --namespace {other}"),
        };
        match self {
            Self::Approval => format!(
                "background work from before the upgrade waits for approval. `kubegate background \
                 plan{place}` shows what it would do, and `kubegate background approve{}{place}` \
                 (or the Helm value approveBackground) starts it",
                format!(" {name}").trim_end()
            ),
            Self::Kyverno(sign) => format!(
                "background work is left to Kyverno while its {sign}. kubegate takes over when that stops"
            ),
            Self::Paused => "background work waits for a pause to end".to_owned(),
            Self::Unknown(cause) => {
                format!("background work waits, as kubegate cannot tell {cause}")
            }
        }
    }
}

fn job(policy: &Policy) -> Option<Job<'_>> {
    let mut rules = policy.rules().iter();
    let rule =
        rules.find(|it| it.phase == Phase::Background && it.body.unrunnable_reason().is_none());
    Some(match rule?.body.has_triggers() {
        true => Job::Triggered(policy.key()),
        false => Job::Cleanup(policy.key()),
    })
}

impl Announcer {
    pub(super) fn new(holds: Arc<Holds>, migration: Arc<Migration>) -> Self {
        let told = BTreeMap::new();
        Self {
            holds,
            migration,
            told,
        }
    }

    /// On the policy, or else on our namespace. Replicas give it one name, so one of them writes it.
    fn send_event(&self, key: Option<&Key>, name: &str, hold: &Hold, message: &str) {
        let Migration {
            namespace, events, ..
        } = &*self.migration;
        let own = || ObjectReference::new("v1", "Namespace", namespace, namespace);
        let regarding = key.and_then(|key| events.stored(key)).unwrap_or_else(own);
        let note = format!("{name}: {message}");
        let mut event = Event::warning(regarding, "BackgroundHeld", "None", &note);
        event.is_warning = !matches!(hold, Hold::Kyverno(_));
        let period = jiff::Timestamp::now().as_second().unsigned_abs() / REMIND.as_secs();
        events.send(format!("kubegate.{:016x}", digest((&event, period))), event);
    }
}

impl Controller for Announcer {
    const NAME: &str = "holds";
    const JOB: &str = "say what background work is held";

    fn triggers(&self) -> Vec<Trigger> {
        vec![
            triggers::policy_set(&self.migration.policies),
            triggers::changes(self.holds.changes()),
            triggers::changes(self.holds.has_kept_expired.subscribe()),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let Migration {
            policies,
            namespace,
            metrics,
            ..
        } = &*self.migration;
        let Some(snapshot) = policies.current() else {
            return Ok(None);
        };
        // Most clusters have no use for the label, and need not hear that it waits for approval.
        let ttl = match *self.holds.has_kept_expired.borrow() {
            true => Job::Expired(&Value::Null),
            false => Job::Ttl,
        };
        let jobs =
            (snapshot.set.policies().iter()).filter_map(|it| Some((Some(it.key()), job(it)?)));
        let (mut conditions, mut told) = (BTreeMap::new(), BTreeMap::new());
        let mut groups: BTreeMap<(&str, String), Vec<String>> = BTreeMap::new();
        for (key, job) in jobs.chain([(None, ttl)]) {
            // A pause has its own condition, Events and metrics.
            let is_settled =
                |hold: &Hold| ![Hold::Unknown(String::new()), Hold::Paused].contains(hold);
            let Some(hold) = self.holds.hold(job).filter(is_settled) else {
                continue;
            };
            let name = key.map_or(TTL.to_owned(), full_name);
            let (reason, message) = (hold.reason(), hold.message(&name, namespace));
            let mut reminder = (self.told.remove(&name)).unwrap_or_else(|| Reminder::new(REMIND));
            if reminder.is_due(hold.clone()) {
                warn!(held = name, "{message}");
                self.send_event(key, &name, &hold, &message);
            }
            let condition = StatusCondition {
                kind: "BackgroundHeld",
                holds: true,
                reason,
                message,
            };
            conditions.extend(key.map(|key| (key.clone(), condition)));
            let group = groups.entry((reason, hold.message("", namespace)));
            group.or_default().push(name.clone());
            told.insert(name, reminder);
        }
        let released = std::mem::replace(&mut self.told, told);
        for name in released.keys() {
            info!(held = name, "background work is no longer held");
        }
        if !(released.is_empty() && conditions.is_empty()) {
            policies.set_conditions("holds", conditions);
        }
        for reason in REASONS {
            let alike = groups.iter().filter(|((found, _), _)| *found == reason);
            metrics.background_held(reason, alike.map(|(_, names)| names.len()).sum());
        }
        let summary = Vec::from_iter(groups.iter().map(|((_, message), names)| {
            format!("{}: {message}", clipped(&names.join(", "), MAX_NAMES_BYTES))
        }));
        (self.holds.summary).send_if_modified(|it| std::mem::replace(it, summary) != *it);
        Ok((!self.told.is_empty()).then_some(REMIND))
    }
}
