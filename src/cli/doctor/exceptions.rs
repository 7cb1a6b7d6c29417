//! The exceptions that exempt less than they seem to.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::policies::StoredPolicies;
use super::{CheckResults, Health};
use crate::admission::policies::ExceptionScope;
use crate::cluster::heartbeat::Instance;
use crate::controllers::coverage::Coverage;
use crate::policy::Compiled;

pub(super) fn check(
    stored: &StoredPolicies,
    replicas: &[Instance],
    coverage: &Coverage,
    results: &mut CheckResults,
) {
    let scopes = Vec::from_iter(replicas.iter().filter_map(ExceptionScope::of));
    // Those in files are known only by name.
    let mut unseen = coverage.policies.clone();
    for policy in &stored.policies {
        unseen.remove(&policy.key().to_string());
    }
    let mut sound = 0;
    for exception in &stored.exceptions {
        let compiled = Compiled::Exception(Arc::clone(exception));
        let mut found = BTreeSet::from_iter(scopes.iter().filter_map(|it| it.ignores(&compiled)));
        found.extend(compiled.warnings().iter().map(ToString::to_string));
        if stored.is_whole {
            found.extend(exception.review(&stored.policies, &unseen));
        }
        sound += usize::from(found.is_empty() && exception.problems.is_empty());
        for message in found {
            results.add("exceptions", Health::Warning, message);
        }
    }
    if sound > 0 && stored.is_whole && !scopes.is_empty() {
        let message = format!("{sound} of {} in force as written", stored.exceptions.len());
        results.add("exceptions", Health::Ok, message);
    }
}
