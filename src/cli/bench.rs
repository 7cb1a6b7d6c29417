//! The entry point for `benches/engine`. It is not part of the library's interface.

use std::error::Error;
use std::path::PathBuf;

use serde_json::Value;

use crate::engine::{self, NoLookups, Request, RequestParts, Status};
use crate::k8s::attributes::{Target, UserInfo};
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
        let target = Target::pod("shop");
        let selection = self.0.select(&target);
        let mut request = Request::new(RequestParts {
            uid: "5d1c9a52-7b0e-4c1f-8a36-0f2e6b7d9c41".to_owned(),
            name: "checkout".to_owned(),
            user: Some(UserInfo {
                username: "ann".to_owned(),
                groups: vec!["developers".to_owned(), "system:authenticated".to_owned()],
                ..UserInfo::default()
            }),
            ..RequestParts::of(target, pod.take())
        });
        let mut results = engine::mutate(&selection, &mut request, &NoLookups);
        results.extend(engine::validate(&selection, &request, &NoLookups));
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
