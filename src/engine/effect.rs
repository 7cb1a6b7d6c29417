//! What a rule wants written. Running a rule changes nothing: its result carries the effects.

use serde_json::Value;

use super::result::{RuleResult, Status};
use crate::k8s::reference::ObjectReference;

/// Each holds whole objects, so that a caller can write them, show them or compare them with a
/// test's. The policy and rule that it is done for are those of the result.
#[derive(Clone, PartialEq)]
pub(crate) enum Effect {
    /// The object under admission, with the rule's patches applied. No caller sees this one.
    PatchAdmitted(Value),
    Generate(Downstream),
    /// A change to a stored object. `stored` has the uid and resourceVersion to pin the write to.
    Patch {
        stored: Value,
        patched: Value,
        /// Empty for the object itself.
        subresource: String,
    },
}

/// An object that is to exist.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Downstream {
    /// Without server-set metadata, or the labels that record what made it.
    pub(crate) object: Value,
    /// What it is a copy of.
    pub(crate) source: Option<ObjectReference>,
    /// Whether the rule gave only its name, so that it is created and never updated.
    pub(crate) is_bare: bool,
}

impl RuleResult {
    /// Removes the patched object from the effects. `mutate` puts it in the request at once, since
    /// the next rule must see it. An effect on anything else stays, for the engine's caller.
    pub(super) fn take_patched_object(&mut self) -> Option<Value> {
        let mut patched = None;
        self.effects.retain_mut(|effect| match effect {
            Effect::PatchAdmitted(object) => {
                patched = Some(object.take());
                false
            }
            Effect::Generate(_) | Effect::Patch { .. } => true,
        });
        patched
    }

    /// Turns the result into a skip, and drops its effects.
    pub(super) fn withdraw(&mut self, message: String) {
        (self.status, self.blocks) = (Status::Skip, false);
        self.message = message.into();
        self.effects.clear();
    }
}
