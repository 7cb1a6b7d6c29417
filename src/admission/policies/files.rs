//! Policies from `--policies`, reloaded when the files change.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};
use tracing::{error, warn};
use walkdir::WalkDir;

use super::Policies;
use crate::k8s::documents;
use crate::policy::{self, PolicyKind};

const POLL: Duration = Duration::from_millis(400);
pub(crate) const SHADOWED: &str = "a --policies file defines the same name, and takes its place";

type Stamps = Vec<(PathBuf, u64, Option<SystemTime>, Option<PathBuf>)>;

/// Loads `paths` now, and keeps following them.
pub(crate) fn follow(policies: &Arc<Policies>, paths: Vec<PathBuf>) -> Result<(), String> {
    if paths.is_empty() {
        return Ok(());
    }
    let loaded = stamps(&paths);
    load(policies, &paths)?;
    tokio::spawn(reload(Arc::clone(policies), paths, loaded));
    Ok(())
}

async fn reload(policies: Arc<Policies>, paths: Vec<PathBuf>, mut loaded: Stamps) {
    let mut previous = loaded.clone();
    loop {
        tokio::time::sleep(POLL).await;
        tokio::task::block_in_place(|| {
            let found = stamps(&paths);
            // Half of a file that is being written may parse, and would drop the other half's rules.
            if found == previous && found != loaded {
                loaded.clone_from(&found);
                let outcome = load(&policies, &paths);
                policies.metrics.policy_files_broken(outcome.is_err());
                crate::k8s::support::locked(&policies.state).has_broken_files = outcome.is_err();
                if let Err(error) = outcome {
                    error!(%error, "cannot reload --policies; the last good set stays in force");
                }
            }
            previous = found;
        });
    }
}

fn load(policies: &Policies, paths: &[PathBuf]) -> Result<(), String> {
    let mut documents = documents::read(paths).map_err(|error| error.to_string())?;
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

/// Includes where links lead, since a mounted ConfigMap changes by swapping one.
fn stamps(paths: &[PathBuf]) -> Stamps {
    let walk = |path| WalkDir::new(path).follow_links(true).sort_by_file_name();
    let entries = paths.iter().flat_map(walk).flatten();
    let stamp = |entry: walkdir::DirEntry| {
        let metadata = entry
            .metadata()
            .ok()
            .filter(|metadata| metadata.is_file())?;
        let target = entry
            .path_is_symlink()
            .then(|| entry.path().canonicalize().ok())
            .flatten();
        Some((
            entry.into_path(),
            metadata.len(),
            metadata.modified().ok(),
            target,
        ))
    };
    entries.filter_map(stamp).collect()
}
