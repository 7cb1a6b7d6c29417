//! The policies and namespaces that a pause names.

use std::collections::BTreeSet;
use std::fmt;

use super::Key;

/// An empty list stands for all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PauseScope {
    pub(crate) policies: BTreeSet<String>,
    pub(crate) namespaces: BTreeSet<String>,
}

/// Where one policy is paused.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Paused {
    Nowhere,
    In(BTreeSet<String>),
    Everywhere,
}

impl PauseScope {
    pub(crate) fn is_everything(&self) -> bool {
        self.policies.is_empty() && self.namespaces.is_empty()
    }

    /// A namespaced policy goes by its name alone if the pause names its namespace.
    pub(crate) fn means(&self, name: &str, policy: &Key) -> bool {
        let bare = || Key {
            namespace: None,
            ..policy.clone()
        };
        policy.is_named(name) || self.has_namespace_of(policy) && bare().is_named(name)
    }

    fn has_namespace_of(&self, policy: &Key) -> bool {
        (policy.namespace.as_ref()).is_some_and(|own| self.namespaces.contains(own))
    }

    pub(crate) fn of(&self, policy: &Key) -> Paused {
        if !(self.policies.is_empty() || self.policies.iter().any(|it| self.means(it, policy))) {
            Paused::Nowhere
        } else if self.namespaces.is_empty() || self.has_namespace_of(policy) {
            Paused::Everywhere
        } else if policy.namespace.is_some() {
            Paused::Nowhere
        } else {
            Paused::In(self.namespaces.clone())
        }
    }

    /// `policy` is `None` for the TTL label.
    pub(crate) fn covers(&self, policy: Option<&Key>, namespace: &str) -> bool {
        match policy {
            Some(policy) => self.of(policy).is_in(namespace),
            None => self.policies.is_empty() && self.namespaces.contains(namespace),
        }
    }
}

impl Paused {
    pub(crate) fn is_in(&self, namespace: &str) -> bool {
        match self {
            Self::Nowhere => false,
            Self::In(namespaces) => namespaces.contains(namespace),
            Self::Everywhere => true,
        }
    }
}

/// Each part starts with a space, to follow "paused".
impl fmt::Display for PauseScope {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (names, one, many) in [
            (&self.policies, "for the policy", "for the policies"),
            (&self.namespaces, "in the namespace", "in the namespaces"),
        ] {
            match Vec::from_iter(names.iter().map(String::as_str)).as_slice() {
                [] => {}
                [name] => write!(out, " {one} {name}")?,
                names => write!(out, " {many} {}", names.join(", "))?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::PolicyKind;

    #[test]
    fn a_pause_covers_its_policies_in_its_namespaces() {
        let key = |kind, namespace: Option<&str>| Key {
            kind,
            namespace: namespace.map(str::to_owned),
            name: "p".to_owned(),
        };
        let wide = key(PolicyKind::ClusterPolicy, None);
        let own = key(PolicyKind::Policy, Some("a"));
        let set = |text: &str| text.split_whitespace().map(str::to_owned).collect();
        // The ClusterPolicy in a, in b and in none; the Policy; the TTL label in a.
        for (policies, namespaces, expected) in [
            ("p", "", "yyynn"),
            ("clusterpolicy/p", "", "yyynn"),
            ("ValidatingPolicy/p q", "", "nnnnn"),
            ("a/p", "", "nnnyn"),
            ("Policy/a/p", "b", "nnnnn"),
            ("p", "a", "ynnyn"),
            ("Policy/p", "a", "nnnyn"),
            ("", "a", "ynnyy"),
            ("", "b", "nynnn"),
        ] {
            let scope = PauseScope {
                policies: set(policies),
                namespaces: set(namespaces),
            };
            let (wide, own) = (Some(&wide), Some(&own));
            let found = [
                (wide, "a"),
                (wide, "b"),
                (wide, ""),
                (own, "a"),
                (None, "a"),
            ]
            .map(|(key, place)| if scope.covers(key, place) { 'y' } else { 'n' });
            assert_eq!(String::from_iter(found), expected, "{scope}");
        }
    }
}
