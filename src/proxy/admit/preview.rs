//! Finds out what a write would store.

use http::StatusCode;
use http::header::WARNING;
use serde_json::{Value, json};

use super::handover::{MutatedBy, may_have_lost_proof};
use super::payload::Payload;
use super::write::Write;
use crate::admission::webhook::handover::PREVIEW_DRY_RUN;
use crate::k8s::collection::api_version;
use crate::k8s::openapi::Schema;
use crate::k8s::pointer::text;
use crate::proxy::classify::Action;
use crate::proxy::query::Query;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Reply;

pub(super) enum Preview {
    Object(Value),
    /// The server refused the write, and a mutation may yet repair it.
    Refused(Reply),
    /// The stored object, or the webhook's registration, is changing.
    Raced,
    /// The webhook mutates this write, and the reply shows what it made of it.
    Mutated(Result<Value, Reply>),
}

impl Write<'_> {
    /// Whether the server's dry run shows the object. That of an eviction or a binding is a Status.
    pub(super) fn has_dry_run(&self) -> bool {
        let route = self.exchange.route;
        let answers_with_status = matches!(
            (
                route.group.as_str(),
                route.resource.as_str(),
                route.subresource.as_str()
            ),
            ("", "pods", "eviction" | "binding") | ("", "bindings", _)
        );
        !self.exchange.is_aggregated() && !answers_with_status
    }

    pub(super) async fn dry_run(&self, payload: &Payload) -> Result<Reply, Refusal> {
        let query = || Self::as_dry_run(self.query.clone());
        let reply = self
            .exchange
            .dry_run(payload.message(query(), None)?)
            .await?;
        if !(self.expects_webhook() && may_have_lost_proof(&reply.headers)) {
            return Ok(reply);
        }
        // Warnings of unknown fields come first, and a caller can cause any number of them.
        let message = payload.message(query().with("fieldValidation", &["Ignore"]), None)?;
        let mut quieter = self.exchange.dry_run(message).await?;
        if !quieter.code.is_success() {
            for warning in reply.headers.get_all(WARNING) {
                quieter.headers.append(WARNING, warning.clone());
            }
        }
        Ok(quieter)
    }

    pub(super) fn as_dry_run(query: Query) -> Query {
        // Any other mode is the caller's mistake, and the server's to refuse.
        let is_valid = query.all("dryRun").all(|mode| mode == "All");
        match is_valid {
            true => query.with("dryRun", &PREVIEW_DRY_RUN),
            false => query,
        }
    }

    /// Reads a dry run that should have started from `stored`.
    pub(super) async fn read_dry_run(
        &self,
        mut reply: Reply,
        stored: Option<&Value>,
    ) -> Result<Preview, Refusal> {
        let by_webhook = match self.mutator(&mut reply, stored).await? {
            MutatedBy::Undecided => return Ok(Preview::Raced),
            mutator => mutator == MutatedBy::Webhook,
        };
        if !reply.code.is_success() {
            return Ok(if by_webhook {
                Preview::Mutated(Err(reply))
            } else {
                Preview::Refused(reply)
            });
        }
        let object = self.previewed_object(&reply)?;
        let route = self.exchange.route;
        let version = |object| text(object, "/metadata/resourceVersion");
        let is_current = match stored {
            Some(stored) => {
                // A hidden object's version is not known until a preview succeeds.
                let is_unknown = self.is_stored_hidden && version(stored).is_empty();
                reply.code != StatusCode::CREATED
                    && (is_unknown || version(stored) == version(&object))
            }
            None => reply.code == StatusCode::CREATED || route.action == Action::Create,
        };
        Ok(match (is_current, by_webhook) {
            (false, _) => Preview::Raced,
            (true, true) => Preview::Mutated(Ok(object)),
            (true, false) => Preview::Object(object),
        })
    }

    /// The object in a successful dry run, as admission saw it.
    pub(super) fn previewed_object(&self, reply: &Reply) -> Result<Value, Refusal> {
        let mut object = reply.json()?;
        if self.exchange.route.subresource == "token" {
            // Admission runs before the token is issued.
            json_patch::merge(&mut object, &json!({"status": {"token": ""}}));
        }
        Ok(object)
    }

    /// The preview of an amended payload.
    pub(super) async fn preview(
        &self,
        payload: &Payload,
        stored: Option<&Value>,
        schema: &Schema,
    ) -> Result<Option<Value>, Refusal> {
        if !self.has_dry_run() {
            return self.as_sent(payload, stored, schema).map(Some);
        }
        match self
            .read_dry_run(self.dry_run(payload).await?, stored)
            .await?
        {
            Preview::Object(object) => Ok(Some(object)),
            Preview::Refused(reply) if !self.lost_race(&reply) => Err(reply.into()),
            // The webhook has come to life since the first preview, and would mutate a second time.
            Preview::Refused(_) | Preview::Raced | Preview::Mutated(_) => Ok(None),
        }
    }

    /// The object as the caller described it, with what the path says of it filled in.
    pub(super) fn as_sent(
        &self,
        payload: &Payload,
        stored: Option<&Value>,
        schema: &Schema,
    ) -> Result<Value, Refusal> {
        let mut object = payload.project(stored, schema.root())?;
        self.fill_from_path(&mut object);
        Ok(object)
    }

    pub(super) fn fill_from_path(&self, object: &mut Value) {
        let (route, kind) = (self.exchange.route, self.exchange.scope.object_kind());
        let mut fill = |pointer: &str, value: &str| {
            if !value.is_empty() && text(object, pointer).is_empty() {
                let nested = pointer.rsplit('/').filter(|key| !key.is_empty());
                json_patch::merge(
                    object,
                    &nested.fold(json!(value), |inner, key| json!({key: inner})),
                );
            }
        };
        fill("/apiVersion", &api_version(&kind.group, &kind.version));
        fill("/kind", &kind.kind);
        fill("/metadata/namespace", &route.namespace);
        fill("/metadata/name", route.known_name().unwrap_or_default());
    }

    /// The first preview where the server offers none: the body itself, which then goes on in the
    /// very form that was judged.
    pub(super) async fn judge_body(
        &self,
        stored: Option<&Value>,
    ) -> Result<(Payload, Value), Refusal> {
        let schema = match self.payload {
            Payload::StrategicPatch(_) => Some(self.schema().await?).filter(Schema::is_known),
            Payload::Apply { .. } => None,
            _ => Some(Schema::default()),
        };
        let schema = schema.ok_or_else(|| {
            let why = "kubegate cannot judge this kind of patch on an aggregated API: use a merge patch or a PUT";
            Refusal::Forbidden(why.to_owned())
        })?;
        let object = self.as_sent(&self.payload, stored, &schema)?;
        for pointer in ["/metadata/resourceVersion", "/metadata/uid"] {
            let asked = text(&object, pointer);
            if stored
                .is_some_and(|stored| !matches!(asked, "" | "0") && asked != text(stored, pointer))
            {
                let why = "the object has been modified; please apply your changes to the latest version and try again";
                return Err(Refusal::Conflict(why.to_owned()));
            }
        }
        let payload = match &self.payload {
            Payload::Verbatim { bytes, .. } if bytes.is_empty() => self.payload.clone(),
            payload => payload.describing(payload.project(stored, schema.root())?, stored),
        };
        Ok((payload, object))
    }
}
