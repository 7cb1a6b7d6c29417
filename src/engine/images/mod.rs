//! Rules about container images.
//!
//! A rule that verifies runs in two phases. After all mutation, `pin` turns each tag into a digest.
//! Validation then verifies what the object names, so the digest that passes is the one that is
//! stored, and nothing is carried from one phase to the other.

mod alone;
mod attestors;
mod entries;
mod manifests;
mod metadata;
mod registry;
mod variable;

use serde_json::Value;

pub(crate) use self::alone::{ImageRule, ResolvedTrust};
pub(super) use self::attestors::{Accepted, ResolvedAttestor, Settings};
pub(super) use self::manifests::verify_manifest;
pub(super) use self::metadata::{for_cel, for_context};
pub(super) use self::registry::{Refusal, Registry};
pub(super) use self::variable::{FoundImage, extract, of_pod, variable};
use super::cel;
use super::effect::Effect;
use super::filter::{FilterMatcher, Requester};
use super::result::Status;
use super::rule::{Response, unmet_preconditions};
use super::run::Run;
use super::scope::Frame;
use crate::k8s::attributes::Operation;
use crate::k8s::image::Image;
use crate::k8s::pointer::items;
use crate::k8s::reference::is_terminating;
use crate::policy::{DigestChecks, ImageVerification};

const UNCHANGED: &str = "the update leaves the images as they are";

/// `None` if the rule is about none of the object's images.
pub(super) fn verify(verification: &ImageVerification, frame: &Frame) -> Option<Response> {
    match verification {
        ImageVerification::Entries(all) => entries::verify(all, frame),
        ImageVerification::Cel(policy) => Some(cel::verify_images(policy, frame.run)),
    }
}

/// `None` unless it changes the object. Verification reports whatever goes wrong here.
pub(super) fn pin(verification: &ImageVerification, frame: &Frame) -> Option<Response> {
    let pins = match verification {
        ImageVerification::Entries(all) => entries::pins(all, frame),
        ImageVerification::Cel(policy) => cel::image_pins(policy, frame.run),
    };
    if pins.is_empty() {
        return None;
    }
    let mut object = frame.run.request.object().clone();
    for Pin { pointer, image } in pins {
        *object.pointer_mut(&pointer)? = image.into();
    }
    Some(Response {
        effects: vec![Effect::PatchAdmitted(object)],
        ..Response::new(Status::Pass, "mutated image digest")
    })
}

pub(super) struct Pin {
    pointer: String,
    image: String,
}

impl FoundImage<'_> {
    /// A ReplicaSet that differed from its Deployment's template would be made again, without end.
    fn may_be_pinned(&self, run: &Run) -> bool {
        let request = run.request;
        !(self.is_computed || request.object_kind() == "ReplicaSet" && is_owned(request.object()))
    }

    /// `None` if it has a digest, must not be changed, or cannot be resolved.
    pub(super) fn pin(&self, run: &Run, registry: &Registry) -> Option<Pin> {
        let image = self.parse().ok()?;
        if !image.digest.is_empty() || !self.may_be_pinned(run) {
            return None;
        }
        let digest = registry.resolve(&image).ok()?.digest;
        // A CEL policy matches images as they are written, so it must still find this one.
        let tagged = match run.policy.key().kind.is_cel() {
            true => self.written.clone(),
            false => image.reference_with_tag(),
        };
        Some(Pin {
            pointer: self.pointer.clone(),
            image: format!("{tagged}@{digest}"),
        })
    }
}

impl FoundImage<'_> {
    /// Refuses a tag that should have been a digest by now. `named` names the image in a refusal.
    pub(super) fn check_digest(
        &self,
        image: &Image,
        digests: DigestChecks,
        registry: &Registry,
        named: impl Fn(Refusal) -> Refusal,
        missing: String,
    ) -> Result<(), Refusal> {
        let run = registry.run;
        if !image.digest.is_empty() {
            return Ok(());
        }
        let was_due = digests.mutate_digest && !run.is_scan && self.may_be_pinned(run);
        if was_due {
            // This tells why it was not pinned.
            registry.resolve(image).map_err(&named)?;
        }
        match (digests.verify_digest, was_due) {
            (true, _) => Err(Refusal::Failed(missing)),
            (false, true) => Err(named(Refusal::Unknown(
                "its tag was not pinned to a digest; try again".to_owned(),
            ))),
            (false, false) => Ok(()),
        }
    }
}

fn is_owned(object: &Value) -> bool {
    let owners = items(object, "/metadata/ownerReferences").iter();
    owners
        .filter_map(|it| it.get("controller"))
        .any(|it| *it == true)
}

/// Removes the images that an update leaves alone, where refusing it would stop none from running:
/// an old ReplicaSet must scale down, and a finalizer must go. Returns the skip, if none is left.
pub(super) fn drop_unchanged(
    found: &mut Vec<FoundImage>,
    run: &Run,
    old_images: impl FnOnce(&Run) -> Vec<(String, String)>,
) -> Option<Response> {
    let (request, old) = (run.request, run.request.old_object());
    let is_exempt = request.target().operation == Operation::Update
        && (is_owned(old)
            || is_terminating(old)
            || request.object_kind() == "Job"
            || request.target().subresource == "ephemeralcontainers");
    if !is_exempt || found.is_empty() {
        return None;
    }
    // Or a label could bring an object under the rule with its images unseen.
    let replay = request.replay();
    let before = Run::new(&replay, run.facts, run.policy, run.rule);
    let matcher = FilterMatcher {
        request: &replay,
        facts: run.facts,
        requester: Requester::Actual,
    };
    if matcher.matches_rule(run.rule) != Ok(true)
        || !matches!(cel::match_conditions_hold(&before), Ok(true))
        || unmet_preconditions(&Frame::root(&before)).is_some()
    {
        return None;
    }
    let known = std::collections::HashSet::<_>::from_iter(old_images(&before));
    found.retain(|it| !known.contains(&it.identity()));
    (found.is_empty()).then(|| Response::new(Status::Skip, UNCHANGED))
}

impl FoundImage<'_> {
    /// What an update must keep, for the image to count as unchanged.
    pub(super) fn identity(&self) -> (String, String) {
        (self.pointer.clone(), self.written.clone())
    }
}

impl Refusal {
    /// As in Kyverno, `required` and `verifyDigest` deny what `failurePolicy: Ignore` would admit.
    pub(super) fn response(self, digests: DigestChecks, image: Option<&Image>) -> Response {
        let lacks_digest = image.is_some_and(|it| it.digest.is_empty());
        match self {
            Self::Failed(message) => Response::new(Status::Fail, message),
            Self::Unknown(message) => Response {
                ignores_failure_policy: digests.required || digests.verify_digest && lacks_digest,
                ..Response::new(Status::Error, message)
            },
        }
    }
}
