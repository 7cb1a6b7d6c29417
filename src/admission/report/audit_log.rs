//! Writes audit Events, one a line, on a thread of its own: a full disk or pipe holds up no request.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::admission::metrics::Metrics;
use crate::k8s::pointer::text;

/// In bytes: some 8,000 Events.
const CAPACITY: usize = 8 << 20;
/// The API server's default too.
const MAX_FILE: u64 = 100 << 20;

pub(crate) struct AuditLog {
    lines: mpsc::Sender<String>,
    /// The bytes that are not written yet.
    waiting: Arc<AtomicUsize>,
    metrics: Arc<Metrics>,
}

impl AuditLog {
    /// `-` is standard output.
    pub(crate) fn open(path: &Path, metrics: Arc<Metrics>) -> io::Result<Self> {
        if path == Path::new("-") {
            return Self::start(metrics, |line| io::stdout().write_all(line.as_bytes()));
        }
        let mut file = LogFile {
            path: path.to_owned(),
            open: None,
            limit: MAX_FILE,
            is_torn: false,
        };
        // Opening a pipe waits for its reader.
        if !fs::metadata(path).is_ok_and(|it| it.file_type().is_fifo()) {
            file.append("")?;
        }
        Self::start(metrics, move |line| file.append(line))
    }

    fn start(
        metrics: Arc<Metrics>,
        mut write: impl FnMut(&str) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let (lines, queued) = mpsc::channel::<String>();
        let waiting = Arc::new(AtomicUsize::new(0));
        let (left, counts) = (Arc::clone(&waiting), Arc::clone(&metrics));
        let work = move || {
            for line in queued {
                if let Err(error) = write(&line) {
                    lost(&counts, &line, "error", &error.to_string());
                }
                left.fetch_sub(line.len(), Ordering::Relaxed);
            }
        };
        (std::thread::Builder::new().name("audit-log".to_owned())).spawn(work)?;
        Ok(Self {
            lines,
            waiting,
            metrics,
        })
    }

    pub(super) fn offer(&self, event: &Value) {
        let line = format!("{event}\n");
        let size = line.len();
        let unsent = match self.waiting.fetch_add(size, Ordering::Relaxed) + size > CAPACITY {
            true => Some(line),
            false => self.lines.send(line).err().map(|error| error.0),
        };
        if let Some(line) = unsent {
            self.waiting.fetch_sub(size, Ordering::Relaxed);
            lost(&self.metrics, &line, "queue_full", "its reader is too slow");
        }
    }

    /// Gives what waits a last chance, before the process ends.
    pub(crate) async fn finish(&self, within: Duration) {
        let (end, left) = (Instant::now() + within, || {
            self.waiting.load(Ordering::Relaxed)
        });
        while left() > 0 && Instant::now() < end {
            sleep(Duration::from_millis(10)).await;
        }
        if left() > 0 {
            warn!(bytes = left(), "the last denials miss the audit log");
        }
    }
}

/// The id leads to the denial's own line in the log.
fn lost(metrics: &Metrics, line: &str, reason: &'static str, cause: &str) {
    let event: Value = serde_json::from_str(line).unwrap_or_default();
    let id = text(&event, "/annotations/kubegate.io~1denial-id");
    metrics.unreported("audit", reason);
    warn!(id, cause, "a denial is missing from the audit log");
}

struct LogFile {
    path: PathBuf,
    open: Option<File>,
    limit: u64,
    /// Whether a write that failed may have left half a line.
    is_torn: bool,
}

impl LogFile {
    /// Starts a new file if this one is full, or if something else has moved it away.
    fn append(&mut self, line: &str) -> io::Result<()> {
        // Not through a link, such as /dev/stdout: that is not ours to rename.
        if fs::symlink_metadata(&self.path).is_ok_and(|it| it.is_file() && it.len() >= self.limit) {
            fs::rename(&self.path, self.path.with_added_extension("1"))?;
        }
        let inode = |found: io::Result<fs::Metadata>| found.ok().map(|it| (it.dev(), it.ino()));
        let is_current = |file: &File| inode(file.metadata()) == inode(fs::metadata(&self.path));
        let mut file = match self.open.take().filter(is_current) {
            Some(file) => file,
            None => (OpenOptions::new().append(true).create(true).mode(0o600)).open(&self.path)?,
        };
        if std::mem::replace(&mut self.is_torn, true) {
            file.write_all(b"\n")?;
        }
        file.write_all(line.as_bytes())?;
        (self.open, self.is_torn) = (Some(file), false);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_stuck_or_failing_output_blocks_nobody_and_each_loss_is_counted() {
        let (metrics, (release, stuck)) = (Arc::new(Metrics::new()), mpsc::channel::<()>());
        let write = move |_: &str| stuck.recv().map_err(io::Error::other);
        let log = AuditLog::start(Arc::clone(&metrics), write).unwrap();
        for _ in 0..5 {
            log.offer(&json!("x".repeat(CAPACITY / 4)));
        }
        drop(release);
        log.finish(Duration::from_secs(60)).await;
        let page = metrics.render().unwrap();
        for counted in [r#"reason="queue_full"} 2"#, r#"reason="error"} 3"#] {
            assert!(page.contains(counted), "{page}");
        }
    }

    #[test]
    fn a_file_that_is_full_or_moved_away_is_followed_by_a_new_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        let mut file = LogFile {
            path: path("a.log"),
            open: None,
            limit: 4,
            is_torn: false,
        };
        for line in ["1\n", "2\n", "3\n"] {
            file.append(line).unwrap();
        }
        fs::rename(path("a.log"), path("moved")).unwrap();
        file.append("4\n").unwrap();
        let read = ["a.log.1", "moved", "a.log"].map(|it| fs::read_to_string(path(it)).unwrap());
        assert_eq!(read, ["1\n2\n", "3\n", "4\n"]);
    }
}
