//! Names live objects as kubectl does: `-n`, `-A`, `-l` and `kind/name`. Also finds their top owners.

use std::sync::Arc;

use quick_cache::sync::Cache;
use serde_json::Value;

use super::cluster_access::ContextArgs;
use super::{ephemeral_proxy, flags};
use crate::admission::report::events::claimed_owner;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::{self, ApiResource};
use crate::cluster::kubeconfig::Context;
use crate::k8s::collection::{Collection, escape};
use crate::k8s::documents::InputError;
use crate::k8s::kinds::group_version;
use crate::k8s::pointer::text;
use crate::k8s::reference::{ObjectReference, is_one_segment};

/// Also ends a cycle.
const MAX_OWNERS: usize = 8;
const REMEMBERED_OWNERS: usize = 20_000;
const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// `-n`, for a command that takes one object.
#[derive(clap::Args)]
pub(super) struct NamespaceArgs {
    /// The namespace [default: the context's]
    #[arg(short, long, value_name = "NAME", value_parser = flags::namespace)]
    namespace: Option<String>,
}

impl NamespaceArgs {
    pub(super) fn namespace<'a>(&'a self, context: &'a Context) -> &'a str {
        self.namespace.as_deref().unwrap_or(&context.namespace)
    }
}

/// `-n`, `-A` and `-l`, for a command that takes many.
#[derive(clap::Args)]
pub(super) struct SelectionArgs {
    #[command(flatten)]
    one: NamespaceArgs,
    /// Every namespace, whatever --namespace says
    #[arg(short = 'A', long)]
    pub(super) all_namespaces: bool,
    /// Only objects with these labels, such as app=web,tier!=db
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub(super) selector: Option<String>,
}

impl SelectionArgs {
    /// Empty for all of them, as in a `Collection`.
    pub(super) fn namespace<'a>(&'a self, context: &'a Context) -> &'a str {
        match self.all_namespaces {
            true => "",
            false => self.one.namespace(context),
        }
    }

    /// The path that lists the selected objects of `served`.
    pub(super) fn path(&self, served: &ApiResource, context: &Context) -> String {
        let path = within(served, self.namespace(context)).path();
        match &self.selector {
            Some(selector) => format!("{path}?labelSelector={}", escape(selector)),
            None => path,
        }
    }
}

/// `kind/name`, or `kind name`.
#[derive(clap::Args)]
pub(super) struct ObjectArgs {
    /// The object, as kubectl names it: deploy/api, or deployment api
    #[arg(value_name = "KIND/NAME")]
    object: String,
    /// Its name, after a kind alone
    #[arg(value_name = "NAME", id = "object_name")]
    name: Option<String>,
}

impl ObjectArgs {
    pub(super) fn kind_and_name(&self) -> Result<(&str, &str), InputError> {
        let parts = match &self.name {
            Some(name) => Some((self.object.as_str(), name.as_str())),
            None => self.object.split_once('/'),
        };
        let parts = parts.filter(|(kind, name)| is_one_segment(kind) && is_one_segment(name));
        parts.ok_or_else(|| InputError("name one object as KIND/NAME, such as deploy/api".into()))
    }
}

/// A cluster's objects, as the user's own credentials show them.
pub(super) struct Objects {
    pub(super) context: Context,
    pub(super) api: Api,
    pub(super) served: Vec<ApiResource>,
    /// What each owner gives as its own owner.
    owners: Cache<ObjectReference, Option<Arc<ObjectReference>>>,
}

impl Objects {
    pub(super) async fn connect(cluster: &ContextArgs) -> Result<Self, InputError> {
        let context = cluster.files()?.context(cluster.context.as_deref())?;
        let api = Api::new(ephemeral_proxy::reach(&context).await?);
        let served = catalog::fetch(&api).await?;
        Ok(Self::new(context, api, served))
    }

    pub(super) fn new(context: Context, api: Api, served: Vec<ApiResource>) -> Self {
        Self {
            context,
            api,
            served,
            owners: Cache::new(REMEMBERED_OWNERS),
        }
    }

    /// The resource that kubectl means by `deploy`, `Deployment` or `deployments.v1.apps`.
    pub(super) fn resolve(&self, kind: &str) -> Result<&ApiResource, InputError> {
        let unknown = || InputError(format!("the server has no resource type {kind:?}"));
        resolve(&self.served, kind).ok_or_else(unknown)
    }

    /// At the group's preferred version.
    pub(super) fn of_kind(&self, api_version: &str, kind: &str) -> Option<&ApiResource> {
        let (group, _) = group_version(api_version);
        (self.served.iter())
            .find(|it| it.subresource.is_empty() && it.group == group && it.kind == kind)
    }

    /// The highest owner of `object`, which needs its `apiVersion` and `kind`; or else itself.
    /// An owner that is gone, or that the user may not read, is taken at its word and ends the chain.
    pub(super) async fn top_owner(&self, object: &Value) -> Result<ObjectReference, ApiError> {
        let mut top = ObjectReference::to(object);
        let mut next = claimed_owner(object, &top.namespace);
        for _ in 0..MAX_OWNERS {
            let Some(mut owner) = next.take() else { break };
            let served = self.of_kind(&owner.api_version, &owner.kind);
            if served.is_some_and(|served| !served.namespaced) {
                owner.namespace.clear();
            }
            if let Some(served) = served.filter(|_| is_one_segment(&owner.name)) {
                let read = self.owner_of(served, &owner);
                let above = self.owners.get_or_insert_async(&owner, read).await?;
                next = above.as_deref().cloned();
            }
            top = owner;
        }
        Ok(top)
    }

    async fn owner_of(
        &self,
        served: &ApiResource,
        object: &ObjectReference,
    ) -> Result<Option<Arc<ObjectReference>>, ApiError> {
        let path = within(served, &object.namespace).item(&object.name);
        match self.api.get_as(&path, METADATA).await {
            Ok(live) if text(&live, "/metadata/uid") == object.uid => {
                Ok(claimed_owner(&live, &object.namespace).map(Arc::new))
            }
            Err(error) if !matches!(error.code(), Some(403..=405)) => Err(error),
            _ => Ok(None),
        }
    }
}

/// The objects of `served` in `namespace`, which a cluster-scoped resource ignores.
pub(super) fn within<'a>(served: &'a ApiResource, namespace: &'a str) -> Collection<'a> {
    let namespace = if served.namespaced { namespace } else { "" };
    served.collection().within(namespace)
}

/// Discovery lists the core group and preferred versions first. A full name outranks a short one.
fn resolve<'a>(served: &'a [ApiResource], kind: &str) -> Option<&'a ApiResource> {
    let kind = kind.to_lowercase();
    let (name, group) = kind.split_once('.').unwrap_or((&kind, ""));
    let in_group = served.iter().filter(|it| {
        let versioned = (group.strip_prefix(&it.version)).and_then(|rest| rest.strip_prefix('.'));
        // kubectl takes the start of a group too, as in `roles.rbac`.
        let is_start = format!("{}.", it.group).starts_with(&format!("{group}."));
        it.subresource.is_empty() && (group.is_empty() || is_start || versioned == Some(&it.group))
    });
    let is_full = |it: &&ApiResource| it.resource == name || it.kind.eq_ignore_ascii_case(name);
    let is_short = |it: &&ApiResource| it.short_names.iter().any(|short| short == name);
    (in_group.clone().find(is_full)).or_else(|| in_group.clone().find(is_short))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_named_as_kubectl_names_it() {
        let served = [
            ["", "v1", "events", "Event", "ev"],
            ["apps", "v1", "deployments", "Deployment", "deploy"],
            ["events.k8s.io", "v1", "events", "Event", "ev"],
            ["x.io", "v2", "deploys", "Deploys", "events"],
            ["x.io", "v1", "deploys", "Deploys", "events"],
        ];
        let served = served.map(|[group, version, resource, kind, short]| ApiResource {
            group: group.into(),
            version: version.into(),
            resource: resource.into(),
            subresource: String::new(),
            kind: kind.into(),
            namespaced: true,
            verbs: Vec::new(),
            short_names: vec![short.into()],
        });
        for (kind, expected) in [
            ("deploy", "/apis/apps/v1/deployments"),
            ("Deployment", "/apis/apps/v1/deployments"),
            ("deployments.v1.apps", "/apis/apps/v1/deployments"),
            ("events", "/api/v1/events"),
            ("ev.events", "/apis/events.k8s.io/v1/events"),
            ("deploys.x.io", "/apis/x.io/v2/deploys"),
            ("deploys.v1.x.io", "/apis/x.io/v1/deploys"),
            ("deploy.batch", ""),
            ("", ""),
        ] {
            let found = resolve(&served, kind).map(|it| it.collection().path());
            assert_eq!(found.unwrap_or_default(), expected, "{kind}");
        }
    }
}
