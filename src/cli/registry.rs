//! The flags that say how registries are reached.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::flags::namespace;
use crate::cluster::image_scope::ImageSource;
use crate::engine::RegistryDefaults;
use crate::images::{InsecureRegistry, Settings, SigstoreRoot, Verifier};
use crate::k8s::documents::{self, InputError};
use crate::k8s::image::registries::Logins;
use crate::k8s::names::is_dns_subdomain;

#[derive(clap::Args)]
#[command(next_help_heading = "Registries")]
pub(super) struct RegistryArgs {
    /// A registry, or its token service, that is reached over plain HTTP
    #[arg(long, value_name = "HOST:PORT")]
    insecure_registry: Vec<InsecureRegistry>,
    /// Certificate authorities for registries, beside the system's
    #[arg(long, value_name = "FILE")]
    registry_ca: Option<PathBuf>,
    /// A pull Secret in kubegate's namespace, tried after those of the policy and the Pod
    #[arg(long, value_name = "NAME", value_parser = secret_name)]
    image_pull_secret: Vec<String>,
    /// A trusted_root.json that takes the place of the public Sigstore's
    #[arg(long, value_name = "FILE")]
    sigstore_trusted_root: Option<PathBuf>,
    /// Outside serve: the namespace of the Secrets that cluster-wide policies name
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = namespace)]
    secrets_namespace: String,
}

fn secret_name(text: &str) -> Result<String, &'static str> {
    let name = is_dns_subdomain(text).then(|| text.to_owned());
    name.ok_or("expected the name of one Secret")
}

impl RegistryArgs {
    /// `home` is our namespace where we serve. Elsewhere the person's Docker configuration counts.
    pub(super) fn source(&self, home: Option<&str>) -> Result<ImageSource, InputError> {
        let invalid = |path: &Path, cause: &dyn std::fmt::Display| {
            InputError(format!("{}: {cause}", path.display()))
        };
        let read = |path: &Path| std::fs::read(path).map_err(|error| invalid(path, &error));
        let root = |path: &Path| {
            let [document] = &documents::read_whole(path)?[..] else {
                return Err(invalid(path, &"expected one trusted root"));
            };
            SigstoreRoot::from_json(&document.value.to_string())
                .map_err(|cause| invalid(path, &cause))
        };
        let settings = Settings {
            insecure: self.insecure_registry.clone(),
            authorities: self.registry_ca.as_deref().map(read).transpose()?,
            root: (self
                .sigstore_trusted_root
                .as_deref()
                .map(root)
                .transpose()?)
            .unwrap_or_default(),
        };
        let verifier = Verifier::new(settings)
            .map_err(|cause| InputError(format!("--registry-ca: {cause}")))?;
        let own = home.is_none().then(docker_config).flatten();
        Ok(ImageSource {
            registries: Arc::new(verifier),
            defaults: RegistryDefaults {
                namespace: home.unwrap_or(&self.secrets_namespace).to_owned(),
                secrets: self.image_pull_secret.clone(),
                logins: Logins(own.into_iter().map(Arc::from).collect()),
            },
        })
    }
}

fn docker_config() -> Option<Vec<u8>> {
    let named = std::env::var_os("DOCKER_CONFIG").filter(|it| !it.is_empty());
    let folder =
        (named.map(PathBuf::from)).or_else(|| Some(std::env::home_dir()?.join(".docker")))?;
    let bytes = std::fs::read(folder.join("config.json")).ok()?;
    Some(encoding_rs::UTF_8.decode(&bytes).0.as_bytes().to_vec())
}
