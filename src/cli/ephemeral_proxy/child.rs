//! Runs a command so that it gets our signals, and we end as it did.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::emulate_default_handler;

const PASSED_ON: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

/// From its making on, no signal ends this process before it has cleaned up.
pub(crate) struct Relay(SignalsInfo<WithOrigin>);

impl Relay {
    pub(crate) fn new() -> io::Result<Self> {
        // Catching a signal that is ignored, as under nohup, would revive it for the command.
        let ignored = ignored_signals();
        let caught = PASSED_ON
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
                // A terminal signals the command too, and a second Ctrl-C means "stop at once" to many.
                let is_from_keyboard = matches!(origin.signal, SIGINT | SIGQUIT)
                    && origin
                        .process
                        .is_none_or(|sender| sender.pid == 0 && cfg!(not(target_os = "linux")));
                if origin.signal != SIGCHLD
                    && !is_from_keyboard
                    && let Some(signal) = Signal::from_named_raw(origin.signal)
                {
                    // It fails only for a command that has taken another user's rights.
                    let _ = kill_process(Pid::from_child(&child), signal);
                }
            }
        }
    }
}

/// A bit for each signal, where the system tells.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .unwrap_or(0)
}

/// Dies of the command's signal, so that a shell's loop stops on Ctrl-C. A crash is not
/// repeated, as it would dump our memory; it gives the code that a shell would.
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
