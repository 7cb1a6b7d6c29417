//! Whether the webhook or the native policies validate writes that go around the proxy.
//!
//! A native denial would hide a write from the webhook, and a webhook that cannot be reached makes
//! writes wait. So one of the two stands by, and it may step back only while the other is in force.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;

use super::SERVER_LAG;
use super::plan::RuleId;
use crate::policy::Key;

/// What the leader has written.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Duty {
    pub(crate) webhook: WebhookDuty,
    /// Since when the native policies deny.
    pub(crate) natives_since: Option<Instant>,
    /// The policies whose native form could not be written.
    pub(crate) not_installed: BTreeSet<Key>,
    /// The rules that call the webhook even for a write that passes them.
    pub(crate) unconditional: Arc<BTreeSet<RuleId>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum WebhookDuty {
    /// This leader has yet to look.
    #[default]
    Unknown,
    /// It is not called for every rule.
    Partial,
    FullSince(Instant),
}

#[derive(Clone, Default)]
pub(crate) struct SharedDuty(watch::Sender<Duty>);

impl SharedDuty {
    pub(crate) fn get(&self) -> Duty {
        self.0.borrow().clone()
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Duty> {
        self.0.subscribe()
    }

    fn change(&self, change: impl FnOnce(&mut Duty)) -> Duty {
        let mut after = Duty::default();
        self.0.send_if_modified(|duty| {
            let before = duty.clone();
            change(duty);
            after = duty.clone();
            after != before
        });
        after
    }

    /// After the registration was written.
    pub(crate) fn registered(&self, is_full: bool) {
        self.change(|duty| match duty.webhook {
            WebhookDuty::FullSince(_) if is_full => {}
            _ if is_full => duty.webhook = WebhookDuty::FullSince(Instant::now()),
            _ => duty.webhook = WebhookDuty::Partial,
        });
    }

    pub(crate) fn set_unconditional(&self, rules: BTreeSet<RuleId>) {
        self.change(|duty| duty.unconditional = Arc::new(rules));
    }

    /// After the bindings were written to deny.
    pub(crate) fn bound(&self, not_installed: BTreeSet<Key>) {
        self.change(|duty| {
            duty.natives_since.get_or_insert_with(Instant::now);
            duty.not_installed = not_installed;
        });
    }

    /// Whether the webhook may leave the translated rules to the native policies.
    pub(crate) fn relieve_webhook(&self) -> bool {
        let after = self.change(|duty| duty.webhook = WebhookDuty::Partial);
        after.natives_since.is_some_and(is_in_force)
    }

    /// Whether the native policies may stop denying.
    pub(crate) fn relieve_natives(&self) -> bool {
        let mut may = false;
        self.change(|duty| {
            may = matches!(duty.webhook, WebhookDuty::FullSince(since) if is_in_force(since));
            duty.natives_since.take_if(|_| may);
        });
        may
    }

    /// Forgets all when dropped: once a leader stops, others may change what it wrote.
    pub(crate) fn term(&self) -> Arc<DutyGuard> {
        Arc::new(DutyGuard(self.clone()))
    }
}

pub(crate) struct DutyGuard(SharedDuty);

impl Drop for DutyGuard {
    fn drop(&mut self) {
        self.0.change(|duty| *duty = Duty::default());
    }
}

fn is_in_force(since: Instant) -> bool {
    since.elapsed() >= SERVER_LAG
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_steps_back_only_while_the_other_is_in_force() {
        let duty = SharedDuty::default();
        assert!(!duty.relieve_webhook() && !duty.relieve_natives());
        duty.bound(BTreeSet::new());
        duty.registered(true);
        assert!(
            !duty.relieve_natives(),
            "the server may lack the registration"
        );
        tokio::time::sleep(SERVER_LAG).await;
        assert!(duty.relieve_natives());
        assert!(!duty.relieve_webhook());

        duty.bound(BTreeSet::new());
        assert!(!duty.relieve_webhook(), "the server may lack the bindings");
        tokio::time::sleep(SERVER_LAG).await;
        assert!(duty.relieve_webhook());
        assert!(!duty.relieve_natives());
        drop(duty.term());
        assert!(!duty.relieve_webhook());
    }
}
