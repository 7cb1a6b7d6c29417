//! The kinds that exist, and those that a policy names in vain.

use serde_json::Value;

use super::{Finder, list};
use crate::k8s::built_in;
use crate::k8s::collection::api_version;
use crate::k8s::field_type::FieldType;
use crate::k8s::kinds::{group_version, is_built_in_group, plural};
use crate::k8s::openapi::Schema;
use crate::k8s::pointer::{items, text};
use crate::k8s::support::one_line;
use crate::policy::filter::is_subresource;
use crate::policy::reader::Node;
use crate::policy::{KindSelector, PolicyKind, Rule};

/// The subresources whose body is the object itself.
const OF_OWN_KIND: [&str; 4] = ["", "status", "ephemeralcontainers", "resize"];
const MAX_NAME: usize = 100;
/// The kinds of a rule that has more are not compared with every known one.
const MAX_SELECTORS: usize = 500;

pub(crate) struct KnownKind {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) kind: String,
    pub(crate) resource: String,
    /// Where it is not known, the built-in table stands in.
    pub(crate) schema: Schema,
}

impl KnownKind {
    fn new(api_version: &str, kind: &str) -> Self {
        let (group, version) = group_version(api_version);
        Self {
            group: group.to_owned(),
            version: version.to_owned(),
            kind: kind.to_owned(),
            resource: plural(kind),
            schema: Schema::default(),
        }
    }

    pub(crate) fn api_version(&self) -> String {
        api_version(&self.group, &self.version)
    }

    pub(super) fn root(&self) -> FieldType<'_> {
        FieldType::of_kind(&self.api_version(), &self.kind, &self.schema)
    }

    /// Whatever its subresource.
    pub(crate) fn is_named_by(&self, selector: &KindSelector) -> bool {
        selector.version.matches(&self.version) && self.is_in_some_version(selector)
    }

    fn is_in_some_version(&self, selector: &KindSelector) -> bool {
        selector.kind.matches(&self.kind)
            && (selector.resource.iter()).all(|it| it.matches(&self.resource))
            && selector.group.matches(&self.group)
    }
}

pub(crate) struct KnownKinds {
    pub(crate) all: Vec<KnownKind>,
    /// Whether these are all that a cluster has. If not, an unknown kind may be a custom one.
    pub(crate) are_served: bool,
}

impl KnownKinds {
    /// With no cluster: the built-in kinds, and those that `objects` define or are of.
    pub(crate) fn among<'o>(objects: impl Iterator<Item = &'o Value> + Clone) -> Self {
        let mut all = Vec::from_iter(built_in::kinds().map(|(at, kind)| KnownKind::new(at, kind)));
        // A stable version has the shortest name, and is the one to suggest.
        all.sort_by_cached_key(|it| (it.version.len(), it.api_version(), it.kind.clone()));
        let own =
            PolicyKind::ALL.map(|it| KnownKind::new(&api_version(it.group(), "v1"), it.kind()));
        all.extend(own);
        let is_definition = |it: &&Value| text(it, "/kind") == "CustomResourceDefinition";
        for definition in objects.clone().filter(is_definition) {
            for version in items(definition, "/spec/versions") {
                let schema = version.pointer("/schema/openAPIV3Schema");
                all.push(KnownKind {
                    group: text(definition, "/spec/group").to_owned(),
                    version: text(version, "/name").to_owned(),
                    kind: text(definition, "/spec/names/kind").to_owned(),
                    resource: text(definition, "/spec/names/plural").to_owned(),
                    schema: schema.and_then(Schema::inline).unwrap_or_default(),
                });
            }
        }
        for object in objects {
            let new = KnownKind::new(text(object, "/apiVersion"), text(object, "/kind"));
            let is_known = |it: &KnownKind| it.group == new.group && it.kind == new.kind;
            if !new.kind.is_empty() && !all.iter().any(is_known) {
                all.push(new);
            }
        }
        let are_served = false;
        Self { all, are_served }
    }

    /// `None` if the rule may also meet objects of which nothing is known.
    pub(super) fn matched_by(&self, rule: &Rule) -> Option<Vec<&KnownKind>> {
        let selectors = Vec::from_iter(rule.matches.kinds());
        if selectors.len() > MAX_SELECTORS {
            return None;
        }
        let mut found: Vec<&KnownKind> = Vec::new();
        for selector in &selectors {
            let named = self.all.iter().filter(|it| it.is_named_by(selector));
            for kind in named {
                if !found.iter().any(|it| std::ptr::eq(*it, kind)) {
                    found.push(kind);
                }
            }
        }
        let is_known = |selector: &&KindSelector| {
            let is_it = |name| {
                found
                    .iter()
                    .any(|it| it.kind == name || it.resource == name)
            };
            OF_OWN_KIND.contains(&selector.subresource.as_str())
                && selector.name().is_some_and(is_it)
        };
        selectors.iter().all(is_known).then_some(found)
    }

    /// The warning for `written`, if none of the `selectors` that it stands for names a known kind.
    fn absence(&self, written: &str, selectors: &[KindSelector]) -> Option<String> {
        let first = selectors.first()?;
        let (name, is_resource) = (first.name()?, first.resource.is_some());
        let exists = |it: &KnownKind| match self.are_served {
            true => selectors.iter().any(|own| it.is_named_by(own)),
            false => selectors.iter().any(|own| it.is_in_some_version(own)),
        };
        if name.is_empty() || name.len() > MAX_NAME || self.all.iter().any(exists) {
            return None;
        }
        let own_name = |it: &KnownKind| if is_resource { &it.resource } else { &it.kind }.clone();
        let in_group = |it: &&KnownKind| selectors.iter().any(|own| own.group.matches(&it.group));
        // A custom group may well have a kind that is called like a built-in one.
        let is_certain = self.are_served
            || selectors
                .iter()
                .all(|it| is_built_in_group(it.group.as_str()));
        let candidates = self.all.iter().filter(|it| is_certain || in_group(it));
        let distance = |it: &KnownKind| {
            let to =
                |known: &str| strsim::osa_distance(&name.to_lowercase(), &known.to_lowercase());
            to(&it.kind).min(to(&it.resource))
        };
        let nearest = (candidates.filter(|it| distance(it) <= 1 + name.len() / 10))
            .min_by_key(|it| (distance(it), own_name(it) != name, !in_group(it)));
        let fix = nearest.map(|it| match (is_resource, it.api_version(), own_name(it)) {
            (_, _, own) if own != name && in_group(&it) => format!("`{own}`"),
            (true, version, own) => format!("`{own}` of `{version}`"),
            (false, version, own) => format!("`{version}/{own}`"),
        });
        let what = if is_resource { "resource" } else { "kind" };
        let written = one_line(written, 2 * MAX_NAME);
        Some(match (self.are_served, fix) {
            (true, Some(fix)) => {
                format!("the cluster has no {what} {written}; did you mean {fix}?")
            }
            (true, None) => format!("the cluster has no {what} {written} yet"),
            (false, fix) => format!("no {what} {written} is known; did you mean {}?", fix?),
        })
    }
}

impl Finder<'_> {
    /// `node` is a rule or a `spec`.
    pub(super) fn kinds(&mut self, node: &Node) {
        for block in ["match", "exclude"].iter().filter_map(|key| node.get(key)) {
            let filters = [list(&block, "any"), list(&block, "all"), vec![block]].concat();
            let resources = filters.iter().filter_map(|it| it.get("resources"));
            for kind in resources.flat_map(|it| list(&it, "kinds")) {
                let written = kind.value.as_str().unwrap_or_default();
                // Compiling has warned of a subresource's body, and of `apps/Deployment`.
                let selector = KindSelector::parse(written).filter(|it| {
                    is_subresource(it) == it.names_subresource()
                        && !it.subresource.as_str().starts_with(char::is_uppercase)
                });
                self.absent(&kind, &format!("`{written}`"), selector.as_slice());
            }
        }
        if let Some(constraints) = node.get("matchConstraints") {
            let rules = ["resourceRules", "excludeResourceRules"].map(|it| list(&constraints, it));
            rules.iter().flatten().for_each(|it| self.resources(it));
        }
    }

    /// Each resource must be in one of the rule's groups and versions.
    fn resources(&mut self, rule: &Node) {
        let texts = |at| items(rule.value, at).iter().filter_map(Value::as_str);
        let (groups, versions) = (texts("/apiGroups"), texts("/apiVersions"));
        let pairs = groups.flat_map(|group| versions.clone().map(move |version| (group, version)));
        let pairs = Vec::from_iter(pairs.take(MAX_SELECTORS));
        let resources = list(rule, "resources");
        if pairs.len().saturating_mul(resources.len()) >= MAX_SELECTORS {
            return;
        }
        let places = Vec::from_iter(pairs.iter().map(|it| api_version(it.0, it.1))).join("`, `");
        for resource in resources {
            let name = resource.value.as_str().unwrap_or_default();
            let selectors = (pairs.iter()).map(|it| KindSelector::of_resource(it.0, it.1, name));
            let written = format!("`{name}` in `{places}`");
            self.absent(&resource, &written, &Vec::from_iter(selectors));
        }
    }

    fn absent(&mut self, node: &Node, written: &str, selectors: &[KindSelector]) {
        self.names_left = self.names_left.saturating_sub(1);
        if self.names_left > 0
            && !self.is_full()
            && let Some(message) = self.known.absence(written, selectors)
        {
            self.warn(&node.path, message);
        }
    }
}
