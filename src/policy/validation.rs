//! The `validate` block of a rule.

use serde_json::{Value, json};

use super::assertion::AssertionTree;
use super::cel::CelCheck;
use super::condition::Conditions;
use super::foreach::ForEach;
use super::images::SignedManifest;
use super::pattern::Pattern;
use super::pod_security::PodSecurity;
use super::reader::{Node, PolicyReader};
use super::variables::RuleMessage;

const CHECKS: [&str; 8] = [
    "podSecurity",
    "cel",
    "deny",
    "pattern",
    "anyPattern",
    "foreach",
    "assert",
    "manifests",
];

pub(crate) struct Validation {
    pub(crate) message: Option<RuleMessage>,
    pub(crate) allows_existing_violations: bool,
    pub(crate) check: Check,
}

#[expect(clippy::large_enum_variant, reason = "one per rule, and never moved")]
pub(crate) enum Check {
    PodSecurity(PodSecurity),
    Cel(CelCheck),
    Deny(Conditions),
    Pattern(Pattern),
    AnyPattern(Vec<Pattern>),
    ForEach(Vec<CheckLoop>),
    Assert(AssertionTree),
    Manifests(SignedManifest),
}

pub(crate) struct CheckLoop {
    pub(crate) each: ForEach,
    /// Whether patterns apply to the element. By default they do if it is a map.
    pub(crate) element_scope: Option<bool>,
    pub(crate) check: Check,
}

impl Check {
    pub(super) fn loops(&self, depth: usize) -> Vec<(&ForEach, usize)> {
        let mut all = Vec::new();
        if let Self::ForEach(loops) = self {
            for entry in loops {
                all.push((&entry.each, depth));
                all.extend(entry.check.loops(depth + 1));
            }
        }
        all
    }

    /// Whether this looks at the new object only, and so has nothing to say about a deletion.
    pub(crate) fn ignores_deletion(&self) -> bool {
        match self {
            Self::PodSecurity(_) | Self::Pattern(_) | Self::AnyPattern(_) | Self::Manifests(_) => {
                true
            }
            Self::Cel(_) | Self::Deny(_) | Self::ForEach(_) => false,
            Self::Assert(assert) => assert.branches(true).next().is_none(),
        }
    }
}

impl PolicyReader {
    pub(super) fn as_validation(&mut self, rule: &Node, node: &Node) -> Option<Validation> {
        const SETTINGS: [&str; 4] = [
            "message",
            "failureAction",
            "failureActionOverrides",
            "allowExistingViolations",
        ];
        self.fields(node, &[SETTINGS.as_slice(), &CHECKS].concat());
        let check = self.check(rule, node);
        // A CEL rule's message is plain text, and it never excuses an existing violation.
        let is_cel = matches!(check, Some(Check::Cel(_)));
        let message = (!is_cel).then(|| self.message(node, "message")).flatten();
        let allows = self.flag(node, "allowExistingViolations");
        let is_signed = matches!(check, Some(Check::Manifests(_)));
        Some(Validation {
            message,
            allows_existing_violations: allows.unwrap_or(true) && !is_cel && !is_signed,
            check: check?,
        })
    }

    /// `parent` is the `validate` block of `owner`, or both are one `foreach` entry.
    fn check(&mut self, owner: &Node, parent: &Node) -> Option<Check> {
        let is_set = |key: &str, node: &Node| match key {
            "cel" | "manifests" => parent.filled(key).is_some(),
            "foreach" => parent.filled(key).is_some() || !node.value.is_array(),
            "assert" => node.value.as_object().is_none_or(|tree| !tree.is_empty()),
            _ => true,
        };
        let mut present = (CHECKS.into_iter())
            .filter_map(|key| Some((key, parent.get(key)?)))
            .filter(|(key, node)| is_set(key, node));
        let Some((key, node)) = present.next() else {
            let message = format!("nothing is checked; add one of {}", CHECKS.join(", "));
            return self.missing(parent, message);
        };
        // Some tools write an empty value for an unset one, but `deny: {}` always denies.
        let is_empty = |value: &Value| *value == json!({}) || *value == json!([]);
        for (_, second) in present.filter(|(key, it)| *key == "deny" || !is_empty(it.value)) {
            let message = format!(
                "only one check can be specified, and `{key}` is one; give this a rule of its own"
            );
            self.broken(&second.path, message);
        }
        Some(match key {
            "podSecurity" => Check::PodSecurity(self.as_pod_security(&node)?),
            "cel" => Check::Cel(self.cel_rule(owner, parent, &node)),
            "deny" => {
                self.fields(&node, &["conditions"]);
                Check::Deny(self.conditions(&node, "conditions"))
            }
            "assert" => Check::Assert(self.as_assertion_tree(&node)?),
            "manifests" => Check::Manifests(self.as_signed_manifest(&node)?),
            "pattern" => Check::Pattern(self.as_pattern(&node)),
            "anyPattern" => {
                Check::AnyPattern(self.each(parent, key, |r, item| Some(r.as_pattern(item))))
            }
            _ => Check::ForEach(self.each(parent, key, Self::as_check_loop)),
        })
    }

    fn as_check_loop(&mut self, node: &Node) -> Option<CheckLoop> {
        let own = ["elementScope", "deny", "pattern", "anyPattern", "foreach"];
        let (each, check) = self.as_loop(node, &own, |reader| reader.check(node, node))?;
        let element_scope = self.flag(node, "elementScope");
        Some(CheckLoop {
            each,
            element_scope,
            check,
        })
    }
}
