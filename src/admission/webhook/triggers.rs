//! Takes note of a write that may fire a rule. It never objects.

use super::review::Reviewer;
use crate::admission::judge::{Attributes, Judge};
use crate::admission::rights::MANAGERS;
use crate::k8s::attributes::Operation;
use crate::k8s::pointer::text;

pub(super) async fn note(reviewer: &Reviewer, judge: Judge<'_>, attributes: Attributes) {
    let (Some(triggers), Some(rights)) = (&reviewer.triggers, &reviewer.rights) else {
        return;
    };
    let Some(request) = judge.as_trigger(&attributes) else {
        return;
    };
    // Exclusions do not cover the identity of a kubegate that is run by hand.
    if MANAGERS.contains(&text(&attributes.options, "/fieldManager"))
        && (rights.identity().await).is_ok_and(|own| own.username == judge.user.username)
    {
        return;
    }
    let (scope, target) = (judge.scope, request.target());
    let stored_at = match (target.operation, scope.subresource) {
        (Operation::Create, "eviction" | "binding") => Some(scope.collection.item(request.name())),
        (Operation::Create, "") | (Operation::Update | Operation::Delete, _) => {
            Some(scope.stored_path(&target.version, request.name()))
        }
        (Operation::Create | Operation::Connect, _) => None,
    };
    // Nothing will show that it was carried out, and the server asks for our verdict only now.
    if stored_at.is_none()
        && (judge.validate(attributes, Vec::new()).await).is_ok_and(|it| it.denial().is_some())
    {
        return;
    }
    triggers.offer(request, scope.set, stored_at);
}
