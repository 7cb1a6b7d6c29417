//! Kubernetes' `authorizer`, answered by SubjectAccessReviews.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::lookups::LOOKUP_STEPS;
use super::{Arguments, Function, Opaque, global, method};
use crate::expr::EvalError;
use crate::expr::cel::Global;
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{Val, ValResult, error};
use crate::k8s::attributes::{service_account_groups, service_account_username};
use crate::k8s::pointer::text;

const NARROW: &[T] = &[T::ResourceCheck, T::String];
const DECISION: &[T] = &[T::Decision];

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    global("@authorizer", &[], T::Authorizer, |_| Ok(AccessCheck::default().at(T::Authorizer))),
    global("@requestResource", &[], T::ResourceCheck, request_resource).costing(80),
    method("serviceAccount", &[T::Authorizer, T::String, T::String], T::Authorizer, service_account).costing(8),
    method("path", &[T::Authorizer, T::String], T::PathCheck, |a| required(a, "path", T::PathCheck)).costing(8),
    method("group", &[T::Authorizer, T::String], T::GroupCheck, |a| set(a, "group", T::GroupCheck)).costing(8),
    method("resource", &[T::GroupCheck, T::String], T::ResourceCheck, |a| required(a, "resource", T::ResourceCheck)).costing(8),
    method("subresource", NARROW, T::ResourceCheck, |a| set(a, "subresource", T::ResourceCheck)).costing(8),
    method("namespace", NARROW, T::ResourceCheck, |a| set(a, "namespace", T::ResourceCheck)).costing(8),
    method("name", NARROW, T::ResourceCheck, |a| set(a, "name", T::ResourceCheck)).costing(8),
    method("fieldSelector", NARROW, T::ResourceCheck, |a| set(a, "fieldSelector", T::ResourceCheck)).costing(8),
    method("labelSelector", NARROW, T::ResourceCheck, |a| set(a, "labelSelector", T::ResourceCheck)).costing(8),
    method("check", NARROW, T::Decision, |a| decide(a, "resourceAttributes")),
    method("check", &[T::PathCheck, T::String], T::Decision, |a| decide(a, "nonResourceAttributes")),
    method("allowed", DECISION, T::Bool, |a| Ok(Val::Bool(a.decision(0)?.get("allowed") == Some(&Value::Bool(true))))),
    method("reason", DECISION, T::String, |a| Ok(Val::text(text(a.decision(0)?, "/reason")))),
    method("errored", DECISION, T::Bool, |a| Ok(Val::Bool(!text(a.decision(0)?, "/evaluationError").is_empty()))),
    method("error", DECISION, T::String, |a| Ok(Val::text(text(a.decision(0)?, "/evaluationError")))),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::expr::cel) struct AccessCheck {
    /// The namespace and name of who is asked about, when that is not the caller.
    service_account: Option<(String, String)>,
    attributes: BTreeMap<&'static str, String>,
}

impl AccessCheck {
    fn at<'a>(self, stage: T) -> Val<'a> {
        Val::opaque(Opaque::AccessCheck(stage, self))
    }

    pub(super) fn byte_length(&self) -> usize {
        let account = self
            .service_account
            .iter()
            .flat_map(|(namespace, name)| [namespace, name]);
        account
            .chain(self.attributes.values())
            .map(|text| 32 + text.len())
            .sum()
    }
}

fn check_so_far(a: &Arguments<'_, '_>) -> Result<AccessCheck, EvalError> {
    match a.opaque(0)? {
        Opaque::AccessCheck(_, check) => Ok(check.clone()),
        _ => Err(a.value(0).is_not(T::Authorizer)),
    }
}

fn set<'a>(a: &Arguments<'_, 'a>, attribute: &'static str, stage: T) -> ValResult<'a> {
    let mut check = check_so_far(a)?;
    check.attributes.insert(attribute, a.text(1)?.to_owned());
    Ok(check.at(stage))
}

fn required<'a>(a: &Arguments<'_, 'a>, attribute: &'static str, stage: T) -> ValResult<'a> {
    if a.text(1)?.trim().is_empty() {
        return Err(error(format!("{attribute} must not be empty")));
    }
    set(a, attribute, stage)
}

fn service_account<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (namespace, name) = (a.text(1)?, a.text(2)?);
    if [namespace, name]
        .iter()
        .any(|part| part.is_empty() || part.contains(':'))
    {
        return Err(error("invalid service account namespace or name"));
    }
    let mut check = check_so_far(a)?;
    check.service_account = Some((namespace.to_owned(), name.to_owned()));
    Ok(check.at(T::Authorizer))
}

fn request_resource<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let request = a.host.global(Global::Request)?;
    let sources = [
        ("group", "/resource/group"),
        ("resource", "/resource/resource"),
        ("subresource", "/subResource"),
        ("namespace", "/namespace"),
        ("name", "/name"),
    ];
    let check = AccessCheck {
        service_account: None,
        attributes: sources
            .map(|(name, at)| (name, text(request, at).to_owned()))
            .into(),
    };
    Ok(check.at(T::ResourceCheck))
}

fn decide<'a>(a: &Arguments<'_, 'a>, field: &str) -> ValResult<'a> {
    let mut check = check_so_far(a)?;
    check.attributes.insert("verb", a.text(1)?.to_owned());
    let attributes = check.attributes.into_iter().map(|(name, text)| match name {
        "fieldSelector" | "labelSelector" => (name, json!({ "rawSelector": text })),
        _ => (name, Value::from(text)),
    });
    let user = match check.service_account {
        Some((namespace, name)) => &json!({
            "username": service_account_username(&namespace, &name),
            "groups": service_account_groups(&namespace),
        }),
        None => (a.host.global(Global::Request)?.get("userInfo")).unwrap_or(&Value::Null),
    };
    let copied = |name: &str| {
        let value = user.get(if name == "user" { "username" } else { name })?;
        Some((name.to_owned(), value.clone()))
    };
    let fields = ["user", "uid", "groups", "extra"];
    let mut spec: Map<_, _> = fields.into_iter().filter_map(copied).collect();
    spec.insert(field.to_owned(), attributes.collect());
    a.budget.spend(LOOKUP_STEPS)?;
    Ok(Val::opaque(Opaque::Decision(
        a.host.authorize(&Value::Object(spec))?,
    )))
}
