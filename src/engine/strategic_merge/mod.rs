//! `patchStrategicMerge`: anchors are resolved against the resource, and what is left is merged.
//!
//! Despite the name, Kyverno's merge is not the API server's (`k8s::patch::strategic`): it orders
//! lists differently, matches on every list key, and has other directives.

mod merge;
mod resolve;
#[cfg(test)]
mod tests;

use serde_json::Value;

use crate::k8s::merge_schema::{self, MergeSchema};
use crate::k8s::patch::{PatchError, describe};

/// Whether a resource value (second) satisfies a validate pattern (first).
type PatternTest<'a> = &'a dyn Fn(&Value, &Value) -> bool;

/// A patch with no anchors left in it.
enum Edit<'a> {
    /// Null, or `$patch: delete`.
    Delete,
    Scalar(&'a Value),
    Map {
        fields: Vec<(&'a str, Edit<'a>)>,
        replace: bool,
    },
    List {
        /// Entries as written, each beside its source, which holds its merge keys.
        entries: Vec<(&'a Value, Edit<'a>)>,
        /// What templates do to the resource's own elements, by position.
        elements: Vec<(usize, Edit<'a>)>,
        replace: bool,
    },
}

/// Applies `patch`, whose variables are already expanded. `None` means that a condition
/// cancelled it or that it changes nothing.
///
/// In a custom controller, the lists of the Pod template at `template` (such as
/// `["spec", "template"]`; empty for none) merge as they do in a Pod.
pub(crate) fn apply_with_template(
    resource: &Value,
    patch: &Value,
    template: &[&str],
    matches: PatternTest,
) -> Result<Option<Value>, PatchError> {
    if !patch.is_object() {
        let found = describe(patch);
        return Err(PatchError::Malformed(format!(
            "patchStrategicMerge must be a map, not {found}"
        )));
    }
    let Some(edit) = resolve::resolve(patch, resource, matches)? else {
        return Ok(None);
    };
    let schema = MergeSchema::built_in(resource).unwrap_or(match template {
        [] => merge_schema::UNKNOWN,
        path => MergeSchema::AboveTemplate(path),
    });
    let patched = merge::merge(Some(resource.clone()), &edit, schema)?.ok_or_else(|| {
        PatchError::Malformed("a patch cannot delete the whole resource".to_owned())
    })?;
    Ok((patched != *resource).then_some(patched))
}
