//! The mutations of a MutatingPolicy.

use super::Program;
use crate::expr::cel::{Expression, Type};
use crate::policy::reader::{Node, PolicyReader};

pub(crate) struct CelMutation {
    pub(crate) program: Program,
    pub(crate) patches: Vec<(PatchType, Expression)>,
    pub(crate) annotations: Vec<(String, Expression)>,
    /// `useServerSideApply`: an apply configuration may replace a list that has no merge key.
    pub(crate) replaces_lists: bool,
    /// `reinvocationPolicy: IfNeeded`.
    pub(crate) is_reinvoked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PatchType {
    ApplyConfiguration,
    Json,
}

impl PolicyReader {
    pub(super) fn mutating_policy(&mut self, spec: &Node) -> CelMutation {
        let mut program = self.kyverno_program();
        self.cel_variables(&mut program, spec);
        self.cel_conditions(&mut program, spec, "matchConditions");
        if spec.filled("mutations").is_none() {
            self.warn(
                &spec.path_to("mutations"),
                "nothing is changed; add `mutations`",
            );
        }
        let evaluation = spec.get("evaluation");
        let replaces_lists = evaluation.and_then(|node| self.flag(&node, "useServerSideApply"));
        let reinvocation = [("Never", false), ("IfNeeded", true)];
        CelMutation {
            patches: self.each(spec, "mutations", |reader, item| {
                reader.as_patch(&program, item)
            }),
            annotations: self.annotations(&program, spec),
            replaces_lists: replaces_lists.unwrap_or(false),
            is_reinvoked: self
                .choice(spec, "reinvocationPolicy", &reinvocation)
                .unwrap_or(false),
            program,
        }
    }

    fn as_patch(&mut self, program: &Program, node: &Node) -> Option<(PatchType, Expression)> {
        const TYPES: [(&str, PatchType); 2] = [
            ("ApplyConfiguration", PatchType::ApplyConfiguration),
            ("JSONPatch", PatchType::Json),
        ];
        self.fields(node, &["patchType", "applyConfiguration", "jsonPatch"]);
        let patch_type = self.required_choice(node, "patchType", &TYPES)?;
        let (key, other_key, result) = match patch_type {
            PatchType::ApplyConfiguration => ("applyConfiguration", "jsonPatch", Type::Map),
            PatchType::Json => ("jsonPatch", "applyConfiguration", Type::List),
        };
        if let Some(other) = node.filled(other_key) {
            self.broken(
                &other.path,
                "this is not of the `patchType`; give it an entry of its own",
            );
        }
        let patch = self.required(node, key)?;
        self.fields(&patch, &["expression"]);
        self.required(&patch, "expression");
        Some((patch_type, self.cel(program, &patch, "expression", result)?))
    }
}
