//! For rules that run with no cluster to ask.

use std::sync::Arc;

use serde_json::Value;

use super::{LookupError, Lookups, Roles, ServiceCall};
use crate::k8s::attributes::UserInfo;

pub(crate) struct NoLookups;

fn refused<T>() -> Result<T, LookupError> {
    Err(LookupError::Failed("nothing is looked up here".to_owned()))
}

impl Lookups for NoLookups {
    fn namespace(&self, _: &str) -> Result<Arc<Value>, LookupError> {
        refused()
    }

    fn config_map(&self, _: &str, _: &str) -> Result<Arc<Value>, LookupError> {
        refused()
    }

    fn api_call(&self, _: &str, _: Option<&Value>) -> Result<Value, LookupError> {
        refused()
    }

    fn service_call(&self, _: &ServiceCall) -> Result<Value, LookupError> {
        refused()
    }

    fn roles(&self, _: &UserInfo, _: &str) -> Result<Roles, LookupError> {
        refused()
    }
}
