//! Finds the workload behind a reported object, so that its Pods count once between them.

use std::collections::HashMap;

use serde_json::Value;

use crate::admission::report::events::claimed_owner;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::shared_watches::METADATA_LIST;
use crate::cluster::watch::METADATA_ONLY;
use crate::k8s::collection::Collection;
use crate::k8s::kinds::group_version;
use crate::k8s::pod_controllers::PodController;
use crate::k8s::pointer::text;
use crate::k8s::reference::{ObjectReference, is_one_segment};
use crate::k8s::support::digest;

/// A Pod, its ReplicaSet or Job, and one to spare. Also ends a cycle.
const MAX_OWNERS: usize = 3;
/// After this many reads of one kind, a list is cheaper.
const READS_BEFORE_LIST: usize = 50;
const MAX_REMEMBERED: usize = 10_000;

pub(crate) struct Workloads<'a> {
    api: &'a Api,
    /// The namespace in which whole kinds may be listed and kept in memory; empty for all.
    lists: Option<&'a str>,
    reads: HashMap<&'static str, usize>,
    /// By a digest of the resource, namespace and name.
    owners: HashMap<u64, Option<Box<ObjectReference>>>,
    /// Why some object counts on its own.
    pub(crate) forbidden: Option<ApiError>,
}

impl<'a> Workloads<'a> {
    pub(crate) fn new(api: &'a Api, lists: Option<&'a str>) -> Self {
        Self {
            api,
            lists,
            reads: HashMap::new(),
            owners: HashMap::new(),
            forbidden: None,
        }
    }

    /// Gives its `identity`. Only what a template stamps out is folded into its owner: two
    /// Deployments of one operator are two workloads.
    pub(crate) async fn of(&mut self, mut object: ObjectReference) -> Result<u64, ApiError> {
        for _ in 0..MAX_OWNERS {
            match self.owner(&object).await? {
                // A Node owns its static Pods, which have nothing else in common.
                Some(owner) if owner.kind != "Node" => object = *owner,
                _ => break,
            }
        }
        Ok(identity(&object))
    }

    async fn owner(
        &mut self,
        object: &ObjectReference,
    ) -> Result<Option<Box<ObjectReference>>, ApiError> {
        let is_named = is_one_segment(&object.namespace) && is_one_segment(&object.name);
        let Some(collection) = stamped(object).filter(|_| is_named) else {
            return Ok(None);
        };
        let key = digest((collection.resource, &*object.namespace, &*object.name));
        if let Some(known) = self.owners.get(&key) {
            return Ok(known.clone());
        }
        let reads = self.reads.entry(collection.resource).or_default();
        *reads += 1;
        match self.lists {
            // If this fails, the reads that follow say why.
            Some(namespace) if *reads == READS_BEFORE_LIST => {
                drop(self.list(collection, namespace).await);
            }
            None if self.owners.len() >= MAX_REMEMBERED => self.owners.clear(),
            _ => {}
        }
        let address = collection.within(&object.namespace).item(&object.name);
        let live = match self.api.get_as(&address, METADATA_ONLY).await {
            Err(error) if error.code() == Some(404) => Value::Null,
            Err(error) if error.code() == Some(403) => {
                self.forbidden.get_or_insert(error);
                Value::Null
            }
            outcome => outcome?,
        };
        let owner = claimed_owner(&live, &object.namespace).map(Box::new);
        self.owners.insert(key, owner.clone());
        Ok(owner)
    }

    async fn list(&mut self, kind: Collection<'_>, namespace: &str) -> Result<(), ApiError> {
        let mut pages = self.api.pages(kind.within(namespace).path());
        (pages.accept, pages.limit) = (METADATA_LIST, 500);
        while let Some(page) = pages.next().await? {
            for live in &page {
                let namespace = text(live, "/metadata/namespace");
                let key = digest((kind.resource, namespace, text(live, "/metadata/name")));
                (self.owners).insert(key, claimed_owner(live, namespace).map(Box::new));
            }
        }
        Ok(())
    }
}

/// The same for every reference to an object of that name.
pub(crate) fn identity(object: &ObjectReference) -> u64 {
    let (group, _) = group_version(&object.api_version);
    digest((group, &object.kind, &object.namespace, &object.name))
}

/// The collection of `object`, if controllers make its kind from a template.
fn stamped(object: &ObjectReference) -> Option<Collection<'static>> {
    let (group, resource) = match object.kind.as_str() {
        "Pod" => ("", "pods"),
        kind @ ("ReplicaSet" | "ReplicationController" | "Job") => {
            PodController::of(kind).map(|it| (it.group, it.resource))?
        }
        _ => return None,
    };
    (group_version(&object.api_version).0 == group).then(|| Collection::new(group, "v1", resource))
}
