//! The lookups that a policy names, with a namespaced policy held to its namespace.
//!
//! The check comes before the question is passed on, so it holds whoever answers: the cluster, a
//! request's remembered answers, or the files of an offline command.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::paths::{is_within, label_query, resource_path};
use super::{ImageLookups, LookupError, Lookups, ServedKind, ServiceCall};
use crate::engine::run::Run;
use crate::expr::cel::ResourceCall;
use crate::k8s::collection::SECRETS;
use crate::k8s::credential;
use crate::k8s::names::{is_dns_label, is_dns_subdomain};
use crate::k8s::support::one_line;
use crate::policy::Phase;

const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";

#[derive(Clone, Copy)]
pub(in crate::engine) struct Confined<'a> {
    run: &'a Run<'a>,
    pub(super) source: &'a dyn Lookups,
    namespace: Option<&'a str>,
}

impl<'a> Confined<'a> {
    /// Held to the namespace of the rule's policy, if it has one.
    pub(in crate::engine) fn new(run: &'a Run<'a>) -> Self {
        Self::to(run.policy.key().namespace.as_deref(), run)
    }

    pub(in crate::engine) fn to(namespace: Option<&'a str>, run: &'a Run<'a>) -> Self {
        Self {
            run,
            source: run.facts.lookups,
            namespace,
        }
    }

    /// The only namespace that may be read.
    pub(in crate::engine) fn namespace(self) -> Option<&'a str> {
        self.namespace
    }

    /// `None` stands for anything that is in no namespace.
    pub(in crate::engine) fn require_within(
        self,
        namespace: Option<&str>,
    ) -> Result<(), LookupError> {
        match self.namespace {
            Some(own) if namespace != Some(own) => Err(LookupError::OutsideNamespace(format!(
                "a namespaced policy may look only in its own namespace, {own}"
            ))),
            _ => Ok(()),
        }
    }

    pub(in crate::engine) fn config_map(
        self,
        namespace: &str,
        name: &str,
    ) -> Result<Arc<Value>, LookupError> {
        match self.namespace {
            Some(own) if own != namespace => {
                Err(outside(own, &format!("a ConfigMap in {namespace}")))
            }
            _ => self.source.config_map(namespace, name),
        }
    }

    /// The first of `keys` that a Secret has. No rule is shown it, and no error quotes it.
    pub(in crate::engine) fn secret(
        self,
        namespace: &str,
        name: &str,
        keys: &[&str],
    ) -> Result<Vec<u8>, LookupError> {
        self.require_within(Some(namespace))?;
        let shown = format!("Secret {}", one_line(&format!("{namespace}/{name}"), 320));
        let absent = |cause: &str| LookupError::NotFound(format!("{shown} {cause}"));
        // Such a name would address a list or another object.
        if !is_dns_label(namespace) || !is_dns_subdomain(name) {
            return Err(absent("is not a valid name"));
        }
        let path = SECRETS.within(namespace).item(name);
        let secret = self
            .source
            .api_call(&path, None)
            .map_err(|error| match error {
                LookupError::NotFound(_) => absent("does not exist"),
                LookupError::Failed(cause) => {
                    LookupError::Failed(format!("cannot read {shown}: {cause}"))
                }
                refused @ LookupError::OutsideNamespace(_) => refused,
            })?;
        let field = |map: &str, key: &str| secret.get(map)?.get(key)?.as_str();
        let value = |key: &&str| match field("stringData", key) {
            // Only a file has this.
            Some(text) => Some(text.into()),
            None => BASE64_STANDARD.decode(field("data", key)?).ok(),
        };
        let missing = || absent(&format!("has no {}", keys.join(" or ")));
        keys.iter().find_map(value).ok_or_else(missing)
    }

    pub(in crate::engine) fn images(self) -> Result<&'a dyn ImageLookups, LookupError> {
        self.source.images()
    }

    pub(in crate::engine) fn api_call(
        self,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, LookupError> {
        match self.namespace {
            Some(own) if !is_within(path, own) => Err(outside(own, path)),
            _ => self.send(path, body),
        }
    }

    /// CEL's `resource` functions, and a rule's `params`.
    pub(in crate::engine) fn resource(self, call: &ResourceCall<'_>) -> Result<Value, LookupError> {
        let namespace = call.namespace.or(self.namespace).unwrap_or_default();
        self.require_within(Some(namespace))?;
        let mut path = resource_path(call, namespace)?;
        // A source or a target must be fresh, and the controller must see that it was read.
        if let ("v1", "configmaps", Some(name)) = (call.api_version, call.resource, call.name)
            && !self.run.rule.body.has_triggers()
        {
            return self.config_map(namespace, name).map(Arc::unwrap_or_clone);
        }
        if call.body.is_some() && self.run.request.dry_run() {
            path += "?dryRun=All";
        } else if !call.labels.is_empty() {
            path += &label_query(&call.labels)?;
        }
        let mut answer = self.send(&path, call.body.as_ref())?;
        fill_in_kinds(&mut answer, call.api_version);
        Ok(answer)
    }

    /// CEL's `http` functions.
    pub(in crate::engine) fn http(self, call: &ServiceCall) -> Result<Value, LookupError> {
        self.require_within(None)?;
        self.service_call(call)
    }

    /// `apiCall.service`, which only `--allow-service-url` limits, even in a namespaced Policy.
    pub(in crate::engine) fn service_call(self, call: &ServiceCall) -> Result<Value, LookupError> {
        self.source
            .service_call(call)
            .inspect(|it| self.received(it))
    }

    /// The `status` of a SubjectAccessReview.
    pub(in crate::engine) fn access_review(self, spec: &Value) -> Result<Value, LookupError> {
        let namespace = spec.pointer("/resourceAttributes/namespace");
        self.require_within(namespace.and_then(Value::as_str))?;
        let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec});
        let answer = self.source.api_call(ACCESS_REVIEWS, Some(&review))?;
        Ok(answer.get("status").cloned().unwrap_or_default())
    }

    pub(in crate::engine) fn global_context(
        self,
        name: &str,
        projection: &str,
    ) -> Result<Option<Arc<Value>>, LookupError> {
        self.require_within(None)?;
        Ok(self.source.global_context(name, projection)?.map(|found| {
            (self.run.holds_credential).update(|it| it || found.holds_credential);
            found.data
        }))
    }

    /// Discovery is open to every policy.
    pub(in crate::engine) fn served(
        self,
        api_version: &str,
        kind: &str,
    ) -> Result<ServedKind, LookupError> {
        self.source.served(api_version, kind)
    }

    /// Even a refusal may quote a Secret, so the path alone marks the rule as holding one.
    fn send(self, path: &str, body: Option<&Value>) -> Result<Value, LookupError> {
        (self.run.holds_credential).update(|it| it || credential::at_path(path));
        let is_tenants = self.run.policy.key().namespace.is_some();
        if is_tenants && body.is_none() && self.run.rule.phase != Phase::Background {
            self.source.check_tenant_read(path)?;
        }
        self.source
            .api_call(path, body)
            .inspect(|it| self.received(it))
    }

    /// Notes whether an answer holds a credential, which the rule's messages must then not quote.
    fn received(self, answer: &Value) {
        (self.run.holds_credential).update(|it| it || credential::in_object(answer));
    }
}

fn outside(own: &str, wanted: &str) -> LookupError {
    LookupError::OutsideNamespace(format!(
        "a Policy may read only its own namespace, {own}, and not {wanted}"
    ))
}

/// The server leaves the kind out of a list's built-in items, where Kyverno's client fills it in.
pub(super) fn fill_in_kinds(list: &mut Value, api_version: &str) {
    let kind = list.get("kind").and_then(Value::as_str);
    let Some(kind) = kind
        .and_then(|kind| kind.strip_suffix("List"))
        .map(Value::from)
    else {
        return;
    };
    let items = list.get_mut("items").and_then(Value::as_array_mut);
    for item in items.into_iter().flatten().filter_map(Value::as_object_mut) {
        item.entry("apiVersion")
            .or_insert_with(|| api_version.into());
        item.entry("kind").or_insert_with(|| kind.clone());
    }
}
