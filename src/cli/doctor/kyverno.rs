//! Finds Kyverno, under whatever name and in whatever namespace it runs.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::k8s::admission::{MUTATING, VALIDATING};
use crate::k8s::collection::DEPLOYMENTS;
use crate::k8s::pointer::{items, text};

const CONTAINERS: &str = "/spec/template/spec/containers";
const NAME: &str = "kyverno";
pub(super) const REMOVE_WEBHOOKS: &str = "kubectl delete validatingwebhookconfigurations,\
    mutatingwebhookconfigurations --selector webhook.kyverno.io/managed-by=kyverno";

/// Kyverno's webhook configurations.
#[derive(Default, Serialize)]
pub(super) struct Webhooks {
    pub(super) validating: Vec<String>,
    pub(super) mutating: Vec<String>,
    /// The namespaces of the Services that they call.
    #[serde(skip)]
    namespaces: BTreeSet<String>,
}

impl Webhooks {
    pub(super) async fn find(api: &Api) -> Result<Self, ApiError> {
        let mut found = Self::default();
        for (collection, names) in [
            (VALIDATING, &mut found.validating),
            (MUTATING, &mut found.mutating),
        ] {
            for configuration in api.list(collection.path(), |it| it).await? {
                let name = text(&configuration, "/metadata/name");
                let hooks = items(&configuration, "/webhooks");
                let is_kyverno = label(&configuration, "webhook.kyverno.io/managed-by") == NAME
                    || name.starts_with("kyverno-") && name.ends_with("-webhook-cfg");
                if is_kyverno && !hooks.is_empty() {
                    names.push(name.to_owned());
                    let namespaces = hooks
                        .iter()
                        .map(|hook| text(hook, "/clientConfig/service/namespace").to_owned());
                    (found.namespaces).extend(namespaces.filter(|name| !name.is_empty()));
                }
            }
        }
        Ok(found)
    }

    pub(super) fn names(&self) -> Vec<&str> {
        let all = self.validating.iter().chain(&self.mutating);
        all.map(String::as_str).collect()
    }
}

/// One of Kyverno's controllers.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Deployment {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) replicas: u64,
    pub(super) ready_replicas: u64,
    /// Whether it is the one that answers admission reviews.
    pub(super) admits: bool,
    #[serde(skip)]
    arguments: Vec<String>,
    #[serde(skip)]
    config_map: Option<String>,
}

impl Deployment {
    pub(super) async fn find(api: &Api) -> Result<Vec<Self>, ApiError> {
        let (mut pages, mut found) = (api.pages(DEPLOYMENTS.path()), Vec::new());
        while let Some(page) = pages.next().await? {
            found.extend(page.iter().filter_map(Self::read));
        }
        Ok(found)
    }

    fn read(object: &Value) -> Option<Self> {
        let containers = items(object, CONTAINERS);
        let variable = |name| {
            let mut all = containers.iter().flat_map(|each| items(each, "/env"));
            all.find(|each| text(each, "/name") == name)
        };
        let has_image = containers.iter().any(|container| {
            let file = text(container, "/image").rsplit('/').next();
            file.and_then(|file| file.split([':', '@']).next()) == Some(NAME)
        });
        // Helm prefixes the chart's name with the release's.
        let is_labelled = label(object, "app.kubernetes.io/part-of").ends_with(NAME)
            || label(object, "app.kubernetes.io/name") == NAME;
        if !(has_image || is_labelled || variable("KYVERNO_NAMESPACE").is_some()) {
            return None;
        }
        let count = |pointer| object.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
        let name = text(object, "/metadata/name");
        let roles = [label(object, "app.kubernetes.io/component"), name];
        let is_auxiliary = ["background", "cleanup", "reports"].iter().any(|part| {
            let controller = format!("{part}-controller");
            roles.iter().any(|role| role.ends_with(&controller))
        });
        let arguments = containers.iter().flat_map(|each| items(each, "/args"));
        Some(Self {
            namespace: text(object, "/metadata/namespace").to_owned(),
            name: name.to_owned(),
            replicas: count("/spec/replicas"),
            ready_replicas: count("/status/readyReplicas"),
            admits: !is_auxiliary,
            arguments: (arguments.filter_map(Value::as_str).map(str::to_owned)).collect(),
            config_map: variable("INIT_CONFIG")
                .and_then(|each| each.get("value")?.as_str().map(str::to_owned)),
        })
    }

    pub(super) fn is_admitting(&self) -> bool {
        self.admits && self.replicas > 0
    }
}

/// The last value of a flag in any of the Deployments. A flag without a value is `true`.
pub(super) fn argument<'d>(deployments: &'d [Deployment], name: &str) -> Option<&'d str> {
    let all = deployments.iter().flat_map(|each| &each.arguments);
    let rests = all.filter_map(|argument| argument.trim_start_matches('-').strip_prefix(name));
    rests.rev().find_map(|rest| match rest {
        "" => Some("true"),
        rest => rest.strip_prefix('='),
    })
}

/// Kyverno's ConfigMap, from the first of the likely places that has one.
pub(super) async fn configuration(
    api: &Api,
    webhooks: &Webhooks,
    deployments: &[Deployment],
) -> Result<Option<Value>, ApiError> {
    let named = deployments.iter().map(|each| {
        let name = each.config_map.as_deref().unwrap_or(NAME);
        (each.namespace.as_str(), name)
    });
    let guessed = webhooks.namespaces.iter().map(String::as_str).chain([NAME]);
    for (namespace, name) in named.chain(guessed.map(|namespace| (namespace, NAME))) {
        let found = api.find(&CONFIG_MAPS.within(namespace).item(name)).await?;
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

fn label<'v>(object: &'v Value, key: &str) -> &'v str {
    let labels = object.pointer("/metadata/labels");
    (labels.and_then(|labels| labels.get(key)?.as_str())).unwrap_or_default()
}
