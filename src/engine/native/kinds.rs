//! The kinds that a rule names, as the API server's resource rules and as tests on a request.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value as Json, json};

use super::Untranslatable;
use super::code::{Code, call, code};
use super::logic::{FALSE, TRUE, Test};
use super::schema::carries_own_kind;
use super::scope::{RuleInput, request_text};
use super::text::Str;
use crate::expr::glob::Glob;
use crate::k8s::attributes::{Operation, REVIEW_GROUPS, Target};
use crate::k8s::kinds::{self, WITH_SUBRESOURCES, plural};
use crate::policy::{KindSelector, Rule};

const EPHEMERAL: &str = "ephemeralcontainers";

/// For each kind that a server has, what its resource is called in each group.
pub(crate) type Plurals = BTreeMap<String, BTreeSet<String>>;

/// The resources of a kind. With no server to ask, a custom kind may be any.
fn resource_names(selector: &KindSelector, plurals: Option<&Plurals>) -> BTreeSet<String> {
    if let Some(resource) = &selector.resource {
        return [literal(resource)].into();
    }
    let kind = selector.kind.as_str();
    let is_built_in = kinds::group_of(kind).is_some_and(|group| selector.group.matches(group));
    if !selector.kind.is_literal() || plurals.is_none() && !is_built_in {
        return ["*".to_owned()].into();
    }
    // The guessed name covers a kind that is not installed yet, from its first object on.
    let served = plurals
        .and_then(|plurals| plurals.get(kind))
        .into_iter()
        .flatten();
    served.cloned().chain([guessed_resource(kind)]).collect()
}

/// Unlike [`plural`], this takes a kind that ends in one `s` to be a plural already.
fn guessed_resource(kind: &str) -> String {
    let lower = kind.to_lowercase();
    match lower.strip_suffix('y') {
        Some(stem) if !stem.ends_with(['a', 'e', 'o', 'u']) => format!("{stem}ies"),
        _ if lower.ends_with("ss") => lower + "es",
        _ if lower.ends_with('s') => lower,
        _ => lower + "s",
    }
}

/// `resourceRules` know no wildcard but a lone `*`.
fn literal(glob: &Glob) -> String {
    if glob.is_literal() {
        glob.as_str()
    } else {
        "*"
    }
    .to_owned()
}

/// Whether the resource that `a` names may be of the kind that `b` names.
fn may_be_of_kind(a: &KindSelector, b: &KindSelector) -> bool {
    match &a.resource {
        Some(resource) if kinds::group_of(b.kind.as_str()).is_some() => {
            resource.matches(&plural(b.kind.as_str()))
        }
        Some(resource) if b.kind.is_literal() => {
            !kinds::built_in().any(|(_, kind)| plural(kind) == resource.as_str())
        }
        _ => true,
    }
}

fn may_overlap(a: &Glob, b: &Glob) -> bool {
    match (a.is_literal(), b.is_literal()) {
        (true, _) => b.matches(a.as_str()),
        (_, true) => a.matches(b.as_str()),
        _ => true,
    }
}

/// A rule for Pods also judges their `ephemeralcontainers` subresource.
fn covers_ephemeral(selector: &KindSelector) -> bool {
    selector.resource.is_none()
        && selector.kind.matches("Pod")
        && selector.group.matches("")
        && selector.subresource.matches("")
}

/// In whichever version.
fn covers(selector: &KindSelector, request: &Target, subresource: &str) -> bool {
    let debugs = covers_ephemeral(selector) && subresource == EPHEMERAL;
    selector.kind.matches(&request.kind)
        && (selector.resource.as_ref()).is_none_or(|own| own.matches(&request.resource))
        && selector.group.matches(&request.group)
        && (selector.subresource.matches(subresource) || debugs)
}

/// `None` if it depends on the version that the writer used, which need not be the registered one.
fn is_covered(
    selector: &KindSelector,
    request: &Target,
    version_of: &str,
    rule_input: RuleInput,
) -> Option<bool> {
    let subresource = match rule_input {
        RuleInput::OldObject => "",
        RuleInput::Request { .. } => &request.subresource,
    };
    let in_some_version = covers(selector, request, subresource);
    (!in_some_version || version_of == "resource" || selector.version.as_str() == "*")
        .then(|| in_some_version && selector.version.matches(&request.version))
}

/// Whether some object, in whichever version, may be covered by both.
pub(super) fn overlap(a: &KindSelector, b: &KindSelector) -> bool {
    let debugs = |a, b: &KindSelector| covers_ephemeral(a) && b.subresource.matches(EPHEMERAL);
    may_overlap(&a.kind, &b.kind)
        && may_be_of_kind(a, b)
        && may_be_of_kind(b, a)
        && a.resource
            .iter()
            .zip(&b.resource)
            .all(|(a, b)| may_overlap(a, b))
        && may_overlap(&a.group, &b.group)
        && (may_overlap(&a.subresource, &b.subresource) || debugs(a, b) || debugs(b, a))
}

/// The kinds that some rules match. A test built here may assume that the request is for one of them.
#[derive(Clone)]
pub(super) struct KindSet<'r> {
    selectors: Vec<&'r KindSelector>,
    /// Every request that a test can meet. Empty if those are not known.
    requests: &'r [Target],
}

impl<'r> KindSet<'r> {
    pub(super) fn of(rules: impl IntoIterator<Item = &'r Rule>) -> Self {
        let selectors = rules.into_iter().flat_map(|rule| rule.matches.kinds());
        Self {
            selectors: selectors.collect(),
            requests: &[],
        }
    }

    pub(super) fn among(self, requests: &'r [Target]) -> Self {
        Self { requests, ..self }
    }

    /// What `test` gives for every request, if it gives the same for all.
    fn settled(&self, test: impl Fn(&Target) -> Option<bool>) -> Option<Test> {
        let answers =
            (self.requests.iter()).map(|it| test(it).filter(|_| carries_own_kind(&it.subresource)));
        (answers.reduce(|a, b| a.filter(|_| a == b))?).map(Test::from)
    }

    pub(super) fn may_cover(&self, request: &Target) -> bool {
        (self.selectors.iter()).any(|it| covers(it, request, &request.subresource))
    }

    pub(super) fn overlaps(&self, selector: &KindSelector) -> bool {
        self.selectors.iter().any(|own| overlap(own, selector))
    }

    /// Fails for a subresource whose parent's kind the API server does not tell.
    pub(super) fn check(&self) -> Result<(), Untranslatable> {
        let is_hidden = |selector: &&&KindSelector| {
            let (kind, subresource) = (selector.kind.as_str(), &selector.subresource);
            kind != "*"
                && subresource.is_literal()
                && !matches!(subresource.as_str(), "" | "status")
                && !WITH_SUBRESOURCES.contains(&kind)
        };
        match self.selectors.iter().find(is_hidden) {
            Some(found) => Err(format!(
                "the API server does not say which kind a request for `{}` belongs to",
                found.subresource.as_str()
            )
            .into()),
            None => Ok(()),
        }
    }

    /// Whether the request is about a Namespace.
    pub(super) fn is_namespace(&self) -> Test {
        let may_be = |own: &&KindSelector| {
            own.kind.matches("Namespace")
                && own
                    .resource
                    .as_ref()
                    .is_none_or(|it| it.matches("namespaces"))
                && own.group.matches("")
        };
        let known = self.settled(|it| Some(it.group.is_empty() && it.resource == "namespaces"));
        Test::from(self.selectors.iter().any(may_be))
            & known.unwrap_or_else(|| is_resource("", "namespaces"))
    }

    /// Whether one of `selectors` covers the request. Often none covers all requests, but together they do.
    pub(super) fn is_any(&self, selectors: &[KindSelector], rule_input: RuleInput) -> Test {
        let by_some = |request: &Target| {
            let covers = |it| is_covered(it, request, "resource", rule_input) == Some(true);
            selectors.iter().any(covers).then_some(true)
        };
        let each = selectors
            .iter()
            .map(|it| self.is(it, "resource", rule_input));
        self.settled(by_some).unwrap_or_else(|| Test::any(each))
    }

    /// Whether `selector` covers the request, whose version is read from `version_of`.
    pub(super) fn is(
        &self,
        selector: &KindSelector,
        version_of: &str,
        rule_input: RuleInput,
    ) -> Test {
        if rule_input != RuleInput::OldObject && !self.overlaps(selector) {
            return FALSE;
        }
        if let Some(known) = self.settled(|it| is_covered(selector, it, version_of, rule_input)) {
            return known;
        }
        let subresource = match rule_input {
            RuleInput::OldObject => "".into(),
            RuleInput::Request { .. } => request_text(&["subResource"]),
        };
        let debugs = Test::from(covers_ephemeral(selector))
            & subresource.equals(&EPHEMERAL.into())
            & match selector.kind.is_literal() && selector.group.is_literal() {
                true => TRUE,
                false => is_resource("", "pods"),
            };
        self.has_kind(&selector.kind)
            & selector.resource.as_ref().map_or(TRUE, |it| {
                request_text(&["resource", "resource"]).fits(it.as_str())
            })
            & request_text(&["resource", "group"]).fits(selector.group.as_str())
            & request_text(&[version_of, "version"]).fits(selector.version.as_str())
            & (subresource.fits(selector.subresource.as_str()) | debugs)
    }

    /// The same, less what the engine does not select: reviews under a wildcard kind, and the parent
    /// resource under a subresource.
    pub(super) fn selects(&self, selector: &KindSelector, rule_input: RuleInput) -> Test {
        let is_ignored = match selector.name().is_some() {
            true => {
                Test::from(selector.names_subresource() && selector.resource.is_none())
                    & request_text(&["subResource"]).fits("")
            }
            false => {
                request_text(&["resource", "group"]).is_among(REVIEW_GROUPS)
                    & request_text(&["kind", "kind"]).fits("*Review")
            }
        };
        self.is(selector, "resource", rule_input) & !is_ignored
    }

    /// Tests the kind of the parent resource, which for `pods/exec` is Pod.
    fn has_kind(&self, wanted: &Glob) -> Test {
        let own = request_text(&["kind", "kind"]).fits(wanted.as_str());
        let is_plain =
            |selector: &&KindSelector| matches!(selector.subresource.as_str(), "" | "status");
        if own == TRUE || self.selectors.iter().all(is_plain) {
            return own;
        }
        let parents = WITH_SUBRESOURCES.iter().filter_map(|kind| {
            let (group, resource) = (kinds::group_of(kind)?, plural(kind));
            Some(code!("'{group}/{resource}': {}", wanted.matches(kind)))
        });
        let (group, resource) = (
            request_text(&["resource", "group"]).code(),
            request_text(&["resource", "resource"]).code(),
        );
        let by_resource = code!(
            "{{{}}}[?{group} + '/' + {resource}]",
            Code::join(parents, ", ")
        );
        request_text(&["subResource"])
            .is_among(["", "status"])
            .choose(
                own,
                Test::between(
                    call!("{by_resource}.orValue(false)"),
                    call!("{by_resource}.orValue(true)"),
                ),
            )
    }

    /// The entries of `resourceRules` that bring these requests to a policy.
    pub(super) fn resources(&self, plurals: Option<&Plurals>) -> BTreeSet<ResourceRule> {
        let mut found = BTreeSet::new();
        for selector in &self.selectors {
            let mut add = |name| {
                found.insert(ResourceRule {
                    group: literal(&selector.group),
                    version: literal(&selector.version),
                    name,
                })
            };
            for name in resource_names(selector, plurals) {
                add(match literal(&selector.subresource).as_str() {
                    "" => name,
                    subresource => format!("{name}/{subresource}"),
                });
            }
            if covers_ephemeral(selector) {
                add(format!("pods/{EPHEMERAL}"));
            }
        }
        found
    }
}

fn is_resource(group: &str, resource: &str) -> Test {
    let part = |key, wanted: &str| request_text(&["resource", key]).equals(&Str::from(wanted));
    part("resource", resource) & part("group", group)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ResourceRule {
    group: String,
    version: String,
    name: String,
}

impl ResourceRule {
    pub(super) fn is_versioned(&self) -> bool {
        self.version != "*"
    }

    pub(super) fn rule(&self, operations: &BTreeSet<Operation>) -> Json {
        json!({
            "apiGroups": [self.group],
            "apiVersions": [self.version],
            "resources": [self.name],
            "operations": Vec::from_iter(operations.iter().map(|operation| operation.as_str())),
        })
    }
}
