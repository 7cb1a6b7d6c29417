//! The variables and lookups of CEL expressions, with a namespaced policy held to its namespace.

use std::cell::OnceCell;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use typed_arena::Arena;

use crate::engine::lookups::{LookupError, ServiceCall};
use crate::engine::run::Run;
use crate::expr::EvalError;
use crate::expr::cel::{Evaluator, Global, Host, HttpCall, ResourceCall};
use crate::policy::{Exception, Exemption, Program};

const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b':');

pub(super) struct World<'a> {
    pub(super) run: &'a Run<'a>,
    /// The only namespace that may be read.
    pub(super) namespace: Option<&'a str>,
    pub(super) params: &'a Value,
    exceptions: &'a [&'a Exception],
    allowed: OnceCell<Value>,
    /// Made on first use, since an empty arena already allocates.
    kept: OnceCell<Arena<Value>>,
}

impl<'a> World<'a> {
    pub(super) fn new(run: &'a Run<'a>, exceptions: &'a [&'a Exception]) -> Self {
        Self {
            exceptions,
            ..Self::confined_to(run.policy.key().namespace.as_deref(), run)
        }
    }

    pub(super) fn confined_to(namespace: Option<&'a str>, run: &'a Run<'a>) -> Self {
        Self {
            run,
            namespace,
            params: &Value::Null,
            exceptions: &[],
            allowed: OnceCell::new(),
            kept: OnceCell::new(),
        }
    }

    pub(super) fn evaluator<'e>(&'e self, program: &'e Program) -> Evaluator<'e> {
        Evaluator::new(&program.environment, self, &self.run.budget)
    }

    fn allowed(&self) -> Value {
        let all = |list: fn(&Exemption) -> &Vec<String>| -> Vec<&String> {
            let exemptions = self
                .exceptions
                .iter()
                .filter_map(|exception| exception.exemption.as_ref());
            exemptions.flat_map(list).collect()
        };
        json!({
            "allowedImages": all(|exemption| &exemption.images),
            "allowedValues": all(|exemption| &exemption.values),
        })
    }

    /// The namespace of `call`, once it is known to be one that may be read.
    fn namespace_of<'c>(&'c self, call: &ResourceCall<'c>) -> Result<&'c str, LookupError> {
        match (self.namespace, call.namespace) {
            (Some(own), Some(other)) if own != other => Err(outside(own)),
            (own, given) => Ok(own.or(given).unwrap_or_default()),
        }
    }

    pub(super) fn fetch(&self, call: &ResourceCall<'_>) -> Result<Value, LookupError> {
        let (run, namespace) = (self.run, self.namespace_of(call)?);
        let mut path = path(call, namespace)?;
        let lookups = run.facts.lookups;
        if let ("v1", "configmaps", Some(name)) = (call.api_version, call.resource, call.name) {
            return lookups
                .config_map(namespace, name)
                .map(Arc::unwrap_or_clone);
        }
        if call.body.is_some() && run.request.dry_run() {
            path += "?dryRun=All";
        } else if !call.labels.is_empty() {
            path += &label_query(&call.labels)?;
        }
        let mut answer = run.api_call(&path, call.body.as_ref())?;
        name_kinds(&mut answer, call.api_version);
        Ok(answer)
    }
}

impl Host for World<'_> {
    fn global(&self, name: Global) -> Result<&Value, EvalError> {
        let request = self.run.request;
        Ok(match name {
            Global::Object => request.object(),
            Global::OldObject => request.old_object(),
            Global::Request => request.as_value(),
            Global::NamespaceObject => self
                .run
                .facts
                .namespace(request)
                .map_err(EvalError::Other)?,
            Global::Params => self.params,
            Global::Exceptions => self.allowed.get_or_init(|| self.allowed()),
        })
    }

    fn keep(&self, value: Value) -> &Value {
        self.kept.get_or_init(Arena::new).alloc(value)
    }

    fn resource(&self, call: &ResourceCall<'_>) -> Result<Value, EvalError> {
        self.fetch(call).map_err(failed)
    }

    fn http(&self, call: HttpCall) -> Result<Value, EvalError> {
        if let Some(own) = self.namespace {
            return Err(failed(outside(own)));
        }
        let HttpCall {
            url,
            ca_bundle,
            headers,
            body,
        } = call;
        let call = ServiceCall {
            url,
            ca_bundle,
            headers,
            body,
        };
        let answer = self.run.facts.lookups.service_call(&call);
        self.run.received(answer).map_err(failed)
    }

    fn global_context(&self, name: &str, projection: &str) -> Result<Value, EvalError> {
        let found = self.run.facts.lookups.global_context(name, projection);
        self.run.received(found).map_err(failed)
    }

    fn authorize(&self, spec: &Value) -> Result<Value, EvalError> {
        let asked = spec
            .pointer("/resourceAttributes/namespace")
            .and_then(Value::as_str);
        if let Some(own) = self.namespace.filter(|own| asked != Some(own)) {
            return Err(failed(outside(own)));
        }
        let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec});
        let answer = self
            .run
            .facts
            .lookups
            .api_call(ACCESS_REVIEWS, Some(&review));
        Ok(answer
            .map_err(failed)?
            .get("status")
            .cloned()
            .unwrap_or_default())
    }
}

fn failed(error: LookupError) -> EvalError {
    EvalError::Other(error.to_string())
}

pub(super) fn outside(namespace: &str) -> LookupError {
    LookupError::Failed(format!(
        "a namespaced policy may look only in its own namespace, {namespace}"
    ))
}

/// Any part may come from the request, and must stay one segment of the path.
fn segment(text: &str, what: &str) -> Result<String, LookupError> {
    if matches!(text, "" | "." | "..") || text.contains(['/', '%']) {
        return Err(LookupError::Failed(format!(
            "the {what} is empty or not valid in an API path"
        )));
    }
    Ok(format!("/{}", utf8_percent_encode(text, ESCAPED)))
}

pub(in crate::engine) fn version_path(api_version: &str) -> Result<String, LookupError> {
    Ok(match api_version.split_once('/') {
        Some((group, version)) => format!(
            "/apis{}{}",
            segment(group, "group")?,
            segment(version, "version")?
        ),
        None => format!("/api{}", segment(api_version, "version")?),
    })
}

fn path(call: &ResourceCall<'_>, namespace: &str) -> Result<String, LookupError> {
    let mut path = version_path(call.api_version)?;
    if !namespace.is_empty() {
        path += &format!("/namespaces{}", segment(namespace, "namespace")?);
    }
    path += &segment(call.resource, "resource")?;
    path.extend(call.name.map(|name| segment(name, "name")).transpose()?);
    Ok(path)
}

/// A value must not be able to add terms to the selector.
fn label_query(labels: &[(String, String)]) -> Result<String, LookupError> {
    let is_plain = |text: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
    };
    if !labels
        .iter()
        .all(|(key, value)| is_plain(key) && is_plain(value))
    {
        return Err(LookupError::Failed(
            "a label to list by is not valid".to_owned(),
        ));
    }
    let terms: Vec<String> = labels
        .iter()
        .map(|(key, value)| format!("{key}%3D{value}"))
        .collect();
    Ok(format!("?labelSelector={}", terms.join("%2C")))
}

/// The server leaves the kind out of a list's built-in items, where Kyverno's client fills it in.
fn name_kinds(list: &mut Value, api_version: &str) {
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
