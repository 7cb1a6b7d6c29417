//! Which requests a policy may send to the API server. They carry kubegate's own rights, so by
//! default they only read.
//!
//! A dry run is no exception: an aggregated API may ignore `dryRun`, and a dry run passes through
//! admission, where it could set off the same rule again.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::k8s::attributes::connects;
use crate::k8s::collection::ResourcePath;
use crate::k8s::names::is_dns_word;
use crate::k8s::support::one_line;

/// The server answers a POST to these, and stores nothing.
const REVIEWS: [(&str, &str); 6] = [
    ("authentication.k8s.io", "selfsubjectreviews"),
    ("authentication.k8s.io", "tokenreviews"),
    ("authorization.k8s.io", "localsubjectaccessreviews"),
    ("authorization.k8s.io", "selfsubjectaccessreviews"),
    ("authorization.k8s.io", "selfsubjectrulesreviews"),
    ("authorization.k8s.io", "subjectaccessreviews"),
];
/// Stands for the part of a path that is known only when the rule runs.
pub(crate) const VARIABLE: &str = "{}";
const MAX_SHOWN_CHARS: usize = 200;

/// A resource or subresource, written as `RESOURCE[.GROUP][/SUBRESOURCE]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CalledResource {
    group: String,
    resource: String,
    subresource: String,
}

impl FromStr for CalledResource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, subresource) = text.split_once('/').unwrap_or((text, ""));
        let (resource, group) = name.split_once('.').unwrap_or((name, ""));
        if !name.split('.').all(is_dns_word) || text != name && !is_dns_word(subresource) {
            return Err(
                "expected a plural in lower case, with its group and subresource if it \
                        has them, such as configmaps, jobs.batch or services/proxy"
                    .to_owned(),
            );
        }
        Ok(Self {
            group: group.to_owned(),
            resource: resource.to_owned(),
            subresource: subresource.to_owned(),
        })
    }
}

impl fmt::Display for CalledResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.resource)?;
        for (joint, part) in [('.', &self.group), ('/', &self.subresource)] {
            if !part.is_empty() {
                write!(f, "{joint}{part}")?;
            }
        }
        Ok(())
    }
}

impl CalledResource {
    /// `None` for a path outside the resource API.
    fn at(segments: &[&str]) -> Option<Self> {
        let path = ResourcePath::of(segments)?;
        Some(Self {
            group: path.collection.group.to_owned(),
            resource: path.collection.resource.to_owned(),
            subresource: path.subresource.to_owned(),
        })
    }

    /// Even a GET of a `proxy` or `exec` subresource can do anything.
    fn may_act(&self, posts: bool) -> bool {
        let is_review =
            self.subresource.is_empty() && REVIEWS.contains(&(&self.group, &self.resource));
        posts && !is_review || connects(&self.group, &self.resource, &self.subresource)
    }
}

/// A call to a URL outside the API server: a POST if there is a body.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ServiceCall {
    pub(crate) url: String,
    pub(crate) ca_bundle: Option<String>,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: Option<Value>,
}

/// A request that may change something, and that the operator has not allowed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BarredCall {
    #[error("a policy may POST only a review, unless kubegate serves with --allow-api-call={}", shown(.0))]
    Post(CalledResource),
    #[error("a policy may not connect to a Pod, Service or Node, unless kubegate serves with --allow-api-call={}", shown(.0))]
    Connect(CalledResource),
    #[error("a policy may POST only a review, and not to {}", shown(.0))]
    NoResource(String),
}

fn shown(target: &impl ToString) -> String {
    one_line(&target.to_string(), MAX_SHOWN_CHARS)
}

/// Checks a GET or POST of `path`, which is as it will be sent, query included.
pub(crate) fn check_call(
    path: &str,
    posts: bool,
    allowed: &[CalledResource],
) -> Result<(), BarredCall> {
    let path = path.split('?').next().unwrap_or_default();
    // The server decodes a path before it splits it, so `%2F` separates segments too.
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let as_sent = Vec::from_iter(decoded.trim_matches('/').split('/'));
    // A load balancer on the way may merge slashes.
    let merged = Vec::from_iter(as_sent.iter().copied().filter(|part| !part.is_empty()));
    for segments in [as_sent, merged] {
        match CalledResource::at(&segments) {
            Some(target) if !target.may_act(posts) || allowed.contains(&target) => {}
            Some(target) if posts => return Err(BarredCall::Post(target)),
            Some(target) => return Err(BarredCall::Connect(target)),
            None if posts => return Err(BarredCall::NoResource(path.to_owned())),
            None => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the operator would have to allow.
    fn needs(line: &str, allowed: &[&str]) -> String {
        let (method, path) = line.split_once(' ').unwrap();
        let allowed = Vec::from_iter(allowed.iter().map(|name| name.parse().unwrap()));
        match check_call(path, method == "POST", &allowed) {
            Ok(()) => "nothing".to_owned(),
            Err(BarredCall::Post(target) | BarredCall::Connect(target)) => target.to_string(),
            Err(BarredCall::NoResource(_)) => "the impossible".to_owned(),
        }
    }

    #[test]
    fn only_reads_and_reviews_pass_however_the_path_is_spelt() {
        const CASES: &str = "\
GET /api/v1/namespaces/a/pods/exec -> nothing
GET /api/v1/namespaces/a/pods/p/log?x=/proxy -> nothing
GET /api/v1/namespaces/proxy/pods -> nothing
GET /version -> nothing
POST /apis/authorization.k8s.io/v1/subjectaccessreviews/ -> nothing
POST /apis/authorization.k8s.io/v1/namespaces/a/localsubjectaccessreviews -> nothing
POST /apis/authentication.k8s.io/v1/tokenreviews?dryRun=All -> nothing
POST /api/v1/namespaces -> namespaces
POST /api/v1/namespaces/a/configmaps?dryRun=All -> configmaps
POST /api/v1/namespaces/a%2Fconfig%6daps/ -> configmaps
POST /api/v1/namespaces/a/pods?/apis/authorization.k8s.io/v1/subjectaccessreviews -> pods
POST /api/v1/namespaces/a/serviceaccounts/s/token -> serviceaccounts/token
POST /api/v1/namespaces/a/pods/p/eviction -> pods/eviction
POST /apis/example.com/v1/subjectaccessreviews -> subjectaccessreviews.example.com
POST /apis/authorization.k8s.io/v1/grants -> grants.authorization.k8s.io
POST /apis/authentication.k8s.io/v1/tokenreviews/a/b -> tokenreviews.authentication.k8s.io/b
POST /debug/flags/v -> the impossible
GET /api/v1/namespaces/a/pods/p/exec?command=rm -> pods/exec
GET /api/v1/namespaces/a/pods/p%2f%61ttach -> pods/attach
GET /api/v1/namespaces/a/services/https:s:443/proxy/reset -> services/proxy
GET /api/v1//nodes/n//proxy/configz -> nodes/proxy
GET /apis/example.com/v1/clusters/c/proxy/api -> clusters.example.com/proxy";
        for case in CASES.lines() {
            let (line, expected) = case.split_once(" -> ").unwrap();
            assert_eq!(needs(line, &[]), expected, "{line}");
        }
    }

    #[test]
    fn a_name_allows_neither_its_subresources_nor_another_group() {
        let allowed = ["serviceaccounts", "jobs.batch", "services/proxy"];
        for (line, expected) in [
            ("POST /api/v1/namespaces/a/serviceaccounts", "nothing"),
            ("POST /apis/batch/v1/namespaces/a/jobs", "nothing"),
            ("GET /api/v1/namespaces/a/services/s/proxy/x", "nothing"),
            ("POST /api/v1/namespaces/a/services", "services"),
            ("POST /apis/x.io/v1/jobs", "jobs.x.io"),
            (
                "POST /api/v1/namespaces/a/serviceaccounts%2Fs%2Ftoken",
                "serviceaccounts/token",
            ),
        ] {
            assert_eq!(needs(line, &allowed), expected, "{line}");
        }
        for name in ["", "*", "Pod", "pods/", "jobs.", "batch/v1/jobs", "/api"] {
            assert!(name.parse::<CalledResource>().is_err(), "{name}");
        }
    }
}
