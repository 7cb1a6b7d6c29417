//! The entry point for `benches/engine`. It is not part of the library's interface.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;

use crate::engine::{
    self, LookupError, Lookups, Request, RequestParts, Roles, ServiceCall, Status,
};
use crate::k8s::attributes::{Gvk, Operation, Target, UserInfo};
use crate::k8s::documents;
use crate::policy::{self, Options, PolicyKind, PolicySet};

/// The policy documents in these files and folders.
pub fn read_policies(paths: &[PathBuf]) -> Result<Vec<Value>, Box<dyn Error>> {
    let documents = documents::read(paths)?;
    policy::compile_documents(&documents, &Options::default())?;
    let values = documents.into_iter().map(|document| document.value);
    Ok(values
        .filter(|value| PolicyKind::of(value).is_some())
        .collect())
}

pub struct Engine(PolicySet);

/// The results of one request.
#[derive(Debug, PartialEq, Eq)]
pub struct Totals {
    pub passed: usize,
    pub failed: usize,
    pub errors: usize,
    pub denial: Option<String>,
    pub warnings: Vec<String>,
}

impl Engine {
    pub fn new(policies: &[Value]) -> Self {
        let compile = |document| policy::compile(document, &Options::default());
        Self(PolicySet::new(policies.iter().map(compile)))
    }

    /// Judges the creation of `pod` as the proxy does, and leaves the mutated Pod in its place.
    pub fn create(&self, pod: &mut Value) -> Totals {
        let target = Target {
            group: String::new(),
            version: "v1".to_owned(),
            kind: "Pod".to_owned(),
            resource: "pods".to_owned(),
            subresource: String::new(),
            namespace: "shop".to_owned(),
            operation: Operation::Create,
        };
        let selection = self.0.select(&target);
        let mut request = Request::new(RequestParts {
            uid: "5d1c9a52-7b0e-4c1f-8a36-0f2e6b7d9c41".to_owned(),
            name: "checkout".to_owned(),
            object_kind: Gvk {
                group: target.group.clone(),
                version: target.version.clone(),
                kind: target.kind.clone(),
            },
            target,
            user: Some(UserInfo {
                username: "ann".to_owned(),
                groups: vec!["developers".to_owned(), "system:authenticated".to_owned()],
                ..UserInfo::default()
            }),
            object: pod.take(),
            old_object: Value::Null,
            options: Value::Null,
            dry_run: false,
        });
        let mut results = engine::mutate(&selection, &mut request, &NoCluster);
        results.extend(engine::validate(&selection, &request, &NoCluster));
        let count = |status| results.iter().filter(|one| one.status == status).count();
        let totals = Totals {
            passed: count(Status::Pass),
            failed: count(Status::Fail),
            errors: count(Status::Error),
            denial: engine::denial(&request, &results),
            warnings: engine::warnings(&results),
        };
        *pod = request.into_object();
        totals
    }
}

struct NoCluster;

fn no_cluster<T>() -> Result<T, LookupError> {
    Err(LookupError::Failed(
        "the benchmark has no cluster".to_owned(),
    ))
}

impl Lookups for NoCluster {
    fn namespace(&self, _: &str) -> Result<Arc<Value>, LookupError> {
        no_cluster()
    }

    fn config_map(&self, _: &str, _: &str) -> Result<Arc<Value>, LookupError> {
        no_cluster()
    }

    fn api_call(&self, _: &str, _: Option<&Value>) -> Result<Value, LookupError> {
        no_cluster()
    }

    fn service_call(&self, _: &ServiceCall) -> Result<Value, LookupError> {
        no_cluster()
    }

    fn roles(&self, _: &UserInfo, _: &str) -> Result<Roles, LookupError> {
        no_cluster()
    }
}
