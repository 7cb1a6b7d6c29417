//! What one request has asked of registries.
//!
//! Its rules, previews and retries all get the same answers, so a tag names one digest throughout.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::lookup_scope::resolve;
use crate::engine::{ImageLookups, RegistryDefaults};
use crate::k8s::image::Image;
use crate::k8s::image::registries::{Answer, Contents, Logins, Registries, RegistryError};
use crate::k8s::image::signatures::{Findings, Verification};
use crate::k8s::support::locked;
use crate::net::limits::Held;

/// For all registries together. It is apart from the deadline of other lookups, which a registry
/// of the sender's choice could otherwise use up.
const DEADLINE: Duration = Duration::from_secs(20);

/// After this a request gives up its turn, so that a slow registry holds up no other writes. The
/// verifier bounds how many wait.
const PATIENCE: Duration = Duration::from_millis(250);

pub(crate) struct ImageSource {
    pub(crate) registries: Arc<dyn Registries>,
    pub(crate) defaults: RegistryDefaults,
}

pub(crate) struct ImageScope {
    source: Arc<ImageSource>,
    started: Instant,
    end: Option<Instant>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    waited: Duration,
    turn: Option<Held>,
    digests: HashMap<Image, String>,
    findings: HashMap<(Verification, Logins), Arc<Findings>>,
    /// By registry. One that is down is waited for once.
    outages: HashMap<String, RegistryError>,
    refused_tags: HashMap<(Image, Logins), RegistryError>,
}

impl ImageScope {
    pub(crate) fn new(source: &Arc<ImageSource>) -> Self {
        Self {
            source: Arc::clone(source),
            started: Instant::now(),
            end: None,
            memory: Mutex::default(),
        }
    }

    pub(super) fn give_up_turn(&self) {
        locked(&self.memory).turn = None;
    }

    /// For a caller who stops listening at `end`, and holds a `turn` to be judged.
    pub(super) fn within(self, end: Option<Instant>, turn: Option<Held>) -> Self {
        locked(&self.memory).turn = turn;
        Self { end, ..self }
    }

    /// `answer` is not polled unless it may be waited for, since that would start a fetch.
    fn ask<T>(&self, registry: &str, answer: Answer<'_, T>) -> Result<T, RegistryError> {
        let (started, memory) = (Instant::now(), locked(&self.memory));
        if let Some(outage) = memory.outages.get(registry) {
            return Err(outage.clone());
        }
        let allowed = self.end.map(|end| end.saturating_duration_since(started));
        let left = (DEADLINE.saturating_sub(memory.waited)).min(allowed.unwrap_or(DEADLINE));
        drop(memory);
        let late = || {
            RegistryError::Unavailable(format!(
                "{registry} has not answered in the time that this request has for registries"
            ))
        };
        if left.is_zero() {
            return Err(late());
        }
        let patiently = async {
            let mut answer = answer;
            match timeout(PATIENCE, &mut answer).await {
                Ok(outcome) => return outcome,
                Err(_) => self.give_up_turn(),
            }
            answer.await
        };
        let outcome = resolve(timeout(left, patiently)).unwrap_or_else(|_| Err(late()));
        let mut memory = locked(&self.memory);
        memory.waited += started.elapsed();
        if let Err(outage @ RegistryError::Unavailable(_)) = &outcome {
            memory.outages.insert(registry.to_owned(), outage.clone());
        }
        outcome
    }
}

impl ImageLookups for ImageScope {
    fn digest(&self, image: &Image, logins: &Logins) -> Result<String, RegistryError> {
        let key = (image.clone(), logins.clone());
        {
            let memory = locked(&self.memory);
            let known = memory.digests.get(image).cloned().map(Ok);
            if let Some(known) = known.or_else(|| memory.refused_tags.get(&key).cloned().map(Err)) {
                return known;
            }
        }
        let outcome = self.ask(&image.registry, self.registries().resolve(image, logins));
        let mut memory = locked(&self.memory);
        match &outcome {
            Ok(digest) => drop(memory.digests.insert(key.0, digest.clone())),
            Err(error) => drop(memory.refused_tags.insert(key, error.clone())),
        }
        outcome
    }

    fn contents(&self, image: &Image, logins: &Logins) -> Result<Arc<Contents>, RegistryError> {
        self.ask(&image.registry, self.registries().contents(image, logins))
    }

    fn findings(
        &self,
        verification: &Verification,
        logins: &Logins,
        max_age: Option<Duration>,
    ) -> Result<Arc<Findings>, RegistryError> {
        let since = max_age.map(|age| self.started.checked_sub(age).unwrap_or(self.started));
        let key = (verification.clone(), logins.clone());
        let known = locked(&self.memory).findings.get(&key).cloned();
        if let Some(known) = known.filter(|it| since.is_none_or(|since| it.read_at >= since)) {
            return Ok(known);
        }
        let elsewhere = verification
            .repository
            .as_ref()
            .and_then(|it| it.split('/').next());
        let registry = elsewhere.unwrap_or(&verification.image.registry);
        let found = match self.registries().cached(verification, logins, since) {
            Some(cached) => cached,
            None => self.ask(
                registry,
                self.registries().verify(verification, logins, since),
            )?,
        };
        locked(&self.memory)
            .findings
            .insert(key, Arc::clone(&found));
        Ok(found)
    }

    fn started(&self) -> Instant {
        self.started
    }

    fn registries(&self) -> &dyn Registries {
        &*self.source.registries
    }

    fn defaults(&self) -> &RegistryDefaults {
        &self.source.defaults
    }
}
