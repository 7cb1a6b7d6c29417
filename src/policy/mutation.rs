//! The `mutate` block of a rule.

use serde_json::Value;

use super::cel::CelMutation;
use super::foreach::ForEach;
use super::json_patch::{JsonPatch, PointerPart};
use super::reader::{Node, PolicyReader};
use super::variables::{Text, has_variable};

pub(crate) enum Mutation {
    Merge(PatchTemplate),
    Json(JsonPatch),
    ForEach(Vec<MutationLoop>),
    Cel(CelMutation),
}

impl Mutation {
    /// Whether all that it writes is a literal in the policy.
    pub(crate) fn is_fixed(&self) -> bool {
        match self {
            Self::Merge(patch) => patch.as_fixed().is_some(),
            Self::Json(JsonPatch::Operations(operations)) => operations.iter().all(|it| {
                it.from.is_none()
                    && it.value.iter().all(|value| value.as_fixed().is_some())
                    && (it.path.iter()).all(|part| matches!(part, PointerPart::Fixed(_)))
            }),
            Self::Json(JsonPatch::Computed(_)) | Self::ForEach(_) | Self::Cel(_) => false,
        }
    }

    pub(super) fn loops(&self, depth: usize) -> Vec<(&ForEach, usize)> {
        let mut all = Vec::new();
        if let Self::ForEach(loops) = self {
            for entry in loops {
                all.push((&entry.each, depth));
                all.extend(entry.mutation.loops(depth + 1));
            }
        }
        all
    }

    /// Whether its variables see the object as its own earlier patches left it.
    pub(crate) fn sees_own_patches(&self) -> bool {
        match self {
            Self::ForEach(_) | Self::Cel(_) => true,
            Self::Merge(_) | Self::Json(_) => false,
        }
    }

    /// Whether this holds a `patchesJson6902`, at any depth.
    pub(crate) fn has_json_patch(&self) -> bool {
        match self {
            Self::Json(_) => true,
            Self::ForEach(loops) => loops.iter().any(|entry| entry.mutation.has_json_patch()),
            Self::Merge(_) | Self::Cel(_) => false,
        }
    }
}

pub(crate) struct MutationLoop {
    pub(crate) each: ForEach,
    pub(crate) is_descending: bool,
    pub(crate) mutation: Mutation,
}

/// A patch whose structure is the policy's, with the places that variables fill.
pub(crate) enum PatchTemplate {
    Fixed(Value),
    Variable(Text, Fill),
    List(Vec<PatchTemplate>),
    Map(Vec<(PatchKey, PatchTemplate)>),
}

/// How the result of a variable becomes a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fill {
    /// It keeps its type.
    Typed,
    /// It stood in quotes in a JSON patch, so a scalar becomes text.
    DoubleQuoted,
    /// It stood in single quotes or a block scalar, where a map or list becomes text too.
    Text,
    /// It stood bare in a JSON patch, where the text `3` reads as a number.
    Bare,
}

pub(crate) enum PatchKey {
    Fixed(String),
    /// With its text as written.
    Variable(Text, String),
}

impl PatchTemplate {
    /// A list, folded into one value if it has no variables.
    pub(super) fn list(items: Vec<Self>) -> Self {
        let fixed = items.iter().map(|item| item.as_fixed().cloned());
        fixed
            .collect::<Option<Value>>()
            .map_or(Self::List(items), Self::Fixed)
    }

    /// A map, folded into one value if it has no variables.
    pub(super) fn map(fields: Vec<(PatchKey, Self)>) -> Self {
        let fixed = fields.iter().map(|(key, field)| match key {
            PatchKey::Fixed(key) => Some((key.clone(), field.as_fixed()?.clone())),
            PatchKey::Variable(..) => None,
        });
        fixed
            .collect::<Option<Value>>()
            .map_or(Self::Map(fields), Self::Fixed)
    }

    fn as_fixed(&self) -> Option<&Value> {
        match self {
            Self::Fixed(value) => Some(value),
            _ => None,
        }
    }
}

/// Turns a scalar of a patch into its text with variables, if it has any.
pub(super) type Unmask<'u> = &'u dyn Fn(&Value) -> Option<(String, Fill)>;

impl PolicyReader {
    pub(super) fn as_mutation(&mut self, node: &Node) -> Option<Mutation> {
        const FIELDS: [&str; 5] = [
            "patchStrategicMerge",
            "patchesJson6902",
            "foreach",
            "targets",
            "mutateExistingOnPolicyUpdate",
        ];
        self.fields(node, &FIELDS);
        if !self.rule.has_targets && self.mutates_on_policy_update(node) {
            let message = "mutateExistingOnPolicyUpdate needs `targets`; add them, or remove it";
            self.refuse_in_cluster(&node.path_to("targets"), message);
        }
        self.mutation(node)
    }

    fn mutation(&mut self, node: &Node) -> Option<Mutation> {
        let merge = node.get("patchStrategicMerge");
        let json = node.filled("patchesJson6902");
        if node.filled("foreach").is_some() {
            if merge.is_some() || json.is_some() {
                let message = "a patch cannot stand beside `foreach`; give it a rule of its own";
                self.broken(&node.path, message);
            }
            let loops = self.each(node, "foreach", Self::as_mutation_loop);
            return Some(Mutation::ForEach(loops));
        }
        if let (Some(_), Some(json)) = (&merge, &json) {
            let message =
                "this cannot stand beside `patchStrategicMerge`; give it a rule of its own";
            self.broken(&json.path, message);
        }
        match (merge, json) {
            (Some(merge), _) => Some(Mutation::Merge(self.as_merge(&merge))),
            (None, Some(json)) => self.as_json_patch(&json).map(Mutation::Json),
            (None, None) => self.missing(
                node,
                "nothing is changed; add patchStrategicMerge, patchesJson6902 or foreach",
            ),
        }
    }

    fn as_merge(&mut self, node: &Node) -> PatchTemplate {
        if !node.value.is_object() && !node.value.as_str().is_some_and(has_variable) {
            self.mistyped(node, "a map");
        }
        let resolved = self.resolve_references(node);
        let unmask = |value: &Value| {
            let text = value.as_str().filter(|text| text.contains("{{"))?;
            Some((text.to_owned(), Fill::Typed))
        };
        self.as_patch_template(&node.with(&resolved), &unmask)
    }

    pub(super) fn as_patch_template(&mut self, node: &Node, unmask: Unmask) -> PatchTemplate {
        match node.value {
            Value::Array(_) => {
                let items = self.as_list(node);
                PatchTemplate::list(
                    items
                        .iter()
                        .map(|it| self.as_patch_template(it, unmask))
                        .collect(),
                )
            }
            Value::Object(fields) => {
                let field = |(key, value): (&String, _)| {
                    let child = node.child(key, value);
                    let key = self.patch_key(&child, key, unmask);
                    (key, self.as_patch_template(&child, unmask))
                };
                PatchTemplate::map(fields.iter().map(field).collect())
            }
            scalar => {
                let parsed = unmask(scalar)
                    .and_then(|(source, fill)| Some((self.template(&node.path, &source)?, fill)));
                match parsed {
                    None => PatchTemplate::Fixed(scalar.clone()),
                    Some((text, fill)) => match text.template.as_literal() {
                        Some(literal) => PatchTemplate::Fixed(literal.into()),
                        None => PatchTemplate::Variable(text, fill),
                    },
                }
            }
        }
    }

    fn patch_key(&mut self, node: &Node, key: &str, unmask: Unmask) -> PatchKey {
        let parsed = unmask(&key.into()).and_then(|(source, _)| {
            let text = self.template(&node.path, &source)?;
            Some(PatchKey::Variable(text, source))
        });
        parsed.unwrap_or_else(|| PatchKey::Fixed(key.to_owned()))
    }

    fn as_mutation_loop(&mut self, node: &Node) -> Option<MutationLoop> {
        let own = ["order", "patchStrategicMerge", "patchesJson6902", "foreach"];
        let order = self.choice(node, "order", &[("Ascending", false), ("Descending", true)]);
        let (each, mutation) = self.as_loop(node, &own, |reader| reader.mutation(node))?;
        // A merge moves each patched element to the front, so going backwards keeps their order.
        let is_descending = order.unwrap_or(matches!(mutation, Mutation::Merge(_)));
        Some(MutationLoop {
            each,
            is_descending,
            mutation,
        })
    }
}
