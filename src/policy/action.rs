//! Whether a failing rule blocks, and what an error does.

use super::reader::{Node, PolicyReader};
use super::selector::Selector;
use crate::expr::glob::Glob;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Audit,
    Enforce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailurePolicy {
    Fail,
    Ignore,
}

/// The action set at one level: the rule's or the policy's.
#[derive(Default)]
pub(crate) struct Actions {
    pub(crate) action: Option<Action>,
    pub(crate) overrides: Vec<Override>,
}

impl Actions {
    pub(super) fn can_enforce(&self) -> bool {
        self.overrides
            .iter()
            .any(|entry| entry.action == Action::Enforce)
    }
}

/// An action for some namespaces; with neither field, for all.
pub(crate) struct Override {
    pub(crate) action: Action,
    pub(crate) namespaces: Vec<Glob>,
    pub(crate) selector: Option<Selector>,
}

impl PolicyReader {
    /// Reads the field `key` and the field `<key>Overrides`.
    pub(super) fn actions(&mut self, node: &Node, key: &str) -> Actions {
        let overrides = self.each(node, &format!("{key}Overrides"), |reader, item| {
            reader.fields(item, &["action", "namespaces", "namespaceSelector"]);
            Some(Override {
                namespaces: reader.globs(item, "namespaces"),
                selector: reader.selector(item, "namespaceSelector"),
                action: reader.action(item, "action")?,
            })
        });
        let action = self.action(node, key);
        Actions { action, overrides }
    }

    /// An action that cannot be read enforces, so that a typo admits nothing.
    pub(super) fn action(&mut self, node: &Node, key: &str) -> Option<Action> {
        let found = node.filled(key)?;
        Some(match found.value.as_str() {
            Some("audit") => Action::Audit,
            Some("enforce") => Action::Enforce,
            _ => {
                let choices = [("Audit", Action::Audit), ("Enforce", Action::Enforce)];
                self.as_choice(&found, &choices).unwrap_or(Action::Enforce)
            }
        })
    }

    pub(super) fn failure_policy(&mut self, node: &Node) -> Option<FailurePolicy> {
        let choices = [
            ("Fail", FailurePolicy::Fail),
            ("Ignore", FailurePolicy::Ignore),
        ];
        self.choice(node, "failurePolicy", &choices)
    }
}
