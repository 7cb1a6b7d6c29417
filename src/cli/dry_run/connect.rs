//! Connects to the API server and to a proxy, for dry runs.

use std::sync::Arc;

use serde_json::json;

use super::DryRunner;
use crate::admission::policies::ExceptionScope;
use crate::admission::probe::Probe;
use crate::cli::judging::JudgingArgs;
use crate::cli::{ephemeral_proxy, personal};
use crate::cluster::api::Api;
use crate::cluster::catalog::{self, ApiResource};
use crate::cluster::heartbeat::OWN_REVIEW;
use crate::cluster::kubeconfig::Context;
use crate::cluster::session::Sessions;
use crate::k8s::attributes::UserInfo;
use crate::k8s::collection::Collection;
use crate::k8s::documents::InputError;
use crate::policy::{self, Compiled, PolicyKind};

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

    /// The cluster's policies, broken ones too, as a running proxy has them. `advice` ends the
    /// error if there are none.
    pub(crate) async fn policies(
        &self,
        exceptions: Option<&ExceptionScope>,
        advice: &str,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Compiled>, InputError> {
        let api = Api::new(self.sessions.clone());
        let unread = |error| {
            InputError(format!(
                "cannot read the cluster's policies: {error}\n{advice}"
            ))
        };
        let mut documents = Vec::new();
        for kind in PolicyKind::ALL {
            let is_kind =
                |it: &&ApiResource| it.group == kind.group() && it.resource == kind.plural();
            if let Some(served) = self.catalog.iter().find(is_kind) {
                let all = Collection::new(&served.group, &served.version, &served.resource);
                match api.list(all.path(), |it| it).await {
                    // These judge no write, so not everybody who sends one need see them.
                    Err(error) if kind.deletes() && error.code() == Some(403) => {
                        notes.push(format!("{} are left out: {error}", kind.plural()));
                    }
                    found => documents.extend(found.map_err(unread)?),
                }
            }
        }
        let exceptions = exceptions.unwrap_or(&ExceptionScope::Nowhere);
        let (options, selector) = (self.judging.options(), self.judging.selector());
        let policies: Vec<_> = (documents.iter().filter(|document| selector.takes(document)))
            .map(|document| policy::compile(document, &options))
            .filter(|compiled| exceptions.ignores(compiled).is_none())
            .collect();
        if policies.is_empty() {
            let narrowing = self.judging.narrowing();
            let problem = format!("the cluster has no policies{narrowing}; {advice}");
            return Err(InputError(problem));
        }
        notes.extend((policies.iter().flat_map(Compiled::problems)).map(ToString::to_string));
        Ok(policies)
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
        let review = api.post(OWN_REVIEW, &json!({})).await?;
        let caller = review.pointer("/status/userInfo").cloned();
        let caller = caller.and_then(|user| serde_json::from_value::<UserInfo>(user).ok());
        let given = probe.and_then(|probe| probe.user.as_deref().cloned());
        Ok(DryRunner {
            cluster: Arc::clone(&parts.cluster),
            proxy: Api::new(proxy),
            policies: Arc::clone(&parts.policies),
            exclusions: Arc::clone(&parts.exclusions),
            catalog: self.catalog,
            user: given.or(caller).unwrap_or_default(),
        })
    }
}
