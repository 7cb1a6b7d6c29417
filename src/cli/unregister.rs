//! `kubegate unregister`.

use std::process::ExitCode;

use super::cluster_access::ClusterAccess;
use super::console;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::owned;
use crate::k8s::admission::{BINDINGS, MUTATING, POLICIES, VALIDATING};
use crate::k8s::collection::Collection;
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;

/// Validation goes first, or it would deny what a mutation no longer repairs.
const REGISTERED: &[Collection<'static>] = &[BINDINGS, POLICIES, VALIDATING, MUTATING];

/// Remove what kubegate registered with the API server
#[derive(clap::Args)]
#[command(
    after_help = "Stop kubegate first: a running one restores its registration. Policies and reports stay.

Example:
  kubegate unregister --kubeconfig prod.kubeconfig"
)]
pub(super) struct Unregister {
    #[command(flatten)]
    cluster: ClusterAccess,
}

impl Unregister {
    pub(super) fn run(self) -> ExitCode {
        console::finish(|_| {
            let mut removed = String::new();
            let outcome = self
                .cluster
                .with_api(async |api| remove(api, &self.cluster.namespace, &mut removed).await)?;
            if removed.is_empty() && outcome.is_ok() {
                removed = format!(
                    "nothing is registered for the namespace {}\n",
                    self.cluster.namespace
                );
            }
            console::print(std::io::stdout(), &removed)?;
            outcome
                .map(|()| true)
                .map_err(|error| InputError(error.to_string()))
        })
    }
}

async fn remove(api: &Api, namespace: &str, removed: &mut String) -> Result<(), ApiError> {
    for &collection in REGISTERED {
        for object in owned::list(api, collection, namespace).await? {
            let name = text(&object, "/metadata/name");
            owned::delete(api, collection, name).await?;
            *removed += &format!("deleted {}/{name}\n", collection.resource);
        }
    }
    Ok(())
}
