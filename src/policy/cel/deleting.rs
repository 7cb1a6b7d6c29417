//! What a DeletingPolicy selects.

use serde_json::{Value, json};

use super::Program;
use crate::policy::filter::Filters;
use crate::policy::reader::{Node, PolicyReader};

impl PolicyReader {
    /// What it matches, what it excludes, and its conditions.
    pub(in crate::policy) fn deleting_policy(
        &mut self,
        spec: &Node,
    ) -> (Filters, Filters, Program) {
        // `operations` is ignored, so an exclusion holds whichever it lists.
        let mut widened = spec.value.clone();
        for key in ["resourceRules", "excludeResourceRules"] {
            let rules = widened.pointer_mut(&format!("/matchConstraints/{key}"));
            let rules = rules.and_then(Value::as_array_mut).into_iter().flatten();
            for rule in rules.filter_map(Value::as_object_mut) {
                rule.insert("operations".to_owned(), json!(["*"]));
            }
        }
        let (matches, excludes) = self.constraints(&spec.with(&widened));
        let mut program = self.kyverno_program();
        self.cel_variables(&mut program, spec);
        self.cel_conditions(&mut program, spec, "conditions");
        (matches, excludes, program)
    }
}
