//! A progress bar on standard error, for a terminal and a long run only.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

const WIDTH: usize = 30;
const QUIET_FOR: Duration = Duration::from_millis(500);
const ERASE_LINE: &str = "\r\x1b[K";

pub(super) struct ProgressBar {
    total: usize,
    started: Instant,
    is_drawn: bool,
}

impl ProgressBar {
    pub(super) fn new(total: usize) -> Self {
        Self {
            total,
            started: Instant::now(),
            is_drawn: false,
        }
    }

    pub(super) fn show(&mut self, done: usize) {
        if self.started.elapsed() >= QUIET_FOR && io::stderr().is_terminal() {
            let bar = "#".repeat(WIDTH * done / self.total.max(1));
            let line = format!("{ERASE_LINE}[{bar:WIDTH$}] {done}/{}", self.total);
            self.is_drawn |= io::stderr().write_all(line.as_bytes()).is_ok();
        }
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        if self.is_drawn {
            // This fails only if the terminal is closed.
            let _ = write!(io::stderr(), "{ERASE_LINE}");
        }
    }
}
