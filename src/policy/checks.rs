//! Checks that span several fields, for which Kyverno also refuses a policy.

use serde_json::Value;

use super::filter::{Filters, is_subresource, written_filters};
use super::pattern::Anchor;
use super::reader::{Node, PolicyReader};
use crate::k8s::pointer::{items, text};

/// The longest name of a policy or rule: each ends up in a label.
pub(super) const MAX_NAME: usize = 63;

/// Built-in kinds that live outside any namespace.
pub(super) const CLUSTER_KINDS: [&str; 14] = [
    "APIService",
    "CertificateSigningRequest",
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "IngressClass",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PersistentVolume",
    "PriorityClass",
    "RuntimeClass",
    "StorageClass",
    "ValidatingWebhookConfiguration",
];

impl PolicyReader {
    pub(super) fn check_rule(&mut self, rule: &Node, matches: &Filters) {
        if text(rule.value, "/name").len() > MAX_NAME {
            let message =
                format!("a rule's name must be no more than {MAX_NAME} bytes; shorten it");
            self.refuse_in_cluster(&rule.path_to("name"), message);
        }
        self.lint(rule);
        let Some(block) = rule.get("match") else {
            return;
        };
        if matches.kinds().next().is_none() {
            let message =
                "no kind is named, so no request reaches this rule; add `resources.kinds`";
            match block.filled("any").or_else(|| block.filled("all")) {
                Some(_) => self.warn(&block.path, message),
                None => self.refuse_in_cluster(&block.path, message),
            }
        }
        if rule.value.get("exclude") == Some(block.value) {
            self.refuse(
                &rule.path_to("exclude"),
                "the rule is matching an empty set: it excludes all that it matches",
            );
        }
        if rule.filled("validate").is_some() && matches.kinds().any(is_subresource) {
            self.rules_out_scans(&block.path, "background scan enabled with a subresource");
        }
        self.check_wildcard(rule, &block);
        self.check_namespaced(&block, matches);
    }

    fn check_wildcard(&mut self, rule: &Node, block: &Node) {
        let lists = written_filters(block.value).into_iter();
        let mut lists = lists.filter_map(|filter| filter.pointer("/resources/kinds")?.as_array());
        let Some(kinds) = lists.find(|kinds| kinds.iter().any(|kind| kind == "*")) else {
            return;
        };
        self.rules_out_scans(
            &block.path,
            "wildcard policy not allowed in background mode",
        );
        if kinds.len() > 1 {
            self.refuse(
                &block.path,
                "wildcard policy can not deal with more than one kind; list `*` alone",
            );
        }
        if let Some(found) = rule.get("validate").and_then(|it| it.filled("foreach")) {
            self.refuse(
                &found.path,
                "wildcard policy does not support foreach; name the kinds",
            );
        }
        if let Some(found) = rule.filled("generate") {
            self.refuse(
                &found.path,
                "wildcard policy does not support generate; name the kinds",
            );
        }
        let mut fields = ["/validate/pattern", "/mutate/patchStrategicMerge"]
            .into_iter()
            .filter_map(|pointer| rule.value.pointer(pointer))
            .chain(items(rule.value, "/validate/anyPattern"))
            .filter_map(Value::as_object)
            .flatten();
        if !self.rule.has_targets && fields.any(|(key, _)| Anchor::bare_name(key) != "metadata") {
            self.refuse(
                &rule.path,
                "a rule on every kind can only deal with the metadata field; name the kinds",
            );
        }
    }

    fn check_namespaced(&mut self, block: &Node, matches: &Filters) {
        if self.key.namespace.is_none() {
            return;
        }
        if matches.filters.iter().any(|it| !it.namespaces.is_empty()) {
            let message =
                "filtering namespaces is not allowed in a namespaced Policy; use a ClusterPolicy";
            self.refuse_in_cluster(&block.path, message);
        }
        let of_any_group = matches.kinds().filter(|it| it.group.as_str() == "*");
        let kinds = of_any_group.map(|selector| selector.kind.as_str());
        for kind in kinds.filter(|kind| CLUSTER_KINDS.contains(kind)) {
            let message = format!(
                "a namespaced Policy never sees the cluster-wide kind {kind}; use a ClusterPolicy"
            );
            self.refuse_in_cluster(&block.path, message);
        }
    }

    pub(super) fn check_rule_names(&mut self, rules: &[Node]) {
        let mut seen = std::collections::BTreeSet::new();
        for name in rules.iter().filter_map(|rule| rule.get("name")) {
            if name.value.as_str().is_some_and(|text| !seen.insert(text)) {
                let message = format!(
                    "duplicate rule name {}; rename one of the rules",
                    name.value
                );
                self.refuse(&name.path, message);
            }
        }
    }

    pub(super) fn timeout(&mut self, node: &Node, key: &str) -> Option<u8> {
        let found = node.get(key)?;
        let seconds = (1..=30).find(|seconds: &u8| found.value == *seconds);
        if seconds.is_none() {
            self.refuse(
                &found.path,
                "the timeout value must be between 1 and 30 seconds",
            );
        }
        seconds
    }

    /// Checks what every kind of document has, and returns its `spec`.
    pub(super) fn spec<'v>(&mut self, root: &Node<'v>) -> Option<Node<'v>> {
        self.fields(root, &["apiVersion", "kind", "metadata", "spec", "status"]);
        self.warn_of_metadata(root);
        if self.key.name.is_empty() {
            self.refuse("metadata.name", "`name` is required");
        }
        self.required(root, "spec")
    }
}
