//! Certificates from files, reloaded when they change. Files that are broken, absent or halfway
//! through a renewal leave the last good ones in use.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tracing::{error, info};

use super::clients::{Authority, Roots};
use super::serving::ServingCertificate;
use super::{Pem, PemError, Serving};
use crate::k8s::support::Reminder;

const POLL: Duration = Duration::from_millis(500);

/// A PEM file, and the flag that named it.
pub(crate) struct PemFile {
    pub(crate) flag: &'static str,
    pub(crate) file: PathBuf,
}

impl PemFile {
    fn read(&self) -> Result<Pem, PemError> {
        let origin = format!("{} {}", self.flag, self.file.display());
        match std::fs::read(&self.file) {
            Ok(bytes) => Ok(Pem { origin, bytes }),
            Err(error) => Err(PemError {
                origin,
                cause: error.to_string(),
            }),
        }
    }
}

/// Loads the files now, and keeps following them.
pub(crate) fn follow_serving(
    serving: &Arc<Serving>,
    certificate: PemFile,
    key: PemFile,
    authority: Option<PemFile>,
) -> Result<(), PemError> {
    let (flag, serving) = (certificate.flag, Arc::clone(serving));
    let read = move || {
        let authority = authority.as_ref().map(PemFile::read);
        Ok((certificate.read()?, key.read()?, authority.transpose()?))
    };
    follow(flag, read, move |(certificate, key, authority)| {
        serving.replace(ServingCertificate::read(
            certificate,
            key,
            authority.as_ref(),
        )?);
        Ok(())
    })
}

/// Loads the file now, and keeps following it.
pub(crate) fn follow_client_ca(authority: &Arc<Authority>, file: PemFile) -> Result<(), PemError> {
    let authority = Arc::clone(authority);
    let load = move |pem: &Pem| Roots::read(pem).map(|roots| authority.replace(roots));
    follow(file.flag, move || file.read(), load)
}

fn follow<T: Clone + PartialEq + Send + 'static>(
    flag: &'static str,
    read: impl Fn() -> Result<T, PemError> + Send + 'static,
    load: impl Fn(&T) -> Result<(), PemError> + Send + 'static,
) -> Result<(), PemError> {
    let first = read()?;
    load(&first)?;
    tokio::spawn(async move {
        let mut loaded = Ok(first);
        let (mut previous, mut failure) = (loaded.clone(), Reminder::default());
        loop {
            tokio::time::sleep(POLL).await;
            let found = tokio::task::block_in_place(&read);
            // A change must be seen twice: a half-written bundle may parse, and lack some CAs.
            if found == loaded {
                failure = Reminder::default();
            } else if found == previous {
                // A failed load is retried, since the certificate may become valid later.
                let reloaded = found.clone().and_then(|pem| load(&pem));
                if let Some(error) = failure.due_error(&reloaded) {
                    error!(
                        error,
                        "cannot reload {flag}; the last good one stays in use"
                    );
                } else if reloaded.is_ok() {
                    info!("reloaded {flag}");
                    loaded.clone_from(&found);
                }
            }
            previous = found;
        }
    });
    Ok(())
}
