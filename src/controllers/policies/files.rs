//! Reloads `--policies` when the files change.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tracing::error;
use walkdir::WalkDir;

use crate::admission::policies::{Policies, files};
use crate::controllers::runtime::{Controller, Reconciled, Work};
use crate::k8s::support::locked;

const POLL: Duration = Duration::from_millis(400);

type Stamps = Vec<(PathBuf, u64, Option<SystemTime>, Option<PathBuf>)>;

pub(crate) struct PolicyFiles {
    policies: Arc<Policies>,
    paths: Vec<PathBuf>,
    loaded: Stamps,
    last_seen: Stamps,
}

impl PolicyFiles {
    /// Only this first load can fail.
    pub(crate) fn load(policies: Arc<Policies>, paths: Vec<PathBuf>) -> Result<Self, String> {
        let loaded = stamps(&paths);
        files::load(&policies, &paths)?;
        Ok(Self {
            policies,
            paths,
            last_seen: loaded.clone(),
            loaded,
        })
    }

    fn reload(&mut self) {
        let found = stamps(&self.paths);
        // Half of a file that is being written may parse, and would drop the other half's rules.
        if found == self.last_seen && found != self.loaded {
            self.loaded.clone_from(&found);
            let outcome = files::load(&self.policies, &self.paths);
            self.policies.metrics.policy_files_broken(outcome.is_err());
            locked(&self.policies.state).has_broken_files = outcome.is_err();
            if let Err(error) = outcome {
                error!(%error, "cannot reload --policies; the last good set stays in force");
            }
        }
        self.last_seen = found;
    }
}

impl Controller for PolicyFiles {
    const NAME: &str = "policy-files";
    const JOB: &str = "reload --policies";

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        tokio::task::block_in_place(|| self.reload());
        Ok(Some(POLL))
    }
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
