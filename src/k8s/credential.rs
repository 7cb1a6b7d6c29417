//! The one test for "this holds a credential", which no log, Event, report or printout may quote.
//!
//! It errs towards yes: a kind of the same name in another API group counts too.

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// Stands in for a message that could quote one.
pub(crate) const WITHHELD: &str = "details are withheld, as they may quote a Secret";

/// Each kind, with the resource or subresource that serves it.
const HOLDERS: [(&str, &str, Option<&str>); 3] = [
    ("Secret", "secrets", None),
    ("TokenReview", "tokenreviews", None),
    ("TokenRequest", "serviceaccounts", Some("token")),
];

pub(crate) fn in_kind(kind: &str) -> bool {
    HOLDERS.iter().any(|(holder, ..)| *holder == kind)
}

pub(crate) fn in_resource(resource: &str, subresource: &str) -> bool {
    (HOLDERS.iter())
        .any(|(_, holder, part)| *holder == resource && part.is_none_or(|it| it == subresource))
}

/// An object, or a list of them.
pub(crate) fn in_object(object: &Value) -> bool {
    let is_holder = |object: &Value| {
        let kind = object.get("kind").and_then(Value::as_str);
        kind.is_some_and(|kind| in_kind(kind.strip_suffix("List").unwrap_or(kind)))
    };
    let items = object.get("items").unwrap_or(object).as_array();
    is_holder(object) || items.into_iter().flatten().any(is_holder)
}

/// An API path, however it is escaped or padded.
pub(crate) fn at_path(path: &str) -> bool {
    let path = path.split(['?', '#']).next().unwrap_or_default();
    let path = percent_decode_str(path).decode_utf8_lossy();
    let last = path.rsplit('/').find(|it| !matches!(*it, "" | "."));
    (path.split('/')).any(|segment| in_resource(segment, last.unwrap_or_default()))
}

/// Whether this place in such an object may be shown. Its annotations may not, since kubectl and
/// other tools keep a copy of the whole object there.
pub(crate) fn is_public(path: &[&str]) -> bool {
    matches!(
        path,
        ["apiVersion" | "kind" | "type" | "immutable", ..]
            | [
                "metadata",
                "name" | "generateName" | "namespace" | "labels",
                ..
            ]
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_is_known_however_it_is_spelt() {
        for (path, expected) in [
            ("/api/v1/secrets?limit=1", true),
            ("api/v1/namespaces/a/secrets/s", true),
            ("/api/v1/namespaces/a/%73ecrets/s", true),
            ("/api/v1/namespaces/a%2Fsecrets%2Fs", true),
            ("/apis/authentication.k8s.io/v1/tokenreviews", true),
            ("/api/v1/namespaces/a/serviceaccounts/b/token/?x=y", true),
            ("/api/v1/namespaces/a/serviceaccounts/b", false),
            ("/api/v1/namespaces/secrets-team/configmaps/token", false),
            ("/api/v1/pods?labelSelector=a/secrets", false),
        ] {
            assert_eq!(at_path(path), expected, "{path}");
        }
    }

    #[test]
    fn an_object_is_known_alone_and_in_a_list() {
        for kind in ["Secret", "TokenReview", "TokenRequest", "ConfigMap"] {
            let object = json!({"kind": kind});
            for held in [
                json!({"kind": format!("{kind}List"), "items": [{}]}),
                json!({"kind": "List", "items": [{}, object]}),
                json!([object]),
                object,
            ] {
                assert_eq!(in_object(&held), kind != "ConfigMap", "{held}");
            }
        }
    }
}
