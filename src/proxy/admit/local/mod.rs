//! Decides a write without a preview, where the preview could not change the verdict.
//!
//! The object is forecast, judged and committed, pinned to the stored version that it was built
//! on. Whatever is not certain falls back to a preview, before anything has been stored.

mod comparison;
mod decision;
mod forecast;
mod grants;
mod history;
mod mutation;
mod other_mutators;
mod patched;
mod post_commit_check;
mod recent;

use std::sync::{Arc, Mutex, OnceLock};

use http::header::ACCEPT;

use super::body;
use super::exchange::Exchange;
use super::payload::Payload;
use super::write::Write;
use crate::cluster::discovery::ResourceOrigin;
use crate::cluster::lookup_scope::Authorization;
use crate::cluster::mutators::Mutator;
use crate::k8s::collection::api_version;
use crate::k8s::forecast::{CannotForecast, Model};
use crate::k8s::match_resources::Written;
use crate::policy::Phase;
use crate::proxy::headers;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Reply;
use decision::LocalDecision;
use grants::Grants;
use history::ForecastHistory;
use other_mutators::Conditions;
pub(super) use recent::RecentObjects;

/// Parsed, a body can take a hundred times its size. The server bears that for a preview.
const MAX_BODY: usize = 256 << 10;

/// What local decisions remember from one request to the next.
#[derive(Default)]
pub(super) struct LocalState {
    pub(super) recent: RecentObjects,
    grants: Grants,
    history: Arc<ForecastHistory>,
    conditions: Conditions,
    /// The digest of the policies that a preview last showed our webhook to share.
    shared_policies: Mutex<String>,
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
    /// Another mutating webhook or policy may match, or our own may change the object further.
    Mutator,
    /// What else mutates is not known at present.
    MutatorsUnknown,
    /// The object holds an unknown or unmodelled field.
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

impl Exchange<'_> {
    /// Counts a write that needed a preview for `reason`, or else needed none.
    pub(super) fn count(&self, reason: Option<PreviewReason>) {
        let metrics = &self.parts().metrics;
        match reason {
            None => metrics.decided_locally(),
            Some(reason) => metrics.needed_preview(reason.as_str()),
        }
    }

    /// Lets RBAC speak without a dry run, by what it has said lately.
    pub(super) async fn require_grant(&self) -> Result<(), PreviewReason> {
        if !self.sender.shared.local.grants.cover(self).await {
            return Err(PreviewReason::Rights);
        }
        self.lookups.authorize(Authorization::Recent);
        Ok(())
    }
}

impl Write<'_> {
    /// `None` when the write needs a preview.
    pub(super) async fn decide_locally(&self) -> Option<Result<Reply, Refusal>> {
        let (outcome, compared) = match self.qualify().await {
            Ok(local) => (local.decide().await, local.compared.get().copied()),
            Err(reason) => (Err(reason.into()), None),
        };
        let decided = match outcome {
            Ok(reply) => Ok(Ok(reply)),
            Err(Fallback::Refused(refusal)) => Ok(Err(refusal)),
            Err(Fallback::Preview(reason)) => Err(reason),
            Err(Fallback::Stale) => Err(PreviewReason::Refusal),
        };
        (self.exchange).count(decided.as_ref().err().copied().or(compared));
        decided.ok()
    }

    /// All that can be checked before the object is known.
    async fn qualify(&self) -> Result<LocalDecision<'_>, PreviewReason> {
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
        let is_covered = |mutator: &Mutator| {
            operations.iter().any(|&operation| {
                mutator.may_match(Written {
                    collection: scope.collection,
                    operation,
                    name: scope.name,
                })
            })
        };
        let (discovery, own) = (
            &parts.cluster.discovery,
            parts.webhook.as_ref().map(|it| it.name()),
        );
        let found = mutators.candidates(discovery, is_covered, own.as_deref());
        let mut mutators = found.await.ok_or(PreviewReason::MutatorsUnknown)?;
        // Our webhook's registration trails the policies, so it may be about to match.
        let meets_own_webhook =
            self.expects_webhook() || mutators.has_own_webhook && !exchange.sender.skips_webhook();
        // The webhook might then get another answer than we did.
        let varies = |operation: &_| {
            (exchange.rules(*operation)).any_in(Phase::Mutate, |it| it.looks_up || it.varies)
        };
        if mutators.has_vendor_plugins || meets_own_webhook && operations.iter().any(varies) {
            return Err(PreviewReason::Mutator);
        }
        let model = if scope.resource.origin == ResourceOrigin::BuiltIn {
            Model::built_in(
                &api_version(&route.group, &route.version),
                &scope.resource.kind,
                mutators.release,
            )
        } else {
            discovery
                .model(scope.resource, scope.collection)
                .await
                .map(Model::Custom)
        };
        let model = model.ok_or(PreviewReason::Kind)?;
        exchange.require_grant().await?;
        other_mutators::narrow(&mut mutators.others, exchange)?;
        Ok(LocalDecision {
            write: self,
            model,
            mutators,
            meets_own_webhook,
            compared: OnceLock::new(),
        })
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
