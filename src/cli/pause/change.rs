//! `pause` and `resume`: change the ConfigMap with the user's own rights, and see it take effect.

use std::time::{Duration, Instant};

use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::admission::backstop::SERVER_LAG;
use crate::admission::pause::stored::{self, Pause, State};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::heartbeat::{self, Instance, OWN_REVIEW};
use crate::controllers::pause::registrations::{Count, Registration};
use crate::k8s::pointer::text;

const POLL: Duration = Duration::from_millis(250);

/// Where a pause, or its end, has got to.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) done: Vec<String>,
    /// What the user must know, though there is nothing to wait for.
    pub(crate) cautions: Vec<String>,
    pub(crate) pending: Vec<String>,
}

pub(crate) async fn store(
    api: &Api,
    namespace: &str,
    length: Duration,
    reason: &str,
) -> Result<Pause, ApiError> {
    // Not knowing a name is no reason to keep the glass unbroken.
    let review = api.post(OWN_REVIEW, &json!({})).await.unwrap_or_default();
    let length = i64::try_from(length.as_secs()).unwrap_or_default();
    let until = Timestamp::from_second(Timestamp::now().as_second().saturating_add(length));
    let pause = Pause {
        until: until.unwrap_or_default(),
        reason: reason.to_owned(),
        by: text(&review, "/status/userInfo/username").to_owned(),
    };
    // RBAC can limit an apply to one name even when it creates.
    let path = stored::path(namespace);
    let object = api.apply(&path, &pause.object()).await?;
    match State::of(Some(&object), Timestamp::now()) {
        State::Malformed(problem) => Err(ApiError::Unreadable {
            path,
            cause: format!("{problem}; check this machine's clock"),
        }),
        _ => Ok(pause),
    }
}

/// Gives what was there.
pub(crate) async fn remove(api: &Api, namespace: &str) -> Result<State, ApiError> {
    let state = State::read(api, namespace).await?;
    match api
        .send::<Value>(Method::DELETE, &stored::path(namespace), None)
        .await
    {
        Err(error) if error.code() != Some(404) => Err(error),
        _ => Ok(state),
    }
}

/// Waits until every path is paused `until` then, or with `None` enforces again.
pub(crate) async fn await_effect(
    api: &Api,
    namespace: &str,
    until: Option<Timestamp>,
    patience: Duration,
) -> Progress {
    let started = Instant::now();
    loop {
        let (progress, is_final) = look(api, namespace, until).await;
        if progress.pending.is_empty() {
            sleep(SERVER_LAG).await;
            return progress;
        }
        if is_final || started.elapsed() >= patience {
            return progress;
        }
        sleep(POLL).await;
    }
}

/// Also says whether waiting is useless, with no replica to wait for.
async fn look(api: &Api, namespace: &str, until: Option<Timestamp>) -> (Progress, bool) {
    let mut progress = Progress::default();
    if let Ok(state) = State::read(api, namespace).await
        && state.in_force().map(|pause| pause.until) != until
    {
        progress
            .pending
            .push("the pause has run out, or somebody has changed it meanwhile".to_owned());
        return (progress, true);
    }
    let instances = match heartbeat::read(api, namespace).await {
        Ok(instances) => instances,
        Err(error) => {
            progress
                .pending
                .push(format!("cannot read what the replicas report: {error}"));
            return (progress, error.code() == Some(403));
        }
    };
    let replicas = Vec::from_iter(instances.into_values().filter(Instance::is_enforcer));
    for replica in &replicas {
        progress.note_replica(replica, until);
    }
    let mut is_registered = false;
    for registration in Registration::ALL {
        if until.is_some() {
            // With the rights for it, a pause needs no replica. Without, the count tells.
            let _ = registration
                .suspend(api, namespace, !replicas.is_empty())
                .await;
        }
        let name = registration.as_str();
        match registration.count(api, namespace).await {
            Ok(count) => {
                is_registered |= count.enforcing + count.suspended > 0;
                progress.note_registration(name, count, until.is_some());
            }
            Err(error) if error.code() == Some(403) => {
                progress
                    .cautions
                    .push(format!("the {name} is not confirmed: {error}"));
            }
            Err(error) => progress
                .pending
                .push(format!("cannot read the {name}: {error}")),
        }
    }
    if replicas.is_empty() {
        let absence = format!("no kubegate is running and enforcing in the namespace {namespace}");
        match until {
            Some(_) if is_registered => progress.cautions.push(format!(
                "{absence}: what is suspended stays so, even past the end of the pause, until one runs"
            )),
            None if progress.pending.is_empty() => progress.cautions.push(absence),
            _ => progress.pending.push(absence),
        }
    }
    (progress, replicas.is_empty())
}

impl Progress {
    fn note_replica(&mut self, replica: &Instance, until: Option<Timestamp>) {
        let who = format!("the replica on {} ({})", replica.host, replica.listen);
        match until {
            _ if replica.paused_until != until.map(Timestamp::as_second) => {
                self.pending.push(format!(
                    "{who} has not confirmed; it was last heard {} s ago",
                    replica.silent_for()
                ))
            }
            Some(_) => self.done.push(format!("{who} is paused")),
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
