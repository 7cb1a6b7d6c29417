//! `kubegate unregister`.

use super::cluster_access::InstallationArgs;
use super::console::{self, CommandResult};
use crate::cluster::owned;
use crate::k8s::admission::{BINDINGS, MUTATING, MUTATIONS, POLICIES, VALIDATING};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;

/// In the order of removal. Validation goes first, or it would deny what mutation used to repair.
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
    cluster: InstallationArgs,
}

impl Unregister {
    pub(super) async fn run(&self) -> CommandResult {
        let (api, namespace) = (self.cluster.connect().await?, &self.cluster.namespace);
        let mut removed = String::new();
        let removal = async {
            for &collection in REGISTERED.iter().chain(MUTATIONS.as_flattened()) {
                for object in owned::list(&api, collection, namespace).await? {
                    let name = text(&object, "/metadata/name");
                    api.delete(&collection.item(name), None).await?;
                    removed += &format!("deleted {}/{name}\n", collection.resource);
                }
            }
            Ok(true)
        };
        let result = removal.await;
        if removed.is_empty() && result.is_ok() {
            removed = format!("nothing is registered for the namespace {namespace}\n");
        }
        console::print(&removed)?;
        result
    }
}
