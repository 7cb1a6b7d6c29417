//! Runs the entries of `verifyImages`.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::Value;

use super::attestors::{Accepted, satisfy};
use super::variable::describe;
use super::{FoundImage, Pin, Refusal, Registry, Settings, drop_unchanged};
use crate::engine::result::Status;
use crate::engine::rule::Response;
use crate::engine::run::Run;
use crate::engine::scope::Frame;
use crate::expr::glob::Glob;
use crate::k8s::image::Image;
use crate::k8s::image::signatures::SignatureTrust;
use crate::policy::{Attestation, ConditionUse, Conditions, ImageEntry, RuleMessage};

/// How many images one message names.
const MAX_SHOWN: usize = 10;
/// How many combinations of statements `validate.deny` is tried on.
const MAX_COMBINATIONS: usize = 256;

/// Both spellings count, so that adding a digest to a tag escapes nothing. With no tag, the first
/// ends in a colon, and `repository:*` still matches.
pub(super) fn is_named(entry: &ImageEntry, image: &Image) -> bool {
    let tagged = image.reference_with_tag();
    let whole = format!("{tagged}@{}", image.digest);
    let whole = Some(whole).filter(|_| !image.tag.is_empty() && !image.digest.is_empty());
    let mut spellings = [tagged, image.reference()].into_iter().chain(whole);
    spellings.any(|it| any_matches(&entry.references, &it))
}

/// Beside a digest, a tag is only the sender's word.
pub(super) fn is_skipped(entry: &ImageEntry, image: &Image) -> bool {
    any_matches(&entry.skipped, &image.reference())
}

/// Whether a digest would cost it its skip.
pub(super) fn is_skipped_by_tag(entry: &ImageEntry, image: &Image) -> bool {
    let pinned = Image {
        digest: format!("sha256:{:064}", 0),
        ..image.clone()
    };
    is_skipped(entry, image) && !is_skipped(entry, &pinned)
}

fn any_matches(globs: &[Glob], text: &str) -> bool {
    globs.iter().any(|glob| glob.matches(text))
}

/// Those that some entry names. One that cannot be read may be any image.
fn candidates<'r>(
    entries: &[ImageEntry],
    run: &'r Run,
) -> Result<Vec<FoundImage<'r>>, Box<Response>> {
    let failure = |error| {
        Box::new(Response::new(
            Status::Fail,
            format!("failed to extract images: {error}"),
        ))
    };
    let mut found = run.found_images().map_err(failure)?;
    found.retain(|it| {
        (it.parse().ok()).is_none_or(|image| entries.iter().any(|entry| is_named(entry, &image)))
    });
    let old_images = |before: &Run| {
        let all = before.found_images().unwrap_or_default();
        all.iter().map(FoundImage::identity).collect()
    };
    drop_unchanged(&mut found, run, old_images).map_or(Ok(found), |skip| Err(Box::new(skip)))
}

pub(super) fn pins(entries: &[ImageEntry], frame: &Frame) -> Vec<Pin> {
    let (run, mut pins) = (frame.run, Vec::new());
    let found = candidates(entries, run).unwrap_or_default();
    for entry in entries.iter().filter(|it| it.digests.mutate_digest) {
        let registry = Registry::new(run, &entry.secrets).with_pull_secrets();
        let is_due = |image: Image| is_named(entry, &image) && !is_skipped_by_tag(entry, &image);
        let due = found.iter().filter(|it| it.parse().is_ok_and(is_due));
        pins.extend(due.filter_map(|it| it.pin(run, &registry)));
    }
    pins
}

pub(super) fn verify(entries: &[ImageEntry], frame: &Frame) -> Option<Response> {
    let run = frame.run;
    let found = match candidates(entries, run) {
        Ok(found) => found,
        Err(response) => return Some(*response),
    };
    let mut responses = Vec::new();
    for entry in entries {
        let registry = Registry::new(run, &entry.secrets).with_pull_secrets();
        let mut seen = HashSet::new();
        for each in found.iter().filter(|it| seen.insert(&it.written)) {
            responses.push(match each.parse() {
                Err(cause) => Response::new(Status::Fail, cause),
                Ok(image) if !is_named(entry, &image) => continue,
                Ok(image) => judge(entry, each, &image, &registry, frame)
                    .unwrap_or_else(|refusal| refusal.response(entry.digests, Some(&image))),
            });
        }
    }
    let statuses = [Status::Fail, Status::Error, Status::Pass, Status::Skip];
    let status = (statuses.into_iter()).find(|it| responses.iter().any(|own| own.status == *it))?;
    let is_refusal = |status| matches!(status, Status::Fail | Status::Error);
    responses.retain(|it| it.status == status || is_refusal(it.status));
    let mut messages = Vec::from_iter(responses.iter().map(|it| it.message.to_string()));
    messages.dedup();
    if messages.len() > MAX_SHOWN {
        let more = messages.drain(MAX_SHOWN..).count();
        messages.push(format!("and {more} more"));
    }
    Some(Response {
        ignores_failure_policy: responses.iter().any(|it| it.ignores_failure_policy),
        ..Response::new(status, messages.join("; "))
    })
}

pub(super) fn judge(
    entry: &ImageEntry,
    found: &FoundImage,
    image: &Image,
    registry: &Registry,
    frame: &Frame,
) -> Result<Response, Refusal> {
    let (run, digests, name) = (frame.run, entry.digests, &found.written);
    let failed = |refusal: Refusal| refusal.after(format_args!("failed to verify image {name}"));
    if !(digests.mutate_digest && is_skipped_by_tag(entry, image)) {
        found.check_digest(
            image,
            digests,
            registry,
            failed,
            format!("missing digest for {name}"),
        )?;
    }
    if is_skipped(entry, image) {
        let message = format!("skipping image reference {name}");
        return Ok(Response::new(Status::Skip, message));
    }
    if !entry.verifies() {
        return Ok(Response::new(
            Status::Pass,
            format!("accepted image {name}"),
        ));
    }
    let resolved = registry.resolve(image).map_err(failed)?;
    let verifier = EntryVerifier {
        registry,
        frame,
        variable: Value::from(describe(Image {
            digest: resolved.digest.clone(),
            ..image.clone()
        })),
        image: resolved,
    };
    let attempt = || {
        run.explain(|steps| steps.image(name, &verifier.image.digest));
        verifier.verify(entry)
    };
    (registry.judge(entry.uses_cache, attempt, Result::is_ok)).map_err(failed)?;
    let what = match entry.attestations.is_empty() {
        true => "signatures",
        false => "attestations",
    };
    let message = format!("verified image {what} for {name}");
    Ok(Response::new(Status::Pass, message))
}

/// Judges one resolved image.
struct EntryVerifier<'a> {
    registry: &'a Registry<'a>,
    frame: &'a Frame<'a>,
    image: Image,
    /// The variable `image`.
    variable: Value,
}

/// Statements that a trusted signer made, and whether they are Notary's.
type Statements = (Accepted, bool);

fn predicates((accepted, is_notary): &Statements) -> impl Iterator<Item = &Value> {
    accepted.iter().map(move |signed| match is_notary {
        true => &signed.payload,
        false => signed.payload.get("predicate").unwrap_or(&Value::Null),
    })
}

impl EntryVerifier<'_> {
    fn verify(&self, entry: &ImageEntry) -> Result<(), Refusal> {
        for set in &entry.attestors {
            satisfy(set, &self.frame.all(), &|attestor, trust| {
                (attestor.signed(trust, self.registry, &self.image, None)).map(drop)
            })?;
        }
        let mut named = Vec::new();
        for attestation in &entry.attestations {
            let statements = self.attested(attestation)?;
            named.extend(attestation.name.as_deref().map(|name| (name, statements)));
        }
        match &entry.deny {
            Some((conditions, message)) => self.deny(conditions, message.as_ref(), &named),
            None => Ok(()),
        }
    }

    fn attested(&self, attestation: &Attestation) -> Result<Vec<Statements>, Refusal> {
        let view = self.frame.all();
        let kind = Settings::text(&view, &attestation.predicate_type)?;
        let counted = RefCell::new(Vec::new());
        for set in &attestation.attestors {
            satisfy(set, &view, &|attestor, trust| {
                let accepted = attestor.signed(trust, self.registry, &self.image, Some(&kind))?;
                let statements = (accepted, matches!(trust, SignatureTrust::Notary(_)));
                for predicate in predicates(&statements) {
                    self.meets(&attestation.conditions, predicate, &kind)?;
                }
                counted.borrow_mut().push(statements);
                Ok(())
            })?;
        }
        Ok(counted.into_inner())
    }

    /// The signer chooses what a predicate holds, so an error in a condition is a failure.
    fn meets(&self, blocks: &[Conditions], predicate: &Value, kind: &str) -> Result<(), Refusal> {
        let fields = predicate.as_object().into_iter().flatten();
        let mut data = vec![("image", &self.variable)];
        data.extend(fields.map(|(name, value)| (name.as_str(), value)));
        let frame = self.frame.with_data(data);
        let view = frame.all();
        let failed =
            |cause: String| Refusal::Failed(format!("attestation checks failed for {kind}{cause}"));
        for block in blocks {
            let decision = view.decide(block, ConditionUse::Exempt);
            let decision = decision.map_err(|error| failed(format!(": {error}")))?;
            if !decision.holds {
                let messages = decision.messages.iter();
                return Err(failed(
                    messages
                        .map(|it| format!(": {}", view.message(it)))
                        .collect(),
                ));
            }
        }
        Ok(())
    }

    /// No choice among several statements of a type may be denied.
    fn deny(
        &self,
        conditions: &Conditions,
        message: Option<&RuleMessage>,
        named: &[(&str, Vec<Statements>)],
    ) -> Result<(), Refusal> {
        let mut choices = vec![vec![("image", &self.variable)]];
        for (name, statements) in named {
            let all = Vec::from_iter(statements.iter().flat_map(predicates));
            if choices.len() * all.len() > MAX_COMBINATIONS {
                return Err(Refusal::Failed(format!(
                    "its attestations combine in more than the limit of {MAX_COMBINATIONS} ways"
                )));
            }
            let extended = choices.iter().flat_map(|earlier| {
                (all.iter()).map(|it| [earlier.as_slice(), &[(*name, *it)]].concat())
            });
            choices = extended.collect();
        }
        for data in choices {
            let frame = self.frame.with_data(data);
            let view = frame.all();
            let decision = view.decide(conditions, ConditionUse::Restrict);
            let decision =
                decision.map_err(|error| Refusal::Failed(format!(".validate: {error}")))?;
            if decision.holds {
                let messages = message.into_iter().chain(decision.messages);
                let text: String = messages
                    .map(|it| format!(": {}", view.message(it)))
                    .collect();
                return Err(Refusal::Failed(format!(
                    "its attestations are denied{text}"
                )));
            }
        }
        Ok(())
    }
}
