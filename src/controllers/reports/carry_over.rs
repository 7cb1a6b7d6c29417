//! Moves a report from the API that is no longer in use, so that no reader sees a result twice.

use serde_json::{Value, json};

use super::Reports;
use super::entry::{self, Process};
use super::rules::settle;
use crate::cluster::api::ApiError;
use crate::k8s::reference::ObjectReference;

impl Reports {
    /// `old` goes last: no scan can work out its results of admission and of background rules again.
    pub(super) async fn carry_over(
        &self,
        object: &ObjectReference,
        old: &Value,
    ) -> Result<(), ApiError> {
        let (api, stored) = (self.api(), self.find(object).await?);
        if super::ReportApi::of(old) == api {
            return Ok(());
        }
        if stored.is_null() {
            let kept = ["name", "labels", "annotations", "ownerReferences"]
                .map(|field| (field, old.pointer(&format!("/metadata/{field}")).cloned()));
            let mut report = old.clone();
            json_patch::merge(&mut report, &json!({"metadata": null}));
            let names = json!({
                "apiVersion": api.api_version(),
                "kind": api.kind(&object.namespace),
                "metadata": Value::from_iter(kept),
            });
            json_patch::merge(&mut report, &names);
            let path = api.collection(&object.namespace).path();
            match self.cluster.api.post(&path, &report).await {
                Err(error) if !error.is_namespace_gone() => return Err(error),
                _ => {}
            }
        } else if entry::is_ours(&stored) {
            let (mut entries, mut older) = (entry::entries(&stored), entry::entries(old));
            older.retain(|old| {
                !old.is_from(Process::Scan) && !entries.iter().any(|new| new.has_rule_of(old))
            });
            entries.append(&mut older);
            settle(&mut entries);
            self.save(object, &stored, &entries).await?;
        } else {
            let (kind, object) = (&object.kind, object.path());
            tracing::warn!(%kind, %object, "a report is not moved, since another engine's has its name");
            return Ok(());
        }
        self.delete(old).await
    }
}
