//! Policies and requests written as YAML, judged through the engine's public functions.

mod actions;
mod assertions;
mod background;
mod cel_background;
mod cel_policies;
mod cel_rules;
mod cleanup;
mod conditions;
mod context;
mod effects;
mod explain;
mod filters;
mod images;
mod mutation;
mod offenders;
mod patterns;
mod properties;
mod validation;

use std::cell::RefCell;
use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::k8s::attributes::{Gvk, Operation, Target, UserInfo};
use crate::k8s::yaml;
use crate::policy::{self, Key, Options, PolicySet};

fn parse(text: &str) -> Value {
    yaml::parse(text).unwrap_or_else(|error| panic!("{error} in {text}"))
}

/// An enforcing ClusterPolicy named `p`. Its rules are named `r` and match every kind unless they
/// say otherwise.
fn policy_with(spec: &str, rules: &[&str]) -> Value {
    let rule = |text: &&str| {
        let mut rule = json!({"name": "r", "match": {"any": [{"resources": {"kinds": ["*/*"]}}]}});
        rule.as_object_mut()
            .unwrap()
            .extend(parse(text).as_object().unwrap().clone());
        rule
    };
    let mut full = json!({"validationFailureAction": "Enforce", "background": false});
    full.as_object_mut()
        .unwrap()
        .extend(parse(spec).as_object().unwrap().clone());
    full["rules"] = rules.iter().map(rule).collect();
    json!({"apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}, "spec": full})
}

fn policy(rule: &str) -> Value {
    policy_with("{}", &[rule])
}

fn namespaced(mut policy: Value, namespace: &str) -> Value {
    policy["kind"] = "Policy".into();
    policy["metadata"]["namespace"] = namespace.into();
    policy
}

/// Compiles documents that must have no problem.
fn set(documents: &[Value]) -> PolicySet {
    PolicySet::new(documents.iter().map(|document| {
        let compiled = policy::compile(document, &Options::default());
        assert_eq!(compiled.problems(), [], "{document}");
        compiled
    }))
}

/// `address` is `[group/]Kind[/subresource]`.
fn target(operation: Operation, address: &str, namespace: &str) -> Target {
    let (group, rest) = (address.split_once('/'))
        .filter(|_| address.starts_with(char::is_lowercase))
        .unwrap_or(("", address));
    let (kind, subresource) = rest.split_once('/').unwrap_or((rest, ""));
    Target {
        group: group.into(),
        version: "v1".into(),
        kind: kind.into(),
        resource: format!("{}s", kind.to_lowercase()),
        subresource: subresource.into(),
        namespace: namespace.into(),
        operation,
    }
}

fn user(name: &str) -> UserInfo {
    UserInfo {
        username: name.into(),
        groups: vec!["devs".into()],
        ..UserInfo::default()
    }
}

fn parts(target: Target, object: Value, old_object: Value) -> RequestParts {
    RequestParts {
        uid: "1".into(),
        name: "x".into(),
        object_kind: Gvk {
            group: target.group.clone(),
            version: "v1".into(),
            kind: target.kind.clone(),
        },
        target,
        user: Some(user("ann")),
        object,
        old_object,
        options: Value::Null,
        dry_run: false,
    }
}

fn create(address: &str, object: &str) -> Request {
    Request::new(parts(
        target(Operation::Create, address, "team"),
        parse(object),
        Value::Null,
    ))
}

fn update(address: &str, old: &str, new: &str) -> Request {
    Request::new(parts(
        target(Operation::Update, address, "team"),
        parse(new),
        parse(old),
    ))
}

fn delete(address: &str, old: &str) -> Request {
    Request::new(parts(
        target(Operation::Delete, address, "team"),
        Value::Null,
        parse(old),
    ))
}

/// A small world to look things up in, which notes what it was asked.
#[derive(Default)]
struct World {
    asked: RefCell<Vec<String>>,
    preset: Option<Value>,
    element_presets: Vec<Value>,
    explainer: Option<Explainer>,
    registry: images::Shelf,
}

impl World {
    fn answer(&self, question: String) -> Result<Value, LookupError> {
        self.asked.borrow_mut().push(question.clone());
        Ok(parse(match question.as_str() {
            "namespace team" => "{metadata: {labels: {tier: gold}}}",
            "namespace plain" => "{metadata: {}}",
            "configmap team/settings" => {
                "{data: {registries: 'good.io/*,fine.io/*', team: 'a-*'}, metadata: {name: settings}}"
            }
            "configmap default/settings" => "{data: {registries: default}}",
            "configmap team/empty" => "{metadata: {name: empty}}",
            "/api/v1/namespaces/team/pods" => "{items: [{name: a}, {name: b}]}",
            "/api/v1/namespaces/team/secrets/s" => "{data: {key: hunter2}}",
            "/api/v1/namespaces/team/secrets/pull" => "{stringData: {.dockerconfigjson: team}}",
            "/api/v1/namespaces/home/secrets/pull" => "{stringData: {.dockerconfigjson: home}}",
            "/api/v1/namespaces/home/secrets/key" => "{stringData: {cosign.pub: '-----BEGIN a'}}",
            "/api/v1" => {
                "{resources: [{name: configmaps, kind: ConfigMap, namespaced: true}, {name: nodes, kind: Node, namespaced: false}]}"
            }
            "/api/v1/namespaces/team/configmaps" => {
                "{kind: ConfigMapList, items: [{metadata: {labels: {a: b}}, max: 5}, {metadata: {labels: {a: b}}, max: 3}, {metadata: {}, max: 0}]}"
            }
            _ => return Err(LookupError::NotFound(format!("{question} not found"))),
        }))
    }
}

impl Lookups for World {
    fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError> {
        self.answer(format!("namespace {name}")).map(Arc::new)
    }

    fn config_map(&self, namespace: &str, name: &str) -> Result<Arc<Value>, LookupError> {
        self.answer(format!("configmap {namespace}/{name}"))
            .map(Arc::new)
    }

    fn api_call(&self, path: &str, body: Option<&Value>) -> Result<Value, LookupError> {
        body.map_or_else(
            || self.answer(path.to_owned()),
            |body| Ok(json!({"posted": body})),
        )
    }

    fn service_call(&self, call: &ServiceCall) -> Result<Value, LookupError> {
        Ok(json!([call.url, call.ca_bundle, call.headers, call.body]))
    }

    fn images(&self) -> Result<&dyn ImageLookups, LookupError> {
        Ok(&self.registry)
    }

    fn roles(&self, _: &UserInfo, _: &str) -> Result<Roles, LookupError> {
        self.asked.borrow_mut().push("roles".into());
        Ok(Roles {
            roles: vec!["team:editor".into()],
            cluster_roles: vec!["view".into()],
        })
    }

    fn preset(&self, _: &Key, _: &str) -> Option<&Value> {
        self.preset.as_ref()
    }

    fn element_preset(&self, _: &Key, _: &str, index: usize) -> Option<&Value> {
        self.element_presets.get(index)
    }

    fn explainer(&self) -> Option<&Explainer> {
        self.explainer.as_ref()
    }
}

fn validate_in(world: &World, set: &PolicySet, request: &Request) -> Vec<RuleResult> {
    validate(&set.select(request.target()), request, world)
}

fn results(documents: &[Value], request: &Request) -> Vec<RuleResult> {
    validate_in(&World::default(), &set(documents), request)
}

fn statuses(results: &[RuleResult]) -> String {
    let statuses: Vec<_> = results
        .iter()
        .map(|result| result.status.as_str())
        .collect();
    statuses.join(" ")
}

/// The status that one rule gives, or the empty string for none.
fn status(rule: &str, request: &Request) -> String {
    statuses(&results(&[policy(rule)], request))
}

fn message(rule: &str, request: &Request) -> String {
    results(&[policy(rule)], request)[0].message.to_string()
}
