//! The kind strings that select a request.

use crate::expr::glob::Glob;
use crate::k8s::attributes::Target;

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
    pub(crate) fn selects(&self, target: &Target) -> bool {
        let is_ignored = if self.name().is_some() {
            target.subresource.is_empty() && self.names_subresource() && self.resource.is_none()
        } else {
            target.is_review()
        };
        !is_ignored && self.matches(target)
    }

    /// Whether it selects no request to a resource itself. `Pod/*` does not, but `*/*` and `pods/*` do.
    pub(crate) fn is_subresource_only(&self) -> bool {
        let is_named_kind = self.name().is_some() && self.resource.is_none();
        !self.subresource.matches("") || self.names_subresource() && is_named_kind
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
