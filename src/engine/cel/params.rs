//! Finds the objects that a `validate.cel` rule takes as `params`.

use serde_json::Value;

use super::host::RuleHost;
use crate::engine::lookups::LookupError;
use crate::expr::cel::ResourceCall;
use crate::policy::Params;

/// Empty only where that is allowed.
pub(super) fn find(host: &RuleHost, params: &Params) -> Result<Vec<Value>, LookupError> {
    let found = match fetch(host, params) {
        Err(LookupError::NotFound(_)) => Vec::new(),
        found => found?,
    };
    if found.is_empty() && params.are_required {
        return Err(LookupError::NotFound(format!(
            "no params found: no {} fits `paramRef`",
            params.kind
        )));
    }
    Ok(found)
}

fn fetch(host: &RuleHost, params: &Params) -> Result<Vec<Value>, LookupError> {
    let lookups = host.lookups;
    // A kind that is not served is a broken rule, not a missing object.
    let served = (lookups.served(&params.api_version, &params.kind))
        .map_err(|error| LookupError::Failed(error.to_string()))?;
    let of_request = host.run.request.target().object_namespace();
    let refuse = |cause: &str| Err(LookupError::Failed(format!("{} {cause}", params.kind)));
    if !served.is_namespaced {
        lookups.require_within(None)?;
    }
    let namespace = match (served.is_namespaced, params.namespace.as_deref()) {
        (false, Some(_)) => return refuse("is cluster-wide; remove `paramRef.namespace`"),
        (false, None) => "",
        (true, None) if of_request.is_empty() => {
            return refuse("is namespaced and the request is not; set `paramRef.namespace`");
        }
        (true, given) => given.unwrap_or(of_request),
    };
    let mut answer = lookups.resource(&ResourceCall {
        api_version: &params.api_version,
        resource: &served.resource,
        namespace: Some(namespace),
        name: params.name.as_deref(),
        ..ResourceCall::default()
    })?;
    Ok(match (&params.selector, answer.get_mut("items")) {
        (None, _) => vec![answer],
        (Some(selector), Some(Value::Array(items))) => items
            .drain(..)
            .filter(|item| selector.matches(item))
            .collect(),
        (Some(_), _) => Vec::new(),
    })
}
