//! URLs, split as Kubernetes splits them. The `url` crate would normalise hosts, ports and paths,
//! and a policy must see the same parts here as on the API server.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::{Arguments, Function, Opaque, global, method};
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{MapKey, Val, ValResult, error};

const URL: &[T] = &[T::Url];
#[rustfmt::skip]
const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'$').remove(b'&').remove(b'+')
    .remove(b',').remove(b'/').remove(b':').remove(b';').remove(b'=').remove(b'@');

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    global("url", &[T::String], T::Url, parse).costing(24),
    global("isURL", &[T::String], T::Bool, |a| Ok(Val::Bool(is_url(a.text(0)?)))).costing(24),
    method("getScheme", URL, T::String, |a| Ok(Val::text(a.url(0)?.scheme.as_str()))),
    method("getHost", URL, T::String, |a| Ok(Val::text(a.url(0)?.host.as_str()))),
    method("getHostname", URL, T::String, |a| Ok(Val::text(split_port(&a.url(0)?.host).0.trim_matches(['[', ']'])))),
    method("getPort", URL, T::String, |a| Ok(Val::text(split_port(&a.url(0)?.host).1))),
    method("getEscapedPath", URL, T::String, |a| Ok(Val::text(a.url(0)?.escaped_path()))).costing(24),
    method("getQuery", URL, T::Map, query).costing(24),
];

#[derive(Debug, PartialEq)]
pub(in crate::expr::cel) struct Url {
    text: String,
    scheme: String,
    /// With its port.
    host: String,
    path: String,
    query: String,
}

impl Url {
    /// An absolute URL or an absolute path, with no fragment.
    fn split(text: &str) -> Option<Self> {
        let (rest, query) = text.split_once('?').unwrap_or((text, ""));
        let is_scheme = |scheme: &str| {
            scheme.starts_with(|c: char| c.is_ascii_alphabetic()) && made_of(scheme, "+-.")
        };
        let (scheme, rest) =
            (rest.split_once(':').filter(|(scheme, _)| is_scheme(scheme))).unwrap_or(("", rest));
        let (authority, path) = match rest.strip_prefix("//") {
            Some(rest) if !scheme.is_empty() || !rest.starts_with('/') => {
                rest.split_at(rest.find('/').unwrap_or(rest.len()))
            }
            _ if rest.starts_with('/') || text == "*" => ("", rest),
            _ if scheme.is_empty() => return None,
            _ => ("", ""),
        };
        let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (name, port) = split_port(host);
        let valid = !text.contains(|c: char| c.is_ascii_control())
            && made_of(user, "-._:~!$&'()*+,;=%@")
            && host
                .split(|c: char| !c.is_ascii())
                .all(|run| made_of(run, "-._~!$&'()*+,;=:[]<>\""))
            && name.starts_with('[') == name.ends_with(']')
            && port.bytes().all(|byte| byte.is_ascii_digit())
            && well_escaped(user)
            && well_escaped(path);
        valid.then(|| Self {
            text: text.to_owned(),
            scheme: scheme.to_ascii_lowercase(),
            host: host.to_owned(),
            path: path.to_owned(),
            query: query.to_owned(),
        })
    }

    pub(super) fn byte_length(&self) -> usize {
        self.text.len()
    }

    /// As written if that is a valid escaping, else escaped afresh.
    fn escaped_path(&self) -> String {
        if made_of(&self.path, "-_.~$&+,/:;=@!'()*[]%") {
            return self.path.clone();
        }
        let bytes: Vec<u8> = percent_decode_str(&self.path).collect();
        percent_encode(&bytes, ESCAPED_IN_PATH).to_string()
    }
}

pub(super) fn is_url(text: &str) -> bool {
    Url::split(text).is_some()
}

fn made_of(text: &str, punctuation: &str) -> bool {
    text.chars()
        .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn well_escaped(text: &str) -> bool {
    let is_hex = |pair: &str| pair.bytes().all(|byte| byte.is_ascii_hexdigit());
    text.split('%')
        .skip(1)
        .all(|rest| rest.get(..2).is_some_and(is_hex))
}

fn split_port(host: &str) -> (&str, &str) {
    host.rsplit_once(':')
        .filter(|(_, port)| !port.contains(']'))
        .unwrap_or((host, ""))
}

fn parse<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let text = a.text(0)?;
    // Kubernetes checks the text with its fragment, and then splits it without.
    let before_fragment = text.split('#').next().filter(|_| is_url(text));
    let mut url =
        (before_fragment.and_then(Url::split)).ok_or_else(|| error("the text is not a URL"))?;
    text.clone_into(&mut url.text);
    Ok(Val::opaque(Opaque::Url(url)))
}

fn query<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let mut values = BTreeMap::<MapKey<'a>, Vec<Val<'a>>>::new();
    let pairs = a.url(0)?.query.split('&');
    for pair in pairs.filter(|pair| !pair.contains(';') && well_escaped(pair)) {
        for (name, value) in form_urlencoded::parse(pair.as_bytes()) {
            a.budget.spend(24)?;
            let name = MapKey::new(Val::text(name), a.budget)?;
            values.entry(name).or_default().push(Val::text(value));
        }
    }
    let entries = values
        .into_iter()
        .map(|(name, values)| Val::list(values).map(|list| (name, list)));
    Val::map(entries.collect::<Result<_, _>>()?, a.budget)
}
