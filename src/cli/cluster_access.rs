//! How a command connects to a cluster with the user's kubeconfig.

use std::path::PathBuf;

use super::flags;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::kubeconfig::Files;
use crate::k8s::documents::InputError;
use crate::net::shards;

/// For the commands that act on an installation of kubegate.
#[derive(clap::Args)]
pub(super) struct InstallationArgs {
    /// The cluster and your credentials [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// kubegate's own namespace
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = flags::namespace)]
    pub(super) namespace: String,
}

impl InstallationArgs {
    pub(super) async fn connect(&self) -> Result<Api, InputError> {
        let context = Files::current_or_in_cluster(self.kubeconfig.as_deref())?;
        Ok(Api::new(context.connect().await?))
    }
}

/// For the commands that send requests through a proxy.
#[derive(clap::Args)]
pub(super) struct ContextArgs {
    /// Your kubeconfig [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context with the cluster and your credentials [default: the current one]
    #[arg(long, value_name = "NAME")]
    pub(super) context: Option<String>,
}

impl ContextArgs {
    pub(super) fn is_given(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub(super) fn files(&self) -> Result<Files, InputError> {
        Files::read(self.kubeconfig.as_deref())
    }
}

impl From<ApiError> for InputError {
    fn from(error: ApiError) -> Self {
        Self(error.to_string())
    }
}

pub(super) fn block_on<T>(
    work: impl Future<Output = Result<T, InputError>>,
) -> Result<T, InputError> {
    let runtime = shards::runtime(shards::count()).build();
    let runtime = runtime.map_err(|error| InputError(error.to_string()))?;
    let result = runtime.block_on(work);
    // A plain drop would wait for a credential plugin that is still prompting.
    runtime.shutdown_background();
    result
}
