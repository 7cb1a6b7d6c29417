//! `generate` rules.

use serde_json::Value;

use super::cel::CelGeneration;
use super::checks::CLUSTER_KINDS;
use super::foreach::ForEach;
use super::pattern::Anchor;
use super::reader::{Node, PolicyReader};
use super::variables::{Text, Tree, has_variable};
use crate::k8s::pointer::items;

/// The fields that say what to generate, in the rule or in a `foreach` entry.
const PATTERN_FIELDS: [&str; 8] = [
    "apiVersion",
    "kind",
    "name",
    "namespace",
    "uid",
    "data",
    "clone",
    "cloneList",
];
const OWN_FIELDS: [&str; 4] = [
    "synchronize",
    "generateExisting",
    "orphanDownstreamOnPolicyDelete",
    "foreach",
];

pub(crate) struct Generation {
    pub(crate) synchronize: bool,
    /// `orphanDownstreamOnPolicyDelete`. Where it is not written, clones are kept and the rest not.
    pub(crate) orphans_downstream: Option<bool>,
    pub(crate) uses_server_side_apply: bool,
    pub(crate) body: GenerationBody,
}

pub(crate) enum GenerationBody {
    Pattern(Box<GeneratePattern>),
    ForEach(Vec<(ForEach, GeneratePattern)>),
    Cel(CelGeneration),
}

pub(crate) struct GeneratePattern {
    /// The downstreams'.
    pub(crate) namespace: Option<Text>,
    pub(crate) downstreams: Downstreams,
}

pub(crate) enum Downstreams {
    One {
        api_version: Option<Text>,
        kind: Text,
        name: Text,
        content: Box<Content>,
    },
    CloneList {
        namespace: Option<Text>,
        kinds: Vec<Text>,
        selector: Option<Tree>,
    },
}

pub(crate) enum Content {
    Bare,
    Data(Tree),
    Clone { namespace: Option<Text>, name: Text },
}

impl Generation {
    pub(super) fn loops(&self) -> Vec<(&ForEach, usize)> {
        match &self.body {
            GenerationBody::ForEach(entries) => entries.iter().map(|it| (&it.0, 0)).collect(),
            GenerationBody::Pattern(_) | GenerationBody::Cel(_) => Vec::new(),
        }
    }
}

/// The `apiVersion`, which may be empty, and the kind in an entry of `cloneList.kinds`.
pub(crate) fn split_kind(entry: &str) -> (&str, &str) {
    entry.rsplit_once('/').unwrap_or(("", entry))
}

impl PolicyReader {
    pub(super) fn as_generation(&mut self, rule: &Node, node: &Node) -> Option<Generation> {
        self.fields(node, &[&PATTERN_FIELDS[..], &OWN_FIELDS].concat());
        let synchronize = self.flag(node, "synchronize").unwrap_or(false);
        let orphans_downstream = self.flag(node, "orphanDownstreamOnPolicyDelete");
        let existing = self.flag(node, "generateExisting");
        self.rule.background.fires_on_existing =
            existing.unwrap_or(self.switches.generate_existing);
        let verbs: &[_] = match synchronize {
            true => &["get", "create", "update", "delete"],
            false => &["get", "create"],
        };
        let body = if node.filled("foreach").is_some() {
            if sources(node).next().is_some() {
                return self.invalid(node, ONE_SOURCE);
            }
            GenerationBody::ForEach(self.each(node, "foreach", |reader, entry| {
                reader.as_loop(entry, &PATTERN_FIELDS, |reader| {
                    reader.as_generate_pattern(entry, verbs)
                })
            }))
        } else {
            GenerationBody::Pattern(Box::new(self.as_generate_pattern(node, verbs)?))
        };
        let kind = node.value.get("kind");
        if kind.is_some_and(|kind| items(rule.value, "/match/resources/kinds").contains(kind)) {
            let message = "generation kind and match resource kind should not be the same; \
                           move the filter under `any` if that is meant";
            self.refuse_in_cluster(&node.path_to("kind"), message);
        }
        Some(Generation {
            synchronize,
            orphans_downstream,
            uses_server_side_apply: self.switches.server_side_apply,
            body,
        })
    }

    fn as_generate_pattern(
        &mut self,
        node: &Node,
        verbs: &[&'static str],
    ) -> Option<GeneratePattern> {
        let namespace = self.optional_template(node, "namespace");
        self.require_own_namespace(node, namespace.as_ref());
        let downstreams = match Vec::from_iter(sources(node)).as_slice() {
            [("cloneList", list)] => self.as_clone_list(node, list, verbs),
            [] => self.as_downstream(node, None, verbs),
            [source] => self.as_downstream(node, Some(source), verbs),
            _ => self.invalid(node, ONE_SOURCE),
        };
        Some(GeneratePattern {
            namespace,
            downstreams: downstreams?,
        })
    }

    fn as_downstream(
        &mut self,
        node: &Node,
        source: Option<&(&str, Node)>,
        verbs: &[&'static str],
    ) -> Option<Downstreams> {
        let api_version = self.optional_template(node, "apiVersion");
        if node.filled("apiVersion").is_none() {
            self.refuse_in_cluster(&node.path_to("apiVersion"), "`apiVersion` is required");
        }
        let kind = self.required_template(node, "kind");
        let name = self.required_template(node, "name");
        let written = |key| node.value.get(key).and_then(Value::as_str);
        let gvk = (written("apiVersion").unwrap_or_default(), written("kind")?);
        self.note_downstream(node, gvk, verbs);
        let content = match source {
            None => Content::Bare,
            Some(("data", data)) => Content::Data(self.as_data(data)?),
            Some((_, clone)) => {
                self.fields(clone, &["namespace", "name"]);
                let namespace = self.optional_template(clone, "namespace");
                self.require_own_namespace(clone, namespace.as_ref());
                self.note_access(clone, gvk, "", &["get"]);
                let name = self.required_template(clone, "name")?;
                Content::Clone { namespace, name }
            }
        };
        Some(Downstreams::One {
            api_version,
            kind: kind?,
            name: name?,
            content: Box::new(content),
        })
    }

    fn as_clone_list(
        &mut self,
        node: &Node,
        list: &Node,
        verbs: &[&'static str],
    ) -> Option<Downstreams> {
        self.fields(list, &["namespace", "kinds", "selector"]);
        let namespace = self.optional_template(list, "namespace");
        self.require_own_namespace(list, namespace.as_ref());
        if list.filled("kinds").is_none() {
            return self.invalid(list, "`kinds` is required, as in [v1/Secret]");
        }
        let kinds = self.each(list, "kinds", |reader, entry| {
            let gvk = split_kind(reader.as_text(entry)?);
            reader.note_downstream(node, gvk, verbs);
            reader.note_access(list, gvk, "", &["list"]);
            reader.as_template(entry)
        });
        Some(Downstreams::CloneList {
            namespace,
            kinds,
            selector: self.selector_template(list),
        })
    }

    fn note_downstream(&mut self, node: &Node, gvk: (&str, &str), verbs: &[&'static str]) {
        self.note_access(node, gvk, "", verbs);
        let (api_version, kind) = gvk;
        if self.key.namespace.is_some()
            && CLUSTER_KINDS.contains(&kind)
            && (api_version == "v1" || api_version.contains(".k8s.io/"))
        {
            let message = format!(
                "a namespaced Policy cannot generate the cluster-wide kind {kind}; use a ClusterPolicy"
            );
            self.refuse_in_cluster(&node.path, message);
        }
    }

    fn as_data(&mut self, node: &Node) -> Option<Tree> {
        if !node.value.is_object() && !node.value.as_str().is_some_and(has_variable) {
            self.mistyped(node, "a map");
        }
        if let Some(key) = first_anchor(node.value) {
            let message = format!("anchors are not supported in generated data; found `{key}`");
            self.refuse(&node.path, message);
        }
        self.as_tree(node)
    }

    fn require_own_namespace(&mut self, parent: &Node, written: Option<&Text>) {
        let written = written.and_then(|text| text.template.as_literal());
        if let Some(own) = (self.key.namespace.as_deref()).filter(|own| written != Some(own)) {
            let message = format!(
                "a namespaced Policy generates and clones only in its own namespace; write `namespace: {own}`"
            );
            self.refuse_in_cluster(&parent.path_to("namespace"), message);
        }
    }
}

const ONE_SOURCE: &str = "only one of data, clone, cloneList and foreach can be specified";

/// Some tools write `clone: {}` for an unset one, but `data: {}` is an object to keep empty.
fn sources<'v>(node: &Node<'v>) -> impl Iterator<Item = (&'static str, Node<'v>)> + use<'v> {
    let found = [
        ("data", node.get("data")),
        ("clone", node.filled("clone")),
        ("cloneList", node.filled("cloneList")),
    ];
    (found.into_iter()).filter_map(|(key, node)| Some((key, node?)))
}

fn first_anchor(value: &Value) -> Option<&str> {
    match value {
        Value::Array(items) => items.iter().find_map(first_anchor),
        Value::Object(fields) => fields.iter().find_map(|(key, field)| {
            (Anchor::parse(key).map(|_| key.as_str())).or_else(|| first_anchor(field))
        }),
        _ => None,
    }
}
