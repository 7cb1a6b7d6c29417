//! Fetches what rules look up, and caches what can be watched. Rules ask through a `LookupScope`.

use std::sync::Arc;

use futures::TryFutureExt;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use serde_json::Value;
use tokio::runtime::Handle;

use super::api::{Api, ApiError};
use super::bindings::{BindingCache, Bindings};
use super::cache::{Stale, WatchedCache, object_key};
use super::config_maps::{CONFIG_MAPS, PAUSE};
use super::global_context::GlobalContext;
use super::image_scope::ImageSource;
use super::overrides::Overrides;
use super::roles::RoleRules;
use super::service_calls::{AllowedUrl, Services};
use crate::engine::{LookupError, ServiceCall};
use crate::k8s::allowed_calls::{CalledResource, check_call};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::k8s::rbac::Permission;

pub(crate) const NAMESPACES: Collection<'static> = Collection::new("", "v1", "namespaces");
/// Room for over 10,000 that have a few labels.
const NAMESPACE_BYTES: usize = 8 << 20;
/// What a policy may write in a path, as in a label selector, but a URL may not hold.
const NOT_IN_URL: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'<')
    .add(b'>')
    .add(b'`');

pub(crate) struct ClusterLookups {
    pub(super) api: Api,
    /// As JSON text, which takes a tenth of the room.
    namespaces: WatchedCache<Arc<str>>,
    config_maps: WatchedCache<Arc<Value>>,
    pub(crate) bindings: BindingCache,
    pub(super) services: Arc<Services>,
    pub(crate) images: Arc<ImageSource>,
    pub(crate) global: GlobalContext,
    pub(crate) roles: RoleRules,
    /// Our own namespace, where we serve.
    pub(crate) home: Option<String>,
    /// From `--allow-api-call`.
    pub(crate) allowed_calls: Vec<CalledResource>,
    /// Outranks `allowed_calls`.
    pub(super) only_reads: bool,
    pub(crate) overrides: Option<Arc<Overrides>>,
}

impl ClusterLookups {
    pub(super) fn new(api: Api, allowed_services: Vec<AllowedUrl>, images: ImageSource) -> Self {
        Self {
            namespaces: WatchedCache::weighted(
                api.clone(),
                &[NAMESPACES],
                Stale::ItsEntry,
                NAMESPACE_BYTES,
                |it: &Arc<str>| it.len(),
            ),
            config_maps: WatchedCache::new(api.clone(), &[CONFIG_MAPS], Stale::ItsEntry, 128),
            bindings: BindingCache::new(api.clone()),
            services: Arc::new(Services::new(allowed_services)),
            images: Arc::new(images),
            global: GlobalContext::default(),
            roles: RoleRules::new(api.clone()),
            home: None,
            allowed_calls: Vec::new(),
            only_reads: false,
            overrides: None,
            api,
        }
    }

    pub(super) fn forget(&self, written: Collection<'_>, name: Option<&str>) {
        self.namespaces.forget(written, name);
        self.config_maps.forget(written, name);
        self.bindings.forget(written);
        self.global.forget(written);
    }

    async fn object<V: Clone + Send + 'static>(
        &self,
        cache: &WatchedCache<V>,
        collection: Collection<'_>,
        name: &str,
        keep: fn(Value) -> V,
    ) -> Result<V, LookupError> {
        let key = object_key(collection.namespace, name);
        if let Some(object) = cache.cached(&key) {
            return Ok(object);
        }
        // Such a name would address a list or another object.
        if name.is_empty() || name.contains('/') || collection.namespace.contains('/') {
            return Err(LookupError::NotFound(format!(
                "{} {key:?} not found",
                collection.resource
            )));
        }
        let path = collection.item(name);
        // Boxed, so that a cache hit does not pay for the size of a request's future.
        Ok(Box::pin(cache.get(&key, self.api.get(&path).map_ok(keep))).await?)
    }

    pub(super) async fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError> {
        let as_text = |object: Value| Arc::from(object.to_string());
        let found = self
            .object(&self.namespaces, NAMESPACES, name, as_text)
            .await;
        let live = found.and_then(|text| {
            serde_json::from_str(&text).map_err(|error| LookupError::Failed(error.to_string()))
        });
        match &self.overrides {
            Some(overrides) => overrides.namespace(name, live),
            None => live,
        }
    }

    pub(super) async fn config_map(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Arc<Value>, LookupError> {
        self.object(
            &self.config_maps,
            CONFIG_MAPS.within(namespace),
            name,
            Arc::new,
        )
        .await
    }

    pub(super) async fn api_call(
        &self,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Arc<Value>, LookupError> {
        let path = self.allowed_path(path, body)?;
        Ok(Arc::new(match body {
            Some(body) => self.api.post(&path, body).await?,
            None => self.api.get(&path).await?,
        }))
    }

    /// The path to send, if a policy may make this call.
    pub(super) fn allowed_path(
        &self,
        path: &str,
        body: Option<&Value>,
    ) -> Result<String, LookupError> {
        let path = api_path(path)?;
        check_call(&path, body.is_some(), &self.allowed_calls)
            .map_err(|barred| LookupError::Failed(barred.to_string()))?;
        if self.only_reads && check_call(&path, body.is_some(), &[]).is_err() {
            return Err(LookupError::Failed(format!(
                "with your own credentials or --observe, a policy may POST only a review and \
                 connect to nothing, whatever --allow-api-call says; it called {path}"
            )));
        }
        // Even where ConfigMaps are allowed. A path has many spellings, and the name has one.
        if body.is_some_and(|body| text(body, "/metadata/name") == PAUSE) {
            return Err(LookupError::Failed(format!(
                "a policy may not create {PAUSE}, which pauses enforcement"
            )));
        }
        Ok(path)
    }

    pub(super) async fn service_call(&self, call: &ServiceCall) -> Result<Arc<Value>, LookupError> {
        let answer = self.services.call(call).await;
        answer.map(Arc::new).map_err(LookupError::Failed)
    }

    pub(super) async fn bindings(&self) -> Result<Arc<Bindings>, ApiError> {
        self.bindings.get().await
    }

    pub(super) async fn check_tenant_read(&self, path: &str) -> Result<(), LookupError> {
        let (Some(home), Some(read)) = (&self.home, Permission::to_read(path)) else {
            return Ok(());
        };
        match self.is_only_reserved(home, &read).await {
            Ok(true) => Err(LookupError::Failed(format!(
                "kubegate may {read} only by a role with Kyverno's aggregation label or its role for pull \
                 Secrets, which a namespaced policy may not use in admission or a scan; bind a role to kubegate instead"
            ))),
            // Only an identity other than the chart's may not read roles.
            Err(error) if error.code() != Some(403) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

impl From<ApiError> for LookupError {
    fn from(error: ApiError) -> Self {
        match error.code() {
            Some(404) => Self::NotFound(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

/// The engine is synchronous, so the rare lookup that leaves the process parks its thread.
pub(crate) fn wait<T>(future: impl Future<Output = T>) -> T {
    tokio::task::block_in_place(|| Handle::current().block_on(future))
}

/// Request text lands in these paths, and must not climb out of the one that the policy wrote.
fn api_path(written: &str) -> Result<String, LookupError> {
    let path = written.split('?').next().unwrap_or_default();
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    if decoded
        .split('/')
        .any(|segment| matches!(segment, "." | ".."))
    {
        return Err(LookupError::Failed(format!(
            "the API path {path:?} has a dot segment"
        )));
    }
    let escaped = utf8_percent_encode(written.trim_start_matches('/'), NOT_IN_URL);
    Ok(format!("/{escaped}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn api_paths_are_escaped_and_cannot_climb() {
        assert_eq!(
            api_path("api/v1/pods?labelSelector=app in (a,b)")
                .ok()
                .as_deref(),
            Some("/api/v1/pods?labelSelector=app%20in%20(a,b)")
        );
        assert_eq!(api_path("//host/x#y").ok().as_deref(), Some("/host/x%23y"));
        for path in [
            "/api/v1/namespaces/a/../b",
            "/api/v1/namespaces/a%2F%2e%2e/b",
        ] {
            assert!(api_path(path).is_err(), "{path}");
        }
    }
}
