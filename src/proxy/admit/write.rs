//! Creates, updates and patches that cannot be decided locally: preview, mutate, preview again,
//! validate, then commit once, pinned to the version that was judged.

use std::borrow::Cow;

use http::StatusCode;
use serde_json::{Value, json};

use super::body;
use super::exchange::{ATTEMPTS, Exchange, back_off, too_many_conflicts};
use super::payload::{Payload, Pin};
use super::sender::Permits;
use super::stored::StoredObject;
use crate::admission::judge::{Attributes, Judged};
use crate::engine::RuleResult;
use crate::k8s::attributes::Operation;
use crate::k8s::openapi::Schema;
use crate::k8s::pointer::text;
use crate::net::server::Body;
use crate::proxy::classify::Action;
use crate::proxy::query::Query;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Reply;

pub(super) struct Write<'a> {
    pub(super) exchange: &'a Exchange<'a>,
    pub(super) query: Query,
    pub(super) payload: Payload,
    pub(super) body_size: usize,
    /// Whether nobody may read the stored object, so that `stored` is only a stand-in for it.
    pub(super) is_stored_hidden: bool,
}

/// A payload, and the object that it would store.
pub(super) struct PreparedWrite<'a> {
    pub(super) payload: Cow<'a, Payload>,
    pub(super) object: Value,
    pub(super) mutations: Vec<RuleResult>,
}

pub(super) async fn judge(exchange: &Exchange<'_>, body: Body) -> Result<Reply, Refusal> {
    let (mut write, _permits) = Write::read(exchange, body).await?;
    let mut may_delegate = write.may_delegate();
    let pays = may_delegate && write.delegation_pays();
    // A verdict from here spares the server its own only if the write can be marked as judged.
    let sender = &exchange.sender;
    let spares_server =
        sender.skips_webhook() && sender.shared.local.recent.has(sender.head.uri.path());
    if (spares_server || !pays)
        && let Some(outcome) = write.decide_locally().await
    {
        return outcome;
    }
    // A version that the caller set needs no case of its own: once stale, it fails the preview.
    for attempt in 0..ATTEMPTS {
        if (pays || attempt > 0)
            && std::mem::take(&mut may_delegate)
            && write.may_delegate()
            && let Some(mut reply) = Box::pin(write.delegate()).await?
        {
            let shared = exchange.sender.shared;
            Box::pin(shared.warn_of_pods(&mut reply, exchange.route, exchange.snapshot)).await;
            return Ok(reply);
        }
        back_off(attempt).await;
        if let Some(reply) = Box::pin(write.attempt()).await? {
            return Ok(reply);
        }
    }
    Err(too_many_conflicts())
}

impl<'a> Write<'a> {
    pub(super) async fn read(
        exchange: &'a Exchange<'a>,
        body: Body,
    ) -> Result<(Self, Permits), Refusal> {
        let (sender, route) = (&exchange.sender, exchange.route);
        let (query, bytes, permits) = sender.read(body, &exchange.lookups).await?;
        let body_size = bytes.len();
        let payload = Payload::read(route.action, body::media_type(&sender.head.headers), bytes);
        let write = Self {
            exchange,
            query,
            payload: sender.after_rbac(payload).await?,
            body_size,
            is_stored_hidden: false,
        };
        Ok((write, permits))
    }

    /// `None` when another writer got there first.
    async fn attempt(&mut self) -> Result<Option<Reply>, Refusal> {
        let (exchange, route) = (self.exchange, self.exchange.route);
        let (dry_run, stored) = self.dry_run_and_read().await?;
        let stored = stored.as_ref();
        let (payload, preview) = match dry_run {
            Some(reply) => {
                let preview = self.read_dry_run(reply, stored).await?;
                (Cow::Borrowed(&self.payload), preview)
            }
            None => {
                let (payload, object) = self.judge_body(stored).await?;
                (Cow::Owned(payload), self.without_proof(object, stored)?)
            }
        };
        let Some(candidate) = self.mutated(&payload, preview, stored).await? else {
            return Ok(None);
        };
        let was_mutated = matches!(candidate.payload, Cow::Owned(_));
        let pin = match self.is_stored_hidden {
            true => Pin::to(stored.and(Some(&candidate.object))),
            false => Pin::to(stored),
        };
        let attributes = self.attributes(self.operation(stored), candidate.object, stored);
        let mut judged = exchange.validate(attributes, candidate.mutations).await?;
        if exchange.is_reviewed {
            self.review_policy(&mut judged, stored, was_mutated)?;
        }
        let rights = (exchange.parts().rights.as_ref()).filter(|_| exchange.policy_kind.is_some());
        let writer = &exchange.sender.authenticated;
        if let Some(rights) = rights {
            let review =
                rights.review(judged.request.object(), judged.request.old_object(), writer);
            let notes = Box::pin(review)
                .await
                .map_err(|message| exchange.deny(&judged, message))?;
            judged.notes.extend(notes);
        }
        let links = &exchange.parts().recorder.links;
        let warnings = links.warnings(exchange.judge(), &judged.request);
        judged.notes.extend(warnings);
        let is_pinned =
            route.action != Action::Create && (stored.is_some() || route.subresource.is_empty());
        let message = candidate
            .payload
            .message(self.query.clone(), is_pinned.then_some(&pin))?;
        let mut reply = self.commit(&judged, message).await?;
        if is_pinned && self.lost_race(&reply) {
            return Ok(None);
        }
        // A rule that patches a tenant's policy must not lend it our rights.
        if let Some(rights) =
            rights.filter(|_| reply.code.is_success() && !judged.request.dry_run())
            && !exchange.sender.is_background()
        {
            let stored = exchange.committed(&judged, &reply);
            let failure =
                Box::pin(rights.record(&stored, judged.request.old_object(), writer)).await;
            judged.notes.extend(failure);
        }
        exchange.conclude(&judged, &mut reply);
        if !judged.request.dry_run() {
            let is_generated = stored.is_none()
                && !text(judged.request.object(), "/metadata/generateName").is_empty();
            exchange
                .settle(
                    Some(judged.request.name()).filter(|_| !is_generated),
                    &mut reply,
                )
                .await;
        }
        Ok(Some(reply))
    }

    /// The write's first dry run, where it has one, and the stored object.
    async fn dry_run_and_read(&mut self) -> Result<(Option<Reply>, Option<Value>), Refusal> {
        let exchange = self.exchange;
        let read = async {
            match exchange.route.action {
                Action::Create => Ok(StoredObject::Read(None)),
                _ => exchange.stored().await,
            }
        };
        let (reply, stored) = if self.has_dry_run() {
            let (reply, stored) = tokio::join!(self.dry_run(&self.payload), read);
            // A caller without the right must not hear that our own read failed.
            match stored {
                Ok(stored) => (Some(reply?), stored),
                Err(refusal) => return reply?.success().and(Err(refusal)),
            }
        } else {
            exchange.authorize().await?;
            (None, read.await?)
        };
        let stored = self.resolve_stored(stored, reply.as_ref()).await?;
        Ok((reply, stored))
    }

    /// The stored object, or what stands in for a hidden one.
    pub(super) async fn resolve_stored(
        &mut self,
        stored: StoredObject,
        dry_run: Option<&Reply>,
    ) -> Result<Option<Value>, Refusal> {
        self.is_stored_hidden = matches!(stored, StoredObject::Hidden);
        match (stored, dry_run) {
            (StoredObject::Read(stored), _) => Ok(stored),
            (StoredObject::Hidden, Some(reply)) => self.stand_in(reply).await,
            (StoredObject::Hidden, None) => Err(Refusal::Forbidden(format!(
                "kubegate cannot judge this write to an aggregated API unless you or it may get {}",
                self.exchange.route.resource
            ))),
        }
    }

    pub(super) fn lost_race(&self, reply: &Reply) -> bool {
        reply.code == StatusCode::CONFLICT && self.exchange.route.action != Action::Create
    }

    pub(super) fn possible_operations(&self) -> &'static [Operation] {
        self.exchange
            .route
            .action
            .operations(self.payload.is_apply())
    }

    pub(super) fn operation(&self, stored: Option<&Value>) -> Operation {
        let route = self.exchange.route;
        let creates =
            route.action == Action::Create || (stored.is_none() && route.subresource.is_empty());
        if creates {
            Operation::Create
        } else {
            Operation::Update
        }
    }

    pub(super) fn attributes(
        &self,
        operation: Operation,
        object: Value,
        stored: Option<&Value>,
    ) -> Attributes {
        let kind = if operation == Operation::Create {
            "CreateOptions"
        } else {
            "UpdateOptions"
        };
        let mut options = json!({"apiVersion": "meta.k8s.io/v1", "kind": kind});
        let given = json!({
            "fieldManager": self.query.first("fieldManager"),
            "fieldValidation": self.query.first("fieldValidation"),
            "dryRun": self.query.first("dryRun").map(|mode| [mode]),
        });
        json_patch::merge(&mut options, &given);
        let hidden = stored.filter(|_| self.is_stored_hidden);
        Attributes {
            operation,
            object,
            old_object: match hidden {
                Some(stand_in) => self.exchange.identity(stand_in),
                None => stored.cloned().unwrap_or_default(),
            },
            hides_old_object: hidden.is_some(),
            options,
            dry_run: self.query.first("dryRun").is_some(),
        }
    }

    /// Runs the mutate rules, and neither enforces nor records.
    pub(super) fn mutate(
        &self,
        operation: Operation,
        object: Value,
        stored: Option<&Value>,
    ) -> Result<Judged, Refusal> {
        let attributes = self.attributes(operation, object, stored);
        Ok(self.exchange.judge().mutate(attributes)?)
    }

    /// Like `mutate`, for a trial whose results are of no interest.
    pub(super) fn mutated_object(
        &self,
        operation: Operation,
        object: &Value,
        stored: Option<&Value>,
    ) -> Result<Value, Refusal> {
        let judged = self.mutate(operation, object.clone(), stored)?;
        Ok(judged.request.into_object())
    }

    pub(super) async fn schema(&self) -> Result<Schema, Refusal> {
        let scope = self.exchange.scope;
        let schema = scope
            .cluster
            .schemas
            .of(scope.collection, &scope.object_kind())
            .await;
        schema.map_err(Refusal::own("read the resource's schema"))
    }

    fn review_policy(
        &self,
        judged: &mut Judged,
        stored: Option<&Value>,
        was_mutated: bool,
    ) -> Result<(), Refusal> {
        let policies = &self.exchange.parts().policies;
        // A strict CRD has pruned misspelt fields from the preview, so the text as sent goes first.
        let sent = self
            .as_sent(&self.payload, stored, &Schema::default())
            .ok()
            .filter(|_| !was_mutated)
            // It keeps a label that an apply drops, so only the preview says whose policy this is.
            .filter(|_| policies.selector().takes(judged.request.object()));
        let mut notes: Vec<String> = Vec::new();
        for document in sent.iter().chain([judged.request.object()]) {
            let review = policies.review(document, judged.request.old_object());
            notes.extend(review.map_err(|message| self.exchange.deny(judged, message))?);
        }
        judged.notes.extend(notes);
        Ok(())
    }
}
