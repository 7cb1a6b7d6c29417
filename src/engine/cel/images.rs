//! Runs an ImageValidatingPolicy.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use typed_arena::Arena;

use super::host::RuleHost;
use super::validate::run_validations;
use super::{ExpressionError, conditions_hold, text, unmatched};
use crate::engine::images::{
    self, Accepted, FoundImage, Pin, Refusal, Registry, ResolvedAttestor, Settings, drop_unchanged,
};
use crate::engine::result::Status;
use crate::engine::rule::Response;
use crate::engine::run::Run;
use crate::expr::EvalError;
use crate::expr::cel::{Evaluator, Global, Host, ImageCall, ResourceCall};
use crate::k8s::allowed_calls::ServiceCall;
use crate::k8s::image::Image;
use crate::k8s::image::signatures::SignatureTrust;
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::policy::{AttestationType, ImagePolicy, ImageReference, Setting};

/// How many causes follow the message of a failed validation.
const MAX_CAUSES: usize = 5;

pub(in crate::engine) fn image_pins(policy: &ImagePolicy, run: &Run) -> Vec<Pin> {
    let registry = Registry::new(run, &policy.secrets).with_pull_secrets();
    let found = candidates(policy, run).unwrap_or_default();
    (found.iter().filter_map(|it| it.pin(run, &registry))).collect()
}

pub(in crate::engine) fn verify_images(policy: &ImagePolicy, run: &Run) -> Response {
    candidates(policy, run).map_or_else(|ended| *ended, |found| judge_images(policy, run, &found))
}

pub(in crate::engine) fn attestor_fingerprints(
    policy: &ImagePolicy,
    run: &Run,
) -> Vec<Result<String, Refusal>> {
    let host = RuleHost::new(run, &[]);
    let evaluator = host.evaluator(&policy.check.program);
    let resolved = policy
        .attestors
        .iter()
        .map(|it| ResolvedAttestor::new(it, &evaluator, run));
    resolved.map(|it| Ok(it?.fingerprint())).collect()
}

pub(in crate::engine) fn judge_images(
    policy: &ImagePolicy,
    run: &Run,
    found: &[FoundImage],
) -> Response {
    let registry = Registry::new(run, &policy.secrets).with_pull_secrets();
    let mut resolved = BTreeMap::new();
    for each in found {
        let image = match each.parse() {
            Ok(image) => image,
            Err(cause) => return Response::new(Status::Fail, cause),
        };
        let named = |refusal: Refusal| refusal.after(format_args!("image {}", each.written));
        let missing = format!("image {} does not have a digest", each.written);
        let checked = each.check_digest(&image, policy.digests, &registry, named, missing);
        match checked.and_then(|()| registry.resolve(&image).map_err(named)) {
            Ok(image) => resolved.insert(each.written.as_str(), image),
            Err(refusal) => return refusal.response(policy.digests, Some(&image)),
        };
    }
    let names = policy.extractors.iter().map(|(name, _)| name.as_str());
    let list = |group: &str| {
        let members = found.iter().filter(|it| it.group == group);
        Value::from_iter(members.map(|it| it.written.as_str()))
    };
    let lists = Value::from_iter(names.chain(CONTAINER_LISTS).map(|it| (it, list(it))));
    let attempt = || {
        for (written, image) in &resolved {
            run.explain(|steps| steps.image(written, &image.digest));
        }
        ImageHost::new(policy, run, &registry, &resolved, &lists).judge()
    };
    registry.judge(true, attempt, |it| it.status == Status::Pass)
}

/// The images that the policy is about, or the response with which it ends early.
fn candidates<'p>(
    policy: &'p ImagePolicy,
    run: &Run,
) -> Result<Vec<FoundImage<'p>>, Box<Response>> {
    let (program, host) = (&policy.check.program, RuleHost::new(run, &[]));
    if let Some(response) = unmatched(run, program, &host.evaluator(program)) {
        return Err(Box::new(response));
    }
    let mut found = matching(policy, &host).map_err(|failure| Box::new(failure.response()))?;
    let old_images = |before: &Run| {
        let host = RuleHost::new(before, &[]);
        let applied = conditions_hold(before, program, &host.evaluator(program)).unwrap_or(false);
        let all = matching(policy, &host).ok().filter(|_| applied);
        all.iter().flatten().map(FoundImage::identity).collect()
    };
    drop_unchanged(&mut found, run, old_images).map_or(Ok(found), |skip| Err(Box::new(skip)))
}

fn matching<'p>(
    policy: &'p ImagePolicy,
    host: &RuleHost,
) -> Result<Vec<FoundImage<'p>>, ExpressionError> {
    let (run, program) = (host.run, &policy.check.program);
    let of_pod = |path: Vec<&str>| images::of_pod(run.request.object(), &path);
    let mut found: Vec<FoundImage<'p>> = run.pod_path().map(of_pod).unwrap_or_default();
    for (group, expression) in &policy.extractors {
        let listed = host.evaluator(program).json(expression).and_then(|value| {
            serde_json::from_value::<Vec<String>>(value)
                .map_err(|_| EvalError::Other("the result is not a list of strings".to_owned()))
        });
        let listed = listed.map_err(|error| ExpressionError::new(run, expression, error))?;
        found.extend(listed.into_iter().map(|written| FoundImage {
            group,
            key: String::new(),
            written,
            pointer: format!("images.{group}"),
            is_computed: true,
        }));
    }
    let mut named = Vec::new();
    for each in found {
        if is_named(policy, run, &each.written)? {
            named.push(each);
        }
    }
    Ok(named)
}

fn is_named(policy: &ImagePolicy, run: &Run, written: &str) -> Result<bool, ExpressionError> {
    let program = &policy.check.program;
    for spelling in spellings(written) {
        for reference in &policy.references {
            let holds = match reference {
                ImageReference::Glob(glob) => glob.is_match(&spelling),
                // `repository:` is for a glob, and no image.
                ImageReference::Expression(_) if spelling.ends_with(':') && spelling != written => {
                    false
                }
                ImageReference::Expression(expression) => {
                    let (mut host, value) = (RuleHost::new(run, &[]), spelling.as_str().into());
                    host.offered = &value;
                    let holds = host.evaluator(program).holds(expression);
                    holds.map_err(|error| ExpressionError::new(run, expression, error))?
                }
            };
            if holds {
                return Ok(true);
            }
        }
    }
    Ok(policy.references.is_empty())
}

/// An expression that fails may be about any image.
pub(in crate::engine) fn names_image(policy: &ImagePolicy, run: &Run, written: &str) -> bool {
    is_named(policy, run, written).unwrap_or(true)
}

/// What was matched before it was pinned must be matched after, and a digest must hide no tag.
fn spellings(written: &str) -> BTreeSet<String> {
    let mut all = BTreeSet::from([written.to_owned()]);
    if let (Ok(image), Some((named, digest))) = (Image::parse(written), written.split_once('@')) {
        let repository = named
            .strip_suffix(&format!(":{}", image.tag))
            .unwrap_or(named);
        all.insert(format!("{repository}:{}", image.tag));
        all.extend([format!("{repository}@{digest}"), named.to_owned()]);
    }
    all
}

impl Settings for Evaluator<'_> {
    fn text<'s>(&'s self, setting: &'s Setting) -> Result<Cow<'s, str>, EvalError> {
        match setting {
            Setting::Literal(text) => Ok(text.into()),
            Setting::Cel(expression) => Ok(text(&self.fresh(), expression)?.into()),
            Setting::Template(_) => Err(EvalError::Other("braces mean nothing here".to_owned())),
        }
    }
}

/// One attempt at the policy's validations.
struct ImageHost<'a> {
    rule: RuleHost<'a>,
    policy: &'a ImagePolicy,
    registry: &'a Registry<'a>,
    /// By how each is written.
    resolved: &'a BTreeMap<&'a str, Image>,
    attestors: Vec<OnceCell<Result<ResolvedAttestor<'a>, Refusal>>>,
    is_resolving: Cell<bool>,
    kept: Arena<Accepted>,
    /// By image and attestation.
    attested: RefCell<BTreeMap<[String; 2], Accepted>>,
    signed: RefCell<BTreeSet<String>>,
    /// Why attestors did not count.
    causes: RefCell<BTreeSet<String>>,
    is_unavailable: Cell<bool>,
}

impl<'a> ImageHost<'a> {
    fn new(
        policy: &'a ImagePolicy,
        run: &'a Run<'a>,
        registry: &'a Registry<'a>,
        resolved: &'a BTreeMap<&'a str, Image>,
        lists: &'a Value,
    ) -> Self {
        let mut rule = RuleHost::new(run, &[]);
        rule.offered = lists;
        Self {
            rule,
            policy,
            registry,
            resolved,
            attestors: policy.attestors.iter().map(|_| OnceCell::new()).collect(),
            is_resolving: Cell::new(false),
            kept: Arena::new(),
            attested: RefCell::default(),
            signed: RefCell::default(),
            causes: RefCell::default(),
            is_unavailable: Cell::new(false),
        }
    }

    fn evaluator(&self) -> Evaluator<'_> {
        let environment = &self.policy.check.program.environment;
        Evaluator::new(environment, self, &self.rule.run.budget)
    }

    fn judge(&self) -> Response {
        let (run, digests) = (self.rule.run, self.policy.digests);
        let outcome = run_validations(&self.policy.check, run, &self.evaluator());
        let signed = self.signed.take();
        run.facts.note_signed(run.policy, signed.iter().cloned());
        let mut response = match outcome {
            Err(failure) if self.is_unavailable.get() => {
                return Refusal::Unknown(failure.message).response(digests, None);
            }
            Err(failure) => return failure.response(),
            Ok(response) => response,
        };
        if response.status == Status::Pass && digests.required {
            let mut all = self.resolved.keys();
            if let Some(image) = all.find(|it| !run.facts.is_signed_for(run.policy, it)) {
                let message =
                    format!("image {image} is required to pass a signature check, and passed none");
                response = Response::new(Status::Fail, message);
            }
        }
        let causes = Vec::from_iter(self.causes.take().into_iter().take(MAX_CAUSES));
        if response.status == Status::Fail && !causes.is_empty() {
            response.message = format!("{} ({})", response.message, causes.join("; ")).into();
        }
        response
    }

    fn attestor(&self, name: &str) -> Result<&ResolvedAttestor<'a>, Refusal> {
        let mut all = self.policy.attestors.iter().zip(&self.attestors);
        let Some((spec, cell)) = all.find(|(spec, _)| spec.name == name) else {
            return Err(Refusal::Failed("there is no such attestor".to_owned()));
        };
        if cell.get().is_none() && self.is_resolving.replace(true) {
            let cause = "an attestor's expression cannot verify an image".to_owned();
            return Err(Refusal::Failed(cause));
        }
        let resolve = || {
            let resolved = ResolvedAttestor::new(spec, &self.evaluator(), self.rule.run);
            self.is_resolving.set(false);
            resolved
        };
        cell.get_or_init(resolve).as_ref().map_err(Clone::clone)
    }

    fn attestation(&self, name: &str) -> Result<&'a AttestationType, EvalError> {
        let found = self.policy.attestations.iter().find(|it| it.name == name);
        found.ok_or_else(|| EvalError::Other(format!("there is no attestation {name}")))
    }

    /// By any one of the attestor's keys.
    fn signed_by(
        &self,
        name: &str,
        image: &Image,
        attestation: Option<&AttestationType>,
    ) -> Result<Accepted, Refusal> {
        let attestor = self.attestor(name)?;
        let mut refusal =
            Refusal::Failed("`intoto` goes with cosign, and `referrer` with Notary".to_owned());
        let fits = |trust: &&SignatureTrust| {
            attestation
                .is_none_or(|it| it.is_referrer == matches!(trust, SignatureTrust::Notary(_)))
        };
        for trust in attestor.trusts.iter().filter(fits) {
            match attestor.signed(trust, self.registry, image, attestation.map(|it| &*it.kind)) {
                Err(failed @ Refusal::Failed(_)) => refusal = failed,
                decided => return decided,
            }
        }
        Err(refusal)
    }

    /// What cannot be known is an error and never 0, which a policy might negate.
    fn count(
        &self,
        written: &str,
        attestation: Option<&str>,
        names: &[String],
    ) -> Result<usize, EvalError> {
        let attestation = attestation.map(|it| self.attestation(it)).transpose()?;
        let Some(image) = self.resolved.get(written) else {
            return Ok(0);
        };
        let mut count = 0;
        for name in BTreeSet::from_iter(names) {
            let outcome = self.signed_by(name, image, attestation);
            match outcome.map_err(|it| it.after(format_args!("image {written}: attestor {name}"))) {
                Ok(accepted) => {
                    count += 1;
                    self.signed.borrow_mut().insert(written.to_owned());
                    let key = attestation.map(|it| [written.to_owned(), it.name.clone()]);
                    (self.attested.borrow_mut()).extend(key.map(|key| (key, accepted)));
                }
                Err(Refusal::Failed(cause)) => drop(self.causes.borrow_mut().insert(cause)),
                Err(Refusal::Unknown(cause)) => {
                    self.is_unavailable.set(true);
                    return Err(EvalError::Other(cause));
                }
            }
        }
        Ok(count)
    }

    fn payload(&self, image: &str, attestation: &str) -> Result<&Value, EvalError> {
        let key = [image, attestation].map(str::to_owned);
        let verified = self.attested.borrow().get(&key).cloned();
        let last = verified.and_then(|it| self.kept.alloc(it).iter().last());
        last.map(|it| &it.payload).ok_or_else(|| {
            EvalError::Other(format!(
                "no attestation {attestation} of {image} has passed verifyAttestationSignatures"
            ))
        })
    }
}

impl Host for ImageHost<'_> {
    fn global(&self, name: Global) -> Result<&Value, EvalError> {
        self.rule.global(name)
    }

    fn keep(&self, value: Value) -> &Value {
        self.rule.keep(value)
    }

    fn resource(&self, call: &ResourceCall<'_>) -> Result<Value, EvalError> {
        self.rule.resource(call)
    }

    fn http(&self, call: ServiceCall) -> Result<Value, EvalError> {
        self.rule.http(call)
    }

    fn global_context(&self, name: &str, projection: &str) -> Result<&Value, EvalError> {
        self.rule.global_context(name, projection)
    }

    fn authorize(&self, spec: &Value) -> Result<Value, EvalError> {
        self.rule.authorize(spec)
    }

    fn image(&self, image: &str, call: ImageCall<'_>) -> Result<&Value, EvalError> {
        match call {
            ImageCall::Metadata => {
                let found = images::for_cel(self.registry, image);
                (self.is_unavailable).update(|it| it || matches!(found, Err(Refusal::Unknown(_))));
                let found = found?;
                self.rule.run.budget.spend_copy(&found)?;
                Ok(self.keep(found))
            }
            ImageCall::Verify {
                attestation,
                attestors,
            } => {
                // A policy may pass on 0, as for a recall, so that is never taken from the cache.
                let count = || self.count(image, attestation, &attestors);
                Ok(self.keep(self.registry.judge(true, count, |it| *it != Ok(0))?.into()))
            }
            ImageCall::Payload { attestation } => self.payload(image, attestation),
        }
    }
}
