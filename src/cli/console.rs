//! How the offline commands print and exit.

use std::{
    collections::HashSet,
    io::{self, ErrorKind, IsTerminal, Write},
    process::ExitCode,
};

use crate::k8s::documents::InputError;

/// Whether a command found nothing wrong, or could not use its input.
pub(super) type Conclusion = Result<bool, InputError>;

/// Exits 0 when all is well, 1 when something was found, and 2 on bad input.
pub(super) fn finish(command: impl FnOnce(&mut Vec<String>) -> Conclusion) -> ExitCode {
    let mut notes = Vec::new();
    let conclusion = command(&mut notes);
    let mut told = HashSet::new();
    for note in notes.iter().filter(|note| told.insert(*note)) {
        tell("warning", note);
    }
    match conclusion {
        Ok(clean) => ExitCode::from(u8::from(!clean)),
        Err(error) => {
            tell("error", &error.to_string());
            ExitCode::from(2)
        }
    }
}

pub(super) fn tell(level: &str, text: &str) {
    for line in text.lines() {
        // With standard error closed there is nobody left to tell.
        let _ = writeln!(
            io::stderr(),
            "{level}: {}",
            line.replace(char::is_control, " ")
        );
    }
}

/// A reader that stops early, as `head` does, changes nothing about the exit code.
pub(super) fn print(mut stream: impl Write, text: &str) -> Result<(), InputError> {
    match stream
        .write_all(text.as_bytes())
        .and_then(|()| stream.flush())
    {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(InputError(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn has_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}
