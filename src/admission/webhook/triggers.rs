//! Takes note of a write that may fire a rule. It never objects.

use serde::de::IgnoredAny;

use super::review::Reviewer;
use crate::admission::judge::{Attributes, Judge};
use crate::k8s::attributes::Operation;

pub(super) async fn note(reviewer: &Reviewer, judge: Judge<'_>, attributes: Attributes) {
    let (Some(triggers), Some(rights)) = (&reviewer.triggers, &reviewer.rights) else {
        return;
    };
    let Some(request) = judge.as_trigger(&attributes) else {
        return;
    };
    // Exclusions do not cover the identity of a kubegate that is run by hand.
    if rights.is_own_write(judge.user, &attributes.options).await {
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
    // Afterwards, a Pod that never existed looks like one that was evicted.
    let evicted = stored_at
        .as_ref()
        .filter(|_| scope.subresource == "eviction");
    if let Some(pod) = evicted
        && matches!(scope.cluster.api.find::<IgnoredAny>(pod).await, Ok(None))
    {
        return;
    }
    // Nothing will show that this very request was carried out, and the server asks for our verdict only now.
    if (stored_at.is_none()
        || target.operation == Operation::Create && !scope.subresource.is_empty())
        && (judge.validate(attributes, Vec::new()).await).is_ok_and(|it| it.denial().is_some())
    {
        return;
    }
    triggers.offer(request, scope.set, stored_at);
}
