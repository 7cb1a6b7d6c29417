//! Decides a write without a preview, where the preview could not change the verdict.
//!
//! The object is forecast, judged and committed, pinned to the stored version that it was built
//! on. Whatever is not certain falls back to a preview, before anything has been stored.

mod applied;
mod comparison;
mod decision;
mod grants;
mod history;
mod patched;
mod post_commit_check;
mod recent;

use std::sync::{Arc, OnceLock};

use http::header::ACCEPT;

use super::body;
use super::payload::Payload;
use super::write::Write;
use crate::cluster::discovery::Origin;
use crate::cluster::lookup_scope::Authorization;
use crate::cluster::mutators::Prediction;
use crate::k8s::collection::api_version;
use crate::k8s::forecast::{CannotForecast, Model};
use crate::proxy::headers;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Reply;
use decision::LocalDecision;
use grants::Grants;
use history::ForecastHistory;
pub(super) use recent::RecentObjects;

/// Parsed, a body can take a hundred times its size. The server bears that for a preview.
const MAX_BODY: usize = 256 << 10;

/// What local decisions remember from one request to the next.
#[derive(Default)]
pub(super) struct LocalState {
    pub(super) recent: RecentObjects,
    grants: Grants,
    history: Arc<ForecastHistory>,
}

/// Why a write is previewed.
#[derive(Clone, Copy)]
pub(super) enum PreviewReason {
    Forced,
    /// A subresource, a policy, or a kind or definition that is not modelled.
    Kind,
    /// A large or YAML body, or a reply in a form that the post-commit check cannot read.
    Form,
    /// The caller may not make this write under every name, or nobody may read the stored object.
    Rights,
    /// Another mutating webhook or policy may match, or our own.
    Mutator,
    /// What else mutates is not known at present.
    MutatorsUnknown,
    /// The object holds an unknown or unmodelled field, or has no name yet.
    Object,
    /// A rule reads or changes what the server may set.
    Field,
    /// The outcome of the patch or apply is not certain.
    Patch,
    /// The server has refused the write, or is likely to.
    Refusal,
    /// Too few previews have agreed with the forecast so far.
    Unproven,
    Sampled,
    Disproved,
}

impl PreviewReason {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Forced => "forced",
            Self::Kind => "kind",
            Self::Form => "form",
            Self::Rights => "rights",
            Self::Mutator => "mutator",
            Self::MutatorsUnknown => "mutators_unknown",
            Self::Object => "object",
            Self::Field => "field",
            Self::Patch => "patch",
            Self::Refusal => "refusal",
            Self::Unproven => "unproven",
            Self::Sampled => "sampled",
            Self::Disproved => "disproved",
        }
    }
}

/// Why a local decision ended without a commit.
pub(super) enum Fallback {
    Preview(PreviewReason),
    Refused(Refusal),
    /// The stored object was not the live one.
    Stale,
}

impl From<PreviewReason> for Fallback {
    fn from(reason: PreviewReason) -> Self {
        Self::Preview(reason)
    }
}

impl From<Refusal> for Fallback {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::UnauthorizedLookup(_) => PreviewReason::Rights.into(),
            refusal => Self::Refused(refusal),
        }
    }
}

impl From<CannotForecast> for Fallback {
    fn from(_: CannotForecast) -> Self {
        PreviewReason::Object.into()
    }
}

impl Write<'_> {
    /// `None` when the write needs a preview.
    pub(super) async fn decide_locally(&self) -> Option<Result<Reply, Refusal>> {
        let metrics = &self.exchange.parts().metrics;
        let compared = OnceLock::new();
        let outcome = match self.model().await {
            Ok(model) => {
                let local = LocalDecision {
                    write: self,
                    model,
                    compared: &compared,
                };
                local.decide().await
            }
            Err(reason) => Err(reason.into()),
        };
        let decided = match outcome {
            Ok(reply) => Ok(Ok(reply)),
            Err(Fallback::Refused(refusal)) => Ok(Err(refusal)),
            Err(Fallback::Preview(reason)) => Err(reason),
            Err(Fallback::Stale) => Err(PreviewReason::Refusal),
        };
        match decided.as_ref().err().or(compared.get()) {
            None => metrics.decided_locally(),
            Some(reason) => metrics.needed_preview(reason.as_str()),
        }
        decided.ok()
    }

    /// How the server treats this kind, if this request may be decided by that alone.
    async fn model(&self) -> Result<Model<'_>, PreviewReason> {
        let (exchange, route) = (self.exchange, self.exchange.route);
        let (scope, parts) = (exchange.scope, exchange.parts());
        let mutators = parts
            .cluster
            .mutators
            .as_ref()
            .ok_or(PreviewReason::Forced)?;
        // A link's warnings depend on fields that no rule's footprint names.
        if !route.subresource.is_empty()
            || exchange.is_aggregated()
            || exchange.is_reviewed
            || exchange.is_trigger
            || parts
                .recorder
                .links
                .is_source(&route.group, &route.resource)
        {
            return Err(PreviewReason::Kind);
        }
        if self.body_size > MAX_BODY || !self.has_plain_forms() {
            return Err(PreviewReason::Form);
        }
        let operations = self.possible_operations();
        // Our webhook's registration trails the policies, so it may be about to match.
        if self.expects_webhook() && operations.iter().any(|op| self.has_mutate_rules(*op)) {
            return Err(PreviewReason::Mutator);
        }
        let (discovery, skipped) = (&parts.cluster.discovery, self.skipped_webhook());
        let prediction =
            mutators.predict(discovery, scope.collection, operations, skipped.as_deref());
        let is_newer = match prediction.await {
            Prediction::Clear { is_newer } => is_newer,
            Prediction::Mutated => return Err(PreviewReason::Mutator),
            Prediction::Unknown => return Err(PreviewReason::MutatorsUnknown),
        };
        let model = if scope.resource.origin == Origin::BuiltIn {
            Model::built_in(
                &api_version(&route.group, &route.version),
                &scope.resource.kind,
                is_newer,
            )
        } else {
            discovery
                .model(scope.resource, scope.collection)
                .await
                .map(Model::Custom)
        };
        let model = model.ok_or(PreviewReason::Kind)?;
        if !exchange.sender.shared.local.grants.cover(exchange).await {
            return Err(PreviewReason::Rights);
        }
        exchange.lookups.authorize(Authorization::Recent);
        Ok(model)
    }

    /// The server's YAML differs from ours in corners. It may also fail to make a Table of an
    /// object that it has just stored, and the post-commit check can read neither form of reply.
    fn has_plain_forms(&self) -> bool {
        let is_plain = |media_type: &[u8]| {
            ["application/json", body::PROTOBUF, "*/*"]
                .iter()
                .any(|plain| plain.as_bytes() == media_type)
        };
        let mut accepted = headers::entries(&self.exchange.sender.head.headers, &ACCEPT);
        accepted.all(is_plain)
            && !matches!(&self.payload, Payload::Verbatim { media_type, .. } if !is_plain(media_type.as_bytes()))
    }
}
