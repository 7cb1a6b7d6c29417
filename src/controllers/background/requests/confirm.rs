//! Whether a write that the webhook was asked about has been stored. Anything may still refuse it.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::engine::Request;
use crate::k8s::attributes::Operation;
use crate::k8s::patch::merge;
use crate::k8s::pointer::text;
use crate::k8s::reference::{created, is_terminating};
use crate::k8s::support::digest;

#[derive(Debug, PartialEq)]
pub(super) enum Evidence {
    /// With a number that is the same for every review of that write.
    Stored(u64),
    NotYet,
    Never,
}

/// `live` is the object, or for an eviction or a binding the Pod, as it is now.
pub(super) fn evidence(request: &Request, seen: Timestamp, live: Option<&Value>) -> Evidence {
    let (target, new, old) = (request.target(), request.object(), request.old_object());
    let live = live.unwrap_or(&Value::Null);
    let uid = |object| text(object, "/metadata/uid");
    let version = |object| text(object, "/metadata/resourceVersion");
    let mut change = String::new();
    let is_stored = match (target.operation, target.subresource.as_str()) {
        (Operation::Create, "eviction") => {
            // A StatefulSet makes another Pod of the same name.
            live.is_null()
                || is_terminating(live)
                || created(live).is_some_and(|it| it.as_second() > seen.as_second())
        }
        (Operation::Create, "binding") => {
            !live.is_null() && text(live, "/spec/nodeName") == text(new, "/target/name")
        }
        (Operation::Create | Operation::Connect, _) => !live.is_null() && uid(live) == uid(new),
        (Operation::Delete, _) => {
            uid(live) != uid(old) || is_terminating(live) && !is_terminating(old)
        }
        (Operation::Update, _) => {
            let patch = merge::between(&content(old), &content(new));
            let mut patched = content(live);
            json_patch::merge(&mut patched, &patch);
            let is_changed = version(live) != version(old);
            // An update that is tried again gets a review of its own.
            if patch == json!({}) || uid(live) != uid(old) || is_changed && patched != content(live)
            {
                return Evidence::Never;
            }
            change = format!("{} {patch}", version(live));
            is_changed
        }
    };
    let object = (
        &target.resource,
        &target.subresource,
        &target.namespace,
        request.name(),
        uid(new),
        uid(old),
    );
    match is_stored {
        true => Evidence::Stored(digest((target.operation, object, request.user(), change))),
        false => Evidence::NotYet,
    }
}

/// Without what every write changes.
fn content(object: &Value) -> Value {
    let mut object = object.clone();
    let bookkeeping = json!({"managedFields": null, "resourceVersion": null, "generation": null});
    json_patch::merge(&mut object, &json!({"metadata": bookkeeping}));
    object
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::RequestParts;
    use crate::k8s::attributes::{Gvk, Target};

    /// Written as uid, version and color.
    fn object(text: &str) -> Value {
        match *Vec::from_iter(text.split(' ')) {
            [uid, version, color] => {
                json!({"metadata": {"uid": uid, "resourceVersion": version}, "color": color})
            }
            _ => Value::Null,
        }
    }

    fn found(operation: Operation, old: &str, new: &str, live: &str) -> Evidence {
        let empty = String::new;
        let request = Request::new(RequestParts {
            uid: empty(),
            target: Target {
                group: empty(),
                version: empty(),
                kind: empty(),
                resource: empty(),
                subresource: empty(),
                namespace: empty(),
                operation,
            },
            name: empty(),
            object_kind: Gvk::default(),
            user: None,
            object: object(new),
            old_object: object(old),
            options: Value::Null,
            dry_run: false,
        });
        evidence(&request, Timestamp::now(), Some(&object(live)))
    }

    #[test]
    fn only_the_same_object_with_the_same_change_confirms_a_write() {
        use Operation::*;
        for (operation, old, new, live, expected) in [
            (Create, "", "a 0 red", "a 1 red", "Stored"),
            (Create, "", "a 0 red", "b 1 red", "NotYet"),
            (Create, "", "a 0 red", "", "NotYet"),
            (Update, "a 1 red", "a 1 blue", "a 2 blue", "Stored"),
            (Update, "a 1 red", "a 1 blue", "a 1 red", "NotYet"),
            (Update, "a 1 red", "a 1 blue", "a 2 green", "Never"),
            (Update, "a 1 red", "a 1 blue", "b 2 blue", "Never"),
            (Update, "a 1 red", "a 1 red", "a 2 red", "Never"),
            (Delete, "a 1 red", "", "a 2 red", "NotYet"),
            (Delete, "a 1 red", "", "b 2 red", "Stored"),
            (Delete, "a 1 red", "", "", "Stored"),
        ] {
            let found = format!("{:?}", found(operation, old, new, live));
            assert!(
                found.starts_with(expected),
                "{operation:?} {new} {live}: {found}"
            );
        }
        let attempt = |old, new| found(Update, old, new, "a 3 blue");
        assert_eq!(
            attempt("a 1 red", "a 1 blue"),
            attempt("a 2 red", "a 2 blue")
        );
    }
}
