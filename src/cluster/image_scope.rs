//! What one request has asked of registries.
//!
//! Its rules, previews and retries all get the same answers, so a tag names one digest throughout.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::lookups::wait;
use crate::engine::{ImageLookups, RegistryDefaults};
use crate::k8s::image::Image;
use crate::k8s::image::registries::{Answer, Contents, Logins, Registries, RegistryError};
use crate::k8s::image::signatures::{Findings, Verification};
use crate::k8s::support::locked;

/// For all registries together. It is apart from the deadline of other lookups, which a registry
/// of the sender's choice could otherwise use up.
const DEADLINE: Duration = Duration::from_secs(20);

pub(crate) struct ImageSource {
    pub(crate) registries: Arc<dyn Registries>,
    pub(crate) defaults: RegistryDefaults,
}

pub(crate) struct ImageScope {
    source: Arc<ImageSource>,
    started: Instant,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    waited: Duration,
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
            memory: Mutex::default(),
        }
    }

    fn ask<T>(&self, registry: &str, mut answer: Answer<'_, T>) -> Result<T, RegistryError> {
        let (left, outage) = {
            let memory = locked(&self.memory);
            (
                DEADLINE.saturating_sub(memory.waited),
                memory.outages.get(registry).cloned(),
            )
        };
        // What is cached still answers, and does not park the thread.
        if let Some(ready) = futures::FutureExt::now_or_never(&mut answer) {
            return ready;
        }
        if let Some(outage) = outage {
            return Err(outage);
        }
        let started = Instant::now();
        let outcome =
            wait(async { tokio::time::timeout(left, answer).await }).unwrap_or_else(|_| {
                Err(RegistryError::Unavailable(format!(
                    "the registries of this request need more than the limit of {DEADLINE:?}"
                )))
            });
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
        let found = self.ask(
            registry,
            self.registries().verify(verification, logins, since),
        )?;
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
