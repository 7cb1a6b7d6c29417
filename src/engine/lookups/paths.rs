//! Builds and checks API paths, whose parts may come from the request.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::LookupError;
use crate::expr::cel::ResourceCall;
use crate::k8s::reference::is_one_segment;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b':');

/// Any part may come from the request, and must stay one segment of the path.
pub(super) fn segment(text: &str, what: &str) -> Result<String, LookupError> {
    if !is_one_segment(text) {
        return Err(LookupError::Failed(format!(
            "the {what} is empty or not valid in an API path"
        )));
    }
    Ok(format!("/{}", utf8_percent_encode(text, ESCAPED)))
}

pub(super) fn version_path(api_version: &str) -> Result<String, LookupError> {
    Ok(match api_version.split_once('/') {
        Some((group, version)) => format!(
            "/apis{}{}",
            segment(group, "group")?,
            segment(version, "version")?
        ),
        None => format!("/api{}", segment(api_version, "version")?),
    })
}

pub(super) fn resource_path(
    call: &ResourceCall<'_>,
    namespace: &str,
) -> Result<String, LookupError> {
    let mut path = version_path(call.api_version)?;
    if !namespace.is_empty() {
        path += &format!("/namespaces{}", segment(namespace, "namespace")?);
    }
    path += &segment(call.resource, "resource")?;
    path.extend(call.name.map(|name| segment(name, "name")).transpose()?);
    Ok(path)
}

/// A value must not be able to add terms to the selector.
pub(super) fn label_query(labels: &[(String, String)]) -> Result<String, LookupError> {
    let is_plain = |text: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
    };
    if !labels
        .iter()
        .all(|(key, value)| is_plain(key) && is_plain(value))
    {
        return Err(LookupError::Failed(
            "a label to list by is not valid".to_owned(),
        ));
    }
    let terms: Vec<String> = labels
        .iter()
        .map(|(key, value)| format!("{key}%3D{value}"))
        .collect();
    Ok(format!("?labelSelector={}", terms.join("%2C")))
}

/// Whether `path` lies in `namespace` however a server decodes or tidies it.
pub(super) fn is_within(path: &str, namespace: &str) -> bool {
    let path = path.split('?').next().unwrap_or_default();
    let path = path.strip_prefix('/').unwrap_or(path);
    let segments: Vec<&str> = path.strip_suffix('/').unwrap_or(path).split('/').collect();
    let is_plain = |segment: &&str| {
        !matches!(*segment, "" | "." | "..") && !segment.contains(['%', '\\', '#'])
    };
    segments.iter().all(is_plain)
        && matches!(
            segments.as_slice(),
            ["api", _, "namespaces", name, ..] | ["apis", _, _, "namespaces", name, _, ..] if *name == namespace
        )
}

#[cfg(test)]
mod tests {
    use super::is_within;

    #[test]
    fn a_path_is_within_a_namespace_only_if_no_reading_leaves_it() {
        for path in [
            "/api/v1/namespaces/team",
            "/api/v1/namespaces/team/pods/",
            "/apis/apps/v1/namespaces/team/deployments?labelSelector=a%3Db/../c",
        ] {
            assert!(is_within(path, "team"), "{path}");
        }
        for path in [
            "/api/v1/pods",
            "/api/v1/namespaces",
            "/api/v1/namespaces/team2/pods",
            "/api/v1/namespaces/team/../other/pods",
            "/api/v1/namespaces/team/%2e%2e/other/pods",
            "/api/v1/namespaces/other/pods?x=/namespaces/team/",
            "/api/v1/namespaces/other/pods/../../team/pods",
            "/api/v1/nodes/n/proxy/namespaces/team/x",
            "//api/v1/namespaces/team/pods",
        ] {
            assert!(!is_within(path, "team"), "{path}");
        }
    }
}
