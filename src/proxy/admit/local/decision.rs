//! The steps of one local decision.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use http::StatusCode;
use serde_json::Value;

use super::comparison::ForecastCheck;
use super::post_commit_check::PostCommitCheck;
use super::{Fallback, PreviewReason, applied, patched};
use crate::admission::judge::{Attributes, Judged};
use crate::engine::{Lookups, Status};
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::collection::api_version;
use crate::k8s::forecast::{Forecast, Model, UncertainFields};
use crate::k8s::openapi::Schema;
use crate::k8s::pointer::text;
use crate::policy::Footprint;
use crate::proxy::admit::mutation::MutationAttempt;
use crate::proxy::admit::payload::{Payload, Pin};
use crate::proxy::admit::preview::Preview;
use crate::proxy::admit::stored::StoredObject;
use crate::proxy::admit::write::Write;
use crate::proxy::classify::Action;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Reply;

pub(super) struct LocalDecision<'a> {
    pub(super) write: &'a Write<'a>,
    pub(super) model: Model<'a>,
    /// Why the forecast was compared with a preview, if it was.
    pub(super) compared: &'a OnceLock<PreviewReason>,
}

/// The stored object that a write is built on.
struct Base {
    object: Option<Value>,
    /// Whether it was current at some time during this request.
    is_live: bool,
}

impl Base {
    fn live(object: Option<Value>) -> Self {
        Self {
            object,
            is_live: true,
        }
    }
}

impl LocalDecision<'_> {
    pub(super) async fn decide(&self) -> Result<Reply, Fallback> {
        let (exchange, route) = (self.write.exchange, self.write.exchange.route);
        if route.action == Action::Create {
            return self.on(Base::live(None)).await;
        }
        let sender = &exchange.sender;
        let recent = sender.shared.local.recent.take(sender.head.uri.path());
        let object = match recent.filter(|object| self.is_addressed(object)) {
            Some(object) => Some(object),
            None => readable(Box::pin(exchange.stored_in_cache()).await)?,
        };
        let cached = Base {
            object,
            is_live: false,
        };
        match self.on(cached).await {
            Err(Fallback::Stale) => {
                let object = readable(exchange.stored().await)?;
                Box::pin(self.on(Base::live(object))).await
            }
            outcome => outcome,
        }
    }

    async fn on(&self, mut base: Base) -> Result<Reply, Fallback> {
        let (write, exchange) = (self.write, self.write.exchange);
        let stored = base.object.as_ref();
        let operation = write.operation(stored);
        let rules = exchange.rules(operation);
        let footprints = rules
            .footprints_in(&exchange.route.version)
            .ok_or(PreviewReason::Kind)?;
        let needs_schema = rules.mutates()
            || stored.is_some()
                && matches!(
                    write.payload,
                    Payload::StrategicPatch(_) | Payload::Apply { .. }
                );
        let schema = match needs_schema {
            true => write
                .schema()
                .await
                .ok()
                .filter(Schema::is_known)
                .ok_or(PreviewReason::Kind)?,
            false => Schema::default(),
        };
        if !self.is_certain(stored, &schema) {
            // The server's cache may not have the object yet.
            let is_unsure = stored.is_none() && !base.is_live;
            return Err(if is_unsure {
                Fallback::Stale
            } else {
                PreviewReason::Patch.into()
            });
        }
        let mut forecast = self.forecast(&write.payload, &base, &schema, &footprints)?;
        let name = text(&forecast.object, "/metadata/name");
        let target = (exchange.scope).target(operation, &exchange.route.version, name);
        let history = &exchange.sender.shared.local.history;
        let due = history.preview_due(&target, &footprints, Instant::now())?;
        // The lookup scope would refuse the call, and the write would need a preview.
        if footprints.iter().any(|footprint| footprint.looks_up) {
            exchange.authorize_as(operation).await?;
        }

        let (mut payload, mut mutations) = (Cow::Borrowed(&write.payload), Vec::new());
        if rules.mutates() {
            let before = &forecast.object;
            let judged = write.mutate(operation, before.clone(), stored)?;
            self.enforce(&judged, base.is_live).await?;
            let after = judged.request.object();
            if after != before {
                if forecast.uncertain.overlap_change(before, after) {
                    return Err(PreviewReason::Field.into());
                }
                let mutation = MutationAttempt::new(write, &write.payload, stored, &schema);
                let (amended, _) = mutation
                    .amend(before, after)
                    .map_err(|_| PreviewReason::Refusal)?;
                forecast = self.forecast(&amended, &base, &schema, &footprints)?;
                payload = Cow::Owned(amended);
            }
            mutations = judged.results;
        }
        if let Some(reason) = due {
            self.compared.get_or_init(|| reason);
            Box::pin(self.compare(&payload, &base, &forecast, &target, &footprints)).await?;
        }
        let Forecast { object, uncertain } = forecast;
        let pin = (exchange.route.action != Action::Create).then(|| Pin::to(stored));
        let attributes = Attributes {
            old_object: base.object.take().unwrap_or_default(),
            ..write.attributes(operation, object, None)
        };
        let judged = exchange.evaluate(attributes, mutations).await?;
        self.enforce(&judged, base.is_live).await?;

        let message = payload
            .message(write.query.clone(), pin.as_ref())
            .map_err(|_| PreviewReason::Refusal)?;
        let is_rewritten = pin.is_some() || matches!(payload, Cow::Owned(_));
        let mut reply = write.commit(&judged, message).await?;
        match reply.code {
            StatusCode::CONFLICT if pin.is_some() => Err(Self::suspect_base(&base)),
            // Perhaps the fault of our rewriting, so the caller's own request gets its answer.
            StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY if is_rewritten => {
                Err(PreviewReason::Refusal.into())
            }
            // A preview would have ended here too, and told nothing of the rules.
            code if code.is_client_error() => Ok(reply),
            _ => {
                self.conclude(judged, footprints, uncertain, &mut reply);
                Ok(reply)
            }
        }
    }

    /// Previews the write, and goes on only if the rules could not tell that from the forecast.
    async fn compare(
        &self,
        payload: &Payload,
        base: &Base,
        forecast: &Forecast,
        target: &Target,
        footprints: &[Arc<Footprint>],
    ) -> Result<(), Fallback> {
        let (write, shared) = (self.write, self.write.exchange.sender.shared);
        let reply = write.dry_run(payload).await?;
        let preview = match write.read_dry_run(reply, base.object.as_ref()).await? {
            Preview::Object(preview) => preview,
            Preview::Raced => return Err(Self::suspect_base(base)),
            Preview::Refused(_) => return Err(PreviewReason::Refusal.into()),
            Preview::Mutated(_) => return Err(PreviewReason::Mutator.into()),
        };
        let comparison = ForecastCheck {
            history: &shared.local.history,
            metrics: &shared.parts.metrics,
            target,
            forecast: &forecast.object,
            uncertain: &forecast.uncertain,
            footprints,
        };
        match comparison.with_preview(&preview) {
            true => Ok(()),
            false => Err(PreviewReason::Disproved.into()),
        }
    }

    /// After a failure that an outdated base could explain: reads the live object if that has not
    /// been done, and otherwise previews.
    fn suspect_base(base: &Base) -> Fallback {
        if base.is_live {
            PreviewReason::Refusal.into()
        } else {
            Fallback::Stale
        }
    }

    /// Whether the server will make of the payload what `Payload::project` makes of it.
    fn is_certain(&self, stored: Option<&Value>, schema: &Schema) -> bool {
        let write = self.write;
        let is_built_in = matches!(self.model, Model::BuiltIn { .. });
        let manager = write.query.first("fieldManager").unwrap_or_default();
        match (&write.payload, stored) {
            (Payload::Apply { configuration, .. }, None) => {
                applied::is_plain(configuration, manager)
            }
            (Payload::Apply { configuration, .. }, Some(stored)) => {
                // Only a preview shows whether a mutated apply may be forced.
                let mutates = [Operation::Create, Operation::Update]
                    .into_iter()
                    .any(|op| write.has_mutate_rules(op));
                let shape = match self.model {
                    Model::BuiltIn { .. } => schema.root(),
                    // The published schema trails the definition.
                    Model::Custom(definition) => definition.schema.root(),
                };
                !mutates
                    && applied::only_overlays(
                        stored,
                        configuration,
                        manager,
                        [shape, schema.root()],
                    )
            }
            (Payload::Verbatim { .. } | Payload::Object(_), None) => {
                write.exchange.route.action == Action::Create
            }
            (_, None) => false,
            (Payload::Verbatim { .. } | Payload::Object(_) | Payload::MergePatch(_), Some(_)) => {
                true
            }
            (Payload::JsonPatch(operations), Some(_)) => {
                operations.iter().all(patched::is_plain_operation)
            }
            (Payload::StrategicPatch(patch), Some(stored)) => {
                is_built_in && patched::is_plain_strategic(stored, patch, schema.root())
            }
        }
    }

    fn forecast(
        &self,
        payload: &Payload,
        base: &Base,
        schema: &Schema,
        footprints: &[Arc<Footprint>],
    ) -> Result<Forecast, Fallback> {
        let (route, stored) = (self.write.exchange.route, base.object.as_ref());
        let mut object = payload
            .project(stored, schema.root())
            .map_err(|_| Self::suspect_base(base))?;
        if stored.is_none() || route.action == Action::Replace {
            self.write.fill_from_path(&mut object);
        }
        if !self.is_addressed(&object) {
            return Err(PreviewReason::Object.into());
        }
        if !self.is_pinnable(&object, stored) {
            return Err(Self::suspect_base(base));
        }
        let forecast = self.model.forecast(object, stored)?;
        if footprints
            .iter()
            .any(|footprint| forecast.uncertain.first_in(&footprint.object).is_some())
        {
            return Err(PreviewReason::Field.into());
        }
        Ok(forecast)
    }

    /// Whether the object is of this resource, under the name and namespace of this request.
    fn is_addressed(&self, object: &Value) -> bool {
        let (route, scope) = (self.write.exchange.route, self.write.exchange.scope);
        let name = text(object, "/metadata/name");
        text(object, "/apiVersion") == api_version(&route.group, &route.version)
            && text(object, "/kind") == scope.resource.kind
            && text(object, "/metadata/namespace") == route.namespace
            && !name.is_empty()
            && (route.name.is_empty() || route.name == name)
    }

    /// The pin replaces the caller's preconditions, so those must hold, and the server must not
    /// have demanded one.
    fn is_pinnable(&self, object: &Value, stored: Option<&Value>) -> bool {
        let may_omit_version = stored.is_none() || self.model.updates_unconditionally();
        [
            ("/metadata/resourceVersion", may_omit_version),
            ("/metadata/uid", true),
        ]
        .into_iter()
        .all(|(pointer, may_omit)| {
            match object
                .pointer(pointer)
                .filter(|asked| !asked.is_null() && *asked != "")
            {
                None => may_omit,
                asked => asked == stored.and_then(|stored| stored.pointer(pointer)),
            }
        })
    }

    /// Ends the request if a rule blocks it, once that is sure and the caller may know.
    async fn enforce(&self, judged: &Judged, is_live: bool) -> Result<(), Fallback> {
        let (exchange, route) = (self.write.exchange, self.write.exchange.route);
        let Some(message) = judged.denial() else {
            return Ok(());
        };
        // A rule may break on an object that the server would have refused first.
        if judged
            .results
            .iter()
            .any(|result| result.blocks && result.status == Status::Error)
        {
            return Err(PreviewReason::Refusal.into());
        }
        let old = judged.request.old_object();
        let is_current = async {
            let version = |object: &Value| text(object, "/metadata/resourceVersion").to_owned();
            is_live
                || readable(exchange.stored().await)
                    .is_ok_and(|live| version(&live.unwrap_or_default()) == version(old))
        };
        let (rights, is_current) = tokio::join!(
            exchange.authorize_as(judged.request.target().operation),
            is_current
        );
        // The preview's refusal is in the server's own words.
        rights.map_err(|_| PreviewReason::Refusal)?;
        if !is_current {
            return Err(Fallback::Stale);
        }
        let is_active = |name| {
            exchange
                .lookups
                .namespace(name)
                .is_ok_and(|namespace| text(&namespace, "/status/phase") == "Active")
        };
        if old.is_null() && !route.namespace.is_empty() && !is_active(&route.namespace) {
            return Err(PreviewReason::Refusal.into());
        }
        Err(exchange.deny(judged, message).into())
    }

    fn conclude(
        &self,
        judged: Judged,
        footprints: Vec<Arc<Footprint>>,
        uncertain: UncertainFields,
        reply: &mut Reply,
    ) {
        let (exchange, shared) = (self.write.exchange, self.write.exchange.sender.shared);
        if reply.code.is_success() && !judged.request.dry_run() {
            let path = exchange.route.collection().item(judged.request.name());
            shared.local.recent.keep(path, &reply.headers, &reply.body);
        }
        exchange.warn(&judged, reply);
        let post_commit_check = PostCommitCheck {
            parts: Arc::clone(&shared.parts),
            history: Arc::clone(&shared.local.history),
            judged,
            footprints,
            uncertain,
            reply: reply.clone(),
            elapsed: exchange.started.elapsed(),
        };
        post_commit_check.begin(&shared.upstream.drain);
    }
}

/// A failed read falls back to a preview, which lets RBAC speak before the failure is reported.
fn readable(read: Result<StoredObject, Refusal>) -> Result<Option<Value>, PreviewReason> {
    match read {
        Ok(StoredObject::Read(object)) => Ok(object),
        Ok(StoredObject::Hidden) => Err(PreviewReason::Rights),
        Err(_) => Err(PreviewReason::Refusal),
    }
}
