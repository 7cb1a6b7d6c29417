//! The caller of a judged request: their rights, their place in the queues, and what is sent as them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, UPGRADE};
use http::{HeaderValue, Method, Request, Uri};
use tokio::sync::OwnedSemaphorePermit;

use super::{Admitted, Shared};
use crate::admission::webhook::handover::JUDGED;
use crate::cluster::lookup_scope::LookupScope;
use crate::k8s::attributes::{ANONYMOUS, Target, UserInfo};
use crate::net::limits::{BusyError, Held};
use crate::net::server::{Body, read_body};
use crate::proxy::authenticate::Caller;
use crate::proxy::classify::{Action, Route};
use crate::proxy::identity::access::{self, ResourceAttributes};
use crate::proxy::identity::impersonation;
use crate::proxy::query::Query;
use crate::proxy::refusal::{MAX_BODY, Refusal};
use crate::proxy::upstream::Reply;

const QUEUE_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Sender<'a> {
    pub(super) shared: &'a Shared,
    pub(super) head: http::request::Parts,
    pub(super) caller: Caller,
    /// Whom the rules see.
    pub(super) user: Arc<UserInfo>,
    /// Whom the API server sees. It differs only for a background write.
    pub(super) authenticated: Arc<UserInfo>,
    route: &'a Route,
}

/// The share of the limits that a request holds while it is judged.
pub(super) struct Permits {
    _room: Held,
    _turn: Option<OwnedSemaphorePermit>,
}

/// What one upstream request has in place of the caller's query and body.
#[derive(Clone)]
pub(super) struct UpstreamMessage {
    pub(super) query: Query,
    pub(super) content_type: HeaderValue,
    pub(super) body: Bytes,
}

impl<'a> Sender<'a> {
    pub(super) async fn identify(
        shared: &'a Shared,
        head: http::request::Parts,
        caller: Caller,
        route: &'a Route,
    ) -> Result<Self, Refusal> {
        let probe = shared.parts.probe.as_deref();
        let user = match probe.and_then(|probe| probe.user.clone()) {
            Some(given) => given,
            None => shared.users.of(&caller, &head.headers).await?,
        };
        let authenticated = Arc::clone(match (&caller, &shared.parts.rights) {
            (Caller::Background(_), Some(rights)) => rights
                .identity()
                .await
                .map_err(Refusal::own("learn its name"))?,
            _ => &user,
        });
        Ok(Self {
            authenticated,
            shared,
            head,
            caller,
            user,
            route,
        })
    }

    pub(super) fn is_background(&self) -> bool {
        matches!(self.caller, Caller::Background(_))
    }

    /// Whether our webhook and our native policies leave this write alone.
    pub(super) fn skips_webhook(&self) -> bool {
        impersonation::has_extra(&self.head.headers, JUDGED)
            || self.is_background()
                && self
                    .shared
                    .parts
                    .exclusions
                    .covers_user(&self.authenticated)
    }

    /// Whether the webhook, and so not the proxy, takes this request as a trigger.
    pub(super) async fn leaves_to_webhook(&self, target: &Target) -> bool {
        let parts = &self.shared.parts;
        match parts.triggers.as_ref().zip(parts.webhook.as_ref()) {
            Some((triggers, webhook)) if !self.skips_webhook() => {
                triggers
                    .is_left_to(webhook, (&parts.cluster.api, &parts.policies), target)
                    .await
            }
            _ => false,
        }
    }

    /// Fails as the server would if the caller may not make this request.
    pub(super) async fn require_access(&self) -> Result<(), Refusal> {
        self.require_on(self.verb(), &self.route.name).await
    }

    pub(super) fn verb(&self) -> &'static str {
        match self.head.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE if self.route.action == Action::DeleteCollection => "deletecollection",
            Method::DELETE => "delete",
            Method::GET | Method::HEAD => "get",
            _ => "",
        }
    }

    /// An empty `name` stands for every object.
    pub(super) async fn require_on(&self, verb: &str, name: &str) -> Result<(), Refusal> {
        let route = self.route;
        let attributes = ResourceAttributes {
            verb,
            group: &route.group,
            version: &route.version,
            resource: &route.resource,
            subresource: &route.subresource,
            namespace: if route.is_namespace() {
                name
            } else {
                &route.namespace
            },
            name,
        };
        let asker = (&self.caller, &*self.authenticated, &self.head.headers);
        access::require(
            &self.shared.upstream,
            &self.shared.parts.cluster.api,
            asker,
            &attributes,
        )
        .await
    }

    /// Replaces an error of ours with the server's 403 if the caller may not make the request at all.
    pub(super) async fn after_rbac<T>(&self, outcome: Result<T, Refusal>) -> Result<T, Refusal> {
        if outcome.is_err() {
            self.require_access().await?;
        }
        outcome
    }

    pub(super) fn query(&self) -> Result<Query, Refusal> {
        Query::parse(self.head.uri.query().unwrap_or_default())
    }

    /// Reads the body, and waits until this request may be judged.
    pub(super) async fn read(
        &self,
        body: Body,
        lookups: &LookupScope<'_>,
    ) -> Result<(Query, Bytes, Permits), Refusal> {
        let (shared, name) = (self.shared, &self.user.username);
        // Anonymous callers without the right get no body buffered and no place in a queue.
        if name == ANONYMOUS {
            self.require_access().await?;
        }
        let room = shared.capacity.room_for(name, &body, MAX_BODY).await?;
        let bytes = read_body(body, MAX_BODY).await;
        let (query, bytes) = self
            .after_rbac(self.query().and_then(|query| Ok((query, bytes?))))
            .await?;
        let turn = match self.route.action {
            Action::Replace | Action::Patch | Action::Delete => Some(self.turn().await?),
            _ => None,
        };
        let judging = shared.capacity.turn_to_judge(name).await?;
        lookups.hold(judging);
        Ok((
            query,
            bytes,
            Permits {
                _room: room,
                _turn: turn,
            },
        ))
    }

    async fn turn(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        let Route {
            group,
            resource,
            namespace,
            name,
            ..
        } = self.route;
        let queue = self
            .shared
            .turns
            .of(&format!("{group}/{resource}/{namespace}/{name}"));
        if let Ok(turn) = Arc::clone(&queue).try_acquire_owned() {
            return Ok(turn);
        }
        // Only somebody who may write the object gets to stand in its queue.
        self.require_access().await?;
        let turn = tokio::time::timeout(QUEUE_TIMEOUT, queue.acquire_owned()).await;
        Ok(turn
            .ok()
            .and_then(Result::ok)
            .ok_or(BusyError("writes to this one object"))?)
    }

    /// `accept` replaces the caller's choice of reply format.
    pub(super) async fn commit(
        &self,
        message: UpstreamMessage,
        accept: Option<HeaderValue>,
    ) -> Result<Reply, Refusal> {
        let mut request = self.request(message)?;
        request
            .headers_mut()
            .extend(accept.map(|accept| (ACCEPT, accept)));
        self.shared
            .upstream
            .commit(Admitted {
                request,
                caller: self.caller.clone(),
            })
            .await
    }

    pub(super) fn request(&self, message: UpstreamMessage) -> Result<Request<Bytes>, Refusal> {
        let mut request = Request::new(message.body);
        request.method_mut().clone_from(&self.head.method);
        let target = format!("{}?{}", self.head.uri.path(), message.query.encode());
        *request.uri_mut() = Uri::try_from(target.trim_end_matches('?')).map_err(|error| {
            Refusal::Malformed(format!("the query string cannot be forwarded: {error}"))
        })?;
        let headers = request.headers_mut();
        headers.clone_from(&self.head.headers);
        // No `Accept-Encoding`, since the reply is read here.
        for name in [ACCEPT_ENCODING, CONTENT_LENGTH, CONNECTION, UPGRADE] {
            headers.remove(name);
        }
        headers.insert(CONTENT_TYPE, message.content_type);
        Ok(request)
    }
}
