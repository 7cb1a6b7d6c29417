//! Runs one rule on one trigger, and notes what it read.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use serde_json::Value;

use super::content::without_bookkeeping;
use super::ownership::{POLICY_LABEL, Signer};
use super::rules::{Resource, TriggeredRule};
use crate::admission::rights::Rights;
use crate::admission::rights::reads::AuthorCheck;
use crate::cluster::Cluster;
use crate::cluster::catalog::Catalog;
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::engine::{
    self, Exclusions, GlobalValue, ImageLookups, LookupError, Lookups, Request, RequestParts,
    Roles, RuleResult, ServedKind, ServiceCall, Status,
};
use crate::k8s::attributes::{Operation, Target, UserInfo};
use crate::k8s::collection::api_version;
use crate::k8s::pointer::text;
use crate::policy::PolicySet;

pub(super) struct Evaluation {
    /// None if the rule does not match.
    pub(super) results: Vec<RuleResult>,
    /// The API paths that it read.
    pub(super) paths: Vec<String>,
    /// Whether anything but the trigger and its Namespace bore on the results.
    pub(super) looked_up: bool,
    /// Of the rule, the trigger and every answer.
    pub(super) input: u64,
}

impl Evaluation {
    /// For a trigger that no policy may see. That is no sign that a match has ended.
    pub(super) fn hidden() -> Self {
        Self {
            results: Vec::new(),
            paths: Vec::new(),
            looked_up: true,
            input: 0,
        }
    }

    pub(super) fn passes(&self) -> bool {
        self.results.iter().any(|it| it.status == Status::Pass)
    }

    /// The rule does not match, or its preconditions are false. An exception or an error is not that.
    pub(super) fn is_unmet(&self) -> bool {
        (self.results.iter()).all(|it| it.status == Status::Skip && it.exceptions.is_empty())
    }
}

/// A write of a trigger, as a watch shows it. In a deletion, `object` is what was deleted.
pub(super) fn request(
    resource: &Resource,
    operation: Operation,
    object: &Value,
    old: &Value,
) -> Request {
    let (namespace, name) = (
        text(object, "/metadata/namespace"),
        text(object, "/metadata/name"),
    );
    let target = resource.target(namespace, operation).at(namespace, name);
    let (new, old) = match operation {
        Operation::Delete => (&Value::Null, object),
        _ => (object, old),
    };
    Request::new(RequestParts {
        uid: text(object, "/metadata/uid").to_owned(),
        name: name.to_owned(),
        old_object: old.clone(),
        ..RequestParts::of(target, new.clone())
    })
}

/// What every evaluation of one moment shares.
#[derive(Clone, Copy)]
pub(super) struct Evaluator<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) catalog: &'a Catalog,
    pub(super) set: &'a PolicySet,
    pub(super) exclusions: &'a Exclusions,
    pub(super) rights: Option<&'a Rights>,
    pub(super) signer: &'a Signer,
}

impl Evaluator<'_> {
    pub(super) fn evaluate(self, rule: &TriggeredRule, request: &Request) -> Evaluation {
        let selection = self.set.select_background(request.target());
        let selection = selection.only(|it| std::ptr::eq(it.rule, rule.rule()));
        let lookups = Noted {
            scope: LookupScope::new(&self.cluster.lookups, Authorization::Confirmed),
            author: AuthorCheck {
                rights: self.rights,
                policy: rule.policy.key(),
                rule: &rule.rule().name,
            },
            evaluator: self,
            policy: &rule.policy.key().name,
            paths: RefCell::default(),
            answers: Cell::new(0),
            namespace: Cell::new(None),
        };
        let results = match selection.is_empty() {
            true => Vec::new(),
            false => {
                tokio::task::block_in_place(|| engine::background(&selection, request, &lookups))
            }
        };
        let (paths, answers) = (lookups.paths.take(), lookups.answers.get());
        let input = || {
            let namespace = lookups.namespace.take().map(|it| without_bookkeeping(&it));
            (
                &rule.rule().background.digest,
                without_bookkeeping(request.object()),
                namespace,
                answers,
            )
        };
        Evaluation {
            input: if results.is_empty() {
                0
            } else {
                self.signer.digest(&input())
            },
            looked_up: answers != 0,
            results,
            paths,
        }
    }
}

struct Noted<'a> {
    scope: LookupScope<'a>,
    author: AuthorCheck<'a>,
    evaluator: Evaluator<'a>,
    policy: &'a str,
    paths: RefCell<Vec<String>>,
    /// A digest, which is never 0 once something has been asked.
    answers: Cell<u64>,
    namespace: Cell<Option<Arc<Value>>>,
}

impl Noted<'_> {
    fn note<T: std::borrow::Borrow<Value>>(&self, answer: &Result<T, LookupError>) {
        let answer = answer.as_ref().map_or(&Value::Null, T::borrow);
        // A list's own resourceVersion changes with every write in the cluster.
        let listed = answer.get("items").and_then(Value::as_array);
        let objects = listed
            .map_or(std::slice::from_ref(answer), Vec::as_slice)
            .iter();
        // Or each write of a downstream would be a reason for the next.
        let is_input = |it: &&Value| {
            let maker = it
                .pointer("/metadata/labels")
                .and_then(|it| it.get(POLICY_LABEL));
            !it.is_null() && maker.is_none_or(|it| *it != self.policy)
        };
        let content = (self.answers.get(), Vec::from_iter(objects.filter(is_input)));
        self.answers.set(self.evaluator.signer.digest(&content) | 1);
    }
}

impl Lookups for Noted<'_> {
    fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError> {
        let answer = self.scope.namespace(name)?;
        self.namespace.set(Some(Arc::clone(&answer)));
        Ok(answer)
    }

    fn config_map(&self, namespace: &str, name: &str) -> Result<Arc<Value>, LookupError> {
        let path = CONFIG_MAPS.within(namespace).item(name);
        let allowed = self.author.api_call(&path, None);
        let answer = allowed.and_then(|()| self.scope.config_map(namespace, name));
        self.paths.borrow_mut().push(path);
        self.note(&answer);
        answer
    }

    fn api_call(&self, path: &str, body: Option<&Value>) -> Result<Value, LookupError> {
        let allowed = self.author.api_call(path, body);
        let answer = allowed.and_then(|()| self.scope.api_call(path, body));
        self.paths
            .borrow_mut()
            .extend(body.is_none().then(|| path.to_owned()));
        self.note(&answer);
        answer
    }

    fn service_call(&self, call: &ServiceCall) -> Result<Value, LookupError> {
        let answer = (self.author.service_call()).and_then(|()| self.scope.service_call(call));
        self.note(&answer);
        answer
    }

    fn images(&self) -> Result<&dyn ImageLookups, LookupError> {
        self.scope.images()
    }

    fn roles(&self, user: &UserInfo, namespace: &str) -> Result<Roles, LookupError> {
        self.scope.roles(user, namespace)
    }

    /// Without this, each evaluation would fetch discovery.
    fn served(&self, wanted: &str, kind: &str) -> Result<ServedKind, LookupError> {
        let known = self.evaluator.catalog.served.iter().find(|it| {
            it.kind == kind
                && it.subresource.is_empty()
                && api_version(&it.group, &it.version) == wanted
        });
        match known {
            Some(it) => Ok(ServedKind {
                resource: it.resource.clone(),
                is_namespaced: it.namespaced,
            }),
            None => self.scope.served(wanted, kind),
        }
    }

    fn global_context(
        &self,
        name: &str,
        projection: &str,
    ) -> Result<Option<GlobalValue>, LookupError> {
        let answer = self.scope.global_context(name, projection);
        self.note(
            &answer
                .clone()
                .map(|it| it.map(|it| it.data).unwrap_or_default()),
        );
        answer
    }

    fn is_excluded(&self, target: &Target, name: &str) -> bool {
        self.evaluator.exclusions.covers(target, Some(name))
    }

    fn resources(&self, wanted: &str) -> Result<Vec<(String, String)>, LookupError> {
        let served = self.evaluator.catalog.served.iter().filter(|it| {
            let has = |verb: &str| it.verbs.iter().any(|own| own == verb);
            has("list") && has("update") && api_version(&it.group, &it.version) == wanted
        });
        Ok(served
            .map(|it| (it.resource.clone(), it.kind.clone()))
            .collect())
    }

    fn api_versions(&self, kind: &str) -> Result<Vec<String>, LookupError> {
        let served = self.evaluator.catalog.served.iter();
        let of_kind =
            served.filter(|it| (kind.is_empty() || it.kind == kind) && it.subresource.is_empty());
        Ok(of_kind
            .map(|it| api_version(&it.group, &it.version))
            .collect())
    }
}
