//! What a rule wants written. Running a rule changes nothing: its result carries the effects.

use serde_json::{Map, Value};

use super::result::{RuleResult, Status};
use crate::k8s::reference::ObjectReference;
use crate::k8s::server_generated::{
    CHANGING_METADATA, DELETION_METADATA, FIXED_METADATA, LAST_APPLIED,
};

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
        /// What to send. For the subresource `scale` it is a Scale, so only `stored` gives the kind.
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

impl Downstream {
    /// `content` under the given identity. What it says of its own maker is dropped, so that
    /// neither a copy nor a policy's author can claim another rule's record.
    pub(super) fn new(content: Value, identity: &ObjectReference) -> Self {
        let mut object = into_map(Some(content));
        let mut metadata = into_map(object.remove("metadata"));
        let set_by_server = FIXED_METADATA.iter().chain(&CHANGING_METADATA);
        for key in set_by_server
            .chain(&DELETION_METADATA)
            .chain(&["namespace"])
        {
            metadata.remove(*key);
        }
        for (field, prefixes) in [
            ("labels", &["generate.kyverno.io/"][..]),
            ("annotations", &["kubegate.io/", LAST_APPLIED]),
        ] {
            if let Some(Value::Object(all)) = metadata.get_mut(field) {
                all.retain(|key, _| !prefixes.iter().any(|it| key.starts_with(it)));
                // A variable alone keeps its type, and the server takes only text here.
                for value in all
                    .values_mut()
                    .filter(|it| it.is_number() || it.is_boolean())
                {
                    *value = value.to_string().into();
                }
                if all.is_empty() {
                    metadata.remove(field);
                }
            }
        }
        metadata.insert("name".to_owned(), identity.name.as_str().into());
        if !identity.namespace.is_empty() {
            metadata.insert("namespace".to_owned(), identity.namespace.as_str().into());
        }
        object.insert("metadata".to_owned(), metadata.into());
        object.insert(
            "apiVersion".to_owned(),
            identity.api_version.as_str().into(),
        );
        object.insert("kind".to_owned(), identity.kind.as_str().into());
        Self {
            object: object.into(),
            ..Self::default()
        }
    }

    /// A clone of a stored object.
    pub(super) fn copy_of(mut stored: Value, identity: &ObjectReference) -> Self {
        let source = ObjectReference::to(&stored);
        // An owner in another namespace counts as gone, and the copy would be collected.
        if source.namespace != identity.namespace {
            crate::k8s::pointer::remove(&mut stored, "/metadata/ownerReferences");
        }
        Self {
            source: Some(source),
            ..Self::new(stored, identity)
        }
    }
}

fn into_map(value: Option<Value>) -> Map<String, Value> {
    match value {
        Some(Value::Object(fields)) => fields,
        _ => Map::new(),
    }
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
