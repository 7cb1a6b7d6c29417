//! Whether enforcement is paused, or was left suspended with no replica to end that.

use super::{Findings, Health, patiently};
use crate::admission::pause::State;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::heartbeat::Instance;
use crate::controllers::pause::registrations::{Count, Registration};

/// Whether each path enforces nothing for now. `None` where that cannot be seen.
pub(super) struct Suspended {
    pub(super) proxy: Option<bool>,
    pub(super) webhook: Option<bool>,
    pub(super) backstop: Option<bool>,
}

pub(super) async fn check(
    api: &Api,
    namespace: &str,
    instances: &[Instance],
    findings: &mut Findings,
) -> Suspended {
    let is_paused = match State::read(api, namespace).await {
        Ok(State::Paused(pause)) => {
            findings.add("pause", Health::Warning, format!("enforcement is {pause}"));
            Some(true)
        }
        Ok(State::Absent | State::Over(_)) => Some(false),
        Ok(State::Malformed(problem)) => {
            findings.add("pause", Health::Warning, problem);
            Some(false)
        }
        Err(_) if instances.iter().any(|it| it.paused_until.is_some()) => {
            let message = "the replicas say that enforcement is paused";
            findings.add("pause", Health::Warning, message);
            Some(true)
        }
        Err(_) if instances.iter().any(Instance::is_enforcer) => Some(false),
        Err(error) => {
            findings.cannot_see("pause", "whether enforcement is paused", &error);
            None
        }
    };
    Suspended {
        proxy: is_paused,
        webhook: is_suspended(Registration::Webhook, api, namespace, is_paused, findings).await,
        backstop: is_suspended(Registration::Backstop, api, namespace, is_paused, findings).await,
    }
}

async fn is_suspended(
    registration: Registration,
    api: &Api,
    namespace: &str,
    is_paused: Option<bool>,
    findings: &mut Findings,
) -> Option<bool> {
    let is_final = |count: &Result<Count, ApiError>| match (count, is_paused) {
        (Ok(count), Some(true)) => count.enforcing == 0,
        (Ok(count), Some(false)) => count.suspended == 0,
        _ => true,
    };
    let look = async || registration.count(api, namespace).await;
    // The registration's own check says if it cannot be read.
    let Ok(count) = patiently(look, is_final).await else {
        return is_paused.filter(|is_paused| !is_paused);
    };
    let name = registration.as_str();
    match is_paused {
        Some(true) if count.enforcing > 0 => {
            let message = format!(
                "the {name} enforces despite the pause: run `kubegate pause` as an administrator"
            );
            findings.add("pause", Health::Broken, message);
            Some(false)
        }
        Some(false) if count.suspended > 0 => {
            let message = format!(
                "the pause is over, but the {name} stays suspended until a kubegate runs and leads"
            );
            findings.add("pause", Health::Broken, message);
            Some(true)
        }
        _ => is_paused.or(Some(count.suspended > 0)),
    }
}
