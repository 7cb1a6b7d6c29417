//! Answers the engine's questions: from memory if it may, and else with few callers waiting.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde_json::Value;

use super::Settings;
use super::cache::{Cache, Fetched, Key};
use super::cosign::{Cosign, SigstoreRoot};
use super::download::{Download, Downloaded, Wanted};
use super::findings::{Check, compute};
use super::registry::{Client, MAX_MANIFEST, Repository, TIMEOUT, within};
use crate::k8s::image::Image;
use crate::k8s::image::registries::RegistryError::{self, Failed, Unavailable};
use crate::k8s::image::registries::{Answer, Contents, Logins, Registries};
use crate::k8s::image::signatures::{
    CosignTrust, DetachedSignature, Finding, Findings, Identity, SignatureTrust, Verification,
};
use crate::k8s::support::locked;
use crate::net::tls::pem;

const LIFETIME: Duration = Duration::from_secs(3600);
/// Long enough for the other keys of a rule to be tried on the same download.
const DOWNLOAD_LIFETIME: Duration = Duration::from_secs(10);
/// Each caller parks a thread, of which a runtime has 512.
const MAX_WAITING_ON_A_HOST: usize = 128;
const MAX_WAITING: usize = 384;
const MAX_NESTED_INDEXES: usize = 3;

pub(crate) struct Verifier {
    client: Arc<Client>,
    root: Arc<SigstoreRoot>,
    /// It keeps nothing, but callers share a request that has yet to be sent.
    digests: Cache<String>,
    contents: Cache<Arc<Contents>>,
    downloads: Cache<Arc<Downloaded>>,
    findings: Cache<Arc<Findings>>,
    waiting: Mutex<HashMap<String, usize>>,
}

impl Verifier {
    pub(crate) fn new(settings: Settings) -> Result<Self, String> {
        let authorities = settings.authorities.as_deref().map(pem::certificates);
        let authorities = authorities.transpose().map_err(|error| error.to_string())?;
        Ok(Self {
            client: Client::new(settings.insecure, authorities.unwrap_or_default()),
            root: Arc::new(settings.root),
            digests: Cache::new(1 << 20),
            contents: Cache::new(8 << 20),
            downloads: Cache::new(2 << 20),
            findings: Cache::new(32 << 20),
            waiting: Mutex::default(),
        })
    }

    /// Runs `work` as one of the callers that `host` may hold up.
    async fn wait_on<T>(
        &self,
        host: String,
        work: impl Future<Output = Result<T, RegistryError>>,
    ) -> Result<T, RegistryError> {
        {
            let mut waiting = locked(&self.waiting);
            let own = waiting.get(&host).copied().unwrap_or_default();
            if own >= MAX_WAITING_ON_A_HOST {
                let cause = format!("{host} is slow: {own} requests are already waiting for it");
                return Err(Unavailable(cause));
            }
            // A few slow hosts must leave some room for the others.
            let all: usize = waiting.values().sum();
            if all + own / 4 >= MAX_WAITING {
                let cause = format!("{all} requests are already waiting for registries");
                return Err(Unavailable(cause));
            }
            waiting.insert(host.clone(), own + 1);
        }
        let _counted = scopeguard::guard(&host, |host| {
            locked(&self.waiting).retain(|other, count| {
                *count -= usize::from(other == host);
                *count > 0
            });
        });
        within(Instant::now() + TIMEOUT, &host, work).await
    }

    /// The key of the findings, the image's repository, and that of its signatures.
    fn locate(
        &self,
        verification: &Verification,
        logins: &Logins,
    ) -> Result<(Key, Repository, Repository), RegistryError> {
        let home = self.client.repository(&verification.image, logins)?;
        let repository = match verification.repository.as_deref().map(Image::parse) {
            Some(Ok(other)) => self.client.repository(&other.canonical(), logins)?,
            Some(Err(error)) => return Err(Failed(format!("the signature repository: {error}"))),
            None => home.clone(),
        };
        Ok((
            Key::of((verification, home.key, repository.key)),
            home,
            repository,
        ))
    }

    async fn find(
        &self,
        verification: &Verification,
        logins: &Logins,
        since: Option<Instant>,
    ) -> Result<Arc<Findings>, RegistryError> {
        let (key, home, repository) = self.locate(verification, logins)?;
        let places = (home.key, repository.key);
        if let Some(findings) = self.findings.kept(key, since) {
            return Ok(findings);
        }
        let (host, deadline) = (repository.host(), Instant::now() + TIMEOUT);
        let wanted = Wanted {
            digest: verification.image.digest.clone(),
            tag_prefix: verification.tag_prefix.clone(),
            attestation: verification.attestation.clone(),
            format: match verification.trust {
                SignatureTrust::Cosign(format, _) => Some(format),
                SignatureTrust::Notary(_) => None,
            },
        };
        let (download_key, source) = (Key::of((&wanted, places)), repository.clone());
        let download = move |read_at| async move {
            let download = Download::run(&wanted, &home, &source, deadline);
            let downloaded = within(deadline, &source.host(), download).await?;
            Ok(Fetched {
                weight: 2 * (source.budget.bytes() + home.budget.bytes()) + 1024,
                value: Arc::new(downloaded),
                read_at,
                lifetime: DOWNLOAD_LIFETIME,
            })
        };
        let work = async {
            let fetched = self
                .downloads
                .get(download_key, since, None, download)
                .await?;
            let hint = fetched.value.hint.clone();
            let check = Check {
                verification: verification.clone(),
                downloaded: fetched.value,
                root: Arc::clone(&self.root),
                repository,
                deadline,
            };
            let check = move |read_at| async move {
                let who = "a certificate's revocation list, or the check of the signatures,";
                let signatures = within(deadline, who, check.run()).await?;
                let ends = signatures
                    .iter()
                    .filter_map(|it| it.outcome.as_ref().ok()?.expires);
                let left = ends.map(|end| jiff::Timestamp::now().duration_until(end));
                let left = left.map(|it| Duration::try_from(it).unwrap_or_default());
                Ok(Fetched {
                    lifetime: left.fold(LIFETIME, Duration::min),
                    weight: signatures.iter().map(weigh_finding).sum(),
                    value: Arc::new(Findings {
                        read_at,
                        signatures,
                        hint,
                    }),
                    read_at,
                })
            };
            let read_at = Some(fetched.read_at);
            Ok(self.findings.get(key, read_at, read_at, check).await?.value)
        };
        self.wait_on(host, work).await
    }
}

impl Registries for Verifier {
    fn resolve<'a>(&'a self, image: &'a Image, logins: &'a Logins) -> Answer<'a, String> {
        Box::pin(async move {
            let (repository, tag) = (self.client.repository(image, logins)?, image.tag.clone());
            let (key, host, now) = (
                Key::of((repository.key, &tag)),
                repository.host(),
                Instant::now(),
            );
            let fetch = move |read_at| async move {
                let stored =
                    within(now + TIMEOUT, &repository.host(), repository.tagged(&tag)).await?;
                let stored = stored.ok_or_else(|| repository.absent(&format!("tag {tag}")))?;
                Ok(Fetched {
                    value: stored.digest,
                    read_at,
                    lifetime: Duration::ZERO,
                    weight: 0,
                })
            };
            let work = self.digests.get(key, Some(now), None, fetch);
            Ok(self.wait_on(host, work).await?.value)
        })
    }

    fn contents<'a>(&'a self, image: &'a Image, logins: &'a Logins) -> Answer<'a, Arc<Contents>> {
        Box::pin(async move {
            let (repository, digest) =
                (self.client.repository(image, logins)?, image.digest.clone());
            let (key, host) = (Key::of((repository.key, &digest)), repository.host());
            if let Some(contents) = self.contents.kept(key, None) {
                return Ok(contents);
            }
            let fetch = move |read_at| async move {
                let read = read_contents(&repository, &digest);
                let contents = within(read_at + TIMEOUT, &repository.host(), read).await?;
                let parts = [&contents.manifest, &contents.config, &contents.index];
                Ok(Fetched {
                    weight: parts.into_iter().map(weigh).sum(),
                    value: Arc::new(contents),
                    read_at,
                    lifetime: LIFETIME,
                })
            };
            let work = self.contents.get(key, None, None, fetch);
            Ok(self.wait_on(host, work).await?.value)
        })
    }

    fn verify<'a>(
        &'a self,
        verification: &'a Verification,
        logins: &'a Logins,
        since: Option<Instant>,
    ) -> Answer<'a, Arc<Findings>> {
        Box::pin(self.find(verification, logins, since))
    }

    fn cached(
        &self,
        verification: &Verification,
        logins: &Logins,
        since: Option<Instant>,
    ) -> Option<Arc<Findings>> {
        (self.findings).kept(self.locate(verification, logins).ok()?.0, since)
    }

    fn verify_blob(
        &self,
        blob: &[u8],
        signature: DetachedSignature<'_>,
        trust: &CosignTrust,
    ) -> Result<Identity, String> {
        Cosign::new(trust, &self.root)?.blob(blob, signature)
    }

    fn root_fingerprint(&self) -> String {
        self.root.fingerprint()
    }
}

async fn read_contents(repository: &Repository, digest: &str) -> Result<Contents, RegistryError> {
    let (mut stored, mut index) = (repository.manifest(digest).await?, None);
    for _ in 0..MAX_NESTED_INDEXES {
        // Readers would disagree on what something is that has both a list and a configuration.
        if stored.manifest.manifests.is_empty() {
            break;
        } else if stored.manifest.config.is_some() {
            return Err(Failed(format!("{digest} is both an index and an image")));
        }
        let chosen = stored.manifest.linux_amd64();
        let chosen =
            chosen.ok_or_else(|| repository.absent(&format!("linux/amd64 image in {digest}")))?;
        let next = repository.manifest(&chosen.digest).await?;
        index.get_or_insert(std::mem::replace(&mut stored, next).bytes);
    }
    let config = stored
        .manifest
        .config
        .filter(|_| stored.manifest.manifests.is_empty());
    let config = config.ok_or_else(|| repository.absent(&format!("configuration for {digest}")))?;
    let config = repository.blob(&config.digest, MAX_MANIFEST).await?;
    repository.budget.charge_parsing(&config)?;
    let unreadable = Failed(format!("the configuration of {digest} is not JSON"));
    let parse = move |bytes: Bytes| serde_json::from_slice(&bytes).map_err(|_| unreadable.clone());
    let work = move || {
        Ok(Contents {
            manifest: parse(stored.bytes)?,
            config: parse(config)?,
            index: index.map_or(Ok(Value::Null), &parse)?,
        })
    };
    compute(repository.budget.is_small(), work).await
}

/// Roughly the bytes that it takes in memory.
fn weigh(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(weigh).sum(),
            // A map allocates room for eleven entries at once.
            Value::Object(map) => map
                .iter()
                .fold(512, |sum, (key, it)| sum + key.len() + weigh(it)),
            _ => 0,
        }
}

fn weigh_finding(finding: &Finding) -> usize {
    let Ok(signed) = &finding.outcome else {
        return 512;
    };
    let pairs = signed.annotations.iter().chain(&signed.identity.extensions);
    let texts = (pairs.flat_map(|(key, value)| [key, value])).chain(&signed.identity.subjects);
    texts.fold(1024 + weigh(&signed.payload), |sum, text| {
        sum + 32 + text.len()
    })
}

#[cfg(test)]
mod tests;
