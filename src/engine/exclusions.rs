//! The requests that the operator keeps away from every policy.

use std::str::FromStr;

use crate::expr::glob::Glob;
use crate::k8s::attributes::{Target, UserInfo, service_account_username};
use crate::k8s::names::is_dns_label;
use crate::policy::KindSelector;

const SYSTEM_NAMESPACES: [&str; 3] = ["kube-system", "kube-public", "kube-node-lease"];
/// Kinds that the cluster writes for itself, at a high rate.
const BUSY_KINDS: [&str; 11] = [
    "Event",
    "TokenReview",
    "SubjectAccessReview",
    "SelfSubjectAccessReview",
    "Binding",
    "Pod/binding",
    "EphemeralReport",
    "ClusterEphemeralReport",
    "Node/*",
    "APIService/*",
    "ReplicaSet/*",
];
const NODES: &str = "system:nodes";

/// `[kind,namespace,name]`, each part with wildcards.
#[derive(Clone, Debug)]
pub(crate) struct ResourceFilter {
    pub(crate) kind: KindSelector,
    pub(crate) namespace: Glob,
    pub(crate) name: Glob,
}

impl ResourceFilter {
    fn new(kind: &str, namespace: &str, name: &str) -> Option<Self> {
        Some(Self {
            kind: KindSelector::parse(kind).filter(|_| !kind.is_empty())?,
            namespace: Glob::new(namespace),
            name: Glob::new(name),
        })
    }

    fn covers(&self, target: &Target, name: Option<&str>) -> bool {
        let accepts = |glob: &Glob, name: Option<&str>| {
            name.map_or(glob.as_str() == "*", |name| glob.matches(name))
        };
        let own_name = name.or(Some(target.namespace.as_str()).filter(|name| !name.is_empty()));
        self.kind.matches(target)
            && (self.namespace.matches(target.object_namespace()) && accepts(&self.name, name)
                || target.is_namespace()
                    && accepts(&self.namespace, own_name)
                    && accepts(&self.name, own_name))
    }
}

impl FromStr for ResourceFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let inner = text.trim().strip_prefix('[')?.strip_suffix(']')?;
            match *inner.split(',').map(str::trim).collect::<Vec<_>>() {
                [kind, namespace, name] => Self::new(kind, namespace, name),
                _ => None,
            }
        };
        parse().ok_or_else(|| {
            format!("`{text}` is not [KIND,NAMESPACE,NAME], as in [Secret,team-*,*]")
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Exclusions {
    pub(crate) filters: Vec<ResourceFilter>,
    pub(crate) groups: Names,
    pub(crate) usernames: Names,
}

/// Globs, of which those written with a leading `!` take back what others exclude.
#[derive(Clone, Debug, Default)]
pub(crate) struct Names {
    pub(crate) excluded: Vec<Glob>,
    pub(crate) included: Vec<Glob>,
}

impl Names {
    fn new(entries: &[String]) -> Self {
        let mut names = Self::default();
        for entry in entries {
            match entry.strip_prefix('!') {
                Some(name) => names.included.push(Glob::new(name)),
                None => names.excluded.push(Glob::new(entry)),
            }
        }
        names
    }
}

impl Exclusions {
    /// `own_namespace` is always excluded, and so is our service account there: a rule on every kind
    /// would deny our own reports and registrations. `defaults` adds Kyverno's default exclusions.
    pub(crate) fn new(
        own_namespace: &str,
        defaults: bool,
        filters: &[ResourceFilter],
        groups: &[String],
        usernames: &[String],
    ) -> Self {
        let (mut built_in, mut groups, mut usernames) =
            (Vec::new(), groups.to_vec(), usernames.to_vec());
        if defaults {
            built_in.extend(SYSTEM_NAMESPACES.map(|name| ("*/*", name)));
        }
        if !own_namespace.is_empty() {
            built_in.push(("*/*", own_namespace));
            usernames.push(service_account_username(own_namespace, "kubegate"));
        }
        if defaults {
            built_in.extend(BUSY_KINDS.map(|kind| (kind, "*")));
            groups.push(NODES.to_owned());
        }
        let filter = |(kind, namespace)| ResourceFilter::new(kind, namespace, "*");
        let built_in = built_in.into_iter().filter_map(filter);
        Self {
            filters: built_in.chain(filters.iter().cloned()).collect(),
            groups: Names::new(&groups),
            usernames: Names::new(&usernames),
        }
    }

    /// Without a name, this is true only if every name is covered.
    pub(crate) fn covers(&self, target: &Target, name: Option<&str>) -> bool {
        self.filters.iter().any(|it| it.covers(target, name))
    }

    /// The namespaces, named without wildcards, in which everything is covered.
    pub(crate) fn whole_namespaces(&self) -> Vec<&str> {
        let whole = |filter: &&ResourceFilter| {
            let (kind, name) = (&filter.kind, &filter.name);
            let globs = [
                &kind.group,
                &kind.version,
                &kind.kind,
                &kind.subresource,
                name,
            ];
            filter.namespace.is_literal() && globs.iter().all(|glob| glob.as_str() == "*")
        };
        let names = self
            .filters
            .iter()
            .filter(whole)
            .map(|it| it.namespace.as_str());
        names.filter(|name| is_dns_label(name)).collect()
    }

    /// The covered groups and users that have no wildcards. `None` if a `!` entry may take one back.
    pub(crate) fn plain_identities(&self) -> Option<(Vec<&str>, Vec<&str>)> {
        fn plain(names: &Names) -> Option<Vec<&str>> {
            let literal = names.excluded.iter().filter(|glob| glob.is_literal());
            names
                .included
                .is_empty()
                .then(|| literal.map(Glob::as_str).collect())
        }
        plain(&self.groups).zip(plain(&self.usernames))
    }

    pub(crate) fn covers_user(&self, user: &UserInfo) -> bool {
        let is_named = |usernames: &[Glob], groups: &[Glob]| {
            usernames.iter().any(|glob| glob.matches(&user.username))
                || groups
                    .iter()
                    .any(|glob| user.groups.iter().any(|group| glob.matches(group)))
        };
        is_named(&self.usernames.excluded, &self.groups.excluded)
            && !is_named(&self.usernames.included, &self.groups.included)
    }
}
