//! `match` and `exclude` blocks.

use serde_json::Value;

use super::reader::{Node, PolicyReader};
use super::selector::Selector;
use super::target::KindSelector;
use super::variables::holds_variable;
use crate::expr::glob::Glob;
use crate::k8s::attributes::{Operation, Target, service_account_username};

/// Kinds that only ever travel as the body of a subresource, and the way to name each.
const SUBRESOURCE_KINDS: [(&str, &str); 9] = [
    ("Scale", "Deployment/scale"),
    ("Eviction", "Pod/eviction"),
    ("TokenRequest", "ServiceAccount/token"),
    ("PodExecOptions", "Pod/exec"),
    ("PodAttachOptions", "Pod/attach"),
    ("PodPortForwardOptions", "Pod/portforward"),
    ("PodProxyOptions", "Pod/proxy"),
    ("ServiceProxyOptions", "Service/proxy"),
    ("NodeProxyOptions", "Node/proxy"),
];
const FILTER_FIELDS: [&str; 4] = ["resources", "subjects", "roles", "clusterRoles"];
pub(super) const IDENTITY_FIELDS: [&str; 3] = ["subjects", "roles", "clusterRoles"];

/// A `match` or `exclude` block. One with no filters holds for nothing.
#[derive(Default)]
pub(crate) struct Filters {
    /// Whether every filter must hold, rather than any.
    pub(crate) needs_all: bool,
    pub(crate) filters: Vec<Filter>,
}

/// Every field that is not empty must hold. A filter with none holds for nothing.
#[derive(Default)]
pub(crate) struct Filter {
    pub(crate) kinds: Vec<KindSelector>,
    pub(crate) operations: Vec<Operation>,
    pub(crate) namespaces: Vec<Glob>,
    pub(crate) names: Vec<Glob>,
    pub(crate) annotations: Vec<(Glob, Glob)>,
    pub(crate) selector: Option<Selector>,
    pub(crate) namespace_selector: Option<Selector>,
    pub(crate) subjects: Vec<Subject>,
    pub(crate) roles: Vec<String>,
    pub(crate) cluster_roles: Vec<String>,
    /// Whether the resource must be namespaced, or must not be.
    pub(crate) is_namespaced: Option<bool>,
    /// From `matchConstraints`, where names and selectors follow Kubernetes' rules, not Kyverno's.
    pub(crate) is_resource_rule: bool,
    /// `matchPolicy: Exact`: a write in another version is not converted to match.
    pub(crate) is_exact: bool,
}

#[derive(Clone)]
pub(crate) enum Subject {
    /// A user, or a service account by its user name.
    User(Glob),
    Group(Glob),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FilterRole {
    Match,
    Exclude,
    /// The `match` of a PolicyException.
    Exception,
}

impl Filter {
    pub(crate) fn names_identity(&self) -> bool {
        !(self.subjects.is_empty() && self.roles.is_empty() && self.cluster_roles.is_empty())
    }

    /// Whether the target alone does not settle this filter.
    pub(crate) fn needs_request(&self) -> bool {
        !(self.names.is_empty() && self.annotations.is_empty())
            || self.selector.is_some()
            || self.namespace_selector.is_some()
            || self.names_identity()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.kinds.is_empty()
            && self.operations.is_empty()
            && self.namespaces.is_empty()
            && !self.needs_request()
    }

    /// Whether the fields that need no body hold. A Namespace's own name is tested with the body.
    pub(crate) fn admits(&self, target: &Target) -> bool {
        let in_namespace =
            |glob: &Glob| target.leaves_namespace_open() || glob.matches(&target.namespace);
        !self.is_empty()
            && self.is_namespaced != Some(target.object_namespace().is_empty())
            && (self.kinds.is_empty() || self.kinds.iter().any(|kind| kind.matches(target)))
            && (self.operations.is_empty() || self.operations.contains(&target.operation))
            && (self.namespaces.is_empty() || self.namespaces.iter().any(in_namespace))
    }
}

impl Filters {
    pub(crate) fn is_exact(&self) -> bool {
        self.filters.iter().any(|filter| filter.is_exact)
    }

    /// Combines the verdicts of the filters.
    pub(super) fn holds(&self, test: impl FnMut(&Filter) -> bool) -> bool {
        let mut filters = self.filters.iter();
        if self.needs_all {
            filters.len() > 0 && filters.all(test)
        } else {
            filters.any(test)
        }
    }

    /// Whether this may hold, or else always holds, for what is in a namespace.
    pub(super) fn holds_in(&self, name: &str, namespace: &Value, always: bool) -> bool {
        self.holds(|it| {
            let picks_more = it.selector.is_some()
                || !(it.names.is_empty() && it.annotations.is_empty() && it.operations.is_empty())
                || !(it.subjects.is_empty() && it.roles.is_empty() && it.cluster_roles.is_empty());
            !(always && (picks_more || it.namespaces.is_empty() && it.namespace_selector.is_none()))
                && (it.namespaces.is_empty() || it.namespaces.iter().any(|glob| glob.matches(name)))
                && (it.namespace_selector.as_ref()).is_none_or(|it| it.matches(namespace))
        })
    }

    /// Whether this holds for every request to `target`, whatever its body and sender.
    pub(super) fn always_holds(&self, target: &Target) -> bool {
        self.holds(|filter| {
            let needs_name = target.leaves_namespace_open() && !filter.namespaces.is_empty();
            !needs_name && !filter.needs_request() && filter.admits(target)
        })
    }

    pub(crate) fn kinds(&self) -> impl Iterator<Item = &KindSelector> {
        self.filters.iter().flat_map(|filter| &filter.kinds)
    }

    /// A block that holds for everything of the given kinds.
    pub(super) fn of_kinds(kinds: Vec<KindSelector>) -> Self {
        let filter = Filter {
            kinds,
            ..Filter::default()
        };
        Self {
            needs_all: false,
            filters: vec![filter],
        }
    }
}

/// The filters of an uncompiled block: those under `any`, else `all`, else the block itself.
pub(super) fn written_filters(block: &Value) -> Vec<&Value> {
    let listed = |key| block.get(key)?.as_array().filter(|list| !list.is_empty());
    match listed("any").or_else(|| listed("all")) {
        Some(filters) => filters.iter().collect(),
        None => vec![block],
    }
}

impl PolicyReader {
    pub(super) fn as_filters(&mut self, node: &Node, role: FilterRole) -> Filters {
        self.fields(node, &[["any", "all"].as_slice(), &FILTER_FIELDS].concat());
        if holds_variable(node.value) {
            let message =
                "variables are not allowed in match or exclude; test them in preconditions";
            self.broken(&node.path, message);
        }
        let [any, all] = ["any", "all"].map(|key| {
            self.each(node, key, |reader, item| {
                reader.fields(item, &FILTER_FIELDS);
                Some(reader.as_filter(item, role))
            })
        });
        let direct = self.as_filter(node, role);
        if !any.is_empty() && !all.is_empty() {
            self.broken(
                &node.path,
                "can't specify any and all together; keep one of them",
            );
        } else if !(any.is_empty() && all.is_empty() || direct.is_empty()) {
            let message = "fields cannot stand beside `any` or `all`; move them into it";
            // Kyverno accepts a user's fields there and ignores them, so stored policies have them.
            match node.filled("resources") {
                Some(_) => self.broken(&node.path, message),
                None => self.warn(&node.path, format!("{message}, as they are ignored")),
            }
        }
        let (needs_all, filters) = match (any.is_empty(), all.is_empty()) {
            (true, false) => (true, all),
            (true, true) if !direct.is_empty() => (false, vec![direct]),
            _ => (false, any),
        };
        Filters { needs_all, filters }
    }

    fn as_filter(&mut self, node: &Node, role: FilterRole) -> Filter {
        let resources = node.get("resources").map(|it| self.as_resources(&it));
        let mut filter = resources.unwrap_or_default();
        filter.subjects = self.each(node, "subjects", Self::as_subject);
        filter.roles = self.texts(node, "roles");
        filter.cluster_roles = self.texts(node, "clusterRoles");
        if let Some(bare) = filter.roles.iter().find(|role| !role.contains(':')) {
            let message = format!("role `{bare}` has no namespace; write `<namespace>:{bare}`");
            self.refuse(&node.path_to("roles"), message);
        }
        for found in IDENTITY_FIELDS.iter().filter_map(|key| node.filled(key)) {
            if role != FilterRole::Exclude {
                let cause = "invalid variable used: a background scan has no user to match";
                self.rule.reads_user = true;
                self.rules_out_scans(&found.path, cause);
            }
        }
        filter
    }

    fn as_resources(&mut self, node: &Node) -> Filter {
        const FIELDS: [&str; 8] = [
            "kinds",
            "name",
            "names",
            "namespaces",
            "annotations",
            "selector",
            "namespaceSelector",
            "operations",
        ];
        self.fields(node, &FIELDS);
        let mut names = self.globs(node, "names");
        if let Some(name) = self.text(node, "name") {
            if !names.is_empty() {
                self.broken(
                    &node.path,
                    "both name and names can not be specified together; keep `names`",
                );
            }
            names.push(Glob::new(name));
        }
        if names.iter().any(|name| name.as_str().contains('|')) {
            self.warn(
                &node.path,
                "`|` is plain text in a name; list the alternatives under `names`",
            );
        }
        let operations = Operation::ALL.map(|operation| (operation.as_str(), operation));
        Filter {
            kinds: self.each(node, "kinds", Self::as_kind),
            operations: self.each(node, "operations", |r, item| r.as_choice(item, &operations)),
            namespaces: self.globs(node, "namespaces"),
            names,
            annotations: self.glob_pairs(node, "annotations"),
            selector: self.selector(node, "selector"),
            namespace_selector: self.selector(node, "namespaceSelector"),
            ..Filter::default()
        }
    }

    pub(super) fn glob_pairs(&mut self, node: &Node, key: &str) -> Vec<(Glob, Glob)> {
        (self.entries(node, key).iter())
            .filter_map(|(name, value)| Some((Glob::new(name), Glob::new(self.as_text(value)?))))
            .collect()
    }

    fn as_kind(&mut self, node: &Node) -> Option<KindSelector> {
        let text = self.as_text(node)?;
        let Some(selector) = KindSelector::parse(text).filter(|_| !text.is_empty()) else {
            let form =
                "write Kind, version/Kind or group/version/Kind, with an optional /subresource";
            return self.invalid(node, format!("`{text}` is not a kind; {form}"));
        };
        let (kind, subresource) = (selector.kind.as_str(), selector.subresource.as_str());
        let warning = if subresource.starts_with(char::is_uppercase) {
            let fix = format!("write `<group>/*/{subresource}`");
            format!("`{text}` means the subresource `{subresource}` of kind `{kind}`; {fix}")
        } else if let Some(fix) = subresource_for(&selector) {
            format!("`{kind}` is the body of a subresource; match it as `{fix}`")
        } else if kind.starts_with(char::is_lowercase) {
            let fix = "a kind is singular and starts with a capital, as in `Pod`";
            format!("`{text}` names the kind `{kind}`; {fix}")
        } else {
            return Some(selector);
        };
        self.warn(&node.path, warning);
        Some(selector)
    }

    fn as_subject(&mut self, node: &Node) -> Option<Subject> {
        self.fields(node, &["kind", "name", "namespace", "apiGroup"]);
        let kinds = ["User", "Group", "ServiceAccount"].map(|kind| (kind, kind));
        let kind = self.required_choice(node, "kind", &kinds);
        let name = self.required_text(node, "name")?;
        Some(match kind? {
            "User" => Subject::User(Glob::new(name)),
            "Group" => Subject::Group(Glob::new(name)),
            _ => {
                let namespace = self.required_text(node, "namespace")?;
                Subject::User(Glob::new(&service_account_username(namespace, name)))
            }
        })
    }
}

/// How to write `selector` as a subresource, if it names the kind of a subresource's body.
fn subresource_for(selector: &KindSelector) -> Option<&'static str> {
    let (group, kind) = (selector.group.as_str(), selector.kind.as_str());
    let found = SUBRESOURCE_KINDS.iter().find(|(name, _)| *name == kind);
    found.filter(|_| group == "*").map(|(_, written)| *written)
}

/// Whether `selector` asks for something that a scan of stored objects never meets.
pub(super) fn is_subresource(selector: &KindSelector) -> bool {
    selector.names_subresource() || subresource_for(selector).is_some()
}
