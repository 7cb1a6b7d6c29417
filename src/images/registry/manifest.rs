//! The parts of OCI and Docker manifests and indexes that lead to other content.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

pub(super) const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const EMPTY_CONFIG: &str = "application/vnd.oci.empty.v1+json";
const IMAGE_CONFIG: &str = "application/vnd.oci.image.config.v1+json";

/// A manifest, or an index.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(in crate::images) struct Manifest {
    pub(super) schema_version: u32,
    #[serde(deserialize_with = "nullable")]
    pub(in crate::images) media_type: String,
    #[serde(deserialize_with = "nullable")]
    artifact_type: String,
    pub(in crate::images) config: Option<Descriptor>,
    #[serde(deserialize_with = "nullable")]
    pub(in crate::images) layers: Vec<Descriptor>,
    #[serde(deserialize_with = "nullable")]
    pub(in crate::images) manifests: Vec<Descriptor>,
    pub(in crate::images) subject: Option<Descriptor>,
    #[serde(deserialize_with = "nullable")]
    pub(in crate::images) annotations: BTreeMap<String, String>,
}

/// All of it is the registry's word.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(in crate::images) struct Descriptor {
    #[serde(deserialize_with = "nullable")]
    pub(in crate::images) media_type: String,
    #[serde(deserialize_with = "nullable")]
    pub(in crate::images) digest: String,
    pub(in crate::images) size: i64,
    #[serde(deserialize_with = "nullable")]
    artifact_type: String,
    #[serde(deserialize_with = "nullable")]
    pub(in crate::images) annotations: BTreeMap<String, String>,
    platform: Option<Platform>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

/// Go writes an empty list or map as null.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn is_telling(artifact_type: &&str) -> bool {
    !["", EMPTY_CONFIG, IMAGE_CONFIG].contains(artifact_type)
}

impl Manifest {
    /// As in containerd, an entry that names no platform is the last resort.
    pub(in crate::images) fn linux_amd64(&self) -> Option<&Descriptor> {
        let fits = |it: &Platform| it.os == "linux" && it.architecture == "amd64";
        (self.manifests.iter())
            .filter(|entry| entry.platform.as_ref().is_none_or(fits))
            .min_by_key(|entry| entry.platform.is_none())
    }

    /// Registries and clients of different ages keep it in different places.
    pub(in crate::images) fn artifact_type(&self) -> &str {
        let others = self.config.iter().chain(self.layers.first());
        std::iter::once(self.artifact_type.as_str())
            .chain(others.map(|descriptor| descriptor.media_type.as_str()))
            .find(is_telling)
            .unwrap_or_default()
    }
}

impl Descriptor {
    /// `None` if only the manifest can tell.
    pub(in crate::images) fn artifact_type(&self) -> Option<&str> {
        Some(self.artifact_type.as_str()).filter(is_telling)
    }
}
