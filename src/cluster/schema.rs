//! Fetches and remembers the schemas of kinds.
//!
//! The server publishes one OpenAPI document for a whole group, which for a cloud provider's hundreds
//! of definitions takes tens of megabytes. So a custom resource's schema comes from its definition.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;

use super::api::{Api, ApiError};
use super::discovery::{DEFINITIONS, Discovery, ResourceOrigin};
use crate::k8s::attributes::Gvk;
use crate::k8s::collection::{Collection, group_version_path};
use crate::k8s::openapi::{DefinedSchemas, GroupSchemas, OpenApiDocument, Schema};

/// The published document lags a changed definition, so no watch could keep it fresh.
const LIFETIME: Duration = Duration::from_secs(60);
const LIFETIME_BUILT_IN: Duration = Duration::from_secs(3600);
const LIFETIME_WITHOUT_KIND: Duration = Duration::from_secs(1);
/// Every server has it, in a small document.
const LEASE: [&str; 3] = ["coordination.k8s.io", "v1", "Lease"];

pub(crate) struct Schemas {
    api: Api,
    discovery: Arc<Discovery>,
    /// By the resource's path.
    defined: Cache<String, (Instant, Schema)>,
    documents: Cache<String, (Instant, Arc<GroupSchemas>)>,
}

impl Schemas {
    pub(super) fn new(api: Api, discovery: Arc<Discovery>) -> Self {
        Self {
            api,
            discovery,
            defined: Cache::new(256),
            documents: Cache::new(256),
        }
    }

    /// The schema of `kind`, as published for the API group and version that serve it.
    pub(crate) async fn of(&self, served: Collection<'_>, kind: &Gvk) -> Result<Schema, ApiError> {
        // Every custom group has a dot. Only its published document describes a Scale.
        if served.group.contains('.')
            && kind.group == served.group
            && let Ok(Some(resource)) = self.discovery.resource(served).await
            && matches!(resource.origin, ResourceOrigin::Custom { .. })
        {
            let key = served.within("").path();
            let known = self.defined.get(&key);
            if let Some((_, schema)) = known.filter(|(at, _)| at.elapsed() < LIFETIME) {
                return Ok(schema);
            }
            if let Some(schema) = Box::pin(self.read_definition(served)).await? {
                self.defined.insert(key, (Instant::now(), schema.clone()));
                return Ok(schema);
            }
        }
        self.published(served.group, served.version, kind).await
    }

    /// `None` where only the published document can tell.
    async fn read_definition(&self, served: Collection<'_>) -> Result<Option<Schema>, ApiError> {
        let [group, version, kind] = LEASE.map(str::to_owned);
        let lease = Gvk {
            group,
            version,
            kind,
        };
        let built_in = self.published(&lease.group, &lease.version, &lease).await?;
        let path = DEFINITIONS.item(&format!("{}.{}", served.resource, served.group));
        match self.api.find::<DefinedSchemas>(&path).await {
            Err(error) if error.code() == Some(403) => Ok(None),
            found => Ok(found?.and_then(|it| it.published(served.version, &built_in))),
        }
    }

    async fn published(&self, group: &str, version: &str, kind: &Gvk) -> Result<Schema, ApiError> {
        let path = format!("/openapi/v3{}", group_version_path(group, version));
        if let Some((fetched, published)) = self.documents.get(&path) {
            let schema = published.schema(kind);
            let lifetime = match (schema.is_known(), group.contains('.')) {
                (false, _) => LIFETIME_WITHOUT_KIND,
                (true, true) => LIFETIME,
                (true, false) => LIFETIME_BUILT_IN,
            };
            if fetched.elapsed() < lifetime {
                return Ok(schema);
            }
        }
        let document: Option<OpenApiDocument> = self.api.find(&path).await?;
        let published = Arc::new(GroupSchemas::new(document.unwrap_or_default()));
        self.documents
            .insert(path, (Instant::now(), Arc::clone(&published)));
        Ok(published.schema(kind))
    }
}
