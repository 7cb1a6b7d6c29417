//! What the engine asks of the world outside the request.

mod confined;
mod images;
mod none;
mod paths;
mod resources;
mod stored;

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;

use serde_json::Value;

pub(super) use self::confined::Confined;
pub(crate) use self::images::{ImageLookups, RegistryDefaults};
pub(crate) use self::none::NoLookups;
use self::paths::version_path;
pub(super) use self::stored::{MAX_LISTED, StoredKind};
use super::explain::Explainer;
use super::request::Request;
use crate::expr::EvalError;
pub(crate) use crate::k8s::allowed_calls::ServiceCall;
use crate::k8s::attributes::{Target, UserInfo};
use crate::k8s::kinds::{group_of, group_version};
use crate::k8s::pointer::{items, text};
use crate::policy::{Key, Policy};

/// Answers synchronously. An implementation bounds the time and size of each answer.
pub(crate) trait Lookups {
    /// An absent namespace is an error.
    fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError>;

    fn config_map(&self, namespace: &str, name: &str) -> Result<Arc<Value>, LookupError>;

    /// A POST if there is a body. A namespaced policy has been held to its namespace already.
    fn api_call(&self, path: &str, body: Option<&Value>) -> Result<Value, LookupError>;

    /// Refuses a GET by a namespaced policy that needs a right which was granted for other uses.
    /// Background rules do not ask: their reads are checked against their author's rights.
    fn check_tenant_read(&self, _path: &str) -> Result<(), LookupError> {
        Ok(())
    }

    fn service_call(&self, call: &ServiceCall) -> Result<Value, LookupError>;

    fn images(&self) -> Result<&dyn ImageLookups, LookupError> {
        Err(LookupError::Failed(
            "no registry can be asked here".to_owned(),
        ))
    }

    /// Asked only when a rule needs the answer.
    fn roles(&self, user: &UserInfo, namespace: &str) -> Result<Roles, LookupError>;

    /// How a kind is served, for a rule that names its `params` by kind.
    fn served(&self, api_version: &str, kind: &str) -> Result<ServedKind, LookupError> {
        let listed = self.api_call(&version_path(api_version)?, None)?;
        let entries = listed.get("resources").and_then(Value::as_array);
        let served = |entry: &Value| {
            let resource = entry
                .get("name")?
                .as_str()
                .filter(|name| !name.contains('/'))?;
            (*entry.get("kind")? == kind).then_some(ServedKind {
                resource: resource.to_owned(),
                is_namespaced: entry.get("namespaced")?.as_bool()?,
            })
        };
        (entries.into_iter().flatten().find_map(served))
            .ok_or_else(|| LookupError::NotFound(format!("{api_version} has no kind {kind}")))
    }

    /// Whether [`Lookups::served`] knows that a kind is namespaced, rather than assumes it.
    fn knows_scope(&self, _kind: &str) -> bool {
        true
    }

    /// The API versions that may serve a kind, the preferred ones first. An empty kind is any.
    fn api_versions(&self, kind: &str) -> Result<Vec<String>, LookupError> {
        let built_in = group_of(kind);
        if built_in == Some("") {
            return Ok(vec!["v1".to_owned()]);
        }
        let listed = self.api_call("/apis", None)?;
        let groups = items(&listed, "/groups");
        let preferred = groups.iter().filter_map(|it| it.get("preferredVersion"));
        let mut found = Vec::new();
        for version in preferred.chain(groups.iter().flat_map(|it| items(it, "/versions"))) {
            let name = text(version, "/groupVersion").to_owned();
            if built_in.is_none_or(|it| it == group_version(&name).0) && !found.contains(&name) {
                found.push(name);
            }
        }
        Ok(found)
    }

    /// Each resource of an API version that can be listed and updated, with its kind.
    fn resources(&self, api_version: &str) -> Result<Vec<(String, String)>, LookupError> {
        let listed = self.api_call(&version_path(api_version)?, None)?;
        let is_stored = |entry: &&Value| {
            (["list", "update"].iter())
                .all(|verb| items(entry, "/verbs").iter().any(|it| it == verb))
        };
        let named = |entry| {
            (
                text(entry, "/name").to_owned(),
                text(entry, "/kind").to_owned(),
            )
        };
        Ok(items(&listed, "/resources")
            .iter()
            .filter(is_stored)
            .map(named)
            .collect())
    }

    /// Whether the operator keeps an object from every policy. Asked of a MutatingPolicy's targets.
    fn is_excluded(&self, _target: &Target, _name: &str) -> bool {
        false
    }

    /// The CustomResourceDefinition of a resource, whose schema says how its lists merge.
    fn definition(&self, group: &str, resource: &str) -> Result<Value, LookupError> {
        let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
        self.api_call(&format!("{definitions}/{resource}.{group}"), None)
    }

    /// The data of a GlobalContextEntry, or with a name that of one of its projections.
    /// `None` if there is no such entry.
    fn global_context(&self, _: &str, _: &str) -> Result<Option<GlobalValue>, LookupError> {
        Ok(None)
    }

    /// A map of variables given from outside, as a test's values file does. Each stands in for
    /// the context entries of its name, which are then not loaded, or is laid over the built-in.
    fn preset(&self, _policy: &Key, _rule: &str) -> Option<&Value> {
        None
    }

    /// The same for the `foreach` element at `index`. It outranks [`Lookups::preset`].
    fn element_preset(&self, _policy: &Key, _rule: &str, _index: usize) -> Option<&Value> {
        None
    }

    /// Whom to tell each step of each rule.
    fn explainer(&self) -> Option<&Explainer> {
        None
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LookupError {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Failed(String),
    /// A namespaced policy asked for something beyond its namespace, or its author's rights. No
    /// `default` hides this.
    #[error("{0}")]
    OutsideNamespace(String),
}

impl From<LookupError> for EvalError {
    fn from(error: LookupError) -> Self {
        Self::Other(error.to_string())
    }
}

#[derive(Clone)]
pub(crate) struct GlobalValue {
    pub(crate) data: Arc<Value>,
    /// A projection does not show what it was made from.
    pub(crate) holds_credential: bool,
}

pub(crate) struct ServedKind {
    pub(crate) resource: String,
    pub(crate) is_namespaced: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Roles {
    /// Each as `<namespace>:<name>`.
    pub(crate) roles: Vec<String>,
    pub(crate) cluster_roles: Vec<String>,
}

/// Lookups for one request, so that all its rules see one namespace and one set of roles.
pub(super) struct Facts<'a> {
    /// Private, so that what a policy names is looked up only through [`Confined`].
    lookups: &'a dyn Lookups,
    pub(super) explainer: Option<&'a Explainer>,
    namespace: OnceCell<Result<Arc<Value>, LookupError>>,
    roles: OnceCell<Result<Roles, LookupError>>,
    /// The images that have passed a signature check, each with its policy's namespace.
    signed: RefCell<Vec<(Option<String>, String)>>,
    has_unsigned: Cell<bool>,
}

impl<'a> Facts<'a> {
    pub(super) fn new(lookups: &'a dyn Lookups) -> Self {
        Self {
            explainer: lookups.explainer().inspect(|each| each.begin_round()),
            ..Self::unexplained(lookups)
        }
    }

    /// For going over rules again, of which an explanation is to hear nothing.
    pub(super) fn unexplained(lookups: &'a dyn Lookups) -> Self {
        Self {
            lookups,
            explainer: None,
            namespace: OnceCell::new(),
            roles: OnceCell::new(),
            signed: RefCell::default(),
            has_unsigned: Cell::new(false),
        }
    }

    /// For a target, which may be in another namespace than its trigger.
    pub(super) fn of_another_object(&self) -> Self {
        Self {
            namespace: OnceCell::new(),
            roles: OnceCell::new(),
            signed: RefCell::default(),
            has_unsigned: Cell::new(false),
            ..*self
        }
    }

    pub(super) fn note_signed(&self, policy: &Policy, images: impl Iterator<Item = String>) {
        let by = |image| (policy.key().namespace.clone(), image);
        self.signed.borrow_mut().extend(images.map(by));
    }

    /// A tenant's policy cannot vouch for an image to a cluster-wide one.
    pub(super) fn is_signed_for(&self, policy: &Policy, image: &str) -> bool {
        let counts = |(by, signed): &(Option<String>, String)| {
            signed == image && (by.is_none() || *by == policy.key().namespace)
        };
        let is_signed = self.signed.borrow().iter().any(counts);
        self.has_unsigned.update(|it| it || !is_signed);
        is_signed
    }

    /// Whether [`Facts::is_signed_for`] has said no since the last call.
    pub(super) fn take_unsigned(&self) -> bool {
        self.has_unsigned.take()
    }

    pub(super) fn is_excluded(&self, request: &Request) -> bool {
        self.lookups.is_excluded(request.target(), request.name())
    }

    pub(super) fn preset(&self, policy: &Key, rule: &str) -> Option<&'a Value> {
        self.lookups.preset(policy, rule)
    }

    pub(super) fn element_preset(
        &self,
        policy: &Key,
        rule: &str,
        index: usize,
    ) -> Option<&'a Value> {
        self.lookups.element_preset(policy, rule, index)
    }

    pub(super) fn definition(&self, target: &Target) -> Result<Value, LookupError> {
        self.lookups.definition(&target.group, &target.resource)
    }

    /// The object's Namespace. Null for an object that is in none.
    pub(super) fn namespace(&self, request: &Request) -> Result<&Value, String> {
        let name = request.target().object_namespace();
        if name.is_empty() {
            return Ok(&Value::Null);
        }
        let found = self.namespace.get_or_init(|| self.lookups.namespace(name));
        found
            .as_deref()
            .map_err(|error| format!("cannot read namespace {name}: {error}"))
    }

    pub(super) fn roles(&self, request: &Request) -> Result<&Roles, String> {
        let found = self.roles.get_or_init(|| match request.user() {
            Some(user) => self.lookups.roles(user, &request.target().namespace),
            None => Ok(Roles::default()),
        });
        found
            .as_ref()
            .map_err(|error| format!("cannot read the user's roles: {error}"))
    }
}
