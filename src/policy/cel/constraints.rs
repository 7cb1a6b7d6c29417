//! Kubernetes' `matchConstraints`, as the filters of a rule.

use serde_json::{Value, json};

use crate::k8s::attributes::Operation;
use crate::policy::filter::{Filter, Filters};
use crate::policy::reader::{Node, PolicyReader};
use crate::policy::target::KindSelector;

const LISTS: [&str; 4] = ["apiGroups", "apiVersions", "resources", "operations"];
const MAX_COMBINATIONS: usize = 10_000;

impl PolicyReader {
    /// What the policy matches, and what it excludes. Parts that cannot be read widen the first.
    pub(super) fn constraints(&mut self, spec: &Node) -> (Filters, Filters) {
        let constraints = spec.get("matchConstraints");
        let rules = constraints
            .as_ref()
            .and_then(|node| node.filled("resourceRules"));
        if rules.is_none() {
            let message =
                "no resource is named, so no request reaches this policy; add `resourceRules`";
            self.refuse_in_cluster(&spec.path_to("matchConstraints"), message);
        }
        constraints.map_or_else(Default::default, |node| self.as_constraints(&node))
    }

    pub(super) fn as_constraints(&mut self, node: &Node) -> (Filters, Filters) {
        const FIELDS: [&str; 5] = [
            "resourceRules",
            "excludeResourceRules",
            "namespaceSelector",
            "objectSelector",
            "matchPolicy",
        ];
        let faults = self.rule.faults.len();
        self.fields(node, &FIELDS);
        let policies = [("Equivalent", false), ("Exact", true)];
        let is_exact = self.choice(node, "matchPolicy", &policies) == Some(true);
        let objects = self.selector(node, "objectSelector");
        let namespaces = self.selector(node, "namespaceSelector");
        let mut excludes = self.resource_rules(node, "excludeResourceRules");
        let mut matches = self.resource_rules(node, "resourceRules");
        if self.rule.faults.len() > faults {
            excludes.filters.clear();
            return (matches, excludes);
        }
        // The API server fills in empty selectors, which must cost no lookup.
        for filter in &mut matches.filters {
            filter.is_exact = is_exact;
            filter.selector = objects.clone().filter(|selector| !selector.is_empty());
            filter.namespace_selector = namespaces.clone().filter(|selector| !selector.is_empty());
        }
        (matches, excludes)
    }

    fn resource_rules(&mut self, constraints: &Node, key: &str) -> Filters {
        Filters {
            needs_all: false,
            filters: self.each(constraints, key, Self::as_resource_rule),
        }
    }

    fn as_resource_rule(&mut self, node: &Node) -> Option<Filter> {
        const SCOPES: [(&str, Option<bool>); 3] = [
            ("*", None),
            ("Namespaced", Some(true)),
            ("Cluster", Some(false)),
        ];
        let faults = self.rule.faults.len();
        self.fields(
            node,
            &[LISTS.as_slice(), &["resourceNames", "scope"]].concat(),
        );
        let [mut groups, mut versions, resources] =
            ["apiGroups", "apiVersions", "resources"].map(|key| self.texts(node, key));
        let named = Operation::ALL.map(|operation| (operation.as_str(), Some(operation)));
        let choices = [named.as_slice(), &[("*", None)]].concat();
        let operations = self.each(node, "operations", |reader, item| {
            reader.as_choice(item, &choices)
        });
        let is_namespaced = self.choice(node, "scope", &SCOPES).flatten();
        let names = self.globs(node, "resourceNames");
        let is_readable = self.rule.faults.len() == faults;
        let is_missing = |key: &&str| is_readable && node.filled(key).is_none();
        if let Some(key) = LISTS.into_iter().find(is_missing) {
            let message = format!("this rule matches nothing; add `{key}`");
            self.warn(&node.path_to(key), message);
            return None;
        }
        for list in [&mut groups, &mut versions] {
            if list.is_empty() {
                list.push("*".to_owned());
            }
        }
        let count = groups.len().saturating_mul(versions.len());
        if count.saturating_mul(resources.len()) > MAX_COMBINATIONS {
            let message = format!(
                "groups, versions and resources combine in over {MAX_COMBINATIONS} ways; use `*`"
            );
            return self.invalid(node, message);
        }
        let mut kinds = Vec::new();
        for group in &groups {
            for version in &versions {
                let selector = |name: &String| KindSelector::of_resource(group, version, name);
                kinds.extend(resources.iter().map(selector));
            }
        }
        let operations = operations.into_iter().collect::<Option<_>>();
        (!kinds.is_empty()).then(|| Filter {
            kinds,
            operations: operations.filter(|_| is_readable).unwrap_or_default(),
            names: if is_readable { names } else { Vec::new() },
            is_namespaced,
            is_resource_rule: true,
            ..Filter::default()
        })
    }
}

/// Constraints as they apply to stored objects.
pub(super) fn on_any_operation(constraints: &Value) -> Value {
    let mut copy = constraints.clone();
    for key in ["resourceRules", "excludeResourceRules"] {
        let rules = copy.get_mut(key).and_then(Value::as_array_mut);
        for rule in rules.into_iter().flatten().filter_map(Value::as_object_mut) {
            rule.insert("operations".to_owned(), json!(["*"]));
        }
    }
    copy
}
