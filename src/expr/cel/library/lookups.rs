//! Kyverno's `resource`, `http` and `globalContext`, which ask the host.

use serde_json::Value;

use super::{Arguments, Function, Opaque, global, method};
use crate::expr::EvalError;
use crate::expr::cel::ResourceCall;
use crate::expr::cel::json::to_json;
use crate::expr::cel::types::Type::{self, Dyn, HttpClient, Map, String as Text};
use crate::expr::cel::value::{Val, ValResult};
use crate::k8s::allowed_calls::ServiceCall;

/// Waiting is not counted in steps, so a lookup costs enough to allow a rule about a hundred.
pub(super) const LOOKUP_STEPS: u64 = 40_000;

#[rustfmt::skip]
pub(super) const RESOURCE: &[Function] = &[
    global("resource.Get", &[Text, Text, Text, Text], Dyn, |a| get(a, Some(a.text(2)?), 3)),
    global("resource.List", &[Text, Text, Text], Dyn, |a| list(a, Some(a.text(2)?), 3)),
    global("resource.List", &[Text, Text, Text, Map], Dyn, |a| list(a, Some(a.text(2)?), 3)),
    global("resource.Post", &[Text, Text, Text, Map], Dyn, |a| post(a, Some(a.text(2)?), 3)),
    global("resource.Post", &[Text, Text, Map], Dyn, |a| post(a, None, 2)),
];

#[rustfmt::skip]
pub(super) const OWN_RESOURCE: &[Function] = &[
    global("resource.Get", &[Text, Text, Text], Dyn, |a| get(a, None, 2)),
    global("resource.List", &[Text, Text], Dyn, |a| list(a, None, 2)),
    global("resource.List", &[Text, Text, Map], Dyn, |a| list(a, None, 2)),
    global("resource.Post", &[Text, Text, Map], Dyn, |a| post(a, None, 2)),
];

#[rustfmt::skip]
pub(super) const HTTP: &[Function] = &[
    global("http.Get", &[Text], Dyn, |a| http(a, false)),
    global("http.Get", &[Text, Map], Dyn, |a| http(a, false)),
    global("http.Post", &[Text, Dyn], Dyn, |a| http(a, true)),
    global("http.Post", &[Text, Dyn, Map], Dyn, |a| http(a, true)),
    global("http.Client", &[Text], HttpClient, |a| Ok(Val::opaque(Opaque::HttpClient(a.text(0)?.to_owned())))),
    method("Get", &[HttpClient, Text], Dyn, |a| http(a, false)),
    method("Get", &[HttpClient, Text, Map], Dyn, |a| http(a, false)),
    method("Post", &[HttpClient, Text, Dyn], Dyn, |a| http(a, true)),
    method("Post", &[HttpClient, Text, Dyn, Map], Dyn, |a| http(a, true)),
];

#[rustfmt::skip]
pub(super) const GLOBAL_CONTEXT: &[Function] = &[
    global("globalContext.Get", &[Text], Dyn, |a| entry(a, "")),
    global("globalContext.Get", &[Text, Text], Dyn, |a| entry(a, a.text(1)?)),
];

/// The data is borrowed, so its size costs nothing.
fn entry<'a>(a: &Arguments<'_, 'a>, projection: &str) -> ValResult<'a> {
    a.budget.spend(LOOKUP_STEPS)?;
    Ok(Val::from(a.host.global_context(a.text(0)?, projection)?))
}

fn ask<'a>(
    a: &Arguments<'_, 'a>,
    lookup: impl FnOnce() -> Result<Value, EvalError>,
) -> ValResult<'a> {
    a.budget.spend(LOOKUP_STEPS)?;
    a.adopt(lookup()?)
}

/// The labels or headers at `position`, if the call has them.
fn pairs(a: &Arguments<'_, '_>, position: usize) -> Result<Vec<(String, String)>, EvalError> {
    let Some(Val::Map(entries)) = a.values.get(position) else {
        return Ok(Vec::new());
    };
    let pair = |(key, value): (Val<'_>, Val<'_>)| {
        a.budget
            .spend_bytes(128 + key.byte_length() + value.byte_length())?;
        Ok((key.as_str()?.to_owned(), value.as_str()?.to_owned()))
    };
    entries.iter().map(pair).collect()
}

fn collection<'c>(
    a: &Arguments<'c, '_>,
    namespace: Option<&'c str>,
) -> Result<ResourceCall<'c>, EvalError> {
    Ok(ResourceCall {
        api_version: a.text(0)?,
        resource: a.text(1)?,
        namespace,
        ..ResourceCall::default()
    })
}

fn get<'c, 'a>(a: &Arguments<'c, 'a>, namespace: Option<&'c str>, last: usize) -> ValResult<'a> {
    let mut call = collection(a, namespace)?;
    call.name = Some(a.text(last)?);
    ask(a, || a.host.resource(&call))
}

fn list<'c, 'a>(a: &Arguments<'c, 'a>, namespace: Option<&'c str>, last: usize) -> ValResult<'a> {
    let mut call = collection(a, namespace)?;
    call.labels = pairs(a, last)?;
    ask(a, || a.host.resource(&call))
}

fn post<'c, 'a>(a: &Arguments<'c, 'a>, namespace: Option<&'c str>, last: usize) -> ValResult<'a> {
    let mut call = collection(a, namespace)?;
    call.body = Some(to_json(a.value(last), a.budget)?);
    ask(a, || a.host.resource(&call))
}

/// The arguments are an optional client, the URL, a body if `posts`, and optional headers.
fn http<'a>(a: &Arguments<'_, 'a>, posts: bool) -> ValResult<'a> {
    let url = usize::from(a.value(0).kind() == Type::HttpClient);
    let call = ServiceCall {
        url: a.text(url)?.to_owned(),
        ca_bundle: match a.opaque(0) {
            Ok(Opaque::HttpClient(bundle)) if !bundle.is_empty() => Some(bundle.clone()),
            _ => None,
        },
        body: posts
            .then(|| to_json(a.value(url + 1), a.budget))
            .transpose()?,
        headers: pairs(a, url + 1 + usize::from(posts))?,
    };
    ask(a, || a.host.http(call))
}
