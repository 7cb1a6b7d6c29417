//! Reads, authorizes and writes `Impersonate-*` headers.

use http::{HeaderMap, HeaderName};
use percent_encoding::percent_decode_str;

use super::access::{self, ResourceAttributes};
use crate::cluster::api::Api;
use crate::cluster::impersonation::{self, EXTRA, GROUP, UID, USER};
use crate::k8s::attributes::{self, UserInfo, add_implied_group, service_account_groups};
use crate::k8s::names::{is_dns_label, is_dns_subdomain};
use crate::proxy::headers::remove_where;
use crate::proxy::refusal::Refusal;

const AUTHENTICATION: &str = "authentication.k8s.io";
/// Each one costs an access review.
const MAX_HEADERS: usize = 256;

pub(super) fn is_header(name: &HeaderName) -> bool {
    name.as_str().starts_with("impersonate-")
}

pub(in crate::proxy) fn is_asked(headers: &HeaderMap) -> bool {
    headers.contains_key(USER)
}

pub(in crate::proxy) fn has_extra(headers: &HeaderMap, key: &str) -> bool {
    let mut keys = headers
        .keys()
        .filter_map(|name| name.as_str().strip_prefix(EXTRA));
    keys.any(|found| percent_decode_str(found).eq(key.bytes()))
}

pub(in crate::proxy) fn remove_extra(headers: &mut HeaderMap, key: &str) {
    let names_it = |name: &str| {
        name.strip_prefix(EXTRA)
            .is_some_and(|it| percent_decode_str(it).eq(key.bytes()))
    };
    if let Some(name) = headers.keys().find(|name| names_it(name.as_str())).cloned() {
        headers.remove(name);
    }
}

/// The user that `--as` and its companions ask for, exactly as asked.
pub(in crate::proxy) fn requested(headers: &HeaderMap) -> Result<Option<UserInfo>, Refusal> {
    let malformed = |why: &str| Refusal::Malformed(format!("the impersonation headers {why}"));
    let mut user = UserInfo::default();
    let (mut names, mut uids) = (Vec::new(), Vec::new());
    for (count, (name, value)) in headers
        .iter()
        .filter(|(name, _)| is_header(name))
        .enumerate()
    {
        if count == MAX_HEADERS {
            return Err(malformed(&format!("are more than {MAX_HEADERS}")));
        }
        let value =
            String::from_utf8(value.as_bytes().to_vec()).map_err(|_| malformed("are not UTF-8"))?;
        match (name.as_str(), name.as_str().strip_prefix(EXTRA)) {
            (USER, _) => names.push(value),
            (UID, _) => uids.push(value),
            (GROUP, _) => user.groups.push(value),
            (_, Some(key)) => {
                let key = percent_decode_str(key).decode_utf8_lossy().into_owned();
                user.extra.entry(key).or_default().push(value);
            }
            _ => {}
        }
    }
    user.username = names.into_iter().next().unwrap_or_default();
    user.uid = uids.into_iter().next().unwrap_or_default();
    if !user.username.is_empty() {
        Ok(Some(user))
    } else if user.uid.is_empty() && user.groups.is_empty() && user.extra.is_empty() {
        Ok(None)
    } else {
        Err(malformed("name a group, uid or extra without a user"))
    }
}

/// With the groups that the server gives an impersonated user.
pub(crate) fn completed(mut user: UserInfo) -> UserInfo {
    if let Some((namespace, _)) = service_account(&user.username)
        && user.groups.is_empty()
    {
        user.groups = service_account_groups(namespace).into();
    }
    add_implied_group(&user.username, &mut user.groups);
    user
}

/// Checks that `holder` may impersonate `wanted`. The server will check only that kubegate may.
pub(in crate::proxy) async fn authorize(
    api: &Api,
    holder: &UserInfo,
    wanted: &UserInfo,
) -> Result<(), Refusal> {
    let impersonate = |group, resource, name| ResourceAttributes {
        verb: "impersonate",
        group,
        resource,
        name,
        ..ResourceAttributes::default()
    };
    let mut checks = vec![match service_account(&wanted.username) {
        Some((namespace, name)) => ResourceAttributes {
            namespace,
            ..impersonate("", "serviceaccounts", name)
        },
        None => impersonate("", "users", &wanted.username),
    }];
    checks.extend(
        wanted
            .groups
            .iter()
            .map(|group| impersonate("", "groups", group)),
    );
    for (subresource, values) in &wanted.extra {
        let extra = |value| ResourceAttributes {
            subresource,
            ..impersonate(AUTHENTICATION, "userextras", value)
        };
        checks.extend(values.iter().map(String::as_str).map(extra));
    }
    if !wanted.uid.is_empty() {
        checks.push(impersonate(AUTHENTICATION, "uids", &wanted.uid));
    }
    for check in &checks {
        access::require_of(api, holder, check).await?;
    }
    Ok(())
}

/// Replaces every impersonation header with those for `user`.
pub(in crate::proxy) fn write(headers: &mut HeaderMap, user: &UserInfo) -> Result<(), Refusal> {
    remove_where(headers, is_header);
    Ok(impersonation::append_user(headers, user)?)
}

/// The namespace and name, if the server would take `username` for a service account's.
fn service_account(username: &str) -> Option<(&str, &str)> {
    attributes::service_account(username)
        .filter(|(namespace, name)| is_dns_label(namespace) && is_dns_subdomain(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_identity_reads_back_and_replaces_the_callers_headers() {
        let user = UserInfo {
            username: "zoë".to_owned(),
            uid: "7".to_owned(),
            groups: vec!["a, b".to_owned(), "c".to_owned()],
            extra: [(
                "Example.com/scope".to_owned(),
                vec!["x".to_owned(), "y".to_owned()],
            )]
            .into(),
        };
        let mut headers = HeaderMap::new();
        headers.append(GROUP, "system:masters".parse().unwrap());
        write(&mut headers, &user).unwrap();
        let read = requested(&headers).unwrap().unwrap();
        assert_eq!(serde_json::json!(read), serde_json::json!(user));
    }

    #[test]
    fn a_group_without_a_user_is_refused() {
        let mut headers = HeaderMap::new();
        headers.append(USER, "".parse().unwrap());
        assert!(requested(&headers).unwrap().is_none());
        headers.append(GROUP, "system:masters".parse().unwrap());
        assert!(requested(&headers).is_err());
    }

    #[test]
    fn only_valid_names_are_service_accounts() {
        assert_eq!(
            service_account("system:serviceaccount:a:b.c"),
            Some(("a", "b.c"))
        );
        for name in [
            "system:serviceaccount:a",
            "system:serviceaccount:a:b:c",
            "system:serviceaccount:A:b",
        ] {
            assert_eq!(service_account(name), None, "{name}");
        }
    }
}
