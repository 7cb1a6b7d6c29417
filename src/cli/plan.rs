//! What background work would write, for `apply --cluster` and `background plan`. It names objects
//! and never shows their content.

use std::sync::Arc;

use serde::Serialize;

use super::judging::JudgingArgs;
use super::text::{printable, table};
use crate::cluster::api::Api;
use crate::controllers::background::hold::upgrade::{TTL, full_name};
use crate::controllers::background::writer::{Verb, Writer};
use crate::controllers::{background, cleanup};
use crate::k8s::documents::InputError;
use crate::k8s::reference::ObjectReference;
use crate::policy::PolicySet;

#[derive(Serialize)]
pub(super) struct Plan {
    writes: Vec<Write>,
    /// With any of these, writes may be missing.
    pub(super) errors: Vec<String>,
}

#[derive(Serialize)]
struct Write {
    action: &'static str,
    object: ObjectReference,
    policy: String,
    rule: String,
}

/// Whose work a plan covers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    /// Only that of the policies in the set.
    Policies,
    /// Also the TTL label's, and the clearing up after policies that are not in the set.
    Installation,
}

impl Plan {
    /// One pass over the cluster, as the installation in `namespace` would make it.
    pub(super) async fn of(
        api: &Api,
        judging: &JudgingArgs,
        namespace: &str,
        set: &PolicySet,
        extent: Extent,
    ) -> Result<Self, InputError> {
        let cluster = Arc::new(judging.cluster(api.clone(), None)?.for_a_person(None));
        let (exclusions, writer) = (judging.exclusions(namespace), Writer::dry_run());
        let mut errors = background::plan(&cluster, set, &exclusions, namespace, &writer).await;
        errors.extend(cleanup::plan(&cluster, set, &exclusions, &writer).await);
        if extent == Extent::Installation {
            errors.extend(cleanup::plan_ttl(&cluster, namespace, &writer).await);
        }
        let mut planned = writer.take_planned();
        planned.retain(|write| {
            let mut keys = set.policies().iter().map(|it| it.key());
            extent == Extent::Installation || keys.any(|key| Some(key) == write.policy.as_ref())
        });
        planned.sort_by_cached_key(|it| (it.policy.clone(), it.rule.clone(), it.object.path()));
        let writes = planned.into_iter().map(|write| Write {
            action: match write.verb {
                Verb::Create => "create",
                Verb::Update => "change",
                Verb::Delete => "delete",
            },
            object: write.object,
            policy: write.policy.as_ref().map_or(TTL.to_owned(), full_name),
            rule: write.rule,
        });
        Ok(Self {
            writes: writes.collect(),
            errors,
        })
    }

    pub(super) fn text(&self) -> String {
        let rows = self.writes.iter().map(|it| {
            [
                it.action,
                &it.object.kind,
                &it.object.path(),
                &it.policy,
                &it.rule,
            ]
            .map(printable)
        });
        let mut out = match self.writes.is_empty() {
            true if self.errors.is_empty() => {
                "Nothing would be created, changed or deleted now.\n".to_owned()
            }
            true => String::new(),
            false => table(["WOULD", "KIND", "OBJECT", "POLICY", "RULE"], rows),
        };
        out.extend((self.errors.iter()).map(|error| format!("error: {}\n", printable(error))));
        out
    }
}
