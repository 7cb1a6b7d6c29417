//! Rules that verify images: `verifyImages`, and what it shares with ImageValidatingPolicy.

mod attestors;
mod entries;
mod manifests;
mod per_image;

pub(crate) use self::attestors::{
    Attestor, AttestorEntry, AttestorSet, Comparison, Expected, IdentitySpec, LogSpec, Setting,
    SignerSpec,
};
pub(crate) use self::entries::{Attestation, ImageEntry};
pub(crate) use self::manifests::SignedManifest;
pub(super) use self::per_image::source_digest;
pub(crate) use self::per_image::{PerImage, may_match_by_tag};
use super::cel::ImagePolicy;
use super::reader::{Node, PolicyReader};
use crate::k8s::names::{is_dns_label, is_dns_subdomain};

pub(crate) enum ImageVerification {
    Entries(Vec<ImageEntry>),
    Cel(Box<ImagePolicy>),
}

impl ImageVerification {
    pub(super) fn pins(&self) -> bool {
        match self {
            Self::Entries(entries) => entries.iter().any(|it| it.digests.mutate_digest),
            Self::Cel(policy) => policy.digests.mutate_digest,
        }
    }
}

/// Each is on by default.
#[derive(Clone, Copy)]
pub(crate) struct DigestChecks {
    pub(crate) mutate_digest: bool,
    pub(crate) verify_digest: bool,
    pub(crate) required: bool,
}

impl DigestChecks {
    pub(super) const FIELDS: [&str; 3] = ["mutateDigest", "verifyDigest", "required"];
}

/// A pull Secret. Without a namespace it is in that of its policy, or else in kubegate's.
#[derive(Clone)]
pub(crate) struct SecretName {
    pub(crate) namespace: Option<String>,
    pub(crate) name: String,
}

impl PolicyReader {
    pub(super) fn digest_checks(&mut self, node: &Node) -> DigestChecks {
        let [mutate_digest, verify_digest, required] =
            DigestChecks::FIELDS.map(|key| self.flag(node, key).unwrap_or(true));
        DigestChecks {
            mutate_digest,
            verify_digest,
            required,
        }
    }

    /// The Secrets of `imageRegistryCredentials`, or of a CEL policy's `credentials`.
    pub(super) fn registry_credentials(&mut self, parent: &Node, key: &str) -> Vec<SecretName> {
        let known = ["secrets", "providers", "allowInsecureRegistry"];
        let Some(node) = self.section(parent, key, &known) else {
            return Vec::new();
        };
        if self.flag(&node, "allowInsecureRegistry") == Some(true) {
            let message = "it has no effect: only --insecure-registry allows plain HTTP";
            self.warn(&node.path_to("allowInsecureRegistry"), message);
        }
        self.each(&node, "providers", |reader, item| {
            let names = ["default", "amazon", "azure", "github", "google"].map(|it| (it, it));
            let name = reader.as_choice(item, &names).filter(|it| *it != "default")?;
            let message = format!(
                "kubegate cannot run the credential helper `{name}`; name a pull Secret under `secrets`"
            );
            reader.invalid::<()>(item, message)
        });
        self.each(&node, "secrets", Self::as_secret_name)
    }

    pub(super) fn as_secret_name(&mut self, node: &Node) -> Option<SecretName> {
        let text = self.as_text(node)?;
        let (namespace, name) = match text.split_once('/') {
            Some((namespace, name)) => (Some(namespace), name),
            None => (None, text),
        };
        if !is_dns_subdomain(name) || !namespace.is_none_or(is_dns_label) {
            return self.invalid(node, "expected a Secret, as NAME or NAMESPACE/NAME");
        }
        let own = self.key.namespace.as_deref();
        if own.is_some() && namespace.is_some() && namespace != own {
            let message = "a namespaced policy may use only the Secrets of its own namespace";
            return self.invalid(node, message);
        }
        Some(SecretName {
            namespace: namespace.map(str::to_owned),
            name: name.to_owned(),
        })
    }
}
