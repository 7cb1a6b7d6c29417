//! Has the API server admit the digests that have passed here, for this write and for its Pods.

use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use serde_json::{Value, json};

use super::Shared;
use super::sender::{Sender, UpstreamMessage};
use super::write::Write;
use crate::admission::backstop::images::command::{self, VerifyCommand};
use crate::admission::backstop::images::requests::{ListingError, Wanted};
use crate::admission::judge::Judged;
use crate::admission::policies::Snapshot;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::engine::native::verified_images::UNLISTED;
use crate::net::server::{Body, full};
use crate::proxy::authenticate::Caller;
use crate::proxy::classify::{Action, Route};
use crate::proxy::headers::{JSON, add_warnings};
use crate::proxy::query::Query;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Reply;

/// For a server that is slower to pick a list up than it should be.
const RETRIES: [Duration; 4] = [
    Duration::from_millis(250),
    Duration::from_millis(750),
    Duration::from_secs(1),
    Duration::from_secs(2),
];

impl Write<'_> {
    pub(super) async fn commit(
        &self,
        judged: &Judged,
        message: UpstreamMessage,
    ) -> Result<Reply, Refusal> {
        let exchange = self.exchange;
        let wanted = (exchange.parts().backstop.as_ref())
            .map(|it| it.outstanding(exchange.snapshot, Wanted::of(judged)));
        match wanted.filter(|it| !it.is_empty()) {
            Some(wanted) => Box::pin(self.commit_unlisted(judged, message, wanted)).await,
            None => exchange.sender.commit(message, None).await,
        }
    }

    async fn commit_unlisted(
        &self,
        judged: &Judged,
        mut message: UpstreamMessage,
        wanted: Vec<Wanted>,
    ) -> Result<Reply, Refusal> {
        let (exchange, sender) = (self.exchange, &self.exchange.sender);
        let (api, backstop) = (&exchange.parts().cluster.api, &exchange.parts().backstop);
        let Some(backstop) = backstop.as_ref().filter(|_| !judged.request.dry_run()) else {
            let reply = sender.commit(message.clone(), None).await?;
            if !is_unlisted(&reply) {
                return Ok(reply);
            }
            // A dry run lists nothing. As a preview it gets past the native policies.
            message.query = Self::as_dry_run(message.query);
            return sender.commit(message, None).await;
        };
        // RBAC has allowed the write, or no registry would have been asked.
        exchange.lookups.give_up_turn();
        let mut warnings = Vec::new();
        let mut list = async |wanted: &[Wanted]| {
            for error in backstop.list(api, wanted).await {
                match error {
                    ListingError::Full(_) => return Err(Refusal::Forbidden(error.to_string())),
                    // Such as one that only an exception let through. The API server decides.
                    ListingError::Unverified(..) => warnings.push(error.to_string()),
                    // It can be stored. Its Pods follow once a leader has seen the request.
                    _ if sender.skips_webhook() => warnings.push(error.to_string()),
                    _ => return Err(Refusal::Unlisted(error.to_string())),
                }
            }
            Ok(warnings.is_empty())
        };
        let (awaited, others): (Vec<_>, Vec<_>) =
            (wanted.iter().cloned()).partition(|it| backstop.may_deny(it));
        backstop.ask_aside(api, others);
        let may_pass = awaited.is_empty() || list(&awaited).await?;
        let mut reply = sender.commit(message.clone(), None).await?;
        // The native policy may be newer than what this replica had read.
        for wait in RETRIES {
            if !(may_pass && is_unlisted(&reply) && list(&wanted).await?) {
                break;
            }
            tokio::time::sleep(wait).await;
            reply = sender.commit(message.clone(), None).await?;
        }
        add_warnings(&mut reply.headers, &warnings);
        Ok(reply)
    }
}

/// A protobuf `Status` holds its message as plain text too.
fn is_unlisted(reply: &Reply) -> bool {
    let said = || String::from_utf8_lossy(&reply.body);
    reply.code == StatusCode::FORBIDDEN
        && ["ValidatingAdmissionPolicy '", UNLISTED]
            .iter()
            .all(|it| said().contains(it))
}

/// Whether the request is that of `kubegate verify`.
pub(super) fn is_command(request: &Request<Body>, route: &Route) -> bool {
    let query = request.uri().query().unwrap_or_default();
    route.action == Action::Create
        && query.contains(command::PARAMETER)
        && Query::parse(query).is_ok_and(|it| it.first(command::PARAMETER).is_some())
}

impl Shared {
    /// Nothing of the request goes on to the API server.
    pub(super) async fn verify_images(
        &self,
        request: Request<Body>,
        caller: Caller,
        route: &Route,
        snapshot: &Snapshot,
    ) -> Result<Response<Body>, Refusal> {
        let (head, body) = request.into_parts();
        let sender = Sender::identify(self, head, caller, route).await?;
        sender.require_access().await?;
        // Each image has a scope of its own. A slow registry must not keep the caller's turn.
        let turn = LookupScope::new(&self.parts.cluster.lookups, Authorization::Unknown);
        let (_, bytes, _permits) = sender.read(body, &turn).await?;
        turn.give_up_turn();
        let question = serde_json::from_slice(&bytes);
        let question = question.map_err(|error| Refusal::Malformed(error.to_string()))?;
        let verification = VerifyCommand {
            cluster: &self.parts.cluster,
            exclusions: &self.parts.exclusions,
            backstop: self.parts.backstop.as_deref(),
            snapshot,
            user: &sender.user,
        };
        let collection = Some(route.collection()).filter(|_| route.subresource.is_empty());
        let answer = verification.run(collection, question).await;
        let answer: Value = json!(answer.map_err(Refusal::Malformed)?);
        let mut response = Response::new(full(answer.to_string()));
        response.headers_mut().insert(header::CONTENT_TYPE, JSON);
        Ok(response)
    }
}
