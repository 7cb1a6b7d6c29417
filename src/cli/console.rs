//! How the commands print and exit.

use std::collections::HashSet;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use super::text::printable;
use crate::k8s::documents::InputError;

/// `Ok(true)` exits 0, `Ok(false)` exits 1 because something was found, and an error exits 2.
pub(super) type CommandResult = Result<bool, InputError>;

/// Prints each distinct note as a warning, and then the error if there is one.
pub(super) fn finish(result: CommandResult, notes: &[String]) -> ExitCode {
    let mut seen = HashSet::new();
    for note in notes.iter().filter(|note| seen.insert(*note)) {
        tell("warning", note);
    }
    match result {
        Ok(clean) => ExitCode::from(u8::from(!clean)),
        Err(error) => {
            tell("error", &error.to_string());
            ExitCode::from(2)
        }
    }
}

pub(super) fn tell(level: &str, text: &str) {
    for line in text.lines() {
        // A failure to write to standard error cannot be reported anywhere.
        let _ = writeln!(io::stderr(), "{level}: {}", printable(line));
    }
}

pub(super) fn print(text: &str) -> Result<(), InputError> {
    write(io::stdout(), text)
}

/// A broken pipe, as from `head`, is not an error.
pub(super) fn write(mut stream: impl Write, text: &str) -> Result<(), InputError> {
    let written = stream.write_all(text.as_bytes());
    match written.and_then(|()| stream.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(InputError(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn has_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}
