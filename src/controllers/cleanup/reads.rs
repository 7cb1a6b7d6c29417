//! Notes the API paths that a policy reads, and holds each call to its author's rights.

use std::cell::RefCell;
use std::sync::Arc;

use serde_json::Value;

use crate::admission::rights::reads::AuthorCheck;
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::engine::{GlobalValue, ImageLookups, LookupError, Lookups, Roles, ServiceCall};
use crate::k8s::attributes::UserInfo;

pub(super) struct NotedLookups<'a> {
    pub(super) source: &'a dyn Lookups,
    pub(super) author: AuthorCheck<'a>,
    pub(super) paths: RefCell<Vec<String>>,
}

impl Lookups for NotedLookups<'_> {
    fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError> {
        self.source.namespace(name)
    }

    fn config_map(&self, namespace: &str, name: &str) -> Result<Arc<Value>, LookupError> {
        let path = CONFIG_MAPS.within(namespace).item(name);
        self.paths.borrow_mut().push(path.clone());
        self.author.api_call(&path, None)?;
        self.source.config_map(namespace, name)
    }

    fn api_call(&self, path: &str, body: Option<&Value>) -> Result<Value, LookupError> {
        (self.paths.borrow_mut()).extend(body.is_none().then(|| path.to_owned()));
        self.author.api_call(path, body)?;
        self.source.api_call(path, body)
    }

    fn service_call(&self, call: &ServiceCall) -> Result<Value, LookupError> {
        self.author.service_call()?;
        self.source.service_call(call)
    }

    fn images(&self) -> Result<&dyn ImageLookups, LookupError> {
        self.source.images()
    }

    fn roles(&self, user: &UserInfo, namespace: &str) -> Result<Roles, LookupError> {
        self.source.roles(user, namespace)
    }

    fn global_context(
        &self,
        name: &str,
        projection: &str,
    ) -> Result<Option<GlobalValue>, LookupError> {
        self.source.global_context(name, projection)
    }
}
