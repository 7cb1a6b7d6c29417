//! Forwards our signals to a child process, and exits the way that it did.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::emulate_default_handler;

const FORWARDED: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

/// Catches the forwarded signals, so that none ends this process before it has cleaned up.
pub(crate) struct SignalRelay(SignalsInfo<WithOrigin>);

impl SignalRelay {
    pub(crate) fn new() -> io::Result<Self> {
        // A signal that is ignored, as under nohup, must not be caught: the child would stop ignoring it.
        let ignored = ignored_signals();
        let caught = FORWARDED
            .into_iter()
            .filter(|signal| ignored >> (signal - 1) & 1 == 0);
        SignalsInfo::new(caught.chain([SIGCHLD])).map(Self)
    }

    pub(crate) fn wait(&mut self, mut child: Child) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            for origin in self.0.wait() {
                // The terminal sends these to the child itself, and a second Ctrl-C often means "abort".
                let is_from_keyboard = matches!(origin.signal, SIGINT | SIGQUIT)
                    && origin
                        .process
                        .is_none_or(|sender| sender.pid == 0 && cfg!(not(target_os = "linux")));
                if origin.signal != SIGCHLD
                    && !is_from_keyboard
                    && let Some(signal) = Signal::from_named_raw(origin.signal)
                {
                    // This fails only if the child has switched to another user, as sudo does.
                    let _ = kill_process(Pid::from_child(&child), signal);
                }
            }
        }
    }
}

/// A mask with a bit for each ignored signal, or 0 where there is no /proc.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .unwrap_or(0)
}

/// Raises the signal that ended the child, so that a shell's loop stops on Ctrl-C. A signal that
/// dumps core would dump our credentials, so it gives 128 plus its number instead.
pub(crate) fn end_as(status: ExitStatus) -> ExitCode {
    if let Some(signal @ (SIGHUP | SIGINT | SIGKILL | SIGTERM | SIGUSR1 | SIGUSR2)) =
        status.signal()
    {
        let _ = emulate_default_handler(signal);
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok())
        .map_or(ExitCode::FAILURE, ExitCode::from)
}
