//! Checks a policy before it is stored.

use serde_json::Value;

use super::{Policies, fingerprint};
use crate::k8s::pointer::text;
use crate::k8s::support::locked;
use crate::policy::{self, GlobalEntry};

impl Policies {
    /// Warnings for an acceptable document, or the message that refuses it.
    pub(crate) fn review(&self, document: &Value, old: &Value) -> Result<Vec<String>, String> {
        if GlobalEntry::is_kind_of(document) {
            return self.review_entry(document, old);
        }
        if !self.selector.takes(document) {
            return Ok(Vec::new());
        }
        let compiled = policy::compile(document, &self.options);
        let key = compiled.key();
        let mut warnings = self.cautions(&compiled);
        if locked(&self.state).files.contains_key(key) {
            warnings.push(format!("{key} has no effect: {}", super::files::SHADOWED));
        }
        let problems: Vec<String> = compiled
            .problems()
            .iter()
            .map(ToString::to_string)
            .collect();
        if problems.is_empty() {
            return Ok(warnings);
        }
        // A policy that is already broken must not hold up a label or a finalizer's removal. The
        // label that first makes it ours is another matter: it would start to deny.
        let was_broken = || !policy::compile(old, &self.options).problems().is_empty();
        let was_ours = !old.is_null() && self.selector.takes(old);
        let same_spec = was_ours && document.get("spec") == old.get("spec");
        if same_spec && (fingerprint(document) == fingerprint(old) || was_broken()) {
            warnings.extend(problems);
            return Ok(warnings);
        }
        Err(format!(
            "{} {key} is invalid:\n- {}",
            key.kind.kind(),
            problems.join("\n- ")
        ))
    }

    fn review_entry(&self, document: &Value, old: &Value) -> Result<Vec<String>, String> {
        match GlobalEntry::compile(document, &self.options) {
            Ok(entry) => Ok(entry.warnings),
            Err(problems) if document.get("spec") == old.get("spec") => Ok(problems),
            Err(problems) => {
                let (kind, name) = (GlobalEntry::KIND, text(document, "/metadata/name"));
                Err(format!(
                    "{kind} {name} is invalid:\n- {}",
                    problems.join("\n- ")
                ))
            }
        }
    }
}
