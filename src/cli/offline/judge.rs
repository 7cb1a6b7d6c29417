//! Runs policies on one resource: every mutation in turn, then every validation.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use super::manifest::mutated_manifest;
use super::values::{namespace_object, overlay};
use super::{Account, Cluster, Defaults, Resource, User, Values};
use crate::admission::report::publishable;
use crate::cluster::overrides::NamespaceLabel;
use crate::engine::{
    self, Explainer, LookupError, Lookups, Request, RequestParts, Roles, RuleResult, Served,
    ServiceCall, Status,
};
use crate::k8s::attributes::{Gvk, Operation, UserInfo};
use crate::k8s::documents::{Document, InputError};
use crate::k8s::forecast::UncertainFields;
use crate::policy::{self, Compiled, Key, Options, Policy, PolicyKind, PolicySet};

const SCORED: &str = "policies.kyverno.io/scored";

/// Compiled policies in the order in which they run.
pub(crate) struct Policies(Vec<Loaded>);

pub(super) struct Loaded {
    pub(super) policy: Arc<Policy>,
    pub(super) document: Value,
    /// This policy with every exception. Each policy runs alone, since each has its own values.
    set: PolicySet,
}

impl Policies {
    /// In the order of `documents`, as Kyverno's tests expect.
    pub(crate) fn compile(
        documents: &[Document],
        options: &Options,
        notes: &mut Vec<String>,
    ) -> Result<Self, InputError> {
        let compiled = policy::compile_documents(documents, options)?;
        let exceptions = || {
            compiled
                .iter()
                .filter(|each| matches!(each, Compiled::Exception(_)))
                .cloned()
        };
        let sources = documents
            .iter()
            .filter(|document| PolicyKind::of(&document.value).is_some());
        let mut policies = Vec::new();
        for (each, source) in compiled.iter().zip(sources) {
            notes.extend(
                each.warnings()
                    .iter()
                    .map(|warning| format!("{}: {warning}", source.origin)),
            );
            if let Compiled::Policy(policy) = each {
                let set = PolicySet::new(exceptions().chain([each.clone()]));
                policies.push(Loaded {
                    policy: policy.clone(),
                    document: source.value.clone(),
                    set,
                });
            }
        }
        Ok(Self(policies))
    }

    /// In the order that the proxy uses.
    pub(crate) fn sorted(mut self) -> Self {
        self.0
            .sort_by(|left, right| left.policy.key().cmp(right.policy.key()));
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A note if rules miss `resource` only because of the case in which its kind is written.
    pub(crate) fn near_miss(&self, resource: &Resource) -> Option<String> {
        let rules = self.iter().flat_map(|loaded| loaded.policy.rules());
        let mut kinds = rules
            .flat_map(|rule| rule.matches.kinds())
            .map(|selector| selector.kind.as_str());
        let own = resource.kind();
        let kind = kinds.find(|kind| *kind != own && kind.eq_ignore_ascii_case(own))?;
        Some(format!(
            "{}: rules on {kind} do not apply to the kind {own}",
            resource.origin
        ))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Loaded> {
        self.0.iter()
    }
}

/// A rule's status, in which a failure that is not scored is only a warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Pass,
    Fail,
    Warn,
    Error,
    Skip,
}

impl Outcome {
    pub(super) const ALL: [Self; 5] = [Self::Pass, Self::Fail, Self::Warn, Self::Error, Self::Skip];

    pub(crate) fn of(result: &RuleResult, resource: &Resource) -> Self {
        let own = resource
            .object
            .pointer("/metadata/annotations")
            .and_then(|annotations| annotations.get(SCORED));
        let is_unscored = result
            .policy
            .annotations()
            .get(SCORED)
            .is_some_and(|scored| scored == "false")
            || own.is_some_and(|scored| scored == "false");
        match result.status {
            Status::Pass => Self::Pass,
            Status::Fail if is_unscored => Self::Warn,
            Status::Fail => Self::Fail,
            Status::Error => Self::Error,
            Status::Skip => Self::Skip,
        }
    }

    pub(super) fn as_str(self) -> &'static str {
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
pub(crate) struct Judge {
    pub(crate) policies: Policies,
    pub(crate) values: Values,
    /// With none, rules ignore their conditions on identity, as in a scan.
    pub(crate) user: Option<User>,
    pub(crate) cluster: Cluster,
    /// With none, a manifest is judged as it is written, as Kyverno's tests expect.
    pub(crate) defaults: Option<Defaults>,
}

pub(crate) struct Verdict {
    pub(crate) results: Vec<RuleResult>,
    /// The manifest after every mutation, without defaults.
    pub(crate) object: Value,
    /// The object as each policy with a mutate result left it.
    pub(super) mutated_by: BTreeMap<Key, Value>,
}

impl Judge {
    /// Without an `operation`, the values decide it, and otherwise it is a creation.
    pub(crate) fn judge(&self, resource: &Resource, operation: Option<Operation>) -> Verdict {
        self.judge_aloud(resource, operation, None)
    }

    /// The results of a verdict, explained if `explainer` heard it being reached.
    pub(crate) fn account(
        &self,
        resource: &Resource,
        results: Vec<RuleResult>,
        explainer: Option<&Explainer>,
    ) -> Account {
        let target = |operation| self.values.target(resource, operation);
        let mut account = Account::new(explainer, &target(Operation::Create), &results);
        let Some(explainer) = explainer else {
            return account;
        };
        for loaded in self.policies.iter() {
            let operation = Trial::new(self, loaded, resource, None, None).operation;
            account.explain(explainer, loaded.set.rules(), &target(operation), |_| None);
        }
        account
    }

    /// The message of one of a verdict's results, less what could quote a credential.
    pub(super) fn printable(
        &self,
        resource: &Resource,
        verdict: &Verdict,
        result: &RuleResult,
    ) -> String {
        let mut result = result.clone();
        result.saw_credential |=
            (verdict.results.iter()).any(RuleResult::may_have_copied_credential);
        let target = self.values.target(resource, Operation::Create);
        publishable(&result, &target).message.to_string()
    }

    /// `object` is a state of `resource`. Returns the places that a cluster may still change.
    pub(super) fn fill_defaults(
        &self,
        resource: &Resource,
        object: &mut Value,
    ) -> Option<UncertainFields> {
        let defaults = self.defaults.as_ref().filter(|_| !resource.is_payload());
        defaults?.fill(object)
    }

    /// Of each policy, the rules that could match.
    pub(super) fn selections<'j>(&'j self, resource: &'j Resource) -> Vec<policy::Selection<'j>> {
        let selection = |loaded| Trial::new(self, loaded, resource, None, None).selection;
        self.policies.iter().map(selection).collect()
    }

    pub(crate) fn judge_aloud(
        &self,
        resource: &Resource,
        operation: Option<Operation>,
        explainer: Option<&Explainer>,
    ) -> Verdict {
        let written = &resource.object;
        let mut resource = resource.clone();
        let mut before = written.clone();
        self.fill_defaults(&resource, &mut before);
        resource.object = before;
        let resource = &resource;
        let mut verdict = Verdict {
            results: Vec::new(),
            object: resource.object.clone(),
            mutated_by: BTreeMap::new(),
        };
        let trials: Vec<_> = self
            .policies
            .iter()
            .map(|loaded| Trial::new(self, loaded, resource, operation, explainer))
            .collect();
        for trial in trials
            .iter()
            .filter(|trial| trial.selection.mutates() && trial.operation != Operation::Delete)
        {
            let mut request = trial.request(&verdict.object);
            let results = engine::mutate(&trial.selection, &mut request, trial);
            if !results.is_empty() {
                verdict.object = request.into_object();
                verdict
                    .mutated_by
                    .insert(trial.policy.key().clone(), verdict.object.clone());
                verdict.results.extend(results);
            }
        }
        let mut mutated = verdict.object.clone();
        if self.defaults.is_some() {
            verdict.object = mutated_manifest(written, &resource.object, &mutated);
            self.fill_defaults(resource, &mut mutated);
        }
        for trial in trials.iter().filter(|trial| trial.selection.validates()) {
            verdict.results.extend(engine::validate(
                &trial.selection,
                &trial.request(&mutated),
                trial,
            ));
        }
        verdict
    }
}

/// One policy on one resource, with the values given for that pair.
struct Trial<'j> {
    judge: &'j Judge,
    policy: &'j Policy,
    resource: &'j Resource,
    operation: Operation,
    explainer: Option<&'j Explainer>,
    selection: policy::Selection<'j>,
    /// What the values lay over the new and the old object themselves.
    objects: [Option<Value>; 2],
    /// Each rule's variables, and those of its `foreach` elements.
    presets: BTreeMap<&'j str, (Value, Vec<Value>)>,
}

impl<'j> Trial<'j> {
    fn new(
        judge: &'j Judge,
        loaded: &'j Loaded,
        resource: &'j Resource,
        operation: Option<Operation>,
        explainer: Option<&'j Explainer>,
    ) -> Self {
        let key = loaded.policy.key();
        let mut variables = judge.values.for_resource(key, resource);
        let mut take = |field| variables.get_mut("request")?.as_object_mut()?.remove(field);
        let objects = [take("object"), take("oldObject")];
        let given = take("operation").and_then(|written| Operation::parse(written.as_str()?));
        let operation = operation.or(given).unwrap_or(Operation::Create);
        let selection = loaded
            .set
            .select_offline(&judge.values.target(resource, operation));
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
        }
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
            given
                .iter()
                .for_each(|given| overlay(&mut value, given.clone()));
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

impl Lookups for Trial<'_> {
    fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError> {
        let Judge {
            values, cluster, ..
        } = self.judge;
        let known = values
            .namespaces
            .get(name)
            .or_else(|| cluster.find("Namespace", "", name));
        let bare = || namespace_object(name, BTreeMap::new());
        let mut namespace = known.cloned().unwrap_or_else(bare);
        if !NamespaceLabel::put(&values.namespace_labels, name, &mut namespace) && known.is_none() {
            cluster.guess(format!(
                "namespace {name} is taken to have no labels; a values file can give them, or --namespace-label"
            ));
        }
        Ok(Arc::new(namespace))
    }

    fn config_map(&self, namespace: &str, name: &str) -> Result<Arc<Value>, LookupError> {
        let found = self.judge.cluster.find("ConfigMap", namespace, name);
        found.cloned().map(Arc::new).ok_or_else(|| {
            LookupError::NotFound(
                "it is not among the given objects; add it, or give the variable in a values file"
                    .to_owned(),
            )
        })
    }

    fn api_call(&self, path: &str, body: Option<&Value>) -> Result<Value, LookupError> {
        self.judge.cluster.call(path, body.is_some())
    }

    fn service_call(&self, call: &ServiceCall) -> Result<Value, LookupError> {
        self.judge.cluster.call(&call.url, call.body.is_some())
    }

    fn roles(&self, _: &UserInfo, _: &str) -> Result<Roles, LookupError> {
        Ok(self
            .judge
            .user
            .as_ref()
            .map(|user| user.roles.clone())
            .unwrap_or_default())
    }

    fn served(&self, _: &str, kind: &str) -> Result<Served, LookupError> {
        Ok(self.judge.cluster.served(kind))
    }

    fn definition(&self, group: &str, resource: &str) -> Result<Value, LookupError> {
        self.judge
            .cluster
            .definition(&format!("{resource}.{group}"))
    }

    fn global_context(&self, name: &str, projection: &str) -> Result<Value, LookupError> {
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
