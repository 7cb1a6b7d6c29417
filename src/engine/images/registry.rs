//! A rule's way to registries: with which credentials it asks, and how old an answer it takes.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::time::Duration;

use crate::engine::lookups::{Confined, ImageLookups, LookupError};
use crate::engine::run::Run;
use crate::expr::EvalError;
use crate::k8s::image::Image;
use crate::k8s::image::registries::{Contents, Logins, RegistryError};
use crate::k8s::image::signatures::{Findings, Verification};
use crate::k8s::json::at_path;
use crate::k8s::pointer::{items, text};
use crate::policy::SecretName;

/// How many of a Pod's `imagePullSecrets` are read.
const MAX_PULL_SECRETS: usize = 32;
/// A scan verifies afresh, but not again for each Pod of a workload.
const SCAN_AGE: Duration = Duration::from_secs(10);

/// Why an image did not pass.
#[derive(Clone)]
pub(in crate::engine) enum Refusal {
    Failed(String),
    /// It could not be judged.
    Unknown(String),
}

impl Refusal {
    pub(in crate::engine) fn text(&self) -> &str {
        let (Self::Failed(text) | Self::Unknown(text)) = self;
        text
    }

    pub(in crate::engine) fn after(self, start: impl std::fmt::Display) -> Self {
        match self {
            Self::Failed(text) => Self::Failed(format!("{start}: {text}")),
            Self::Unknown(text) => Self::Unknown(format!("{start}: {text}")),
        }
    }
}

impl From<LookupError> for Refusal {
    fn from(error: LookupError) -> Self {
        match error {
            LookupError::Failed(text) => Self::Unknown(text),
            LookupError::NotFound(text) | LookupError::OutsideNamespace(text) => Self::Failed(text),
        }
    }
}

impl From<Refusal> for EvalError {
    fn from(refusal: Refusal) -> Self {
        Self::Other(refusal.text().to_owned())
    }
}

impl From<EvalError> for Refusal {
    fn from(error: EvalError) -> Self {
        Self::Unknown(error.to_string())
    }
}

pub(in crate::engine) struct Registry<'a> {
    pub(super) run: &'a Run<'a>,
    secrets: Vec<SecretName>,
    /// Read on first use, with why each missing one is missing.
    logins: OnceCell<(Logins, Vec<String>)>,
    /// `None` takes whatever is cached.
    max_age: Cell<Option<Duration>>,
    has_used_cache: Cell<bool>,
}

impl<'a> Registry<'a> {
    pub(in crate::engine) fn new(run: &'a Run<'a>, secrets: &[SecretName]) -> Self {
        Self {
            run,
            secrets: secrets.to_vec(),
            logins: OnceCell::new(),
            max_age: Cell::new(run.is_scan.then_some(SCAN_AGE)),
            has_used_cache: Cell::new(false),
        }
    }

    /// Adds the `imagePullSecrets` of the request's Pod, each in the object's own namespace.
    pub(in crate::engine) fn with_pull_secrets(mut self) -> Self {
        let (object, target) = (self.run.request.object(), self.run.request.target());
        let pod = self.run.pod_path().and_then(|path| at_path(object, path));
        let listed = pod.map_or(&[][..], |pod| items(pod, "/spec/imagePullSecrets"));
        (self.secrets).extend(listed.iter().take(MAX_PULL_SECRETS).map(|it| SecretName {
            namespace: Some(target.object_namespace().to_owned()),
            name: text(it, "/name").to_owned(),
        }));
        self
    }

    /// Only a pass may rest on what was cached: a signature may have been pushed since.
    pub(in crate::engine) fn judge<T>(
        &self,
        uses_cache: bool,
        attempt: impl Fn() -> T,
        passes: impl Fn(&T) -> bool,
    ) -> T {
        if self.max_age.get().is_some() {
            return attempt();
        }
        let earlier = self.has_used_cache.replace(false);
        let first = uses_cache.then(&attempt);
        let is_final = |outcome: &T| passes(outcome) || !self.has_used_cache.get();
        let outcome = first.filter(is_final).unwrap_or_else(|| {
            self.max_age.set(Some(Duration::ZERO));
            let _restored = scopeguard::guard((), |()| self.max_age.set(None));
            attempt()
        });
        self.has_used_cache.update(|it| it || earlier);
        outcome
    }

    pub(super) fn lookups(&self) -> Result<&'a dyn ImageLookups, Refusal> {
        Ok(Confined::new(self.run).images()?)
    }

    /// The canonical image, with the digest that it has or that its tag names.
    pub(in crate::engine) fn resolve(&self, image: &Image) -> Result<Image, Refusal> {
        let mut image = image.clone().canonical();
        if image.digest.is_empty() {
            image.digest = self.ask(&[], |lookups, logins| lookups.digest(&image, logins))?;
        }
        image.tag.clear();
        Ok(image)
    }

    pub(super) fn contents(&self, resolved: &Image) -> Result<Arc<Contents>, Refusal> {
        self.ask(&[], |lookups, logins| lookups.contents(resolved, logins))
    }

    pub(super) fn findings(
        &self,
        verification: &Verification,
        further: &[SecretName],
    ) -> Result<Arc<Findings>, Refusal> {
        self.ask(further, |lookups, logins| {
            let found = lookups.findings(verification, logins, self.max_age.get())?;
            (self.has_used_cache).update(|it| it || found.read_at < lookups.started());
            Ok(found)
        })
    }

    fn ask<T>(
        &self,
        further: &[SecretName],
        question: impl FnOnce(&dyn ImageLookups, &Logins) -> Result<T, RegistryError>,
    ) -> Result<T, Refusal> {
        let (lookups, confined) = (self.lookups()?, Confined::new(self.run));
        let (shared, unread) = self.logins.get_or_init(|| {
            let (mut logins, mut unread) = self.read(lookups, &self.secrets);
            // The operator's Secrets are in another namespace than a tenant's.
            if confined.namespace().is_none() {
                let (own, missing) = self.read(lookups, &operator_secrets(lookups));
                logins.0.extend(own.0);
                unread.extend(missing);
            }
            logins.0.extend(lookups.defaults().logins.0.iter().cloned());
            (logins, unread)
        });
        let (mut logins, missing) = self.read(lookups, further);
        logins.0.extend(shared.0.iter().cloned());
        question(lookups, &logins).map_err(|error| match error {
            RegistryError::Unavailable(text) => Refusal::Unknown(text),
            RegistryError::Failed(text) => Refusal::Failed(text),
            RegistryError::Unauthorized(text) => {
                self.run.lacks_login.set(true);
                let notes = missing.iter().chain(unread);
                Refusal::Failed(notes.fold(text, |text, note| format!("{text}; {note}")))
            }
        })
    }

    /// As for the kubelet, a Secret that cannot be read is passed over.
    fn read(&self, lookups: &dyn ImageLookups, secrets: &[SecretName]) -> (Logins, Vec<String>) {
        let (confined, mut logins, mut unread) = (Confined::new(self.run), Vec::new(), Vec::new());
        for SecretName { namespace, name } in secrets {
            let namespace = namespace.as_deref().or(confined.namespace());
            let namespace = namespace.unwrap_or(&lookups.defaults().namespace);
            match confined.secret(namespace, name, &[".dockerconfigjson", ".dockercfg"]) {
                Ok(config) => logins.push(config.into()),
                Err(LookupError::Failed(cause)) if namespace != lookups.defaults().namespace => {
                    unread.push(format!(
                        "{cause} (the ClusterRole kubegate:pull-secrets allows it)"
                    ));
                }
                Err(error) => unread.push(error.to_string()),
            }
        }
        (Logins(logins), unread)
    }
}

fn operator_secrets(lookups: &dyn ImageLookups) -> Vec<SecretName> {
    let named = |name: &String| SecretName {
        namespace: None,
        name: name.clone(),
    };
    lookups.defaults().secrets.iter().map(named).collect()
}
