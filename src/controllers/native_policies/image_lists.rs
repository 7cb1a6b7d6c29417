//! Puts the lists of verified images into the native policies.

use serde_json::{Value, json};

use crate::admission::backstop::Plan;
use crate::admission::backstop::images::KeptLists;
use crate::admission::backstop::images::list::List;
use crate::admission::backstop::plan::DIGEST;

/// `planned` with its lists. One that is not kept yet stays as it is `stored`.
pub(super) fn filled(
    name: &str,
    planned: &Value,
    stored: Option<&Value>,
    plan: &Plan,
    kept: &KeptLists,
) -> Value {
    let own = (plan.image_lists.iter()).filter_map(|(id, it)| (it == name).then_some(id));
    let mut policy = planned.clone();
    let digest = |it: &Value| it.pointer("/metadata/annotations")?.get(DIGEST).cloned();
    // A changed rule may cover running images that the last did not.
    if let Some(stored) = stored.filter(|it| digest(it) != digest(planned))
        && own.clone().any(|id| {
            kept.get(id).is_some_and(|it| it.is_catching_up)
                && List::read(stored, &id.variable()).denies
        })
    {
        json_patch::merge(&mut policy, &json!({"spec": null}));
        let last = json!({"metadata": {"annotations": {DIGEST: digest(stored)}}, "spec": stored.get("spec")});
        json_patch::merge(&mut policy, &last);
    }
    for id in own {
        let name = id.variable();
        match kept.get(id) {
            Some(kept) => kept.list.write(&mut policy, &name),
            None => List::read(stored.unwrap_or(planned), &name).write(&mut policy, &name),
        }
    }
    policy
}
