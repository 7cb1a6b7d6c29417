//! One judged request: who sent it, and the steps that every kind of write shares.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{ACCEPT, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, UPGRADE};
use http::{HeaderValue, Method, Request, Uri};
use tokio::sync::OwnedSemaphorePermit;

use super::{Admitted, Shared, created};
use crate::admission::judge::{Facts, Judge, Judged, Scope};
use crate::admission::policies::Snapshot;
use crate::admission::report::{Decision, Outcome, Path, worded_denial};
use crate::cluster::discovery::Origin;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::engine::RuleResult;
use crate::k8s::attributes::{ANONYMOUS, Operation, UserInfo};
use crate::net::limits::{BusyError, Held};
use crate::net::server::{Body, full, read_body};
use crate::policy::PolicyKind;
use crate::proxy::Parts;
use crate::proxy::authenticate::Caller;
use crate::proxy::classify::{Action, Route};
use crate::proxy::headers::add_warnings;
use crate::proxy::identity::access::{self, Attributes};
use crate::proxy::query::Query;
use crate::proxy::refusal::{MAX_BODY, Refusal};
use crate::proxy::upstream::Reply;

/// How often a write is judged anew while others keep changing its object.
pub(super) const ATTEMPTS: u32 = 20;
const TURN_PATIENCE: Duration = Duration::from_secs(30);
pub(super) const JSON: HeaderValue = HeaderValue::from_static("application/json");

pub(super) struct Sender<'a> {
    pub(super) shared: &'a Shared,
    pub(super) head: http::request::Parts,
    pub(super) caller: Caller,
    pub(super) user: Arc<UserInfo>,
    route: &'a Route,
}

/// What a request holds while it is judged.
pub(super) struct Claims {
    _held: [Held; 2],
    _turn: Option<OwnedSemaphorePermit>,
}

/// What one upstream request has in place of the caller's query and body.
pub(super) struct Message {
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
        let user = match shared
            .parts
            .probe
            .as_deref()
            .and_then(|probe| probe.user.clone())
        {
            Some(given) => given,
            None => shared.users.of(&caller, &head.headers).await?,
        };
        Ok(Self {
            shared,
            head,
            caller,
            user,
            route,
        })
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
        let attributes = Attributes {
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
        let asker = (&self.caller, &*self.user, &self.head.headers);
        access::require(
            &self.shared.upstream,
            &self.shared.parts.cluster.api,
            asker,
            &attributes,
        )
        .await
    }

    /// Holds a complaint of ours back from a caller whom RBAC would have stopped first.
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
    pub(super) async fn read(&self, body: Body) -> Result<(Query, Bytes, Claims), Refusal> {
        let (shared, name) = (self.shared, &self.user.username);
        // Strangers get no body buffered and no place in a queue.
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
        Ok((
            query,
            bytes,
            Claims {
                _held: [room, judging],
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
        let turn = tokio::time::timeout(TURN_PATIENCE, queue.acquire_owned()).await;
        Ok(turn
            .ok()
            .and_then(Result::ok)
            .ok_or(BusyError("writes to this one object"))?)
    }

    /// `accept` replaces the caller's choice of reply format.
    pub(super) async fn commit(
        &self,
        message: Message,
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

    fn request(&self, message: Message) -> Result<Request<Body>, Refusal> {
        let mut request = Request::new(full(message.body));
        request.method_mut().clone_from(&self.head.method);
        let target = format!("{}?{}", self.head.uri.path(), message.query.encode());
        *request.uri_mut() = Uri::try_from(target.trim_end_matches('?')).map_err(|error| {
            Refusal::Malformed(format!("the query string cannot be forwarded: {error}"))
        })?;
        let headers = request.headers_mut();
        headers.clone_from(&self.head.headers);
        for name in [CONTENT_LENGTH, CONNECTION, UPGRADE] {
            headers.remove(name);
        }
        headers.insert(CONTENT_TYPE, message.content_type);
        Ok(request)
    }
}

pub(super) struct Exchange<'a> {
    pub(super) sender: Sender<'a>,
    pub(super) route: &'a Route,
    pub(super) scope: Scope<'a>,
    pub(super) lookups: LookupScope<'a>,
    /// Set when the object written is itself a policy or an exception.
    pub(super) policy_kind: Option<PolicyKind>,
    pub(super) snapshot: &'a Snapshot,
    pub(super) started: Instant,
}

impl<'a> Exchange<'a> {
    pub(super) fn parts(&self) -> &'a Parts {
        &self.sender.shared.parts
    }

    /// An aggregated API may ignore `dryRun` and carry the request out.
    pub(super) fn is_aggregated(&self) -> bool {
        self.scope.resource.origin == Origin::Aggregated
    }

    pub(super) fn judge(&self) -> Judge<'_> {
        Judge {
            scope: self.scope,
            user: &self.sender.user,
            lookups: &self.lookups,
        }
    }

    /// `message` must be a dry run. One that succeeds shows that RBAC allows the write.
    pub(super) async fn dry_run(&self, message: Message) -> Result<Reply, Refusal> {
        let sender = &self.sender;
        let mut request = sender.request(message)?;
        request.headers_mut().insert(ACCEPT, JSON);
        self.parts().metrics.previewed();
        let reply = sender.shared.upstream.ask(request, &sender.caller).await?;
        if reply.code.is_success() {
            self.lookups.authorize(Authorization::Confirmed);
        }
        Ok(reply)
    }

    /// Lets RBAC speak by an access review, where no dry run does.
    pub(super) async fn authorize(&self) -> Result<(), Refusal> {
        self.sender.require_access().await?;
        self.lookups.authorize(Authorization::Confirmed);
        Ok(())
    }

    /// Like `authorize`, for a write whose operation is known. An update or a patch that creates
    /// its object needs the right to create too.
    pub(super) async fn authorize_as(&self, operation: Operation) -> Result<(), Refusal> {
        self.sender.require_access().await?;
        if operation == Operation::Create && self.route.action != Action::Create {
            self.sender.require_on("create", &self.route.name).await?;
        }
        self.lookups.authorize(Authorization::Confirmed);
        Ok(())
    }

    /// Fails with the denial, if there is one.
    pub(super) async fn validate(
        &self,
        facts: Facts,
        mutations: Vec<RuleResult>,
    ) -> Result<Judged, Refusal> {
        let judged = self.foresee(facts, mutations).await?;
        self.enforce(&judged)?;
        Ok(judged)
    }

    /// Validates, and neither enforces nor records.
    pub(super) async fn foresee(
        &self,
        facts: Facts,
        mutations: Vec<RuleResult>,
    ) -> Result<Judged, Refusal> {
        Ok(self.judge().validate(facts, mutations).await?)
    }

    /// Ends the request if a rule blocks it.
    pub(super) fn enforce(&self, judged: &Judged) -> Result<(), Refusal> {
        match judged.denial() {
            Some(message) => Err(self.deny(judged, message)),
            None => Ok(()),
        }
    }

    pub(super) fn deny(&self, judged: &Judged, message: String) -> Refusal {
        let parts = self.parts();
        // An observer records its verdict once it has the server's answer.
        if parts.observes {
            return Refusal::Denied(message);
        }
        let id = (parts.recorder).record_denial(&self.decision(judged, Outcome::Denied));
        let (message, warnings) = worded_denial(judged, message, id);
        if warnings.is_empty() {
            Refusal::Denied(message)
        } else {
            Refusal::MatchCondition { message, warnings }
        }
    }

    pub(super) fn record(&self, judged: &Judged, outcome: Outcome) {
        self.parts()
            .recorder
            .record(&self.decision(judged, outcome));
    }

    fn decision<'j>(&self, judged: &'j Judged, outcome: Outcome) -> Decision<'j> {
        (self.parts().probe.as_deref()).inspect(|probe| probe.decided(&judged.results));
        Decision {
            path: Path::Proxy,
            request: &judged.request,
            results: &judged.results,
            outcome,
            elapsed: self.started.elapsed(),
        }
    }

    /// Records an allowed write, and tells its caller what the rules had to say.
    pub(super) fn conclude(&self, judged: &Judged, reply: &mut Reply) {
        let decision = self.decision(judged, Outcome::of_commit(reply.code));
        (self.parts().recorder).record_committed(&decision, || created::read(&reply.body));
        add_warnings(&mut reply.headers, &judged.warnings());
    }

    /// Holds the reply back until a written policy is in force here.
    pub(super) async fn settle(&self, name: Option<&str>, reply: &mut Reply) {
        let (parts, collection) = (self.parts(), self.route.collection());
        if let Some(kind) = self.policy_kind.filter(|_| reply.code.is_success())
            && !parts
                .policies
                .settle(&parts.cluster.api, kind, collection, name)
                .await
        {
            let warning = "the change is stored, but kubegate has not been able to load it yet";
            add_warnings(&mut reply.headers, &[warning.to_owned()]);
        }
    }
}

/// Waits a little longer after each lost race, and unevenly, so that racers drift apart.
pub(super) async fn back_off(attempt: u32) {
    if attempt > 1 {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(
            ..u64::from(attempt) * 4,
        )))
        .await;
    }
}

pub(super) fn kept_changing() -> Refusal {
    Refusal::Conflict(format!(
        "the object has been modified each of the {ATTEMPTS} times that kubegate judged this write; please try again"
    ))
}
