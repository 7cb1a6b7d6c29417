//! Copies a CEL policy for Pods to the controllers that hold a Pod template.

use serde_json::{Value, json};

use super::EXPRESSION_KEYS;
use crate::expr::cel::move_into_template;
use crate::k8s::pod_controllers::{JOB_TEMPLATE, POD_CONTROLLERS, PodController, TEMPLATE};
use crate::k8s::pointer::items;
use crate::policy::diagnostic::suggestion;
use crate::policy::reader::{Node, PolicyReader};

/// For each place of the template: the copy's key in the policy's status, and its rule's name.
const FAMILIES: [(&str, &str, &[&str]); 2] = [
    ("defaults", "autogen", TEMPLATE),
    ("cronjobs", "autogen-cronjob", JOB_TEMPLATE),
];

/// Kyverno copies no CEL policy to a ReplicationController.
fn controllers() -> Vec<&'static PodController> {
    let mut all = Vec::from_iter(POD_CONTROLLERS.iter().filter(|it| !it.group.is_empty()));
    all.sort_by_key(|it| it.group);
    all
}

pub(super) struct GeneratedSpec {
    pub(super) family: &'static str,
    pub(super) rule: &'static str,
    pub(super) template: &'static [&'static str],
    /// Its expressions read from the template. What its mutations return is moved there later.
    pub(super) spec: Value,
    pub(super) targets: Value,
}

impl PolicyReader {
    pub(super) fn cel_copies(&mut self, spec: &Node) -> Vec<GeneratedSpec> {
        let wanted = self.wanted_controllers(spec);
        let Some(rule) = pod_rule(spec) else {
            if wanted.is_some_and(|all| !all.is_empty()) {
                let message = "the policy is not copied to controllers, since it does not match all Pods and nothing else";
                self.warn(&spec.path_to("autogen.podControllers"), message);
            }
            return Vec::new();
        };
        let copy = |(family, name, template): (_, _, &'static [&'static str])| {
            let is_wanted = |name: &str| {
                wanted
                    .as_ref()
                    .is_none_or(|all| all.iter().any(|it| it == name))
            };
            let mut chosen = controllers();
            chosen.retain(|it| it.template == template && is_wanted(it.resource));
            if chosen.is_empty() {
                return None;
            }
            let rules = chosen.iter().map(|it| {
                json!({"apiGroups": [it.group], "apiVersions": ["v1"], "resources": [it.resource],
                       "operations": rule.get("operations")})
            });
            let targets = chosen.iter().map(|it| {
                json!({"group": it.group, "version": "v1", "resource": it.resource, "kind": it.kind})
            });
            let mut spec = spec.value.clone();
            move_expressions(&mut spec, &|source| {
                move_into_template(source, template, Some(&["metadata", "namespace"]))
            });
            *spec.pointer_mut("/matchConstraints/resourceRules")? = rules.collect();
            Some(GeneratedSpec {
                family,
                rule: name,
                template,
                spec,
                targets: targets.collect(),
            })
        };
        FAMILIES.into_iter().filter_map(copy).collect()
    }

    /// `None` for all of them.
    fn wanted_controllers(&mut self, spec: &Node) -> Option<Vec<String>> {
        let known = [
            "podControllers",
            "validatingAdmissionPolicy",
            "mutatingAdmissionPolicy",
        ];
        let autogen = self.section(spec, "autogen", &known)?;
        let node = self.section(&autogen, "podControllers", &["controllers"])?;
        let path = node.get("controllers")?.path;
        let wanted = self.texts(&node, "controllers");
        let known: Vec<&str> = controllers().iter().map(|it| it.resource).collect();
        for name in wanted.iter().filter(|name| !known.contains(&name.as_str())) {
            let fix = suggestion(name, &known);
            self.warn(&path, format!("`{name}` is not a Pod controller; {fix}"));
        }
        Some(wanted)
    }
}

/// The one resource rule, if the policy is for Pods alone and does not pick among them.
fn pod_rule<'v>(spec: &Node<'v>) -> Option<&'v Value> {
    let constraints = spec.get("matchConstraints")?;
    let [rule] = items(constraints.value, "/resourceRules") else {
        return None;
    };
    let is_only = |key, wanted: &str| rule.get(key) == Some(&json!([wanted]));
    let picks = (constraints.filled("objectSelector"))
        .or_else(|| constraints.filled("excludeResourceRules"))
        .or_else(|| Node::root(rule).filled("resourceNames"));
    let is_for_pods =
        is_only("apiGroups", "") && is_only("apiVersions", "v1") && is_only("resources", "pods");
    (is_for_pods && picks.is_none()).then_some(rule)
}

/// Rewrites every CEL expression beneath `value`.
pub(in crate::policy) fn move_expressions(value: &mut Value, rewrite: &impl Fn(&str) -> String) {
    match value {
        Value::Array(all) => all.iter_mut().for_each(|it| move_expressions(it, rewrite)),
        Value::Object(fields) => {
            for (key, field) in fields {
                match field {
                    Value::String(source) if EXPRESSION_KEYS.contains(&key.as_str()) => {
                        *source = rewrite(source)
                    }
                    other => move_expressions(other, rewrite),
                }
            }
        }
        _ => {}
    }
}
