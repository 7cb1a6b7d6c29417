//! Finds our credentials, and loads them again when they change, expire or are refused.

use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{info, warn};

use super::session::{Session, Sessions};
use crate::cluster::kubeconfig::{Context, Files};
use crate::k8s::documents::InputError;
use crate::k8s::support::Reminder;

/// Expiry is polled too, since timers stop while a machine is suspended.
const POLL: Duration = Duration::from_secs(1);
const RENEW_AHEAD: SignedDuration = SignedDuration::from_secs(5);
/// After a credential plugin has failed.
const RETRY: SignedDuration = SignedDuration::from_secs(10);

pub(crate) enum ConfigSource {
    /// The file's current context, read again when the file changes.
    Kubeconfig(PathBuf),
    /// One fixed context, even if the user switches to another meanwhile.
    Context(Context),
    ServiceAccount,
}

pub(crate) async fn connect(source: ConfigSource) -> Result<Sessions, InputError> {
    let started = spawn_blocking(move || {
        let mut loader = CredentialLoader::new(source)?;
        loader.load().map(|session| (loader, session))
    });
    let started = started.await.unwrap_or_else(|error| Err(error.to_string()));
    let (loader, session) = started.map_err(InputError)?;
    let sessions = Sessions::new(session);
    tokio::spawn(keep_fresh(loader, sessions.clone()));
    Ok(sessions)
}

async fn keep_fresh(mut loader: CredentialLoader, sessions: Sessions) {
    let mut failure = Reminder::default();
    while sessions.is_in_use() {
        let is_rejected = tokio::select! {
            () = sleep(POLL) => false,
            () = sessions.rejection() => true,
        };
        if !is_rejected && !loader.is_due() {
            continue;
        }
        // A plugin may take seconds, or wait for a person.
        let Ok((outcome, returned)) = spawn_blocking(move || (loader.load(), loader)).await else {
            return sessions.finish_renewal(None);
        };
        loader = returned;
        if let Some(error) = failure.due_error(&outcome) {
            warn!(error, "keeping our previous credentials");
        } else if outcome.is_ok() {
            info!("reloaded our own credentials");
        }
        sessions.finish_renewal(outcome.ok());
        if is_rejected {
            // A server that refuses every credential must not keep the plugin running.
            sleep(POLL).await;
        }
    }
}

struct CredentialLoader {
    /// For messages.
    origin: String,
    /// The kubeconfig that is followed, and its digest when `context` was read from it.
    kubeconfig: Option<(PathBuf, Vec<u8>)>,
    context: Context,
    /// The digest of the files that `context` names, when they were last read.
    named_files: Vec<u8>,
    renew_at: Option<Timestamp>,
}

impl CredentialLoader {
    fn new(source: ConfigSource) -> Result<Self, String> {
        let (origin, kubeconfig, context) = match source {
            ConfigSource::Kubeconfig(file) => {
                let origin = format!("--kubeconfig {}", file.display());
                let (found, context) = (digest([&*file]), current_context(&file)?);
                (origin, Some((file, found)), context)
            }
            ConfigSource::Context(context) => {
                (format!("the context {:?}", context.name), None, context)
            }
            ConfigSource::ServiceAccount => {
                let context = Context::in_cluster()
                    .ok_or("no --kubeconfig was given, and this is not a Pod")?;
                ("the Pod's service account".to_owned(), None, context)
            }
        };
        Ok(Self {
            origin,
            kubeconfig,
            context,
            named_files: Vec::new(),
            renew_at: None,
        })
    }

    fn is_due(&self) -> bool {
        self.renew_at.is_some_and(|time| time <= Timestamp::now())
            || self.named_files != digest(self.context.files())
            || (self.kubeconfig.iter()).any(|(file, read)| *read != digest([&**file]))
    }

    /// Each digest is taken before its files are read, so that no change is missed.
    fn load(&mut self) -> Result<Session, String> {
        if let Some((file, read)) = &mut self.kubeconfig {
            let found = digest([&**file]);
            if std::mem::replace(read, found) != *read {
                self.context = current_context(file)?;
            }
        }
        self.named_files = digest(self.context.files());
        match self.context.session() {
            Ok((session, expiry)) => {
                self.renew_at = expiry.and_then(|end| end.checked_sub(RENEW_AHEAD).ok());
                Ok(session)
            }
            Err(cause) => {
                let soonest = Timestamp::now().checked_add(RETRY).ok();
                self.renew_at = self.renew_at.and_then(|due| Some(due.max(soonest?)));
                Err(format!("{}: {cause}", self.origin))
            }
        }
    }
}

fn current_context(file: &Path) -> Result<Context, String> {
    let context = Files::read(Some(file)).and_then(|files| files.context(None));
    context.map_err(|error| format!("--kubeconfig {}", error.0))
}

/// A pipe, as from `--kubeconfig <(...)`, can be read only once and so never changes.
fn digest<'a>(files: impl IntoIterator<Item = &'a Path>) -> Vec<u8> {
    let mut hash = Sha256::new();
    for file in files.into_iter().filter(|file| file.is_file()) {
        hash.update(std::fs::read(file).unwrap_or_default());
    }
    hash.finalize().to_vec()
}
