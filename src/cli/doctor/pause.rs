//! Whether enforcement is paused, or was left suspended after a pause.

use super::{CheckResults, Health, Installation, poll_until};
use crate::admission::pause::{Pause, PauseState};
use crate::cluster::heartbeat::Instance;
use crate::controllers::pause::registrations::{Count, Registration};

/// Whether each path is suspended.
pub(super) struct Suspended {
    pub(super) proxy: Option<bool>,
    pub(super) webhook: Option<bool>,
    pub(super) backstop: Option<bool>,
}

pub(super) async fn check(install: &Installation<'_>, results: &mut CheckResults) -> Suspended {
    let replicas = install.running();
    let is_paused = match PauseState::read(install.api, install.namespace).await {
        Ok(PauseState::Paused(pause)) => {
            results.add("pause", Health::Warning, format!("enforcement is {pause}"));
            if pause.is_partial() {
                check_followers(&pause, replicas, results);
            }
            Some(!pause.is_partial())
        }
        Ok(PauseState::Absent | PauseState::Over(_)) => Some(false),
        Ok(PauseState::Malformed(problem)) => {
            results.add("pause", Health::Warning, problem);
            Some(false)
        }
        Err(_) if replicas.iter().any(|it| it.paused_until.is_some()) => {
            let message = "the replicas say that enforcement is paused";
            results.add("pause", Health::Warning, message);
            Some(true)
        }
        Err(_) if replicas.iter().any(Instance::is_enforcer) => {
            if let Some(pause) = replicas.iter().find_map(|it| it.partial_pause.as_ref()) {
                let message = format!("the replicas say that enforcement is {pause}");
                results.add("pause", Health::Warning, message);
            }
            Some(false)
        }
        Err(error) => {
            results.cannot_see("pause", "whether enforcement is paused", &error);
            None
        }
    };
    Suspended {
        proxy: is_paused,
        webhook: is_suspended(Registration::Webhook, install, is_paused, results).await,
        backstop: is_suspended(Registration::Backstop, install, is_paused, results).await,
    }
}

fn check_followers(pause: &Pause, replicas: &[Instance], results: &mut CheckResults) {
    for replica in replicas.iter().filter(|it| it.is_enforcer()) {
        if replica.partial_pause != Some(pause.to_string()) {
            let message = format!(
                "the replica on {} has not confirmed the pause",
                replica.host
            );
            results.add("pause", Health::Warning, message);
        }
    }
    for problem in replicas.iter().take(1).flat_map(|it| &it.pause_problems) {
        results.add("pause", Health::Warning, problem);
    }
}

async fn is_suspended(
    registration: Registration,
    install: &Installation<'_>,
    is_paused: Option<bool>,
    results: &mut CheckResults,
) -> Option<bool> {
    let is_settled = |count: &Count| match is_paused {
        Some(true) => count.enforcing == 0,
        Some(false) => count.suspended == 0,
        None => true,
    };
    let read = async || registration.count(install.api, install.namespace).await;
    // The webhook's and the backstop's own checks report a failure to read.
    let Ok(count) = poll_until(read, is_settled).await else {
        return is_paused.filter(|is_paused| !is_paused);
    };
    let name = registration.as_str();
    match is_paused {
        Some(true) if count.enforcing > 0 => {
            let message = format!(
                "the {name} enforces despite the pause: run `kubegate pause` as an administrator"
            );
            results.add("pause", Health::Broken, message);
            Some(false)
        }
        Some(false) if count.suspended > 0 => {
            let message = format!(
                "the pause is over, but the {name} stays suspended until a kubegate runs and leads"
            );
            results.add("pause", Health::Broken, message);
            Some(true)
        }
        _ => is_paused.or(Some(count.suspended > 0)),
    }
}
