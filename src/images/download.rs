//! Finds and downloads what may be signatures of an image. Nothing here depends on who is trusted.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::{BoxFuture, try_join_all};
use tokio::sync::OnceCell;

use super::registry::{Budget, Descriptor, MAX_BLOB, Referrers, Repository, Stored};
use crate::k8s::image::is_digest;
use crate::k8s::image::registries::RegistryError::{self, Failed};
use crate::k8s::image::signatures::CosignFormat;

/// Of referrers that are read, and of layers.
const MAX_SIGNATURES: usize = 128;
/// A cosign payload or a Notary envelope. Bundles and attestations may be larger.
const MAX_SIGNATURE: usize = 1 << 20;
const HINT_TIMEOUT: Duration = Duration::from_secs(1);

const BUNDLE: &str = "application/vnd.dev.sigstore.bundle";
const NOTARY_SIGNATURE: &str = "application/vnd.cncf.notary.signature";
const PREDICATE_LABELS: [&str; 2] = ["predicateType", "dev.sigstore.bundle.predicateType"];

#[derive(Clone, Hash)]
pub(super) struct Wanted {
    pub(super) digest: String,
    pub(super) tag_prefix: String,
    pub(super) attestation: Option<String>,
    /// `None` for Notary.
    pub(super) format: Option<CosignFormat>,
}

pub(super) struct Downloaded {
    pub(super) layers: Vec<Layer>,
    /// For Notary: the image, or each attestation.
    pub(super) artifacts: Vec<Artifact>,
    pub(super) hint: Option<String>,
    pub(super) budget: Arc<Budget>,
}

pub(super) struct Layer {
    pub(super) name: String,
    pub(super) is_bundle: bool,
    pub(super) descriptor: Descriptor,
    /// The error says why it could not be read. There is none where attestations are wanted.
    pub(super) bytes: Result<Bytes, String>,
}

pub(super) struct Artifact {
    pub(super) stored: Stored,
    pub(super) signatures: Vec<Layer>,
    /// That of an attestation with one layer.
    pub(super) payload: Option<Bytes>,
}

/// Such as `bundle sha256:1a2b3c4d5e6f`.
pub(super) fn name(kind: &str, digest: &str) -> String {
    match is_digest(digest) {
        true => format!("{kind} {digest:.19}"),
        false => kind.to_owned(),
    }
}

/// What was found, and the names of what could not be read, each with the cause.
struct Partly<T> {
    found: Vec<T>,
    unread: Vec<(String, String)>,
}

impl<T> Default for Partly<T> {
    fn default() -> Self {
        let (found, unread) = Default::default();
        Self { found, unread }
    }
}

pub(super) struct Download<'a> {
    wanted: &'a Wanted,
    /// Where the signatures are.
    repository: &'a Repository,
    referrers: OnceCell<Referrers>,
}

impl<'a> Download<'a> {
    pub(super) fn run(
        wanted: &'a Wanted,
        home: &'a Repository,
        repository: &'a Repository,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Downloaded, RegistryError>> {
        Box::pin(async move {
            let referrers = OnceCell::new();
            let this = Self {
                wanted,
                repository,
                referrers,
            };
            let (layers, artifacts) = match (wanted.format, &wanted.attestation) {
                (Some(format), _) => (this.cosign(format).await?, Vec::new()),
                (None, Some(kind)) => (Vec::new(), this.notary_attestations(kind).await?),
                (None, None) => (Vec::new(), this.notary_image(home).await?),
            };
            let mut hint = None;
            if layers.is_empty() && artifacts.is_empty() {
                // The verdict is known, and must not turn into a timeout for the sake of advice.
                let time = HINT_TIMEOUT.min(deadline.saturating_duration_since(Instant::now()) / 2);
                hint = tokio::time::timeout(time, this.hint()).await.ok().flatten();
            }
            Ok(Downloaded {
                layers,
                artifacts,
                hint,
                budget: Arc::clone(&repository.budget),
            })
        })
    }

    /// A signature that cannot be read does no harm to another. But every attestation of a signer
    /// must meet the conditions, so none may be missed. Nor may an outage look like no signature.
    fn tolerate<T>(
        &self,
        outcome: Result<T, RegistryError>,
    ) -> Result<Result<T, String>, RegistryError> {
        match outcome {
            Err(Failed(cause)) if self.wanted.attestation.is_none() => Ok(Err(cause)),
            Err(Failed(cause)) => Err(Failed(format!("cannot read every attestation: {cause}"))),
            other => other.map(Ok),
        }
    }

    fn leave_unread<T>(&self, partly: &mut Partly<T>, what: &str) -> Result<(), RegistryError> {
        let cause = format!("the image has more {what} than kubegate reads ({MAX_SIGNATURES})");
        if let Err(cause) = self.tolerate::<()>(Err(Failed(cause)))? {
            partly.unread.push((format!("other {what}"), cause));
        }
        Ok(())
    }

    async fn cosign(&self, format: CosignFormat) -> Result<Vec<Layer>, RegistryError> {
        let (kind, limit) = match self.wanted.attestation {
            Some(_) => ("attestation", MAX_BLOB),
            None => ("signature", MAX_SIGNATURE),
        };
        let mut manifests = Partly::default();
        if matches!(format, CosignFormat::Bundles | CosignFormat::Detected) {
            manifests = self.of_image(&|it| it.starts_with(BUNDLE)).await?;
            if format == CosignFormat::Bundles || !manifests.found.is_empty() {
                return self.layers("bundle", manifests, MAX_BLOB).await;
            }
        }
        if format == CosignFormat::TagsOrReferrers {
            let wanted = format!(
                "application/vnd.dev.cosign.artifact.{}.v1+json",
                self.suffix()
            );
            manifests = self.of_image(&|it| it == wanted).await?;
        }
        match self.repository.tagged(&self.tag()).await {
            Ok(tagged) => manifests.found.extend(tagged),
            Err(Failed(cause))
                if !manifests.found.is_empty() && self.wanted.attestation.is_none() =>
            {
                manifests.unread.push((self.tag(), cause));
            }
            Err(error) => return Err(error),
        }
        self.layers(kind, manifests, limit).await
    }

    fn suffix(&self) -> &'static str {
        self.wanted.attestation.as_ref().map_or("sig", |_| "att")
    }

    fn tag(&self) -> String {
        let digest = self.wanted.digest.replace(':', "-");
        format!("{}{digest}.{}", self.wanted.tag_prefix, self.suffix())
    }

    async fn notary_image(&self, home: &Repository) -> Result<Vec<Artifact>, RegistryError> {
        let signatures = async {
            let manifests = self.of_image(&|it| it == NOTARY_SIGNATURE).await?;
            self.layers("signature", manifests, MAX_SIGNATURE).await
        };
        let (stored, signatures) =
            tokio::try_join!(home.manifest(&self.wanted.digest), signatures)?;
        let image = (!signatures.is_empty()).then_some(Artifact {
            stored,
            signatures,
            payload: None,
        });
        Ok(Vec::from_iter(image))
    }

    async fn notary_attestations(&self, kind: &str) -> Result<Vec<Artifact>, RegistryError> {
        let artifact = async |stored: Stored| {
            let referrers = self.repository.referrers(&stored.digest).await?;
            let manifests = self.read(&referrers, &|it| it == NOTARY_SIGNATURE).await?;
            let signatures = self.layers("signature", manifests, MAX_SIGNATURE).await?;
            let payload = match (stored.manifest.layers.as_slice(), signatures.is_empty()) {
                ([layer], false) => Some(self.repository.blob(&layer.digest, MAX_BLOB).await?),
                _ => None,
            };
            Ok(Artifact {
                stored,
                signatures,
                payload,
            })
        };
        let attestations = self.of_image(&|it| it == kind).await?.found;
        try_join_all(attestations.into_iter().map(artifact)).await
    }

    async fn of_image(
        &self,
        is_wanted: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Partly<Stored>, RegistryError> {
        let list = || self.repository.referrers(&self.wanted.digest);
        self.read(self.referrers.get_or_try_init(list).await?, is_wanted)
            .await
    }

    /// The manifests of the referrers whose artifact type is wanted.
    async fn read(
        &self,
        referrers: &Referrers,
        is_wanted: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Partly<Stored>, RegistryError> {
        let mut listed = Vec::from_iter(&referrers.listed);
        listed.retain(|referrer| referrer.artifact_type().is_none_or(is_wanted));
        listed.sort_by_key(|referrer| referrer.artifact_type().is_none());
        let mut partly = Partly::default();
        if !referrers.is_complete || listed.len() > MAX_SIGNATURES {
            self.leave_unread(&mut partly, "referrers")?;
            listed.truncate(MAX_SIGNATURES);
        }
        let reads = listed.iter().map(|referrer| async {
            self.tolerate(self.repository.manifest(&referrer.digest).await)
        });
        let outcomes = try_join_all(Vec::from_iter(reads)).await?;
        for (referrer, outcome) in listed.iter().zip(outcomes) {
            match outcome {
                Ok(stored) if is_wanted(stored.manifest.artifact_type()) => {
                    partly.found.push(stored)
                }
                Ok(_) => {}
                Err(cause) => partly
                    .unread
                    .push((name("referrer", &referrer.digest), cause)),
            }
        }
        Ok(partly)
    }

    async fn layers(
        &self,
        kind: &str,
        manifests: Partly<Stored>,
        limit: usize,
    ) -> Result<Vec<Layer>, RegistryError> {
        let mut partly = Partly {
            found: Vec::new(),
            unread: manifests.unread,
        };
        for Stored { manifest, .. } in manifests.found {
            let mut layers = manifest.layers;
            layers.retain(|layer| !self.is_huge_and_of_another_type(layer, &manifest.annotations));
            partly.found.extend(layers);
        }
        if partly.found.len() > MAX_SIGNATURES {
            self.leave_unread(&mut partly, &format!("{kind}s"))?;
            // The first signature is often the release's, and the last are by the newest keys.
            let kept = MAX_SIGNATURES / 2;
            partly.found.drain(kept..partly.found.len() - kept);
        }
        // Signatures by several keys have the same payload.
        let digests = BTreeSet::from_iter(partly.found.iter().map(|layer| layer.digest.clone()));
        let reads = digests.into_iter().map(|digest| async move {
            let bytes = self.tolerate(self.repository.blob(&digest, limit).await)?;
            Ok::<_, RegistryError>((digest, bytes))
        });
        let blobs: HashMap<_, _> = try_join_all(reads).await?.into_iter().collect();
        let found = partly.found.into_iter().filter_map(|descriptor| {
            let bytes = blobs.get(&descriptor.digest)?.clone();
            Some((name(kind, &descriptor.digest), descriptor, bytes))
        });
        let unread = partly.unread.into_iter();
        let unread = unread.map(|(name, cause)| (name, Descriptor::default(), Err(cause)));
        let layers = found.chain(unread).map(|(name, descriptor, bytes)| Layer {
            name,
            is_bundle: kind == "bundle",
            descriptor,
            bytes,
        });
        Ok(layers.collect())
    }

    /// A huge SBOM must not stand in the way of a scan's result. The label is not signed, but
    /// whoever can forge it can as well remove the layer.
    fn is_huge_and_of_another_type(
        &self,
        layer: &Descriptor,
        outer: &BTreeMap<String, String>,
    ) -> bool {
        let label = (PREDICATE_LABELS.iter())
            .find_map(|name| layer.annotations.get(*name).or(outer.get(*name)));
        let types = label.zip(self.wanted.attestation.as_ref());
        layer.size > MAX_BLOB as i64 && types.is_some_and(|(label, wanted)| label != wanted)
    }

    async fn hint(&self) -> Option<String> {
        use CosignFormat::{Bundles, Tags, TagsOrReferrers};
        let format = self.wanted.format;
        let has = async |prefix: &'static str| {
            let found = self.of_image(&|it| it.starts_with(prefix)).await;
            found.is_ok_and(|partly| !partly.found.is_empty())
        };
        let hint = if matches!(format, None | Some(Tags | TagsOrReferrers)) && has(BUNDLE).await {
            "it has a Sigstore bundle, which cosign 3 writes by default: set `type: SigstoreBundle`"
        } else if matches!(format, None | Some(Bundles))
            && matches!(self.repository.tagged(&self.tag()).await, Ok(Some(_)))
        {
            "it is signed in cosign's older format, with a tag: set `type: Cosign`"
        } else if format.is_some() && has(NOTARY_SIGNATURE).await {
            "it has a Notary signature, which needs a Notary attestor"
        } else if format == Some(Tags) && has("application/vnd.dev.cosign.artifact.sig").await {
            "it has a cosign signature among its referrers: set `cosignOCI11: true`"
        } else {
            return None;
        };
        Some(hint.to_owned())
    }
}
