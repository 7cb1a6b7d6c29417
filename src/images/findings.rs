//! Judges what was downloaded against what a policy trusts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::cache::interrupted;
use super::cosign::{Cosign, SigstoreRoot};
use super::download::{Artifact, Downloaded, Layer, name};
use super::notary::{Notary, Revocation};
use super::registry::{Repository, parsed_size};
use crate::k8s::image::registries::RegistryError::{self, Failed, Unavailable};
use crate::k8s::image::signatures::{Finding, SignatureTrust, Signed, Verification};

/// How many of a certificate's addresses for its revocation list are tried.
const MAX_LISTS: usize = 4;
/// For one statement once it is parsed.
const MAX_PARSED: usize = 256 << 20;

/// Parsed JSON takes many times the memory of its text.
static LARGE_TURNS: Semaphore = Semaphore::const_new(1);

/// Runs `work` off the shard's one thread.
pub(super) async fn compute<T: Send + 'static>(
    is_small: bool,
    work: impl FnOnce() -> Result<T, RegistryError> + Send + 'static,
) -> Result<T, RegistryError> {
    let turn = match is_small {
        true => None,
        false => LARGE_TURNS.acquire().await.ok(),
    };
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    done.await.map_err(|_| interrupted())?
}

const NOT_JSON: &str = "it is not one piece of JSON";

pub(super) fn parse_statement(json: &[u8]) -> Result<Value, &'static str> {
    if parsed_size(json) > MAX_PARSED {
        return Err("it would take more than the limit of 256 MiB to read");
    }
    serde_json::from_slice(json).map_err(|_| NOT_JSON)
}

pub(super) struct Check {
    pub(super) verification: Verification,
    pub(super) downloaded: Arc<Downloaded>,
    pub(super) root: Arc<SigstoreRoot>,
    /// For revocation lists.
    pub(super) repository: Repository,
    pub(super) deadline: Instant,
}

type Lists = HashMap<String, Result<Bytes, RegistryError>>;

impl Check {
    pub(super) async fn run(self) -> Result<Vec<Finding>, RegistryError> {
        let this = Arc::new(self);
        let trust = match &this.verification.trust {
            SignatureTrust::Notary(trust) => trust,
            SignatureTrust::Cosign(_, trust) => {
                let trust = trust.clone();
                let work = move |this: &Self| {
                    let cosign = Cosign::new(&trust, &this.root).map_err(Failed)?;
                    let layers = this.downloaded.layers.iter();
                    let timely = layers.take_while(|_| Instant::now() < this.deadline);
                    let found = timely.filter_map(|layer| this.cosign(&cosign, layer));
                    Ok(found.collect())
                };
                return this.compute(work).await;
            }
        };
        let notary = Arc::new(Notary::new(trust).map_err(Failed)?);
        let (mut findings, mut lists) = (Vec::new(), Lists::new());
        for (index, artifact) in this.downloaded.artifacts.iter().enumerate() {
            let signatures = this.notary(&notary, index, &mut lists).await?;
            match this.verification.attestation {
                Some(_) => findings.push(Finding {
                    name: name("attestation", &artifact.stored.digest),
                    outcome: this.attested(artifact, signatures).await?,
                }),
                None => findings.extend(signatures),
            }
        }
        Ok(findings)
    }

    /// `work` may stop short once the deadline has passed, for then its result is dropped.
    async fn compute<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, RegistryError> + Send + 'static,
    ) -> Result<T, RegistryError> {
        let this = Arc::clone(self);
        let result = compute(self.downloaded.budget.is_small(), move || work(&this)).await?;
        match Instant::now() < self.deadline {
            true => Ok(result),
            false => Err(Unavailable(
                "checking the signatures took too long".to_owned(),
            )),
        }
    }

    fn cosign(&self, cosign: &Cosign, layer: &Layer) -> Option<Finding> {
        let (digest, annotations) = (
            &self.verification.image.digest,
            &layer.descriptor.annotations,
        );
        let outcome = match (&layer.bytes, self.verification.attestation.as_deref()) {
            (Err(cause), _) => Err(cause.clone()),
            (Ok(bytes), kind) if layer.is_bundle => cosign.bundle(bytes, digest, kind)?,
            (Ok(bytes), Some(kind)) => cosign.attestation(bytes, annotations, digest, kind)?,
            (Ok(bytes), None) => cosign.signature(bytes, annotations, digest),
        };
        let name = layer.name.clone();
        Some(Finding { name, outcome })
    }

    /// The signatures of the artifact at `index`.
    async fn notary(
        self: &Arc<Self>,
        notary: &Arc<Notary>,
        index: usize,
        lists: &mut Lists,
    ) -> Result<Vec<Finding>, RegistryError> {
        let notary = Arc::clone(notary);
        let work = move |this: &Self| {
            let artifact = this
                .downloaded
                .artifacts
                .get(index)
                .ok_or_else(interrupted)?;
            let stored = &artifact.stored;
            let target = (
                &*stored.media_type,
                &*stored.digest,
                stored.bytes.len() as u64,
            );
            let layers = artifact.signatures.iter();
            let timely = layers.take_while(|_| Instant::now() < this.deadline);
            Ok(Vec::from_iter(timely.map(|layer| {
                let check =
                    |bytes: Bytes| notary.signature(&bytes, &layer.descriptor.media_type, target);
                (layer.name.clone(), layer.bytes.clone().and_then(check))
            })))
        };
        let (mut findings, mut undecided) = (Vec::new(), None);
        let mut checked = self.compute(work).await?;
        // One good signature is enough, so those that need no list go first.
        checked.sort_by_key(|(_, outcome)| outcome.as_ref().map_or(0, |(_, lists)| lists.len()));
        let mut has_passed = false;
        for (name, outcome) in checked {
            let outcome = match outcome {
                Ok((_, revocations)) if has_passed && !revocations.is_empty() => continue,
                Ok((signed, revocations)) => match self.unrevoked(revocations, lists).await {
                    Ok(verdict) => verdict.map(|()| signed),
                    Err(error) => Err(undecided.insert(error).to_string()),
                },
                Err(cause) => Err(cause),
            };
            has_passed |= outcome.is_ok();
            findings.push(Finding { name, outcome });
        }
        match undecided {
            Some(error) if !has_passed => Err(error),
            _ => Ok(findings),
        }
    }

    /// For each certificate, the first list that can be had decides. With none, nothing is decided.
    async fn unrevoked(
        &self,
        revocations: Vec<Revocation>,
        lists: &mut Lists,
    ) -> Result<Result<(), String>, RegistryError> {
        let is_tenants =
            matches!(&self.verification.trust, SignatureTrust::Notary(it) if it.is_tenants);
        for revocation in revocations {
            let mut list = Err(Failed("it names none".to_owned()));
            for url in revocation.urls.iter().take(MAX_LISTS) {
                let fetched = match lists.get(url) {
                    Some(fetched) => fetched.clone(),
                    None => self.repository.revocation_list(url, is_tenants).await,
                };
                lists.insert(url.clone(), fetched.clone());
                if fetched.is_ok() || !matches!(list, Err(Unavailable(_))) {
                    list = fetched;
                }
                if list.is_ok() {
                    break;
                }
            }
            let unread = |cause| format!("cannot read a certificate's revocation list: {cause}");
            let list = list.map_err(|error| match error {
                Unavailable(cause) => Unavailable(unread(cause)),
                other => Failed(unread(other.to_string())),
            })?;
            let is_small = self.repository.budget.is_small();
            let verdict = compute(is_small, move || Ok(revocation.check(&list))).await?;
            if verdict.is_err() {
                return Ok(verdict);
            }
        }
        Ok(Ok(()))
    }

    async fn attested(
        self: &Arc<Self>,
        artifact: &Artifact,
        signatures: Vec<Finding>,
    ) -> Result<Result<Signed, String>, RegistryError> {
        let subject = artifact.stored.manifest.subject.as_ref();
        if subject.is_none_or(|subject| subject.digest != self.verification.image.digest) {
            return Ok(Err("its subject is not this image".to_owned()));
        }
        let outcomes = signatures.into_iter().map(|finding| finding.outcome);
        let signed = match outcomes.min_by_key(Result::is_err) {
            Some(Ok(signed)) => signed,
            Some(Err(cause)) => return Ok(Err(cause)),
            None => return Ok(Err("it is not signed".to_owned())),
        };
        // It is the signer's, so passing it over would spare it the conditions.
        let (bytes, name) = (
            artifact.payload.clone(),
            name("attestation", &artifact.stored.digest),
        );
        let parse = move |_: &Self| {
            let payload = bytes
                .ok_or(NOT_JSON)
                .and_then(|bytes| parse_statement(&bytes));
            payload.map_err(|cause| Failed(format!("the {name}: {cause}")))
        };
        let payload = self.compute(parse).await?;
        Ok(Ok(Signed { payload, ..signed }))
    }
}
