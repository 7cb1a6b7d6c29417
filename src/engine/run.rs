//! The state of one rule's evaluation: its limits, and the built-in variables as it sees them.

use std::cell::{Cell, OnceCell};

use serde_json::{Value, json};

use super::context::Meter;
use super::images::{self, FoundImage};
use super::lookups::Facts;
use super::request::Request;
use super::scope::Frame;
use crate::expr::{Budget, EvalError};
use crate::k8s::credential;
use crate::k8s::patch::merge::deep_merge;
use crate::k8s::pod_controllers::pod_path;
use crate::policy::{ImageExtractor, Phase, Policy, Rule};

/// What each target adds to a rule's budget, so that many ordinary targets do not use it up.
const STEPS_PER_TARGET: u64 = 100_000;

pub(super) type Cached<T> = OnceCell<Result<T, EvalError>>;

/// One evaluation of one rule.
pub(super) struct Run<'a> {
    pub(super) request: &'a Request,
    pub(super) facts: &'a Facts<'a>,
    pub(super) policy: &'a Policy,
    pub(super) rule: &'a Rule,
    /// The request whose object `images` describes.
    pub(super) images_of: &'a Request,
    /// Whether `request` must carry the roles, which cost a lookup.
    pub(super) reads_roles: bool,
    pub(super) is_scan: bool,
    /// Whether a registry has refused every login.
    pub(super) lacks_login: Cell<bool>,
    pub(super) budget: Budget,
    pub(super) meter: Meter,
    /// Whether a Secret's data or a token is among the variables.
    pub(super) holds_credential: Cell<bool>,
    preset: Option<&'a Value>,
    /// `request` with roles or presets added: for bare expressions, and inside braces.
    amended_request: [Cached<Value>; 2],
    own_images: Cached<Option<Value>>,
}

impl<'a> Run<'a> {
    pub(super) fn new(
        request: &'a Request,
        facts: &'a Facts<'a>,
        policy: &'a Policy,
        rule: &'a Rule,
    ) -> Self {
        Self {
            request,
            facts,
            policy,
            rule,
            images_of: request,
            reads_roles: rule.reads_roles,
            is_scan: false,
            lacks_login: Cell::new(false),
            budget: Budget::default(),
            meter: Meter::default(),
            holds_credential: Cell::new(request.holds_credential()),
            preset: facts.preset(policy.key(), &rule.name),
            amended_request: Default::default(),
            own_images: OnceCell::new(),
        }
    }

    /// Called before a stored object becomes one of the rule's variables.
    pub(super) fn begin_target(&self, target: &Value) {
        self.budget.refill(STEPS_PER_TARGET);
        self.meter.forget_calls();
        self.explain(|steps| steps.target(target));
        (self.holds_credential).update(|it| it || credential::in_object(target));
    }

    pub(super) fn preset(&self, name: &str) -> Option<&Value> {
        self.preset?.get(name)
    }

    pub(super) fn request_variable(&self, in_braces: bool) -> Result<&Value, EvalError> {
        let [bare, braced] = &self.amended_request;
        // Once a deletion is stored, the deleted object is the trigger everywhere.
        let shows_deleted = in_braces || self.rule.phase == Phase::Background;
        let (plain, amended) = if shows_deleted && self.request.is_deletion() {
            (self.request.deletion_view(), braced)
        } else {
            (self.request.as_value(), bare)
        };
        let preset = self.preset("request");
        if !self.reads_roles && preset.is_none() && !self.request.is_pass() {
            return Ok(plain);
        }
        cached(amended, || {
            let mut request = plain.clone();
            if self.request.is_pass() {
                let namespace = self.request.target().object_namespace();
                let blanks = json!({"operation": "", "namespace": namespace});
                deep_merge(&mut request, &blanks);
            }
            if self.reads_roles {
                let found = self.facts.roles(self.request).map_err(EvalError::Other)?;
                let lists = [
                    ("roles", &found.roles),
                    ("clusterRoles", &found.cluster_roles),
                ];
                let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
                deep_merge(
                    &mut request,
                    &lists.map(|(key, list)| (key, list.clone())).collect(),
                );
            }
            preset.inspect(|preset| deep_merge(&mut request, preset));
            Ok(request)
        })
    }

    /// Where the request's object keeps a Pod, if it does.
    pub(super) fn pod_path(&self) -> Option<Vec<&'a str>> {
        let of_rule = Vec::from_iter(self.rule.pod_template.iter().map(String::as_str));
        let built_in = pod_path(self.images_of.object_kind()).map(<[_]>::to_vec);
        built_in.or(Some(of_rule).filter(|it| !it.is_empty()))
    }

    fn extractors(&self) -> impl Iterator<Item = &'a ImageExtractor> {
        let kind = self.images_of.object_kind();
        (self.rule.image_extractors.iter()).filter(move |extractor| extractor.kind == kind)
    }

    /// What the rule's extractors find, or without any the Pod's images.
    pub(super) fn found_images(&self) -> Result<Vec<FoundImage<'a>>, EvalError> {
        let object = self.images_of.object();
        if self.extractors().next().is_some() {
            return images::extract(object, self.extractors(), &Frame::root(self));
        }
        Ok((self.pod_path().map(|path| images::of_pod(object, &path))).unwrap_or_default())
    }

    pub(super) fn images(&self) -> Result<Option<&Value>, EvalError> {
        let (request, preset) = (self.images_of, self.preset("images"));
        let is_further_controller =
            !self.rule.pod_template.is_empty() && pod_path(request.object_kind()).is_none();
        if self.extractors().next().is_none() && !is_further_controller && preset.is_none() {
            return request.images();
        }
        // An extractor's expression must not read the variable that it is building.
        let _depth = self.meter.descend()?;
        let images = cached(&self.own_images, || {
            let mut images = images::variable(self.found_images()?)?;
            preset.inspect(|preset| deep_merge(images.get_or_insert_default(), preset));
            Ok(images)
        });
        images.map(Option::as_ref)
    }

    /// Withholds an error's text if the rule can see a Secret, since it may quote the operands.
    pub(super) fn censor(&self, error: EvalError) -> EvalError {
        self.explain(|steps| steps.error(&error));
        match error {
            EvalError::Other(_) if self.holds_credential.get() => EvalError::Other(
                "an expression failed; the cause is withheld, as it may quote a Secret".to_owned(),
            ),
            other => other,
        }
    }
}

/// Unlike `get_or_init`, this does not panic if `load` comes back for the same cell.
pub(super) fn cached<T>(
    cell: &Cached<T>,
    load: impl FnOnce() -> Result<T, EvalError>,
) -> Result<&T, EvalError> {
    let result = match cell.get() {
        Some(result) => result,
        None => {
            let loaded = load();
            cell.get_or_init(|| loaded)
        }
    };
    result.as_ref().map_err(Clone::clone)
}
