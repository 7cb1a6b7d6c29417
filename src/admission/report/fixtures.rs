//! Real policies and decisions for this module's tests.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Decision, EnforcementPath, Outcome};
use crate::engine::{
    self, LookupError, Lookups, Request, RequestParts, Roles, RuleResult, ServiceCall,
};
use crate::k8s::attributes::{Gvk, Operation, Target, UserInfo};
use crate::k8s::pointer::text;
use crate::k8s::yaml;
pub(crate) use crate::policy::{self, Options, PolicySet};

/// A cluster in which every API path gives a Secret.
pub(crate) struct SecretLookups;

impl Lookups for SecretLookups {
    fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError> {
        Err(LookupError::NotFound(name.to_owned()))
    }

    fn config_map(&self, _: &str, name: &str) -> Result<Arc<Value>, LookupError> {
        Err(LookupError::NotFound(name.to_owned()))
    }

    fn api_call(&self, _: &str, _: Option<&Value>) -> Result<Value, LookupError> {
        Ok(json!({"data": {"key": "aHVudGVyMg=="}}))
    }

    fn service_call(&self, call: &ServiceCall) -> Result<Value, LookupError> {
        Err(LookupError::Failed(call.url.clone()))
    }

    fn roles(&self, _: &UserInfo, _: &str) -> Result<Roles, LookupError> {
        Ok(Roles::default())
    }
}

pub(crate) fn set_of(documents: &[Value]) -> PolicySet {
    PolicySet::new(documents.iter().map(|document| {
        let compiled = policy::compile(document, &Options::default());
        let problem = compiled.problems().first().map(ToString::to_string);
        assert_eq!(problem, None);
        compiled
    }))
}

/// The ClusterPolicy `p`.
pub(crate) fn policy(spec: &str) -> Value {
    let spec = yaml::parse(spec).unwrap();
    json!({"apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}, "spec": spec})
}

/// A core object in the namespace `ns`.
pub(crate) fn object(kind: &str, mut metadata: Value) -> Value {
    metadata["namespace"] = json!("ns");
    json!({"apiVersion": "v1", "kind": kind, "metadata": metadata})
}

/// A create, or with an old object an update.
pub(crate) fn request(object: Value, old_object: Value) -> Request {
    let kind = text(&object, "/kind").to_owned();
    let api_version = text(&object, "/apiVersion");
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let object_kind = Gvk {
        group: group.to_owned(),
        version: version.to_owned(),
        kind,
    };
    Request::new(RequestParts {
        uid: String::new(),
        target: Target {
            group: object_kind.group.clone(),
            version: object_kind.version.clone(),
            kind: object_kind.kind.clone(),
            resource: format!("{}s", object_kind.kind.to_lowercase()),
            subresource: String::new(),
            namespace: text(&object, "/metadata/namespace").to_owned(),
            operation: if old_object.is_null() {
                Operation::Create
            } else {
                Operation::Update
            },
        },
        name: text(&object, "/metadata/name").to_owned(),
        object_kind,
        user: Some(UserInfo::default()),
        object,
        old_object,
        options: Value::Null,
        dry_run: false,
    })
}

pub(crate) fn judge(set: &PolicySet, request: &mut Request) -> Vec<RuleResult> {
    let selection = set.select(request.target());
    let mut results = engine::mutate(&selection, request, &SecretLookups);
    results.extend(engine::validate(&selection, request, &SecretLookups));
    results
}

pub(crate) fn decision<'a>(
    path: EnforcementPath,
    request: &'a Request,
    results: &'a [RuleResult],
) -> Decision<'a> {
    let is_denied = results.iter().any(|result| result.blocks);
    Decision {
        path,
        request,
        results,
        outcome: if is_denied {
            Outcome::Denied
        } else {
            Outcome::Allowed
        },
        elapsed: Duration::ZERO,
    }
}
