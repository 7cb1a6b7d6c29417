//! Fetches and remembers the server's OpenAPI v3 documents.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;

use super::api::{Api, ApiError};
use crate::k8s::attributes::Gvk;
use crate::k8s::collection::{Collection, group_version_path};
use crate::k8s::openapi::{GroupSchemas, OpenApiDocument, Schema};

/// The published document lags a changed definition, so no watch could keep it fresh.
const LIFETIME: Duration = Duration::from_secs(60);
const LIFETIME_BUILT_IN: Duration = Duration::from_secs(3600);
const LIFETIME_WITHOUT_KIND: Duration = Duration::from_secs(1);

pub(crate) struct Schemas {
    api: Api,
    documents: Cache<String, (Instant, Arc<GroupSchemas>)>,
}

impl Schemas {
    pub(super) fn new(api: Api) -> Self {
        Self {
            api,
            documents: Cache::new(256),
        }
    }

    /// The schema of `kind`, as published for the API group and version that serve it.
    pub(crate) async fn of(&self, served: Collection<'_>, kind: &Gvk) -> Result<Schema, ApiError> {
        let path = format!(
            "/openapi/v3{}",
            group_version_path(served.group, served.version)
        );
        if let Some((fetched, published)) = self.documents.get(&path) {
            let schema = published.schema(kind);
            let lifetime = match (schema.is_known(), served.group.contains('.')) {
                (false, _) => LIFETIME_WITHOUT_KIND,
                (true, true) => LIFETIME,
                // Every custom group has a dot.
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
