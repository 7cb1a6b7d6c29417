//! Running as `kubectl gate`, which kubectl does for a link named `kubectl-gate`.

use std::ffi::OsString;
use std::path::Path;

use clap::Command;

const TAKE_A_VALUE: [&str; 6] = [
    "-n",
    "--namespace",
    "--context",
    "--kubeconfig",
    "-o",
    "--output",
];

/// Has the help call the program what its user does.
pub(super) fn named_as_called(command: Command) -> Command {
    let program = std::env::args_os().next().unwrap_or_default();
    match Path::new(&program).file_stem() {
        Some(name) if name == "kubectl-gate" => with_own_examples(command).bin_name("kubectl gate"),
        _ => command,
    }
}

fn with_own_examples(command: Command) -> Command {
    let command = match command.get_after_help().map(ToString::to_string) {
        Some(help) => command.after_help(help.replace("  kubegate ", "  kubectl gate ")),
        None => command,
    };
    command.mut_subcommands(with_own_examples)
}

/// As kubectl does, takes `-n shop why` for `why -n shop`.
pub(super) fn put_command_first(arguments: &mut [OsString]) {
    let mut position = 1;
    while let Some(argument) = arguments.get(position).and_then(|it| it.to_str()) {
        position += match argument {
            _ if TAKE_A_VALUE.contains(&argument) => 2,
            "-A" | "--all-namespaces" => 1,
            _ if TAKE_A_VALUE.iter().any(|flag| argument.starts_with(flag)) => 1,
            _ if argument.starts_with('-') => return,
            _ => return (arguments.get_mut(1..=position)).map_or((), |it| it.rotate_right(1)),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectls_flags_may_come_before_the_command() {
        for (given, expected) in [
            ("k -n why --context=a why x", "k why -n why --context=a x"),
            ("k -A -ojson report", "k report -A -ojson"),
            ("k exec -n a -- b", "k exec -n a -- b"),
            ("k --help why", "k --help why"),
            ("k -n", "k -n"),
        ] {
            let mut arguments = Vec::from_iter(given.split(' ').map(OsString::from));
            put_command_first(&mut arguments);
            assert_eq!(arguments, Vec::from_iter(expected.split(' ')));
        }
    }
}
