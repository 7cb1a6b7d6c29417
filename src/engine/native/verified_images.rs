//! A rule that verifies images, as a test that each digest is on the rule's list.
//!
//! In an admission policy the list is among the `variables`. A match condition has none, so there
//! [`binding_part`] binds one part of it. No mutate rule leaves such a rule out: whatever it would
//! have made of an image, the one that is stored must have passed.

use serde_json::Value as Json;
use sha2::{Digest, Sha256};

use super::Untranslatable;
use super::cel::CelTranslator;
use super::code::{Code, call, code};
use super::condition::ConditionResult;
use super::filter::{MatchTranslator, request_namespace};
use super::image_text::{ImageText, is_skipped};
use super::images::MAX_CONTAINERS;
use super::inputs::NamespaceAccess;
use super::logic::{FALSE, TRUE, Test};
use super::reads::ReadSet;
use super::rule::RuleTranslator;
use super::scope::{RuleInput, Scope, request_text};
use super::validation::{TranslatedBody, Violation};
use super::value::{MAP, Value};
use crate::k8s::attributes::Operation;
use crate::k8s::json::at_path;
use crate::k8s::pod_controllers::{CONTAINER_LISTS, pod_path};
use crate::k8s::pointer::{items, text};
use crate::policy::{
    ConditionUse, DigestChecks, FailurePolicy, Filter, ImageEntry, ImageVerification, KindSelector,
    PerImage, Rule, Selected,
};

/// In the denial of a digest that is not on the list.
pub(crate) const UNLISTED: &str = "is not among the digests that kubegate has verified";
const UNPINNED: &str = "has no digest, so the API server cannot tell whether it is signed";
const UNCHECKED: &str = "is in a list of containers whose signatures the policy does not check";
const ADVICE: &str = "write the image that this prints: kubegate verify --namespace";
/// In a match condition: the first and the last bound of a part, and then its images.
const PART: &str = "verified";

/// The start of the names of the variables that hold the list of the rule `original`.
pub(crate) fn variable(original: &str) -> String {
    format!(
        "verified_{}",
        hex::encode(Sha256::digest(original).split_at(8).0)
    )
}

pub(crate) fn has_list(rule: &Rule) -> bool {
    matches!(rule.per_image(), Some(Ok(it)) if !it.lists.is_empty())
}

pub(crate) fn reads_part(condition: &str) -> bool {
    condition.contains(&format!("{PART}[0]"))
}

/// `condition` for the images that sort into one of `parts`.
pub(crate) fn binding_part(condition: &str, parts: &[Vec<&str>], position: usize) -> String {
    let start = |at: usize| parts.get(at).and_then(|it| it.first().copied());
    let bounds = [
        start(position).filter(|_| position > 0).unwrap_or(""),
        start(position + 1).unwrap_or("\u{ffff}"),
    ];
    let images = parts.get(position).into_iter().flatten().chain(&[""]);
    let part = serde_json::json!([bounds, Vec::from_iter(images)]);
    format!("[{part}].exists({PART}, {condition})")
}

/// The `spec` of the Pod in an object, or null. `template` is that of the rule.
pub(crate) fn pod_spec<'o>(object: &'o Json, template: &[String]) -> &'o Json {
    let pod = match pod_path(text(object, "/kind")) {
        Some(path) => at_path(object, path),
        None => at_path(object, template).filter(|_| !template.is_empty()),
    };
    pod.and_then(|it| it.get("spec")).unwrap_or(&Json::Null)
}

/// The images in a Pod's `spec`, as written.
pub(crate) fn references(spec: &Json) -> impl Iterator<Item = &str> {
    let containers = CONTAINER_LISTS
        .iter()
        .flat_map(|it| items(spec, &format!("/{it}")));
    containers.map(|it| text(it, "/image"))
}

/// The containers of some lists of `object`.
fn containers(scope: &Scope, object: &str, lists: &[&str]) -> Code {
    let spec = |path: Option<&[&str]>| match path {
        Some(path) => {
            let pod = (path.iter()).fold(code!("dyn({object})"), |map, key| map.maybe(key));
            Value::new(code!("{pod}.?spec.orValue({{}})"), MAP)
        }
        None => Value::new(code!("dyn({{}})"), MAP),
    };
    let is_pod = |it: &KindSelector| matches!(it.name(), Some("Pod" | "pods"));
    let spec = match scope.rule {
        Some(rule) if !rule.pod_template.is_empty() => spec(Some(&Vec::from_iter(
            rule.pod_template.iter().map(|it| &**it),
        ))),
        Some(rule) if rule.matches.kinds().all(is_pod) => spec(Some(&[])),
        _ => scope.by_pod_path(|_| None, spec),
    };
    let it = Code::fresh();
    let each = lists.iter().map(|list| code!("{it}.?{list}.orValue([])"));
    code!(
        "dyn([{}].map({it}, {})[0])",
        spec.code,
        Code::join(each, " + ")
    )
    .part()
}

/// Tests on one image, for one rule.
struct ImageTranslator<'a> {
    scope: &'a Scope<'a>,
    verification: &'a ImageVerification,
    /// The variable that holds the rule's list. `None` in a match condition.
    list: Option<Code>,
    /// Where an update's unchanged images are not judged.
    is_exempt: Test,
}

/// Some lists of containers, and what makes an image in them a violation.
type Offence<'a> = (Vec<&'a str>, &'a dyn Fn(&ImageText) -> Test);

impl ImageTranslator<'_> {
    fn is_cel(&self) -> bool {
        matches!(self.verification, ImageVerification::Cel(_))
    }

    fn offends(&self, container: &Code, test: &dyn Fn(&ImageText) -> Test) -> Test {
        let is_unchanged = containers(self.scope, "oldObject", &CONTAINER_LISTS).any(|old| {
            let same = |key| code!("{container}.?{key}").is("==", format_args!("{old}.?{key}"));
            same("name") & same("image")
        });
        ImageText::of(container, self.is_cel(), test) & !(self.is_exempt.clone() & is_unchanged)
    }

    /// Unknown where there are so many containers that the server's budget might run out.
    fn any(&self, (lists, test): &Offence) -> Test {
        let may_hold = |all: &Code| {
            code!("{all}.size()").is(">", MAX_CONTAINERS) | all.any(|it| self.offends(it, test))
        };
        match lists.is_empty() {
            true => FALSE,
            false => Test::between(
                FALSE,
                containers(self.scope, "object", lists).bind(may_hold),
            ),
        }
    }

    /// The same with a message, which names the first such image.
    fn violation(&self, (lists, test): &Offence, cause: &str) -> Option<Violation> {
        let (it, all) = (Code::fresh(), containers(self.scope, "object", lists));
        let test = Some(self.offends(&it, test)).filter(|it| *it != FALSE && !lists.is_empty())?;
        let found = code!("{all}.filter({it}, {test})").variable();
        let holds = (code!("{found}.size()").is(">", 0))
            .unknown_if(code!("{all}.size()").is(">", MAX_CONTAINERS));
        let (image, namespace) = (
            code!("string({found}[0].image)"),
            request_namespace().code(),
        );
        let (said, filled, plain) = match cause {
            UNCHECKED => (format!(" {cause}"), code!("''"), ""),
            _ => (
                format!(" {cause}; {ADVICE} "),
                code!("{namespace} + ' ' + {image}"),
                "NAMESPACE IMAGE",
            ),
        };
        Some(Violation {
            filled: Some(code!(
                "('image ' + {image} + {} + {filled})",
                Code::string(&said)
            )),
            ..Violation::new(holds, &format!("an image{said}{plain}"))
        })
    }

    /// Whether the rule names the image, with an entry of which `counts` holds. `None` stands for
    /// a CEL policy.
    fn is_named(
        &self,
        image: &ImageText,
        counts: impl Fn(Option<&ImageEntry>, DigestChecks) -> Test,
    ) -> Test {
        match self.verification {
            ImageVerification::Entries(all) => Test::any(
                all.iter()
                    .map(|it| image.is_named_by(it) & counts(Some(it), it.digests)),
            ),
            ImageVerification::Cel(policy) => {
                image.is_referenced_by(policy, self.scope).unwrap_or(TRUE)
                    & counts(None, policy.digests)
            }
        }
    }

    /// Whether the engine would pin it, or else could pass it only with a registry at hand.
    fn needs_digest(&self, image: &ImageText, only_pins: bool) -> Test {
        let counts = |entry: Option<&ImageEntry>, digests: DigestChecks| match entry {
            _ if only_pins && !digests.mutate_digest => FALSE,
            Some(entry) if digests.mutate_digest => !image.is_skipped_by_tag(entry),
            Some(entry) if !digests.verify_digest => {
                Test::from(entry.verifies()) & !is_skipped(entry, image.by_tag())
            }
            _ => TRUE,
        };
        let is_unreadable = Test::from(!self.is_cel() && !only_pins) & !image.is_valid();
        !image.is_pinned() & self.is_named(image, counts) | is_unreadable
    }

    fn is_unlisted(&self, image: &ImageText, per_image: &PerImage) -> Test {
        let entry = if per_image.reads_tag {
            image.whole.clone()
        } else {
            image.by_digest()
        };
        let is_absent = entry.bind(|entry| match &self.list {
            Some(list) => !list.any(|part| entry.is("in", part)),
            None => {
                entry.is(">=", format_args!("{PART}[0][0]"))
                    & entry.is("<", format_args!("{PART}[0][1]"))
                    & !entry.is("in", format_args!("{PART}[1]"))
            }
        });
        let counts = |entry: Option<&ImageEntry>, _| {
            entry.map_or(TRUE, |it| {
                Test::from(it.verifies()) & !is_skipped(it, image.by_digest())
            })
        };
        image.is_pinned() & self.is_named(image, counts) & is_absent
    }
}

/// The conditions of an ImageValidatingPolicy, which keeps them in its body.
pub(super) fn own_conditions(
    rule: &Rule,
    scope: &Scope,
) -> Result<Option<ConditionResult>, Untranslatable> {
    match rule.body.image_verification().or(rule.body.image_pinning()) {
        Some(ImageVerification::Cel(policy)) => {
            CelTranslator::conditions(&policy.check.program, scope).map(Some)
        }
        _ => Ok(None),
    }
}

/// Whether a filter that holds for an update surely holds for the old object too, as if created.
fn ignores_changes(filter: &Filter) -> bool {
    let names = |operation| filter.operations.contains(&operation);
    filter.selector.is_none()
        && filter.annotations.is_empty()
        && names(Operation::Create) == names(Operation::Update)
        && !filter.kinds.iter().any(KindSelector::is_subresource_only)
}

impl<'a> RuleTranslator<'a> {
    fn images(
        &'a self,
        verification: &'a ImageVerification,
    ) -> Result<ImageTranslator<'a>, Untranslatable> {
        let rule = self.selected.rule;
        if !rule.image_extractors.is_empty() {
            return Err("it has `imageExtractors`".into());
        }
        if let ImageVerification::Cel(policy) = verification {
            ImageText::any().is_referenced_by(policy, &self.scope)?;
        }
        let has_variables = matches!(self.scope.host.namespace, NamespaceAccess::Object);
        Ok(ImageTranslator {
            scope: &self.scope,
            verification,
            list: has_variables.then(|| code!("variables.{}", variable(&rule.original))),
            is_exempt: self.keeps_unchanged_images()?.surely(),
        })
    }

    fn keeps_unchanged_images(&self) -> Result<Test, Untranslatable> {
        let (Selected { policy, rule, .. }, reads) = (self.selected, ReadSet::default());
        let is_update = self.scope.is_operation(&[Operation::Update]);
        if is_update == FALSE {
            return Ok(FALSE);
        }
        let scope = self.scope.beside(RuleInput::OldObject, &reads);
        let mut filters = rule.matches.filters.iter().chain(&rule.excludes.filters);
        let mut matched = Test::from(filters.all(ignores_changes))
            | MatchTranslator::new(&self.targets, &scope).rule(rule)?;
        let scope = scope.with_context(&rule.context)?;
        matched = matched
            & scope
                .decide(&rule.preconditions, ConditionUse::Restrict)?
                .is_met();
        let shared = policy
            .match_conditions()
            .map(|it| CelTranslator::conditions(it, &scope));
        for conditions in shared
            .transpose()?
            .into_iter()
            .chain(own_conditions(rule, &scope)?)
        {
            matched = matched & conditions.is_met();
        }
        let owners = code!("dyn(oldObject).metadata.?ownerReferences.orValue([])");
        let is_spared = owners.any(|it| call!("{it}.?controller.orValue(false)"))
            | call!("has(dyn(oldObject).metadata.deletionTimestamp)")
            | request_text(&["kind", "kind"]).equals(&"Job".into())
            | request_text(&["subResource"]).equals(&"ephemeralcontainers".into());
        Ok(is_update & is_spared & matched)
    }

    /// For a rule that pins: where it may change the object.
    pub(super) fn may_pin(&self, verification: &ImageVerification) -> Result<Test, Untranslatable> {
        let images = self.images(verification)?;
        Ok(images.any(&(CONTAINER_LISTS.into(), &|it| images.needs_digest(it, true))))
    }

    pub(super) fn image_body(
        &self,
        verification: &ImageVerification,
    ) -> Result<TranslatedBody, Untranslatable> {
        let Selected { policy, rule, .. } = self.selected;
        // The list is kept for the rule that this may be a copy of.
        let originals = (policy.rules().iter()).filter(|it| it.name == rule.original);
        let [per_image] = *Vec::from_iter(originals.filter_map(Rule::per_image)) else {
            return Err("another rule has its name".into());
        };
        let (per_image, images) = (per_image?, self.images(verification)?);
        // Such a policy demands a signature of every image, also where it checks none.
        let is_required = matches!(verification, ImageVerification::Cel(it) if it.digests.required);
        let (checked, mut others) = (&per_image.lists, CONTAINER_LISTS.to_vec());
        others.retain(|it| is_required && !checked.contains(it));
        let is_first_part = match images.list {
            None if has_list(rule) => code!("{PART}[0][0]").is("==", "''"),
            _ => TRUE,
        };
        let is_unlisted = |it: &ImageText| images.is_unlisted(it, per_image);
        let is_unpinned = |it: &ImageText| is_first_part.clone() & images.needs_digest(it, false);
        let is_unchecked = |it: &ImageText| {
            let is_same = |other: &Code| code!("{other}.?image.orValue('')").is("==", &it.whole);
            is_first_part.clone()
                & images.is_named(it, |_, _| TRUE)
                & !containers(&self.scope, "object", checked).any(is_same)
        };
        let unlisted: Offence = ([checked.as_slice(), &others].concat(), &is_unlisted);
        let unpinned: Offence = (CONTAINER_LISTS.into(), &is_unpinned);
        let unchecked: Offence = (others, &is_unchecked);
        let Some(list) = &images.list else {
            let either = |it: &ImageText| is_unlisted(it) | is_unpinned(it);
            let may_object = match unlisted.0.len() == CONTAINER_LISTS.len() {
                true => images.any(&(unlisted.0, &either)),
                false => images.any(&unlisted) | images.any(&unpinned),
            };
            // Only the engine can tell that a digest which is not listed fails.
            return Ok(TranslatedBody {
                violations: Ok(Vec::new()),
                may_object: may_object | images.any(&unchecked),
                may_pass: TRUE,
            });
        };
        let mut all = Vec::from_iter(images.violation(&unlisted, UNLISTED));
        if policy.failure_policy() == FailurePolicy::Fail {
            all.extend(images.violation(&unpinned, UNPINNED));
            all.extend(images.violation(&unchecked, UNCHECKED));
        }
        if all.is_empty() {
            return Err("it checks no signature, and the API server could not deny by it".into());
        }
        for violation in all.iter_mut().filter(|_| has_list(rule)) {
            violation.holds = call!("{list}_denies") & violation.holds.clone();
        }
        let is_examined = |image: &ImageText| {
            let spelling = image.is_pinned().pick(image.by_digest(), image.by_tag());
            images.is_named(image, |entry, _| {
                entry.map_or(TRUE, |it| !is_skipped(it, spelling.clone()))
            })
        };
        let present = containers(&self.scope, "object", &CONTAINER_LISTS);
        Ok(TranslatedBody {
            violations: Ok(all),
            may_object: TRUE,
            may_pass: present.any(|it| images.offends(it, &is_examined)),
        })
    }
}
