//! Asks the server's authorizers, where no preview can.

use http::{HeaderMap, StatusCode};
use serde::Serialize;
use serde_json::json;

use crate::cluster::access::{SELF_ACCESS_REVIEW, allows, is_allowed};
use crate::cluster::api::Api;
use crate::k8s::attributes::UserInfo;
use crate::proxy::authenticate::Caller;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Upstream;

#[derive(Clone, Copy, Default, Serialize)]
pub(in crate::proxy) struct ResourceAttributes<'a> {
    pub(in crate::proxy) verb: &'a str,
    pub(in crate::proxy) group: &'a str,
    pub(in crate::proxy) version: &'a str,
    pub(in crate::proxy) resource: &'a str,
    pub(in crate::proxy) subresource: &'a str,
    pub(in crate::proxy) namespace: &'a str,
    pub(in crate::proxy) name: &'a str,
}

/// Asks as the caller, whose token may carry rights that their name does not.
pub(in crate::proxy) async fn require(
    upstream: &Upstream,
    api: &Api,
    (caller, user, headers): (&Caller, &UserInfo, &HeaderMap),
    attributes: &ResourceAttributes<'_>,
) -> Result<(), Refusal> {
    let review = json!({"spec": {"resourceAttributes": attributes}});
    let reply = super::review(upstream, caller, headers, SELF_ACCESS_REVIEW, &review).await?;
    if reply.code == StatusCode::FORBIDDEN && !super::refuses_impersonation(&reply) {
        // An anonymous caller may not ask.
        return require_of(api, user, attributes).await;
    }
    verdict(is_allowed(&reply.success()?.json()?), user, attributes)
}

/// Asks under our own identity.
pub(super) async fn require_of(
    api: &Api,
    user: &UserInfo,
    attributes: &ResourceAttributes<'_>,
) -> Result<(), Refusal> {
    let allowed = allows(api, user, attributes).await;
    verdict(
        allowed.map_err(Refusal::own("review the caller's rights"))?,
        user,
        attributes,
    )
}

fn verdict(
    allowed: bool,
    user: &UserInfo,
    attributes: &ResourceAttributes<'_>,
) -> Result<(), Refusal> {
    if allowed {
        Ok(())
    } else {
        Err(Refusal::Forbidden(forbidden(&user.username, attributes)))
    }
}

/// Worded as clients, and people, know it from the server.
fn forbidden(username: &str, attributes: &ResourceAttributes<'_>) -> String {
    let ResourceAttributes {
        verb,
        group,
        resource,
        subresource,
        namespace,
        name,
        ..
    } = *attributes;
    let unless_empty =
        |part: &str, text: String| if part.is_empty() { String::new() } else { text };
    let qualifier = unless_empty(group, format!(".{group}"));
    let named = unless_empty(name, format!(" {name:?}"));
    let whole = resource.to_owned() + &unless_empty(subresource, format!("/{subresource}"));
    let scope = match namespace {
        "" => "at the cluster scope".to_owned(),
        _ => format!("in the namespace {namespace:?}"),
    };
    format!(
        "{resource}{qualifier}{named} is forbidden: User {username:?} cannot {verb} resource {whole:?} \
         in API group {group:?} {scope}"
    )
}
