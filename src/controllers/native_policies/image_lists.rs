//! Puts the lists of verified images into the native policies.

use serde_json::{Value, json};

use crate::admission::backstop::Plan;
use crate::admission::backstop::images::KeptLists;
use crate::admission::backstop::images::list::List;
use crate::admission::backstop::plan::{DIGEST, noted_digest};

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
    // A changed rule may cover running images that the last did not, and a renamed one has a new list.
    if let Some(stored) = stored.filter(|it| noted_digest(it) != noted_digest(planned))
        && List::any_denies(stored)
        && own.clone().any(|id| match kept.get(id) {
            Some(kept) => kept.is_catching_up || !kept.list.denies,
            None => !List::read(stored, &id.variable()).denies,
        })
    {
        json_patch::merge(&mut policy, &json!({"spec": null}));
        let last = json!({"metadata": {"annotations": {DIGEST: noted_digest(stored)}}, "spec": stored.get("spec")});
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::backstop::images::ListId;
    use crate::policy::{Key, PolicyKind};

    #[test]
    fn a_renamed_rule_keeps_denying_until_its_new_list_does() {
        let (kind, namespace, name) = (PolicyKind::ClusterPolicy, None, "p".to_owned());
        let key = Key {
            kind,
            namespace,
            name,
        };
        let [old, new] = ["old", "new"].map(|rule| ListId {
            key: key.clone(),
            rule: rule.into(),
        });
        let form = |name| json!({"metadata": {"annotations": {DIGEST: name}}, "spec": {"validations": name}});
        let mut plan = Plan::default();
        plan.image_lists.insert(new, "native".to_owned());
        for (denies, expected) in [(true, "old"), (false, "new")] {
            let (mut stored, entries) = (form("old"), Default::default());
            List { entries, denies }.write(&mut stored, &old.variable());
            let found = filled(
                "native",
                &form("new"),
                Some(&stored),
                &plan,
                &KeptLists::default(),
            );
            assert_eq!(found["spec"]["validations"], expected);
        }
    }
}
