//! Writes or deletes the pause ConfigMap with the user's rights, and waits for the effect.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::time::sleep;

use crate::admission::backstop::SERVER_LAG;
use crate::admission::pause::stored::{self, Pause, PauseState};
use crate::cluster::access;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::heartbeat::{self, Instance};
use crate::controllers::pause::registrations::{Count, Registration};
use crate::policy::PauseScope;

const POLL: Duration = Duration::from_millis(250);

/// How far a pause or a resume has taken effect, as lines to print.
#[derive(Default)]
pub(super) struct PauseStatus {
    pub(super) done: Vec<String>,
    /// Problems that waiting will not solve.
    pub(super) warnings: Vec<String>,
    pub(super) pending: Vec<String>,
}

pub(super) async fn store(
    api: &Api,
    namespace: &str,
    length: Duration,
    reason: &str,
    scope: PauseScope,
) -> Result<Pause, ApiError> {
    // A pause is for emergencies, so it goes ahead even if the user's name cannot be read.
    let user = access::own_user(api).await.unwrap_or_default();
    let length = i64::try_from(length.as_secs()).unwrap_or_default();
    let until = Timestamp::from_second(Timestamp::now().as_second().saturating_add(length));
    let pause = Pause {
        until: until.unwrap_or_default(),
        reason: reason.to_owned(),
        by: user.username,
        scope,
    };
    // An apply, because RBAC can restrict it to one name, which it cannot do for a create.
    let path = stored::path(namespace);
    let object = api.apply(&path, &pause.object()).await?;
    match PauseState::of(Some(&object), Timestamp::now()) {
        PauseState::Malformed(problem) => Err(ApiError::Unreadable {
            path,
            cause: format!("{problem}; check this machine's clock"),
        }),
        // As the replicas read it, with a long reason cut.
        PauseState::Paused(stored) => Ok(stored),
        _ => Ok(pause),
    }
}

/// Returns the state before the removal.
pub(super) async fn remove(api: &Api, namespace: &str) -> Result<PauseState, ApiError> {
    let state = PauseState::read(api, namespace).await?;
    api.delete(&stored::path(namespace), None).await?;
    Ok(state)
}

/// Waits until every path follows `pause` or, with `None`, enforces again. `is_partial` is said of
/// the pause that begins or ends.
pub(super) async fn await_effect(
    api: &Api,
    namespace: &str,
    pause: Option<&Pause>,
    is_partial: bool,
    timeout: Duration,
) -> PauseStatus {
    let started = Instant::now();
    loop {
        let mut status = PauseStatus::default();
        let may_wait = status.observe(api, namespace, pause, is_partial).await;
        if status.pending.is_empty() {
            sleep(SERVER_LAG).await;
            return status;
        }
        if !may_wait || started.elapsed() >= timeout {
            return status;
        }
        sleep(POLL).await;
    }
}

impl PauseStatus {
    /// Returns whether waiting can help, which it cannot without a running replica.
    async fn observe(
        &mut self,
        api: &Api,
        namespace: &str,
        pause: Option<&Pause>,
        is_partial: bool,
    ) -> bool {
        if let Ok(state) = PauseState::read(api, namespace).await
            && state.in_force() != pause
        {
            let problem = "the pause has run out, or somebody has changed it meanwhile";
            self.pending.push(problem.to_owned());
            return false;
        }
        let instances = match heartbeat::read(api, namespace).await {
            Ok(instances) => instances,
            Err(error) => {
                let problem = format!("cannot read what the replicas report: {error}");
                self.pending.push(problem);
                return error.code() != Some(403);
            }
        };
        let replicas = Vec::from_iter(instances.into_values().filter(Instance::is_enforcer));
        for replica in &replicas {
            self.note_replica(replica, pause);
        }
        if is_partial && !replicas.is_empty() {
            return self.note_leader(&replicas, pause);
        }
        if is_partial && pause.is_some() {
            self.pending.push(format!(
                "no kubegate is running and enforcing in the namespace {namespace}; only a pause of everything works without one"
            ));
            return false;
        }
        let until = pause.map(|it| it.until);
        let (has_replica, mut is_registered) = (!replicas.is_empty(), false);
        for registration in Registration::ALL {
            if until.is_some() {
                // This pauses even with no replica. If the user may not do it, the count shows that.
                let _ = registration.suspend(api, namespace, has_replica).await;
            }
            let name = registration.as_str();
            match registration.count(api, namespace).await {
                Ok(count) => {
                    is_registered |= count.enforcing + count.suspended > 0;
                    self.note_registration(name, count, until.is_some());
                }
                Err(error) if error.code() == Some(403) => {
                    let warning = format!("the {name} is not confirmed: {error}");
                    self.warnings.push(warning);
                }
                Err(error) => self
                    .pending
                    .push(format!("cannot read the {name}: {error}")),
            }
        }
        if !has_replica {
            let absence =
                format!("no kubegate is running and enforcing in the namespace {namespace}");
            match until {
                None if is_partial => self.pending.push(format!("{absence}: what was paused stays so until one runs")),
                Some(_) if is_registered => self.warnings.push(format!(
                    "{absence}: what is suspended stays so, even past the end of the pause, until one runs"
                )),
                None if self.pending.is_empty() => self.warnings.push(absence),
                _ => self.pending.push(absence),
            }
        }
        has_replica
    }

    /// Only the leader can take single rules out of what the API server enforces, or put them back.
    fn note_leader(&mut self, replicas: &[Instance], pause: Option<&Pause>) -> bool {
        let mut following = replicas.iter().filter(|it| follows(it, pause));
        let paths = "the webhook and the backstop";
        match following.clone().any(|it| it.has_installed_pause) {
            false => self
                .pending
                .push(format!("no leader has confirmed that {paths} follow")),
            true if replicas
                .iter()
                .any(|it| it.has_backstop || it.webhook_port.is_some()) =>
            {
                self.done.push(format!("{paths} follow"));
            }
            true => {}
        }
        let problems = following.next().map_or(&[][..], |it| &it.pause_problems);
        self.pending.extend_from_slice(problems);
        problems.is_empty() || self.pending.len() > problems.len()
    }

    fn note_replica(&mut self, replica: &Instance, pause: Option<&Pause>) {
        let who = format!("the replica on {} ({})", replica.host, replica.listen);
        match pause {
            _ if !follows(replica, pause) => self.pending.push(format!(
                "{who} has not confirmed; it was last heard {} s ago",
                replica.silent_for()
            )),
            Some(pause) => self.done.push(format!("{who} is paused{}", pause.scope)),
            None => self.done.push(format!("{who} enforces")),
        }
    }

    fn note_registration(&mut self, name: &str, count: Count, pauses: bool) {
        match (pauses, count.enforcing, count.suspended) {
            (_, 0, 0) => {}
            (true, 0, _) => self.done.push(format!("the {name} is suspended")),
            (true, ..) => self.pending.push(format!(
                "the {name} still enforces; an administrator can run `kubegate pause` or `kubegate unregister`"
            )),
            (false, _, 0) => self.done.push(format!("the {name} enforces")),
            (false, ..) => self.pending.push(format!("the {name} is still suspended")),
        }
    }
}

fn follows(replica: &Instance, pause: Option<&Pause>) -> bool {
    let (partial, whole) = (
        pause.filter(|it| it.is_partial()),
        pause.filter(|it| !it.is_partial()),
    );
    replica.paused_until == whole.map(|it| it.until.as_second())
        && replica.partial_pause == partial.map(Pause::to_string)
}
