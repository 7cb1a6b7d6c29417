//! Reads the method and path as kube-apiserver does, and refuses a path that two parsers could
//! read differently. Changes nothing.

use std::task::{Context, Poll};

use http::{Method, Request, Response, header};
use percent_encoding::percent_decode_str;
use tower::Service;

use super::ResponseFuture;
use super::authenticate::{Authenticated, Caller};
use super::refusal::Refusal;
use crate::k8s::attributes::{Operation, connects};
use crate::k8s::collection::{Collection, ResourcePath};
use crate::net::server::Body;

pub(super) struct Classified {
    pub(super) request: Request<Body>,
    pub(super) caller: Caller,
    /// `None` for what admission never sees: reads, and paths outside the resource API.
    pub(super) route: Option<Route>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Create,
    Replace,
    Patch,
    Delete,
    DeleteCollection,
    Connect,
}

impl Action {
    /// A PUT or an apply may turn out to be either.
    pub(super) fn operations(self, is_apply: bool) -> &'static [Operation] {
        match self {
            Self::Create => &[Operation::Create],
            Self::Patch if !is_apply => &[Operation::Update],
            Self::Replace | Self::Patch => &[Operation::Update, Operation::Create],
            Self::Delete | Self::DeleteCollection => &[Operation::Delete],
            Self::Connect => &[Operation::Connect],
        }
    }
}

/// Absent parts are empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) action: Action,
    pub(super) group: String,
    pub(super) version: String,
    pub(super) namespace: String,
    pub(super) resource: String,
    pub(super) name: String,
    pub(super) subresource: String,
    /// What follows the subresource, as in `pods/web/proxy/healthz`.
    pub(super) rest: String,
}

impl Route {
    pub(super) fn collection(&self) -> Collection<'_> {
        Collection::new(&self.group, &self.version, &self.resource).within(&self.namespace)
    }

    pub(super) fn is_namespace(&self) -> bool {
        self.group.is_empty() && self.resource == "namespaces"
    }

    /// A create takes its name from the body, whatever the path says.
    pub(super) fn known_name(&self) -> Option<&str> {
        let from_body = self.action == Action::Create && self.subresource.is_empty();
        Some(self.name.as_str()).filter(|name| !name.is_empty() && !from_body)
    }

    pub(super) fn parse(
        method: &Method,
        path: &str,
        upgrades: bool,
    ) -> Result<Option<Self>, Refusal> {
        let malformed = |why: &str| Refusal::Malformed(format!("the request path {why}"));
        if method == Method::CONNECT || !path.starts_with('/') {
            return Err(Refusal::Method);
        }
        let decoded = percent_decode_str(path).decode_utf8_lossy();
        let segments: Vec<&str> = decoded.trim_matches('/').split('/').collect();
        if segments
            .iter()
            .any(|segment| matches!(*segment, "." | ".."))
        {
            return Err(malformed("has a `.` or `..` segment"));
        }
        let Some(ResourcePath {
            collection,
            name,
            subresource,
            rest,
        }) = ResourcePath::of(&segments)
        else {
            return Ok(None);
        };
        let Collection {
            group,
            version,
            resource,
            namespace,
        } = collection;
        if segments
            .iter()
            .rev()
            .skip(rest.len())
            .any(|segment| segment.is_empty())
        {
            return Err(malformed("has an empty segment"));
        }
        let connects = match (group, resource, subresource) {
            (_, "watch", _) if method == Method::GET => false,
            _ if connects(group, resource, subresource) => true,
            // An aggregated API's console or tunnel. A core log over WebSocket is a read.
            _ => upgrades && method == Method::GET && !group.is_empty() && !subresource.is_empty(),
        };
        let action = match *method {
            _ if connects => Action::Connect,
            Method::GET | Method::HEAD | Method::OPTIONS => return Ok(None),
            Method::POST => Action::Create,
            Method::PUT if !name.is_empty() => Action::Replace,
            Method::PATCH if !name.is_empty() => Action::Patch,
            Method::DELETE if name.is_empty() => Action::DeleteCollection,
            Method::DELETE => Action::Delete,
            _ => return Err(Refusal::Method),
        };
        if action != Action::Connect && decoded.contains(char::REPLACEMENT_CHARACTER) {
            return Err(malformed("is not UTF-8"));
        }
        let trailing = if decoded.ends_with('/') && !rest.is_empty() {
            "/"
        } else {
            ""
        };
        Ok(Some(Self {
            action,
            group: group.to_owned(),
            version: version.to_owned(),
            namespace: namespace.to_owned(),
            resource: resource.to_owned(),
            name: name.to_owned(),
            subresource: subresource.to_owned(),
            rest: rest.join("/") + trailing,
        }))
    }
}

#[derive(Clone)]
pub(super) struct Classify<S> {
    pub(super) inner: S,
}

impl<S> Service<Authenticated> for Classify<S>
where
    S: Service<Classified, Response = Response<Body>, Error = Refusal, Future = ResponseFuture>,
{
    type Response = Response<Body>;
    type Error = Refusal;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, Authenticated { request, caller }: Authenticated) -> ResponseFuture {
        let upgrades = request.headers().contains_key(header::UPGRADE);
        match Route::parse(request.method(), request.uri().path(), upgrades) {
            Ok(route) => self.inner.call(Classified {
                request,
                caller,
                route,
            }),
            Err(refusal) => Box::pin(std::future::ready(Err(refusal))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> String {
        let (method, path) = line.split_once(' ').unwrap();
        match Route::parse(&method.parse().unwrap(), path, false) {
            Ok(Some(r)) => {
                let parts = [
                    r.group,
                    r.version,
                    r.namespace,
                    r.resource,
                    r.name,
                    r.subresource,
                    r.rest,
                ];
                format!("{:?} {}", r.action, parts.join("|").trim_end_matches('|'))
            }
            Ok(None) => "passes".to_owned(),
            Err(refusal) => refusal.code_and_reason().0.as_str().to_owned(),
        }
    }

    #[test]
    fn paths_are_read_as_the_server_reads_them() {
        for (line, expected) in [
            (
                "POST /api/v1/namespaces/a/configmaps/",
                "Create |v1|a|configmaps",
            ),
            (
                "POST //api/v1/namespaces/a%2Fconfig%6daps",
                "Create |v1|a|configmaps",
            ),
            ("POST /api/v1/namespaces", "Create |v1||namespaces"),
            ("DELETE /api/v1/namespaces/a", "Delete |v1||namespaces|a"),
            (
                "PUT /api/v1/namespaces/a/finalize",
                "Replace |v1||namespaces|a|finalize",
            ),
            (
                "DELETE /api/v1/namespaces/a/pods",
                "DeleteCollection |v1|a|pods",
            ),
            (
                "PATCH /apis/apps/v1/namespaces/a/deployments/d/scale",
                "Patch apps|v1|a|deployments|d|scale",
            ),
            (
                "GET /api/v1/namespaces/a/pods/p/exec",
                "Connect |v1|a|pods|p|exec",
            ),
            (
                "DELETE /api/v1/nodes/n/proxy/a//b/",
                "Connect |v1||nodes|n|proxy|a//b/",
            ),
            ("GET /api/v1/namespaces/a/pods/p/log", "passes"),
            ("GET /api/v1/namespaces/a/pods/exec", "passes"),
            ("GET /api/v1/watch/namespaces/proxy", "passes"),
            ("PUT /debug/flags/v", "passes"),
            ("POST /api/v1/namespaces/a//pods", "400"),
            ("POST /apis//v1/namespaces/a/pods", "400"),
            ("GET /healthz/%2e%2e/api/v1/namespaces/a/pods/p/exec", "400"),
            ("POST /api/v1/namespaces/%ff/pods", "400"),
            ("PUT /api/v1/namespaces/a/pods", "405"),
            ("post /api/v1/namespaces/a/pods", "405"),
            ("OPTIONS *", "405"),
        ] {
            assert_eq!(read(line), expected, "{line}");
        }
    }
}
