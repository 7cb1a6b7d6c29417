//! Deletes what cleanup and deleting policies select, and what the TTL label says has expired.

mod reads;
mod run;
mod scheduler;
mod timetable;
mod ttl;

use std::sync::Arc;

use serde_json::{Value, json};

use self::run::{CleanupRun, Unobserved};
pub(crate) use self::ttl::plan_ttl;
use super::background::hold::Holds;
use super::background::writer::Writer;
use super::runtime::{Runtime, When};
use crate::admission::metrics::Metrics;
use crate::admission::policies::Policies;
use crate::admission::report::events::Topic;
use crate::cluster::Cluster;
use crate::cluster::api::{Api, ApiError};
use crate::engine::Exclusions;
use crate::k8s::collection::{Collection, api_version, escape};
use crate::k8s::pointer::text;
use crate::policy::PolicySet;

/// What the controllers that delete have in common.
pub(crate) struct Cleaner {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) namespace: String,
    pub(crate) policies: Arc<Policies>,
    pub(crate) exclusions: Arc<Exclusions>,
    pub(crate) writer: Arc<Writer>,
    pub(crate) holds: Arc<Holds>,
    pub(crate) topics: Vec<Topic>,
    pub(crate) metrics: Arc<Metrics>,
}

impl Cleaner {
    pub(crate) fn start(self, runtime: &mut Runtime) {
        let cleaner = Arc::new(self);
        runtime.spawn_while(When::Enforcing, scheduler::Scheduler::new(&cleaner));
        ttl::start(&cleaner, runtime);
    }
}

/// Runs each cleanup and deleting policy once, due or not, with a dry-run `writer`. Returns the errors.
pub(crate) async fn plan(
    cluster: &Arc<Cluster>,
    set: &PolicySet,
    exclusions: &Exclusions,
    writer: &Writer,
) -> Vec<String> {
    let mut errors = Vec::new();
    for policy in set.policies().iter().filter(|it| it.key().kind.deletes()) {
        let run = CleanupRun {
            cluster,
            set,
            policy,
            exclusions,
            writer,
            observer: &Unobserved,
        };
        let (key, found) = (policy.key(), run.run().await.errors);
        errors.extend((found.iter()).map(|error| format!("{} {key}: {error}", key.kind.kind())));
    }
    errors
}

/// The items of a built-in list do not say what they are.
fn identify(object: &mut Value, collection: Collection<'_>, kind: &str) {
    let api_version = api_version(collection.group, collection.version);
    json_patch::merge(object, &json!({"apiVersion": api_version, "kind": kind}));
}

/// The object as it is now. It is listed, since a role for cleanup need not grant `get`.
async fn read(
    api: &Api,
    collection: Collection<'_>,
    kind: &str,
    name: &str,
) -> Result<Option<Value>, ApiError> {
    let quoted = (name.replace('\\', r"\\").replace(',', r"\,")).replace('=', r"\=");
    let selector = format!("metadata.name={quoted}");
    let path = format!("{}?fieldSelector={}", collection.path(), escape(&selector));
    let mut pages = api.pages(path);
    while let Some(page) = pages.next().await? {
        let mut objects = page.into_iter();
        if let Some(mut object) = objects.find(|it| text(it, "/metadata/name") == name) {
            identify(&mut object, collection, kind);
            return Ok(Some(object));
        }
    }
    Ok(None)
}
