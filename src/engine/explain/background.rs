//! The steps of generate and mutate-existing rules.

use serde_json::Value;

use super::classic::changes;
use super::redaction::Visibility;
use super::{StepWriter, TraceStep};
use crate::engine::effect::Effect;
use crate::engine::rule::Response;
use crate::k8s::reference::ObjectReference;

fn title(object: &ObjectReference) -> String {
    format!("{}/{}", object.kind, object.path())
}

impl StepWriter<'_> {
    pub(in crate::engine) fn target(self, target: &Value) {
        self.set_depth(0);
        self.write(TraceStep::new(
            "target",
            title(&ObjectReference::to(target)),
            "",
        ));
        self.set_depth(1);
    }

    /// What the rule came to for one target, or what it generates.
    pub(in crate::engine) fn effects(self, response: &Response) {
        if let Some(target) = &response.target {
            self.set_depth(0);
            self.write(TraceStep::new(
                "result",
                title(target),
                response.status.as_str(),
            ));
        }
        for effect in &response.effects {
            match effect {
                Effect::Generate(downstream) => {
                    let name = title(&ObjectReference::to(&downstream.object));
                    let source = downstream.source.as_ref();
                    let source = source.map(|it| format!("a copy of {}", title(it)));
                    self.set_depth(0);
                    self.write(TraceStep::new(
                        "generate",
                        name,
                        &source.unwrap_or_default(),
                    ));
                }
                Effect::Patch {
                    stored, patched, ..
                } => {
                    let existing = self.run.rule.body.existing_mutation();
                    let visibility = match existing.is_some_and(|it| it.is_fixed()) {
                        _ if self.sees_no_secret() => Visibility::Whole,
                        true => Visibility::PublicFields,
                        false => Visibility::Nothing,
                    };
                    for step in changes(visibility, stored, patched) {
                        self.write(step.nested());
                    }
                }
                Effect::PatchAdmitted(_) => {}
            }
        }
    }
}
