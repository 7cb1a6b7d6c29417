//! What a DeletingPolicy selects.

use super::Program;
use super::constraints::on_any_operation;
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
        if let Some(constraints) = widened.get_mut("matchConstraints") {
            *constraints = on_any_operation(constraints);
        }
        let (matches, excludes) = self.constraints(&spec.with(&widened));
        let mut program = self.kyverno_program();
        self.cel_variables(&mut program, spec);
        self.cel_conditions(&mut program, spec, "conditions");
        (matches, excludes, program)
    }
}
