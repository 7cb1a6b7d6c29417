//! What the commands that talk to a cluster have in common.

use std::path::PathBuf;

use super::personal;
use crate::cluster::api::Api;
use crate::cluster::kubeconfig::Files;
use crate::k8s::documents::InputError;

#[derive(clap::Args)]
pub(super) struct ClusterAccess {
    /// The cluster and your credentials [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// kubegate's own namespace
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = namespace)]
    pub(super) namespace: String,
}

pub(super) fn namespace(text: &str) -> Result<String, String> {
    match crate::k8s::support::is_dns_label(text) {
        true => Ok(text.to_owned()),
        false => {
            Err("expected one namespace's name: lower-case letters, digits and dashes".to_owned())
        }
    }
}

impl ClusterAccess {
    pub(super) fn with_api<T>(&self, work: impl AsyncFnOnce(&Api) -> T) -> Result<T, InputError> {
        let context = Files::current_or_in_cluster(self.kubeconfig.as_deref())?;
        personal::block_on(async { Ok(work(&Api::new(context.connect().await?)).await) })
    }
}
