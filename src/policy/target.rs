//! What a request addresses, and the kind strings that select it.

use crate::expr::glob::Glob;

/// An admission operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Operation {
    Create,
    Update,
    Delete,
    Connect,
}

impl Operation {
    pub(crate) const ALL: [Self; 4] = [Self::Create, Self::Update, Self::Delete, Self::Connect];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Create => "CREATE",
            Self::Update => "UPDATE",
            Self::Delete => "DELETE",
            Self::Connect => "CONNECT",
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.as_str() == text)
    }
}

/// All that is known of a request before its body is read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) group: String,
    pub(crate) version: String,
    /// The kind of the parent resource: `Pod` for `pods/exec`.
    pub(crate) kind: String,
    pub(crate) resource: String,
    /// Empty if there is none.
    pub(crate) subresource: String,
    pub(crate) namespace: String,
    pub(crate) operation: Operation,
}

impl Target {
    /// As `namespace`, asks what could match in some namespace.
    pub(crate) const ANY_NAMESPACE: &str = "*";

    /// Whether namespace globs can be tested only once there is an object.
    pub(super) fn leaves_namespace_open(&self) -> bool {
        self.is_namespace() || self.namespace == Self::ANY_NAMESPACE
    }

    pub(crate) fn is_namespace(&self) -> bool {
        self.group.is_empty() && self.kind == "Namespace"
    }

    /// The namespace that holds the object. Admission gives a Namespace its own name instead.
    pub(crate) fn object_namespace(&self) -> &str {
        if self.is_namespace() {
            ""
        } else {
            &self.namespace
        }
    }

    /// Access and token reviews are questions sent as writes: they store nothing.
    pub(crate) fn is_review(&self) -> bool {
        matches!(
            self.group.as_str(),
            "authorization.k8s.io" | "authentication.k8s.io"
        ) && self.kind.ends_with("Review")
    }
}

/// A parsed entry of a `kinds` list, such as `apps/v1/Deployment` or `Pod/exec`, or one
/// combination from the lists of a resource rule.
#[derive(Clone, Debug)]
pub(crate) struct KindSelector {
    pub(crate) group: Glob,
    pub(crate) version: Glob,
    /// `*` in a resource rule.
    pub(crate) kind: Glob,
    /// The plural that a resource rule names.
    pub(crate) resource: Option<Glob>,
    pub(crate) subresource: Glob,
}

impl KindSelector {
    /// `None` for a string of five or more segments.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut segments: Vec<&str> = text.split('/').collect();
        let last = segments.pop()?;
        segments.extend(last.split('.'));
        let (group, version, kind, subresource) = match *segments.as_slice() {
            [kind] => ("*", "*", kind, ""),
            ["*", second] if !second.chars().any(char::is_uppercase) => ("*", "*", "*", second),
            [version, kind] if is_version(version) => ("*", version, kind, ""),
            [kind, subresource] => ("*", "*", kind, subresource),
            [version, kind, subresource] if is_version(version) => {
                ("*", version, kind, subresource)
            }
            [group, version, kind] => (group, version, kind, ""),
            [group, version, kind, subresource] => (group, version, kind, subresource),
            _ => return None,
        };
        Some(Self {
            group: Glob::new(group),
            version: Glob::new(version),
            kind: Glob::new(kind),
            resource: None,
            subresource: Glob::new(subresource),
        })
    }

    /// `resource` may have a subresource, as in `pods/exec`.
    pub(super) fn of_resource(group: &str, version: &str, resource: &str) -> Self {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        Self {
            group: Glob::new(group),
            version: Glob::new(version),
            kind: Glob::new("*"),
            resource: Some(Glob::new(resource)),
            subresource: Glob::new(subresource),
        }
    }

    /// The one kind or resource that this names. Kinds have capitals, so the two cannot be confused.
    pub(crate) fn name(&self) -> Option<&str> {
        let name = self.resource.as_ref().unwrap_or(&self.kind);
        name.is_literal().then(|| name.as_str())
    }

    /// A kind that covers a Pod also covers its ephemeral containers, which change the same object.
    pub(crate) fn matches(&self, target: &Target) -> bool {
        let debugs_pod = || {
            target.subresource == "ephemeralcontainers"
                && self.resource.is_none()
                && target.kind == "Pod"
                && target.group.is_empty()
                && self.subresource.matches("")
        };
        self.kind.matches(&target.kind)
            && self
                .resource
                .as_ref()
                .is_none_or(|resource| resource.matches(&target.resource))
            && self.group.matches(&target.group)
            && self.version.matches(&target.version)
            && (self.subresource.matches(&target.subresource) || debugs_pod())
    }

    /// Whether a rule that lists this is called for `target` at admission.
    pub(super) fn selects(&self, target: &Target) -> bool {
        let is_ignored = if self.name().is_some() {
            target.subresource.is_empty() && self.names_subresource() && self.resource.is_none()
        } else {
            target.is_review()
        };
        !is_ignored && self.matches(target)
    }

    pub(crate) fn names_subresource(&self) -> bool {
        !self.subresource.as_str().is_empty()
    }
}

fn is_version(segment: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
    let Some(rest) = segment.strip_prefix('v') else {
        return segment == "*";
    };
    match rest.split_once("alpha").or_else(|| rest.split_once("beta")) {
        Some((major, minor)) => is_number(major) && is_number(minor),
        None => is_number(rest),
    }
}

/// Whether admission sees every request to this subresource as a CONNECT.
pub(crate) fn connects(group: &str, resource: &str, subresource: &str) -> bool {
    matches!(
        (group, resource, subresource),
        (_, _, "proxy") | ("", "pods", "exec" | "attach" | "portforward")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kind_strings_split_into_group_version_kind_and_subresource() {
        for (text, parts) in [
            ("Pod", "* * Pod "),
            ("*", "* * * "),
            ("*/*", "* * * *"),
            ("*/*/*", "* * * *"),
            ("*/status", "* * * status"),
            ("*/Pod", "* * Pod "),
            ("v1/Pod", "* v1 Pod "),
            ("v2beta1/Thing", "* v2beta1 Thing "),
            ("Pod/exec", "* * Pod exec"),
            ("Pod.exec", "* * Pod exec"),
            ("v1/Pod/exec", "* v1 Pod exec"),
            ("apps/v1/Deployment", "apps v1 Deployment "),
            ("batch.example.com/*/Run", "batch.example.com * Run "),
            ("apps/*/*", "apps * * "),
            ("/v1/*", " v1 * "),
            ("apps/v1/Deployment/scale", "apps v1 Deployment scale"),
            ("apps/Deployment", "* * apps Deployment"),
            ("*/v1/Pod", "* * v1 Pod"),
        ] {
            let parsed = KindSelector::parse(text).unwrap();
            let found = [
                parsed.group,
                parsed.version,
                parsed.kind,
                parsed.subresource,
            ];
            assert_eq!(found.map(|g| g.as_str().to_owned()).join(" "), parts);
        }
        assert!(KindSelector::parse("a/v1/B/c/d").is_none());
    }
}
