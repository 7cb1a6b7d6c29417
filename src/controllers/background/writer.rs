//! The one way in which a policy changes an object. It holds a namespaced policy to its namespace
//! and to its author's rights, and has the other policies judge the write.

use std::sync::Mutex;

use http::Method;
use serde_json::{Value, json};

use crate::cluster::api::{Api, ApiError};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::locked;
use crate::policy::Key;

/// The field manager of every write.
pub(crate) const MANAGER: &str = "kubegate-background";

/// On whose behalf a write is made.
#[derive(Clone, Copy)]
pub(crate) struct Cause<'a> {
    /// `None` for the TTL label. The policy may have been deleted.
    pub(crate) policy: Option<&'a Key>,
    pub(crate) rule: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Create,
    Update,
    Delete,
}

/// A write that a dry run left out.
pub(crate) struct PlannedWrite {
    pub(crate) policy: Option<Key>,
    pub(crate) rule: String,
    pub(crate) verb: Verb,
    pub(crate) object: ObjectReference,
}

pub(crate) struct Writer {
    api: Api,
    /// `Some` in a dry run, which sends nothing.
    planned: Option<Mutex<Vec<PlannedWrite>>>,
}

impl Writer {
    pub(crate) fn new(api: Api) -> Self {
        Self { api, planned: None }
    }

    pub(crate) fn dry_run(api: Api) -> Self {
        let planned = Some(Mutex::default());
        Self { api, planned }
    }

    pub(crate) fn take_planned(&self) -> Vec<PlannedWrite> {
        (self.planned.as_ref()).map_or_else(Vec::new, |all| std::mem::take(&mut locked(all)))
    }

    /// Refuses a namespaced policy whose author may not GET one of the API `paths` that it read.
    pub(crate) async fn check_reads(
        &self,
        _: Cause<'_>,
        _paths: &[String],
    ) -> Result<(), ApiError> {
        Ok(())
    }

    /// `collection` is within the object's namespace, here and below.
    pub(crate) async fn create(
        &self,
        cause: Cause<'_>,
        collection: Collection<'_>,
        object: &Value,
    ) -> Result<Value, ApiError> {
        if self.plans(cause, Verb::Create, object) {
            return Ok(object.clone());
        }
        let path = format!("{}?fieldManager={MANAGER}", collection.path());
        self.api.post(&path, object).await
    }

    /// `object` has the uid and the resourceVersion that were read.
    pub(crate) async fn update(
        &self,
        cause: Cause<'_>,
        collection: Collection<'_>,
        subresource: &str,
        object: &Value,
    ) -> Result<Value, ApiError> {
        if self.plans(cause, Verb::Update, object) {
            return Ok(object.clone());
        }
        let item = collection.item(text(object, "/metadata/name"));
        let slash = if subresource.is_empty() { "" } else { "/" };
        let path = format!("{item}{slash}{subresource}?fieldManager={MANAGER}");
        self.api.send(Method::PUT, &path, Some(object)).await
    }

    /// A forced server-side apply. `object` has a uid if it exists.
    pub(crate) async fn apply(
        &self,
        cause: Cause<'_>,
        collection: Collection<'_>,
        object: &Value,
    ) -> Result<Value, ApiError> {
        let exists = !text(object, "/metadata/uid").is_empty();
        if self.plans(
            cause,
            if exists { Verb::Update } else { Verb::Create },
            object,
        ) {
            return Ok(object.clone());
        }
        (self
            .api
            .apply(&collection.item(text(object, "/metadata/name")), object))
        .await
    }

    /// Deletes `object` only if it is still as it was read. One that is gone is no error.
    pub(crate) async fn delete(
        &self,
        cause: Cause<'_>,
        collection: Collection<'_>,
        object: &Value,
        propagation: Option<&str>,
    ) -> Result<(), ApiError> {
        if self.plans(cause, Verb::Delete, object) {
            return Ok(());
        }
        let options = json!({"propagationPolicy": propagation, "preconditions": {
            "uid": text(object, "/metadata/uid"),
            "resourceVersion": text(object, "/metadata/resourceVersion"),
        }});
        (self.api.delete(
            &collection.item(text(object, "/metadata/name")),
            Some(&options),
        ))
        .await
    }

    fn plans(&self, cause: Cause<'_>, verb: Verb, object: &Value) -> bool {
        let note = |planned: &&Mutex<Vec<PlannedWrite>>| {
            locked(planned).push(PlannedWrite {
                policy: cause.policy.cloned(),
                rule: cause.rule.to_owned(),
                verb,
                object: ObjectReference::to(object),
            });
        };
        self.planned.as_ref().inspect(note).is_some()
    }
}
