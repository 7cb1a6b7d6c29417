//! Copies each rule for Pods to the controllers that hold a Pod template.

mod names;
mod rewrite;

use std::collections::BTreeMap;
use std::str::FromStr;

use serde_json::Value;

pub(crate) use self::names::{is_same_rule, names_rule, written_name};
pub(crate) use self::rewrite::is_in_pod_template;
use super::checks::MAX_NAME;
use super::filter::written_filters;
use super::reader::Node;
use crate::k8s::collection::api_version;
use crate::k8s::pod_controllers::{POD_CONTROLLERS, PodController, TEMPLATE, pod_path};
use crate::k8s::pointer::{items, text};

const ANNOTATION: &str = "pod-policies.kyverno.io/autogen-controllers";
const PREFIX: &str = "autogen-";

/// A kind that holds a Pod template.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AutogenController {
    kind: String,
    /// As an entry of `kinds`.
    selector: String,
    template: Vec<String>,
}

impl AutogenController {
    fn new(kind: &str, selector: String, template: &[&str]) -> Self {
        Self {
            kind: kind.to_owned(),
            selector,
            template: template.iter().map(|&step| step.to_owned()).collect(),
        }
    }
}

impl FromStr for AutogenController {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphabetic())
                && word.chars().all(|c| c.is_ascii_alphanumeric())
        };
        let parse = || {
            let (name, path) = text.split_once('=')?;
            let (group, kind) = name.split_once('/')?;
            let template: Vec<&str> = path.split('.').collect();
            (!group.is_empty() && is_word(kind) && template.iter().all(|step| is_word(step)))
                .then(|| Self::new(kind, format!("{group}/*/{kind}"), &template))
        };
        parse().ok_or_else(|| {
            format!("`{text}` is not GROUP/KIND=PATH, as in argoproj.io/Rollout=spec.template")
        })
    }
}

/// A generated rule.
pub(super) struct GeneratedRule<'v> {
    pub(super) rule: Value,
    pub(super) original: Node<'v>,
    pub(super) template: Vec<String>,
}

#[derive(Default)]
pub(super) struct Autogen<'v> {
    pub(super) copies: Vec<GeneratedRule<'v>>,
    /// For each rule that could not be copied, its place and the reason.
    pub(super) omissions: Vec<(String, String)>,
}

/// Controllers that share one generated rule, since they keep the template in the same place.
struct ControllerGroup {
    /// Follows `autogen-` in the rule's name.
    label: String,
    selectors: Vec<String>,
    template: Vec<String>,
}

pub(super) fn is_generated(rule: &Value) -> bool {
    text(rule, "/name").starts_with(PREFIX)
}

pub(super) fn plan<'v>(
    rules: &[Node<'v>],
    annotations: &BTreeMap<String, String>,
    further: &[AutogenController],
) -> Autogen<'v> {
    let mut plan = Autogen::default();
    let names_workload = |rule: &Node| {
        let mut kinds = kinds_in(rule, "match").chain(kinds_in(rule, "exclude"));
        kinds.any(|kind| pod_path(kind).is_some())
    };
    if rules.iter().any(prevents_autogen) || !rules.iter().any(names_workload) {
        let is_asked =
            (annotations.get(ANNOTATION)).is_some_and(|it| !matches!(&**it, "" | "none"));
        if is_asked && rules.iter().any(is_for_pods) {
            let reason = "no rule is copied to controllers, since one generates, picks by name, selector or annotation, or does not name `Pod` alone";
            let field = format!("metadata.annotations.{ANNOTATION}");
            plan.omissions.push((field, reason.to_owned()));
        }
        return plan;
    }
    let groups = groups(controllers(annotations.get(ANNOTATION), further));
    for rule in rules.iter().filter(|rule| is_for_pods(rule)) {
        let name = text(rule.value, "/name");
        let copy = |group: &ControllerGroup| {
            let mut name = format!("{PREFIX}{}{name}", group.label);
            name.truncate(name.floor_char_boundary(MAX_NAME));
            Ok(GeneratedRule {
                rule: rewrite::for_group(rule.value, name, group)?,
                original: rule.clone(),
                template: group.template.clone(),
            })
        };
        let copies: Result<Vec<GeneratedRule>, String> = groups.iter().map(copy).collect();
        match copies {
            Ok(copies) => plan.copies.extend(copies),
            Err(cause) => {
                let reason = format!(
                    "rule {name} is applied to Pods only, not to their controllers: {cause}"
                );
                plan.omissions.push((rule.path.clone(), reason));
            }
        }
    }
    plan
}

fn controllers(
    annotation: Option<&String>,
    further: &[AutogenController],
) -> Vec<AutogenController> {
    let built_in = |it: &PodController| {
        let selector = format!("{}/{}", api_version(it.group, "v1"), it.kind);
        AutogenController::new(it.kind, selector, it.template)
    };
    let mut known = Vec::from_iter(POD_CONTROLLERS.iter().map(built_in));
    known.extend_from_slice(further);
    let named: Vec<&str> = match annotation.map(String::as_str) {
        None | Some("" | "all") => return known,
        Some("none") => return Vec::new(),
        Some(list) => list.split(',').collect(),
    };
    known.retain(|controller| named.contains(&controller.kind.as_str()));
    if known.is_empty() {
        // Unknown kinds count only when no known one is listed beside them.
        let unknown = named.into_iter().filter(|kind| !kind.is_empty());
        known.extend(unknown.map(|kind| AutogenController::new(kind, kind.to_owned(), TEMPLATE)));
    }
    known
}

fn groups(mut controllers: Vec<AutogenController>) -> Vec<ControllerGroup> {
    controllers.sort_by_key(|controller| controller.template != TEMPLATE);
    let mut groups: Vec<ControllerGroup> = Vec::new();
    for controller in controllers {
        let template = controller.template;
        match groups.iter_mut().find(|it| it.template == template) {
            Some(group) => group.selectors.push(controller.selector),
            None => groups.push(ControllerGroup {
                label: match template == TEMPLATE {
                    true => String::new(),
                    false => format!("{}-", controller.kind.to_lowercase()),
                },
                selectors: vec![controller.selector],
                template,
            }),
        }
    }
    groups
}

fn resources_in<'v>(rule: &Node<'v>, block: &str) -> impl Iterator<Item = &'v Value> + use<'v> {
    let filters = rule.value.get(block).into_iter().flat_map(written_filters);
    filters.filter_map(|filter| filter.get("resources"))
}

fn kinds_of(resources: &Value) -> impl Iterator<Item = &str> {
    items(resources, "/kinds").iter().filter_map(Value::as_str)
}

fn kinds_in<'v>(rule: &Node<'v>, block: &str) -> impl Iterator<Item = &'v str> + use<'v> {
    resources_in(rule, block).flat_map(kinds_of)
}

fn is_pod(kind: &str) -> bool {
    kind == "Pod" || kind.ends_with("/Pod")
}

/// Whether `rule` picks objects in a way that would mean something else for a controller.
fn prevents_autogen(rule: &Node) -> bool {
    let is_particular = |resources: &Value| {
        let node = Node::root(resources);
        ["name", "names", "annotations"]
            .iter()
            .any(|key| node.filled(key).is_some())
            || node.get("selector").is_some()
            || kinds_of(resources).count() > 1 && kinds_of(resources).any(is_pod)
    };
    let mut resources = resources_in(rule, "match").chain(resources_in(rule, "exclude"));
    rule.filled("generate").is_some() || resources.any(is_particular)
}

fn is_for_pods(rule: &Node) -> bool {
    let excluded: Vec<&str> = kinds_in(rule, "exclude").collect();
    !is_generated(rule.value)
        && rule.value.pointer("/validate/manifests").is_none()
        && items(rule.value, "/mutate/targets").is_empty()
        && kinds_in(rule, "match").any(is_pod)
        && (excluded.is_empty() || excluded.into_iter().any(is_pod))
}
