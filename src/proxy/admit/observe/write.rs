//! Our own verdict on a create, update or patch, while another engine may be live.
//!
//! That engine denies or mutates our preview too. A refused preview gives way to the body, and
//! any change of ours that the other engine already made is undone before our rules run.

use serde_json::Value;

use super::change::ObservedChange;
use super::verdict::ObservedVerdict;
use crate::admission::judge::Judged;
use crate::k8s::forecast;
use crate::k8s::openapi::Schema;
use crate::k8s::patch::carry::{self, Mode};
use crate::k8s::server_generated;
use crate::proxy::admit::preview::Preview;
use crate::proxy::admit::stored::StoredObject;
use crate::proxy::admit::write::Write;
use crate::proxy::classify::Action;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Reply;

impl Write<'_> {
    pub(super) async fn observe(mut self) -> Result<ObservedVerdict, Refusal> {
        let exchange = self.exchange;
        let stored = match exchange.route.action {
            Action::Create => StoredObject::Read(None),
            _ => exchange.stored().await?,
        };
        let dry_run = match self.has_dry_run() {
            true => Some(self.dry_run(&self.payload).await?),
            false => None,
        };
        let stored = self.resolve_stored(stored, dry_run.as_ref()).await?;
        let (stored, schema) = (stored.as_ref(), self.schema().await?);
        let preview = self.preview_or_access(dry_run, stored).await?;
        let sent = self.as_sent(&self.payload, stored, &schema);
        let is_from_body = preview.is_none();
        let (sent, before, mut object) = match preview {
            Some(preview) => {
                let sent = sent.unwrap_or_default();
                let before = self.unmutated(preview.clone(), &sent, stored, &schema)?;
                (sent, before, Some(preview))
            }
            None => sent.map(|sent| (sent.clone(), forecast::with_defaults(sent), None))?,
        };
        let mut judged = self.mutate(self.operation(stored), before.clone(), stored)?;
        let change = ObservedChange::between(before, judged.request.object().clone());
        let is_made = |preview: &Value| {
            (change.as_ref()).is_some_and(|it| it.missing_from(preview).is_none())
        };
        if judged.denial().is_none() {
            if let Some(preview) = object.take_if(|preview| !is_made(preview)) {
                let mutated = self.mutated(&self.payload, Preview::Object(preview), stored);
                match mutated.await {
                    Ok(candidate) => object = candidate.map(|candidate| candidate.object),
                    Err(Refusal::Denied(message)) => judged.objection = Some(message),
                    // The other engine may refuse the mutated form, which then goes undefaulted.
                    Err(_) => {}
                }
            }
            let object = object.unwrap_or_else(|| judged.request.into_object());
            let attributes = self.attributes(self.operation(stored), object, stored);
            let objection = judged.objection;
            judged = exchange.evaluate(attributes, judged.results).await?;
            judged.objection = objection.or(judged.objection);
            self.observe_policy_review(&mut judged, &sent);
        }
        Ok(ObservedVerdict {
            judged: vec![judged],
            change,
            is_from_body,
        })
    }

    /// `None` where the server shows no object to a caller who may make the write.
    async fn preview_or_access(
        &self,
        dry_run: Option<Reply>,
        stored: Option<&Value>,
    ) -> Result<Option<Value>, Refusal> {
        let route = self.exchange.route;
        match dry_run {
            Some(reply) if reply.code.is_success() => {
                return self.previewed_object(&reply).map(Some);
            }
            // A patch means nothing without the object that it changes.
            Some(reply) if self.is_stored_hidden && route.action == Action::Patch => {
                return Err(reply.into());
            }
            _ => {}
        }
        self.exchange.authorize_as(self.operation(stored)).await?;
        Ok(None)
    }

    /// The preview without our own change, if the other engine made it: a rule may not be idempotent.
    fn unmutated(
        &self,
        mut preview: Value,
        sent: &Value,
        stored: Option<&Value>,
        schema: &Schema,
    ) -> Result<Value, Refusal> {
        server_generated::scrub(&mut preview, sent, stored);
        if sent.is_null() || !self.has_mutate_rules(self.operation(stored)) {
            return Ok(preview);
        }
        let trial = self.mutated_object(self.operation(stored), sent, stored)?;
        if let Some(change) = ObservedChange::between(sent.clone(), trial)
            && change.missing_from(&preview).is_none()
        {
            carry::carry(
                &change.after,
                sent,
                &mut preview,
                schema.root(),
                Mode::Whole,
            );
        }
        Ok(preview)
    }

    fn observe_policy_review(&self, judged: &mut Judged, sent: &Value) {
        if !self.exchange.is_reviewed {
            return;
        }
        let (policies, request) = (&self.exchange.parts().policies, &judged.request);
        for document in [sent, request.object()]
            .into_iter()
            .filter(|it| !it.is_null())
        {
            match policies.review(document, request.old_object()) {
                Ok(warnings) => judged.notes.extend(warnings),
                Err(message) => judged.objection = Some(message),
            }
        }
    }
}
