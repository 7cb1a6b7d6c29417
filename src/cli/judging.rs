//! The flags that bear on a verdict, wherever a proxy runs.

use super::registry::RegistryArgs;
use crate::admission::policies::PolicySelector;
use crate::cluster::Cluster;
use crate::cluster::api::Api;
use crate::cluster::service_calls::AllowedUrl;
use crate::engine::{Exclusions, ResourceFilter};
use crate::k8s::allowed_calls::CalledResource;
use crate::k8s::documents::InputError;
use crate::policy::{AutogenController, Options};

#[derive(clap::Args)]
pub(super) struct JudgingArgs {
    /// Take only the policies with these labels, as in 'engine=kubegate' or 'tier notin (images)'
    #[arg(long, value_name = "LABELS")]
    policy_selector: Option<PolicySelector>,
    /// Objects that no policy applies to, with globs
    #[arg(long, value_name = "[KIND,NAMESPACE,NAME]")]
    exclude_resource: Vec<ResourceFilter>,
    /// A group that no policy applies to; !GROUP includes it again
    #[arg(long, value_name = "GROUP")]
    exclude_group: Vec<String>,
    /// A user that no policy applies to; !USER includes them again
    #[arg(long, value_name = "USER")]
    exclude_user: Vec<String>,
    /// Judge kube-system, Nodes, Events and the rest of what Kyverno leaves out by default
    #[arg(long)]
    no_default_exclusions: bool,
    /// A URL that apiCall.service may call, with everything beneath it
    #[arg(long, value_name = "URL")]
    pub(super) allow_service_url: Vec<AllowedUrl>,
    /// What a policy may POST or connect to beyond reviews, as in jobs.batch or services/proxy; only an enforcing `serve` sends it
    #[arg(long, value_name = "RESOURCE[.GROUP][/SUBRESOURCE]")]
    allow_api_call: Vec<CalledResource>,
    /// A further controller that Pod rules apply to, as in argoproj.io/Rollout=spec.template
    #[arg(long, value_name = "GROUP/KIND=PATH")]
    pod_controller: Vec<AutogenController>,
    /// Preview every judged write, even where the verdict is certain without
    #[arg(long)]
    always_preview: bool,
    #[command(flatten)]
    pub(super) registry: RegistryArgs,
}

impl JudgingArgs {
    pub(super) fn selector(&self) -> PolicySelector {
        self.policy_selector.clone().unwrap_or_default()
    }

    /// To add to the message that no policy was found.
    pub(super) fn narrowing(&self) -> &'static str {
        match self.selector().takes_all() {
            true => "",
            false => " that --policy-selector takes",
        }
    }

    pub(super) fn options(&self) -> Options {
        Options {
            controllers: self.pod_controller.clone(),
            allowed_calls: self.allow_api_call.clone(),
        }
    }

    pub(super) fn exclusions(&self, own_namespace: &str) -> Exclusions {
        Exclusions::new(
            own_namespace,
            !self.no_default_exclusions,
            &self.exclude_resource,
            &self.exclude_group,
            &self.exclude_user,
        )
    }

    /// Whether a flag is given that means nothing offline.
    pub(super) fn needs_cluster(&self) -> bool {
        self.no_default_exclusions
            || !(self.exclude_resource.is_empty()
                && self.exclude_group.is_empty()
                && self.exclude_user.is_empty()
                && self.allow_service_url.is_empty())
    }

    /// `home` is our own namespace, where we serve.
    pub(super) fn cluster(&self, api: Api, home: Option<&str>) -> Result<Cluster, InputError> {
        let images = self.registry.source(home)?;
        let mut cluster = Cluster::new(api, self.allow_service_url.clone(), images);
        cluster.lookups.home = home.map(str::to_owned);
        cluster
            .lookups
            .allowed_calls
            .clone_from(&self.allow_api_call);
        cluster.mutators.take_if(|_| self.always_preview);
        Ok(cluster)
    }
}
