mod autogen;
mod background;
mod cel;
mod checks;
mod exceptions;
mod files;
mod inventory;

use serde_json::{Value, json};

use super::*;
use crate::k8s::yaml;

/// A ClusterPolicy named `p` with one rule `r` that denies Pods, with fields replaced.
fn document(spec: &str, rule: &str) -> Value {
    let merged = |mut base: Value, text: &str| {
        let fields = yaml::parse(text).unwrap_or_else(|error| panic!("{error} in {text}"));
        base.as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        base
    };
    let mut rule = merged(
        json!({"name": "r", "match": {"any": [{"resources": {"kinds": ["Pod"]}}]}}),
        rule,
    );
    if ["validate", "mutate", "generate"]
        .iter()
        .all(|key| rule.get(key).is_none())
    {
        rule["validate"] = json!({"deny": {}});
    }
    let spec = merged(json!({"rules": [rule]}), spec);
    json!({"apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}, "spec": spec})
}

fn lines(diagnostics: &[Diagnostic]) -> Vec<String> {
    diagnostics.iter().map(ToString::to_string).collect()
}
