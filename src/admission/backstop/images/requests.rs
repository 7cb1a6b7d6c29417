//! How a replica asks the leader to list a digest, and waits until the API server admits it.
//!
//! Requests are entries of a ConfigMap. Whoever else writes one gains nothing but a verification.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::warn;

use super::ListId;
use super::list::Use;
use crate::admission::backstop::Backstop;
use crate::admission::backstop::plan::digest;
use crate::admission::judge::Judged;
use crate::admission::policies::Snapshot;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::{CONFIG_MAPS, merge_data};
use crate::engine::native::verified_images::{pod_spec, references};
use crate::engine::{ImageRule, Status};
use crate::k8s::pointer::text;
use crate::k8s::support::locked;
use crate::policy::Phase;

pub(crate) const NAME: &str = "kubegate-image-requests";
/// Enough for a new leader to take over, and to verify.
const PATIENCE: Duration = Duration::from_secs(25);
const POLL: Duration = Duration::from_millis(250);
/// Writes of one image that are this close together share a request.
const SHARED_FOR: Duration = Duration::from_secs(2);
/// For one namespace in that time, so that it cannot fill the ConfigMap. Further ones wait.
const MAX_ASKED: usize = 128;
const COUNTED_FOR: Duration = Duration::from_secs(12);
/// An entry's `wanted` is renewed no more often, since that rewrites its native policy.
pub(crate) const RENEWAL_SECONDS: i64 = 3600;

/// An image that is to be on a list.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wanted {
    pub(crate) list: ListId,
    pub(crate) image: String,
    pub(crate) by: Use,
}

/// The stored form. The leader removes it, or for a while leaves an answer in it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct VerificationRequest {
    pub(crate) list: String,
    pub(crate) image: String,
    pub(crate) by: Use,
    /// In seconds since 1970.
    pub(crate) time: i64,
    pub(crate) refused: Option<Refused>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Refused {
    Full,
    Unverified(String),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ListingError {
    #[error(
        "the API server cannot be told to admit {}: the list of verified images of {} has no room for the namespace {}",
        .0.image, .0.list, .0.by.namespace
    )]
    Full(Box<Wanted>),
    #[error("{} does not pass {}: {}", .0.image, .0.list, .1)]
    Unverified(Box<Wanted>, String),
    #[error(
        "the API server does not admit {} yet: kubegate's leader has not listed it as verified within {PATIENCE:?}",
        .0.image
    )]
    Late(Box<Wanted>),
    #[error("kubegate cannot ask its leader to list a verified image: {0}")]
    Unsent(#[from] ApiError),
}

impl Wanted {
    fn key(&self) -> String {
        digest(&format!("{} {} {:?}", self.list, self.image, self.by))
    }

    /// The digests of an allowed write that a rule has examined, and has not skipped.
    pub(crate) fn of(judged: &Judged) -> Vec<Self> {
        let (request, mut all) = (&judged.request, Vec::new());
        let examined = judged.results.iter().filter(|it| {
            it.phase == Phase::Validate && matches!(it.status, Status::Pass | Status::Error)
        });
        for result in examined {
            let mut rules = result.policy.rules().iter();
            let found = rules.find_map(|it| {
                let own = ImageRule::new(&result.policy, it)?;
                (it.name == result.rule).then_some((it, own))
            });
            let Some((rule, own)) = found else {
                continue;
            };
            let spec = pod_spec(request.object(), &rule.pod_template);
            for image in references(spec).filter_map(|it| own.entry(it)) {
                let (key, rule) = (result.policy.key().clone(), Arc::clone(&rule.original));
                let by = Use::of(request.target().object_namespace(), spec);
                let list = ListId { key, rule };
                all.push(Self { list, image, by });
            }
        }
        all
    }
}

impl Backstop {
    /// Keeps those that have a list, and may not be admitted yet or are due to be renewed.
    pub(crate) fn outstanding(&self, snapshot: &Snapshot, mut all: Vec<Wanted>) -> Vec<Wanted> {
        let stored = Arc::clone(&self.images.stored.borrow());
        let is_known = std::ptr::eq(stored.snapshot.as_ptr(), snapshot);
        all.retain(|it| match stored.lists.get(&it.list) {
            Some(list) => list.images.get(&it.image).is_none_or(|(from, wanted)| {
                *from > Instant::now() || now() - wanted > RENEWAL_SECONDS
            }),
            None => !is_known,
        });
        all
    }

    /// Whether a native policy that denies may not admit it yet.
    pub(crate) fn may_deny(&self, wanted: &Wanted) -> bool {
        let stored = self.images.stored.borrow();
        stored.lists.get(&wanted.list).is_some_and(|list| {
            let from = list.images.get(&wanted.image).map(|(from, _)| *from);
            list.is_bound && from.is_none_or(|it| it > Instant::now())
        })
    }

    /// Asks, and does not wait even for that.
    pub(crate) fn ask_aside(self: &Arc<Self>, api: &Api, all: Vec<Wanted>) {
        let (this, api) = (Arc::clone(self), api.clone());
        if !all.is_empty() {
            tokio::spawn(async move {
                if let Err(error) = this.ask(&api, &all).await {
                    warn!(%error, "cannot ask for a verified image to be listed");
                }
            });
        }
    }

    async fn ask(&self, api: &Api, all: &[Wanted]) -> Result<(), ApiError> {
        let mut data = Map::new();
        {
            let mut asked = locked(&self.images.asked);
            asked.retain(|_, (at, _)| at.elapsed() < COUNTED_FOR);
            for wanted in all {
                let namespace = &wanted.by.namespace;
                let is_due = match asked.get(&wanted.key()) {
                    Some((at, _)) => at.elapsed() >= SHARED_FOR,
                    None => asked.values().filter(|(_, it)| it == namespace).count() < MAX_ASKED,
                };
                if is_due {
                    asked.insert(wanted.key(), (Instant::now(), namespace.clone()));
                    let request = VerificationRequest {
                        list: wanted.list.to_string(),
                        image: wanted.image.clone(),
                        by: wanted.by.clone(),
                        time: now(),
                        refused: None,
                    };
                    data.insert(wanted.key(), json!(request).to_string().into());
                }
            }
        }
        if data.is_empty() {
            return Ok(());
        }
        merge_data(api, &self.namespace, NAME, &data.into()).await
    }

    /// Returns once the API server admits each, apart from those that are given back.
    pub(crate) async fn list(&self, api: &Api, all: &[Wanted]) -> Vec<ListingError> {
        let (mut waiting, mut errors) = (all.to_vec(), Vec::new());
        let (started, mut changes) = (Instant::now(), self.images.stored.subscribe());
        let (mut in_force, mut asked_at) = (started, None::<Instant>);
        let path = CONFIG_MAPS.within(&self.namespace).item(NAME);
        loop {
            // Again now and then, in case the request was lost with a leader or with the ConfigMap.
            if asked_at.is_none_or(|it| it.elapsed() > SHARED_FOR * 3) {
                asked_at = Some(Instant::now());
                errors.extend(self.ask(api, &waiting).await.err().map(Into::into));
            }
            let has_changed = timeout(POLL, changes.changed()).await.is_ok();
            let stored = Arc::clone(&changes.borrow_and_update());
            let answers: Value = match has_changed {
                true => Value::Null,
                false => api.get(&path).await.unwrap_or_default(),
            };
            waiting.retain(|wanted| {
                let list = stored.lists.get(&wanted.list);
                if let Some((from, _)) = list.and_then(|it| it.images.get(&wanted.image)) {
                    in_force = in_force.max(*from);
                    return false;
                }
                let answer = text(&answers, &format!("/data/{}", wanted.key()));
                let answer = serde_json::from_str::<VerificationRequest>(answer).ok();
                let own = Box::new(wanted.clone());
                errors.push(match answer.and_then(|it| it.refused) {
                    Some(Refused::Full) => ListingError::Full(own),
                    Some(Refused::Unverified(cause)) => ListingError::Unverified(own, cause),
                    None if started.elapsed() > PATIENCE => ListingError::Late(own),
                    None => return true,
                });
                false
            });
            if waiting.is_empty() || matches!(errors.first(), Some(ListingError::Unsent(_))) {
                sleep_until(in_force).await;
                return errors;
            }
        }
    }
}

pub(crate) fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}
