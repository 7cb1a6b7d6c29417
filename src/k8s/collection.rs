//! The paths of the API.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A collection in the API. An empty namespace means the whole cluster.
#[derive(Clone, Copy)]
pub(crate) struct Collection<'a> {
    pub(crate) group: &'a str,
    pub(crate) version: &'a str,
    pub(crate) resource: &'a str,
    pub(crate) namespace: &'a str,
}

pub(crate) const SECRETS: Collection<'static> = Collection::new("", "v1", "secrets");
pub(crate) const EVENTS: Collection<'static> = Collection::new("", "v1", "events");
pub(crate) const DEPLOYMENTS: Collection<'static> = Collection::new("apps", "v1", "deployments");

impl<'a> Collection<'a> {
    pub(crate) const fn new(group: &'a str, version: &'a str, resource: &'a str) -> Self {
        Self {
            group,
            version,
            resource,
            namespace: "",
        }
    }

    pub(crate) const fn within(self, namespace: &'a str) -> Self {
        Self { namespace, ..self }
    }

    pub(crate) fn path(&self) -> String {
        let root = group_version_path(self.group, self.version);
        let resource = escape(self.resource);
        match self.namespace {
            "" => format!("{root}/{resource}"),
            namespace => format!("{root}/namespaces/{}/{resource}", escape(namespace)),
        }
    }

    pub(crate) fn item(&self, name: &str) -> String {
        format!("{}/{}", self.path(), escape(name))
    }
}

pub(crate) fn escape(segment: &str) -> impl std::fmt::Display + '_ {
    utf8_percent_encode(segment, SEGMENT)
}

pub(crate) fn group_version_path(group: &str, version: &str) -> String {
    match group {
        "" => format!("/api/{}", escape(version)),
        _ => format!("/apis/{}/{}", escape(group), escape(version)),
    }
}

pub(crate) fn api_version(group: &str, version: &str) -> String {
    match group {
        "" => version.to_owned(),
        _ => format!("{group}/{version}"),
    }
}

/// The path of a request for a resource, split as the server splits it.
pub(crate) struct ResourcePath<'a> {
    /// A Namespace is in none.
    pub(crate) collection: Collection<'a>,
    pub(crate) name: &'a str,
    pub(crate) subresource: &'a str,
    /// What follows the subresource.
    pub(crate) rest: &'a [&'a str],
}

impl<'a> ResourcePath<'a> {
    /// `None` outside the resource API. The server decodes a path before it splits it.
    pub(crate) fn of(segments: &'a [&'a str]) -> Option<Self> {
        let (group, version, parts) = match segments {
            ["api", version, parts @ ..] => ("", *version, parts),
            ["apis", group, version, parts @ ..] => (*group, *version, parts),
            _ => return None,
        };
        let (namespace, parts) = match parts {
            ["namespaces", _] | ["namespaces", _, "status" | "finalize", ..] => ("", parts),
            ["namespaces", namespace, parts @ ..] => (*namespace, parts),
            _ => ("", parts),
        };
        let part = |index: usize| parts.get(index).copied().unwrap_or_default();
        Some(Self {
            collection: Collection::new(group, version, parts.first()?).within(namespace),
            name: part(1),
            subresource: part(2),
            rest: parts.get(3..).unwrap_or_default(),
        })
    }
}
