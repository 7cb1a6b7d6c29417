//! Policies from `--policies`.

use std::path::PathBuf;

use sha2::{Digest, Sha256};
use tracing::warn;

use super::Policies;
use crate::k8s::documents;
use crate::policy::{self, PolicyKind};

pub(crate) const SHADOWED: &str = "a --policies file defines the same name, and takes its place";

pub(crate) fn load(policies: &Policies, paths: &[PathBuf]) -> Result<(), String> {
    let mut documents = documents::read(paths).map_err(|error| error.to_string())?;
    policy::refuse_global_entries(&documents).map_err(|error| error.to_string())?;
    for note in policies.selector.narrow(&mut documents) {
        warn!("{note}");
    }
    let compiled =
        policy::compile_documents(&documents, &policies.options).map_err(|e| e.to_string())?;
    for file in paths.iter().filter(|path| path.is_file()) {
        let own = documents::read(std::slice::from_ref(file)).map_err(|error| error.to_string())?;
        if !own
            .iter()
            .any(|document| PolicyKind::of(&document.value).is_some())
        {
            return Err(format!("{}: the file holds no policy", file.display()));
        }
    }
    if compiled.is_empty() {
        warn!("--policies holds no policy");
    }
    compiled
        .iter()
        .for_each(|compiled| policies.log_findings(compiled));
    let mut hash = Sha256::new();
    documents
        .iter()
        .for_each(|document| hash.update(document.value.to_string()));
    policies.update(|state| {
        state.files_fingerprint = hash.finalize().into();
        state.files = compiled
            .into_iter()
            .map(|compiled| (compiled.key().clone(), compiled))
            .collect();
        true
    });
    Ok(())
}
