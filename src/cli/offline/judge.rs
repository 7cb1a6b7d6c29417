//! Runs policies on one resource: every mutation in turn, then every validation.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use super::manifest::mutated_manifest;
use super::redacted::redact;
use super::values::{names_policy, namespace_object};
use super::{Defaults, FileCluster, FileResource, RedactedResults, User, Values};
use crate::cluster::image_scope::{ImageScope, ImageSource};
use crate::cluster::overrides::NamespaceLabel;
use crate::engine::{
    self, Explainer, GlobalValue, ImageLookups, LookupError, Lookups, Request, RequestParts, Roles,
    RuleResult, ServedKind, ServiceCall, Status,
};
use crate::k8s::attributes::{Gvk, Operation, UserInfo};
use crate::k8s::documents::{Document, InputError, Origin};
use crate::k8s::forecast::UncertainFields;
use crate::k8s::patch::merge::deep_merge;
use crate::k8s::reference::ObjectReference;
use crate::policy::typos::{self, KnownKinds};
use crate::policy::{self, Compiled, Key, Options, Policy, PolicyKind, PolicySet};

const SCORED: &str = "policies.kyverno.io/scored";

/// Compiled policies in the order in which they run.
pub(crate) struct PolicyList(Vec<LoadedPolicy>);

pub(super) struct LoadedPolicy {
    pub(super) policy: Arc<Policy>,
    pub(super) document: Value,
    origin: Origin,
    /// This policy with every exception. Each policy runs alone, since each has its own values.
    set: PolicySet,
}

impl PolicyList {
    /// In the order of `documents`, as Kyverno's tests expect.
    pub(crate) fn compile(
        documents: &[Document],
        options: &Options,
        notes: &mut Vec<String>,
    ) -> Result<Self, InputError> {
        let compiled = policy::compile_documents(documents, options)?;
        let exceptions = compiled
            .iter()
            .filter(|each| matches!(each, Compiled::Exception(_)));
        let sources = documents
            .iter()
            .filter(|it| PolicyKind::of(&it.value).is_some());
        let mut policies = Vec::new();
        for (each, source) in compiled.iter().zip(sources) {
            let warnings = each.warnings().iter();
            notes.extend(warnings.map(|warning| format!("{}: {warning}", source.origin)));
            if let Compiled::Policy(policy) = each {
                let set = PolicySet::new(exceptions.clone().chain([each]).cloned());
                policies.push(LoadedPolicy {
                    policy: policy.clone(),
                    document: source.value.clone(),
                    origin: source.origin.clone(),
                    set,
                });
            }
        }
        Ok(Self(policies))
    }

    /// In the order that the proxy uses.
    pub(crate) fn sorted(mut self) -> Self {
        self.0.sort_by_key(|loaded| loaded.policy.key().clone());
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes on the kinds and fields that are neither built in nor defined among `objects`.
    pub(crate) fn typos<'o>(&self, objects: impl Iterator<Item = &'o Value>) -> Vec<String> {
        let known = KnownKinds::among(Vec::from_iter(objects).into_iter());
        let of_policy = |it: &LoadedPolicy| {
            let found = typos::find(&it.document, &Compiled::Policy(it.policy.clone()), &known);
            Vec::from_iter(found.iter().map(|typo| format!("{}: {typo}", it.origin)))
        };
        self.iter().flat_map(of_policy).collect()
    }

    /// A note if rules miss `resource` only because of the case in which its kind is written.
    pub(crate) fn near_miss(&self, resource: &FileResource) -> Option<String> {
        let rules = self.iter().flat_map(|loaded| loaded.policy.rules());
        let selectors = rules.flat_map(|rule| rule.matches.kinds());
        let mut kinds = selectors.map(|selector| selector.kind.as_str());
        let (own, origin) = (resource.kind(), &resource.origin);
        let kind = kinds.find(|kind| *kind != own && kind.eq_ignore_ascii_case(own))?;
        Some(format!(
            "{origin}: rules on {kind} do not apply to the kind {own}"
        ))
    }

    pub(super) fn iter(&self) -> std::slice::Iter<'_, LoadedPolicy> {
        self.0.iter()
    }
}

/// A rule's status, in which a failure that is not scored is only a warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RuleOutcome {
    Pass,
    Fail,
    Warn,
    Error,
    Skip,
}

impl RuleOutcome {
    pub(crate) const ALL: [Self; 5] = [Self::Pass, Self::Fail, Self::Warn, Self::Error, Self::Skip];

    pub(crate) fn of(result: &RuleResult, resource: &FileResource) -> Self {
        Self::on(result, &resource.object)
    }

    pub(crate) fn on(result: &RuleResult, object: &Value) -> Self {
        let of_object = object.pointer("/metadata/annotations");
        let of_object = of_object.and_then(|all| all.get(SCORED)?.as_str());
        let of_policy = result.policy.annotations().get(SCORED).map(String::as_str);
        let is_unscored = [of_object, of_policy].contains(&Some("false"));
        match result.status {
            Status::Pass => Self::Pass,
            Status::Fail if is_unscored => Self::Warn,
            Status::Fail => Self::Fail,
            Status::Error => Self::Error,
            Status::Skip => Self::Skip,
        }
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Fail => "fail",
            Self::Warn => "warn",
            Self::Error => "error",
            Self::Skip => "skip",
        }
    }
}

/// Everything that a verdict depends on but the resource.
pub(crate) struct OfflineJudge {
    pub(crate) policies: PolicyList,
    pub(crate) values: Values,
    /// If `None`, rules ignore their conditions on identity, as in a scan.
    pub(crate) user: Option<User>,
    pub(crate) cluster: FileCluster,
    /// Objects that only generate and mutate-existing rules find: targets, and clone sources.
    /// Each is for the policy named, or for every policy.
    pub(crate) stored: Vec<(Option<String>, FileResource)>,
    /// If `None`, a manifest is judged as it is written, as Kyverno's tests expect.
    pub(crate) defaults: Option<Defaults>,
    pub(crate) images: Arc<ImageSource>,
}

pub(crate) struct OfflineVerdict {
    pub(crate) results: Vec<RuleResult>,
    /// The manifest after every mutation, without defaults.
    pub(crate) object: Value,
    /// The object as each policy with a mutate result left it.
    pub(super) mutated_by: BTreeMap<Key, Value>,
}

impl OfflineVerdict {
    /// Whether a mutation may have copied a Secret's data into the object.
    pub(super) fn is_tainted(&self) -> bool {
        self.results
            .iter()
            .any(RuleResult::may_have_copied_credential)
    }
}

impl OfflineJudge {
    /// Makes results safe to print, and explains them if `explainer` recorded their evaluation.
    pub(crate) fn redact(
        &self,
        resource: &FileResource,
        operation: Option<Operation>,
        results: Vec<RuleResult>,
        explainer: Option<&Explainer>,
    ) -> RedactedResults {
        let target = |operation| self.values.target(resource, operation);
        let mut redacted = RedactedResults::new(explainer, &target(Operation::Create), &results);
        let Some(explainer) = explainer else {
            return redacted;
        };
        for loaded in self.policies.iter() {
            let operation = PolicyRun::new(self, loaded, resource, operation, None).operation;
            redacted.explain(
                explainer,
                loaded.set.all_rules(),
                &target(operation),
                |_| None,
            );
        }
        redacted
    }

    /// The message of one of a verdict's results, less what could quote a credential.
    pub(super) fn redacted_message(
        &self,
        resource: &FileResource,
        verdict: &OfflineVerdict,
        result: &RuleResult,
    ) -> String {
        let target = self.values.target(resource, Operation::Create);
        let result = redact(result, verdict.is_tainted(), &target);
        result.message.to_string()
    }

    /// Defaults `object`, a version of `resource`. Returns the fields that a cluster may still change.
    pub(super) fn fill_defaults(
        &self,
        resource: &FileResource,
        object: &mut Value,
    ) -> Option<UncertainFields> {
        let defaults = self.defaults.as_ref().filter(|_| !resource.is_payload());
        defaults?.fill(object)
    }

    /// Of each policy, the rules that could match.
    pub(super) fn selections<'j>(
        &'j self,
        resource: &'j FileResource,
    ) -> Vec<policy::Selection<'j>> {
        let selection = |loaded| PolicyRun::new(self, loaded, resource, None, None).selection;
        self.policies.iter().map(selection).collect()
    }

    /// Without an `operation`, the values decide it, and otherwise it is a creation.
    pub(crate) fn judge(
        &self,
        resource: &FileResource,
        operation: Option<Operation>,
        explainer: Option<&Explainer>,
    ) -> OfflineVerdict {
        let written = &resource.object;
        let mut resource = resource.clone();
        let mut before = written.clone();
        self.fill_defaults(&resource, &mut before);
        resource.object = before;
        let resource = &resource;
        let mut verdict = OfflineVerdict {
            results: Vec::new(),
            object: resource.object.clone(),
            mutated_by: BTreeMap::new(),
        };
        let images = ImageScope::new(&self.images);
        let run = |loaded| PolicyRun {
            images: Some(&images),
            ..PolicyRun::new(self, loaded, resource, operation, explainer)
        };
        let mut runs = Vec::from_iter(self.policies.iter().map(run));
        let mutates =
            |run: &&PolicyRun| run.selection.mutates() && run.operation != Operation::Delete;
        // Images are pinned after every policy's other mutations, and their verdict comes later.
        for pins in [false, true] {
            for run in runs.iter().filter(mutates) {
                let selection = (run.selection.clone())
                    .only(|it| it.rule.body.image_pinning().is_some() == pins);
                let mut request = run.request(&verdict.object);
                let results = engine::mutate(&selection, &mut request, run);
                if !results.is_empty() {
                    verdict.object = request.into_object();
                    let key = run.policy.key().clone();
                    verdict.mutated_by.insert(key, verdict.object.clone());
                    verdict
                        .results
                        .extend(results.into_iter().filter(|_| !pins));
                }
            }
        }
        let mut mutated = verdict.object.clone();
        if self.defaults.is_some() {
            verdict.object = mutated_manifest(written, &resource.object, &mutated);
            self.fill_defaults(resource, &mut mutated);
        }
        for run in runs.iter().filter(|run| run.selection.validates()) {
            let request = run.request(&mutated);
            let mut results = engine::validate(&run.selection, &request, run);
            engine::find_offenders(&run.selection, &request, run, &mut results, |_| true);
            verdict.results.extend(results);
        }
        // A cluster would not store what it denies. Kyverno's tests expect the results all the same.
        if self.defaults.is_none() || !verdict.results.iter().any(|result| result.blocks) {
            for run in &mut runs {
                let is_mutated = verdict.mutated_by.contains_key(run.policy.key());
                verdict.results.extend(run.fire(&mutated, is_mutated));
            }
        }
        verdict
    }
}

/// One policy on one resource, with the values given for that pair.
struct PolicyRun<'j> {
    judge: &'j OfflineJudge,
    policy: &'j Policy,
    resource: &'j FileResource,
    operation: Operation,
    explainer: Option<&'j Explainer>,
    selection: policy::Selection<'j>,
    /// Overrides from the values for `request.object` and `request.oldObject`.
    objects: [Option<Value>; 2],
    /// Each rule's variables, and those of its `foreach` elements.
    presets: BTreeMap<&'j str, (Value, Vec<Value>)>,
    /// This policy's share of the judge's `stored`, once the resource is a trigger.
    stored: Option<Vec<&'j FileResource>>,
    /// Shared by all the policies, for one resource.
    images: Option<&'j dyn ImageLookups>,
}

impl<'j> PolicyRun<'j> {
    fn new(
        judge: &'j OfflineJudge,
        loaded: &'j LoadedPolicy,
        resource: &'j FileResource,
        operation: Option<Operation>,
        explainer: Option<&'j Explainer>,
    ) -> Self {
        let key = loaded.policy.key();
        let mut variables = judge.values.for_resource(key, resource);
        let mut take = |field| variables.get_mut("request")?.as_object_mut()?.remove(field);
        let objects = [take("object"), take("oldObject")];
        let given = take("operation").and_then(|written| Operation::parse(written.as_str()?));
        // No request leads to a cleanup.
        let operation = operation.or(given).filter(|_| !key.kind.deletes());
        let operation = operation.unwrap_or(Operation::Create);
        let target = judge.values.target(resource, operation);
        let selection = loaded.set.select_offline(&target);
        let presets = selection.rules().iter().map(|selected| {
            let rule = &*selected.rule.name;
            (rule, judge.values.for_rule(key, rule, &variables))
        });
        Self {
            judge,
            policy: &loaded.policy,
            resource,
            operation,
            explainer,
            presets: presets.collect(),
            selection,
            objects,
            stored: None,
            images: None,
        }
    }

    /// Runs the generate, mutate-existing and cleanup rules, with `trigger` as the stored resource.
    fn fire(&mut self, trigger: &Value, is_mutated: bool) -> Vec<RuleResult> {
        let (key, stored) = (self.policy.key(), self.judge.stored.iter());
        let selection =
            (self.selection.clone()).only(|it| it.rule.body.has_triggers() || key.kind.deletes());
        if selection.is_empty() {
            return Vec::new();
        }
        let own = stored.filter(|(name, _)| name.as_ref().is_none_or(|it| names_policy(it, key)));
        let own = Vec::from_iter(own.map(|(_, object)| object));
        self.stored = Some(own.clone());
        let mut results = engine::background(&selection, &self.request(trigger), self);
        // A MutatingPolicy whose targets are its triggers has a result for each manifest already.
        if is_mutated && key.kind.is_cel() {
            let is_given = |target: &ObjectReference| own.iter().any(|object| object.is(target));
            results
                .retain(|it| (it.target.as_deref()).map_or(it.status == Status::Error, is_given));
        }
        results
    }

    /// An update changes nothing but what the values say, so the old object starts as a copy.
    fn request(&self, mutated: &Value) -> Request {
        let resource = self.resource;
        let [object, old_object] = match self.operation {
            Operation::Delete => [None, Some(mutated)],
            Operation::Update => [Some(mutated), Some(&resource.object)],
            Operation::Create | Operation::Connect => [Some(mutated), None],
        };
        let amended = |base: Option<&Value>, given: &Option<Value>| {
            let mut value = base.cloned().unwrap_or_default();
            if let Some(given) = given {
                deep_merge(&mut value, given);
            }
            value
        };
        let (group, version) = resource.group_version();
        Request::new(RequestParts {
            uid: String::new(),
            target: self.judge.values.target(resource, self.operation),
            name: resource.name().to_owned(),
            object_kind: Gvk {
                group: group.to_owned(),
                version: version.to_owned(),
                kind: resource.kind().to_owned(),
            },
            user: self.judge.user.as_ref().map(|user| user.info.clone()),
            object: amended(object, &self.objects[0]),
            old_object: amended(old_object, &self.objects[1]),
            options: Value::Null,
            dry_run: false,
        })
    }
}

impl Lookups for PolicyRun<'_> {
    fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError> {
        let (values, cluster) = (&self.judge.values, &self.judge.cluster);
        let known = values.namespaces.get(name);
        let known = known.or_else(|| cluster.find("Namespace", "", name));
        let bare = || namespace_object(name, BTreeMap::new());
        let mut namespace = known.cloned().unwrap_or_else(bare);
        if !NamespaceLabel::put(&values.namespace_labels, name, &mut namespace) && known.is_none() {
            cluster.assume(format!(
                "namespace {name} is taken to have no labels; a values file can give them, or --namespace-label"
            ));
        }
        Ok(Arc::new(namespace))
    }

    fn config_map(&self, namespace: &str, name: &str) -> Result<Arc<Value>, LookupError> {
        let wanted = ObjectReference::new("v1", "ConfigMap", namespace, name);
        let stored = self.stored.iter().flatten().find(|it| it.is(&wanted));
        let found = (stored.map(|it| &it.object))
            .or_else(|| self.judge.cluster.find("ConfigMap", namespace, name));
        let advice =
            "it is not among the given objects; add it, or give the variable in a values file";
        let absent = || LookupError::NotFound(advice.to_owned());
        found.cloned().map(Arc::new).ok_or_else(absent)
    }

    fn api_call(&self, path: &str, body: Option<&Value>) -> Result<Value, LookupError> {
        (self.judge.cluster).call_among(self.stored.as_deref(), path, body.is_some())
    }

    fn service_call(&self, call: &ServiceCall) -> Result<Value, LookupError> {
        self.judge.cluster.call(&call.url, call.body.is_some())
    }

    fn images(&self) -> Result<&dyn ImageLookups, LookupError> {
        (self.images).ok_or_else(|| LookupError::Failed("nothing is being judged".to_owned()))
    }

    fn roles(&self, _: &UserInfo, _: &str) -> Result<Roles, LookupError> {
        let user = self.judge.user.as_ref();
        Ok(user.map(|user| user.roles.clone()).unwrap_or_default())
    }

    fn served(&self, _: &str, kind: &str) -> Result<ServedKind, LookupError> {
        Ok(self.judge.cluster.served(kind))
    }

    fn knows_scope(&self, kind: &str) -> bool {
        self.judge.cluster.is_namespaced(kind).is_some()
    }

    fn api_versions(&self, kind: &str) -> Result<Vec<String>, LookupError> {
        let stored = self.stored.as_deref().unwrap_or_default();
        Ok(self.judge.cluster.api_versions(kind, stored))
    }

    fn resources(&self, api_version: &str) -> Result<Vec<(String, String)>, LookupError> {
        let stored = self.stored.iter().flatten().map(|it| &it.object);
        let given = stored
            .chain(self.judge.cluster.objects())
            .map(ObjectReference::to);
        let given = given.filter(|it| it.api_version == api_version);
        Ok(given
            .map(|it| (self.judge.cluster.served(&it.kind).resource, it.kind))
            .collect())
    }

    fn definition(&self, group: &str, resource: &str) -> Result<Value, LookupError> {
        let name = format!("{resource}.{group}");
        self.judge.cluster.definition(&name)
    }

    fn global_context(
        &self,
        name: &str,
        projection: &str,
    ) -> Result<Option<GlobalValue>, LookupError> {
        self.judge.cluster.global_context.get(name, projection)
    }

    fn preset(&self, _: &Key, rule: &str) -> Option<&Value> {
        self.presets.get(rule).map(|(variables, _)| variables)
    }

    fn element_preset(&self, _: &Key, rule: &str, index: usize) -> Option<&Value> {
        self.presets.get(rule)?.1.get(index)
    }

    fn explainer(&self) -> Option<&Explainer> {
        self.explainer
    }
}
