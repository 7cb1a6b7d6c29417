//! Certificates from files, reloaded when they change. Files that are broken, absent or halfway
//! through a renewal leave the last good ones in use.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tracing::{error, info};

use super::clients::{Authority, Roots};
use super::serving::Credential;
use super::{Pem, PemError, Serving};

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
pub(crate) fn serve(
    serving: &Arc<Serving>,
    certificate: PemFile,
    key: PemFile,
    authority: Option<PemFile>,
) -> Result<(), PemError> {
    let serving = Arc::clone(serving);
    follow(
        certificate.flag,
        move || {
            Ok((
                certificate.read()?,
                key.read()?,
                authority.as_ref().map(PemFile::read).transpose()?,
            ))
        },
        move |(certificate, key, authority)| {
            Credential::read(certificate, key, authority.as_ref())
                .map(|credential| serving.replace(credential))
        },
    )
}

/// Loads the file now, and keeps following it.
pub(crate) fn trust(authority: &Arc<Authority>, file: PemFile) -> Result<(), PemError> {
    let authority = Arc::clone(authority);
    follow(
        file.flag,
        move || file.read(),
        move |pem| Roots::read(pem).map(|roots| authority.replace(roots)),
    )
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
        let (mut previous, mut reported) = (loaded.clone(), None);
        loop {
            tokio::time::sleep(POLL).await;
            let found = tokio::task::block_in_place(&read).map_err(|error| error.to_string());
            // Half of a bundle may parse, and would drop the other half's authorities.
            if found == loaded {
                reported = None;
            } else if found == previous {
                // A failure is tried again, since a certificate may only be not valid yet.
                match found
                    .clone()
                    .and_then(|pem| load(&pem).map_err(|error| error.to_string()))
                {
                    Ok(()) => {
                        info!("reloaded {flag}");
                        loaded.clone_from(&found);
                    }
                    Err(error) if reported.as_ref() != Some(&error) => {
                        error!(
                            error,
                            "cannot reload {flag}; the last good one stays in use"
                        );
                        reported = Some(error);
                    }
                    Err(_) => {}
                }
            }
            previous = found;
        }
    });
    Ok(())
}
