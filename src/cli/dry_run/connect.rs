//! Connects to the API server and to a proxy, for dry runs.

use std::sync::Arc;

use super::DryRunner;
use crate::admission::policies::ExceptionScope;
use crate::admission::probe::Probe;
use crate::cli::judging::JudgingArgs;
use crate::cli::offline::FileResource;
use crate::cli::stored_policies::StoredPolicies;
use crate::cli::{ephemeral_proxy, personal};
use crate::cluster::access;
use crate::cluster::api::Api;
use crate::cluster::catalog::{self, ApiResource};
use crate::cluster::kubeconfig::Context;
use crate::cluster::session::Sessions;
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::policy::Compiled;

/// A connection that goes straight to the API server.
pub(crate) struct ApiServer<'a> {
    context: &'a Context,
    judging: &'a JudgingArgs,
    sessions: Sessions,
    catalog: Vec<ApiResource>,
}

impl<'a> ApiServer<'a> {
    pub(crate) async fn connect(
        context: &'a Context,
        judging: &'a JudgingArgs,
    ) -> Result<Self, InputError> {
        let sessions = ephemeral_proxy::reach(context).await?;
        Ok(Self {
            context,
            judging,
            catalog: catalog::fetch(&Api::new(sessions.clone())).await?,
            sessions,
        })
    }

    /// Those of the cluster's policies that the user may read. `advice` ends the error if it has none.
    pub(in crate::cli) async fn policies(
        &self,
        exceptions: Option<&ExceptionScope>,
        (manifests, namespace): (&[FileResource], &str),
        advice: &str,
        notes: &mut Vec<String>,
    ) -> Result<StoredPolicies, InputError> {
        let api = Api::new(self.sessions.clone());
        let namespaces = manifests
            .iter()
            .map(|it| text(&it.object, "/metadata/namespace"));
        let namespaces =
            (namespaces.map(|own| if own.is_empty() { namespace } else { own })).collect();
        let source = (&api, self.catalog.as_slice());
        let stored =
            StoredPolicies::read(source, self.judging, exceptions, &namespaces, notes).await;
        let stored = stored.map_err(|error| {
            InputError(format!(
                "cannot read the cluster's policies: {error}\n{advice}"
            ))
        })?;
        if stored.compiled.is_empty() && !stored.is_partial {
            let narrowing = self.judging.narrowing();
            let problem = format!("the cluster has no policies{narrowing}; {advice}");
            return Err(InputError(problem));
        }
        Ok(stored)
    }

    /// Connects to the proxy of the context `proxied`, or else starts an ephemeral one.
    pub(crate) async fn dry_runner(
        self,
        policies: Vec<Compiled>,
        probe: Option<Arc<Probe>>,
        proxied: Option<&Context>,
    ) -> Result<DryRunner, InputError> {
        let api = Api::new(self.sessions.clone());
        let parts = personal::proxy_parts(self.judging, api.clone(), policies, probe.clone())?;
        let proxy = match proxied {
            Some(context) => ephemeral_proxy::reach(context).await?,
            None => {
                ephemeral_proxy::reach_ephemeral(parts.clone(), self.sessions, self.context).await?
            }
        };
        let caller = access::own_user(&api).await?;
        let given = probe.and_then(|probe| probe.user.as_deref().cloned());
        Ok(DryRunner {
            cluster: Arc::clone(&parts.cluster),
            proxy: Api::new(proxy),
            policies: Arc::clone(&parts.policies),
            exclusions: Arc::clone(&parts.exclusions),
            catalog: self.catalog,
            user: given.unwrap_or(caller),
        })
    }
}
