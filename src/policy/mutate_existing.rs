//! Mutate rules with `targets`.

use super::cel::CelTargets;
use super::condition::Conditions;
use super::context::ContextEntry;
use super::foreach::ForEach;
use super::mutation::Mutation;
use super::reader::{Node, PolicyReader};
use super::variables::{Text, Tree, has_variable};
use crate::expr::glob::{self, has_wildcard};
use crate::k8s::pointer::text;

pub(crate) enum ExistingMutation {
    Classic {
        targets: Vec<TargetSelector>,
        mutation: Mutation,
    },
    Cel(Box<CelTargets>),
}

/// An entry of `targets`.
pub(crate) struct TargetSelector {
    pub(crate) api_version: Option<Text>,
    /// It may have a subresource, as in `Node/status`.
    pub(crate) kind: Text,
    pub(crate) namespace: Option<Text>,
    pub(crate) name: Option<Text>,
    pub(crate) selector: Option<Tree>,
    /// Loaded afresh for each target.
    pub(crate) context: Vec<ContextEntry>,
    pub(crate) preconditions: Conditions,
}

impl ExistingMutation {
    pub(super) fn loops(&self) -> Vec<(&ForEach, usize)> {
        match self {
            Self::Classic { mutation, .. } => mutation.loops(0),
            Self::Cel(_) => Vec::new(),
        }
    }

    /// Whether all that it writes is a literal in the policy.
    pub(crate) fn is_fixed(&self) -> bool {
        matches!(self, Self::Classic { mutation, .. } if mutation.is_fixed())
    }

    pub(crate) fn targets(&self) -> &[TargetSelector] {
        match self {
            Self::Classic { targets, .. } => targets,
            Self::Cel(_) => &[],
        }
    }
}

impl PolicyReader {
    pub(super) fn as_existing_mutation(&mut self, node: &Node) -> Option<ExistingMutation> {
        self.rule.background.fires_on_existing = self.mutates_on_policy_update(node);
        let targets = self.each(node, "targets", Self::as_target_selector);
        let mutation = self.with_target(|reader| reader.as_mutation(node))?;
        Some(ExistingMutation::Classic { targets, mutation })
    }

    pub(super) fn mutates_on_policy_update(&mut self, mutate: &Node) -> bool {
        let own = self.flag(mutate, "mutateExistingOnPolicyUpdate");
        own.unwrap_or(self.switches.mutate_existing)
    }

    /// Runs `read` with the variable `target` defined.
    pub(super) fn with_target<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        self.rule.sees_target = true;
        let value = read(self);
        self.rule.sees_target = false;
        value
    }

    fn as_target_selector(&mut self, node: &Node) -> Option<TargetSelector> {
        const FIELDS: [&str; 8] = [
            "apiVersion",
            "kind",
            "namespace",
            "name",
            "uid",
            "selector",
            "context",
            "preconditions",
        ];
        self.fields(node, &FIELDS);
        self.note_target(node);
        let kind = self.required_template(node, "kind");
        let (context, preconditions) =
            self.with_target(|it| (it.context(node), it.conditions(node, "preconditions")));
        Some(TargetSelector {
            api_version: self.optional_template(node, "apiVersion"),
            namespace: self.optional_template(node, "namespace"),
            name: self.optional_template(node, "name"),
            selector: self.selector_template(node),
            kind: kind?,
            context,
            preconditions,
        })
    }

    fn note_target(&mut self, node: &Node) {
        let [api_version, kind, namespace, name] =
            ["/apiVersion", "/kind", "/namespace", "/name"].map(|key| text(node.value, key));
        if let Some(own) = &self.key.namespace
            && !(namespace.is_empty() || has_variable(namespace) || glob::matches(namespace, own))
        {
            let message =
                format!("a namespaced Policy mutates only targets in its own namespace, {own}");
            self.refuse_in_cluster(&node.path_to("namespace"), message);
        }
        if has_variable(kind) {
            return;
        }
        let (kind, subresource) = kind.split_once('/').unwrap_or((kind, ""));
        let is_glob = |text: &str| has_wildcard(text) && !has_variable(text);
        let mut verbs = vec!["get"];
        if name.is_empty() || is_glob(name) || is_glob(namespace) {
            verbs.push("list");
        }
        if subresource.is_empty() {
            verbs.push("update");
        } else {
            self.note_access(node, (api_version, kind), subresource, &["get", "update"]);
        }
        self.note_access(node, (api_version, kind), "", &verbs);
    }
}
