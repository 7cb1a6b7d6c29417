//! Checks a policy before it is stored.

use serde_json::Value;

use super::{Policies, fingerprint};
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::cluster::lookups::wait;
use crate::engine::{LookupError, Lookups};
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
        if let (policy::Compiled::Exception(exception), Some(snapshot)) =
            (&compiled, self.current())
        {
            warnings.extend(exception.review(snapshot.set.policies(), &Default::default()));
        }
        if locked(&self.state).files.contains_key(key) {
            warnings.push(format!("{key} has no effect: {}", super::files::SHADOWED));
        }
        let mut problems = compiled.problems().to_vec();
        let was_broken = || !policy::compile(old, &self.options).problems().is_empty();
        if document.get("spec") != old.get("spec") {
            let [changes, stale] = policy::check_update(key, document, old);
            warnings.extend(stale.iter().map(ToString::to_string));
            // The field that cannot change may be the very one to repair.
            if !changes.is_empty() && !was_broken() {
                problems.extend(changes);
            }
            problems.extend(self.misplaced_kinds(key, document));
        }
        let problems = Vec::from_iter(problems.iter().map(ToString::to_string));
        if problems.is_empty() {
            if let Some(cluster) = &self.cluster {
                warnings.extend(wait(super::typos(cluster, document, &compiled)));
            }
            return Ok(warnings);
        }
        // A policy that is already broken must not hold up a label or a finalizer's removal. The
        // label that first makes it ours is another matter: it would start to deny.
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

    /// Discovery is read afresh, since a definition is often applied just before its policy. If
    /// it cannot be read, the check is left to run time.
    fn misplaced_kinds(&self, key: &policy::Key, document: &Value) -> Vec<policy::Diagnostic> {
        let Some(cluster) = &self.cluster else {
            return Vec::new();
        };
        let lookups = LookupScope::new(&cluster.lookups, Authorization::Confirmed);
        let scope_of = |api_version: &str, kind: &str| match lookups.served(api_version, kind) {
            Ok(served) if served.is_namespaced => Some(policy::KindScope::Namespaced),
            Ok(_) => Some(policy::KindScope::Cluster),
            Err(LookupError::NotFound(_)) => Some(policy::KindScope::Unknown),
            Err(_) => None,
        };
        policy::check_scopes(key, document, &scope_of)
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
