//! Gives every flag of every command a variable: `--tls-cert` is `KUBEGATE_TLS_CERT`.

use std::ffi::OsString;

use clap::builder::BoolishValueParser;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command};

const OFF: [&str; 6] = ["false", "f", "no", "n", "off", "0"];

pub(super) fn with_variables(command: Command) -> Command {
    command
        .mut_args(with_variable)
        .mut_subcommands(with_variables)
}

/// The process's arguments, and a flag for each line of a variable that holds a list.
pub(super) fn arguments(command: &Command) -> Vec<OsString> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    super::plugin::put_command_first(&mut arguments);
    let given = command
        .clone()
        .ignore_errors(true)
        .try_get_matches_from(&arguments);
    if let Ok(Some((name, given))) = given.as_ref().map(|given| given.subcommand()) {
        let flags = command
            .find_subcommand(name)
            .into_iter()
            .flat_map(Command::get_arguments);
        let absent = flags.filter(|flag| {
            given.value_source(flag.get_id().as_str()) != Some(ValueSource::CommandLine)
        });
        arguments.splice(2..2, absent.filter_map(listed).flatten());
    }
    arguments
}

fn variable_of(flag: &str) -> String {
    format!("KUBEGATE_{}", flag.to_uppercase().replace('-', "_"))
}

/// The flags for a variable with several lines. Only a line break separates values, since they
/// may hold commas, colons and spaces.
fn listed(flag: &Arg) -> Option<Vec<OsString>> {
    let long = flag.get_long()?;
    let repeats = matches!(flag.get_action(), ArgAction::Append);
    let list = std::env::var(variable_of(long)).ok()?;
    let values = list.lines().map(str::trim).filter(|line| !line.is_empty());
    let flags = values.map(|value| format!("--{long}={value}").into());
    (repeats && list.contains('\n')).then(|| flags.collect())
}

fn with_variable(flag: Arg) -> Arg {
    let Some(name) = flag.get_long().map(variable_of) else {
        return flag;
    };
    let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
    // Chart templates emit empty and false variables, which must not conflict with other flags.
    let means_unset = |value: String| {
        value.trim().is_empty() || is_switch && OFF.contains(&value.to_lowercase().as_str())
    };
    if std::env::var(&name).is_ok_and(means_unset) || listed(&flag).is_some() {
        return flag;
    }
    // Leaked, because clap takes only static strings.
    let flag = flag.env(&*name.leak()).hide_env_values(true);
    match is_switch {
        true => flag.value_parser(BoolishValueParser::new()),
        false => flag,
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::cli::serve_flags::Serve;

    /// For a Service named `kubegate` or `kubegate-...`, a Pod is given `KUBEGATE_..._SERVICE_HOST`,
    /// `KUBEGATE_..._PORT`, `KUBEGATE_..._PORT_443_TCP` and more of the last kind.
    #[test]
    fn kubernetes_sets_no_variable_of_serve() {
        let command = Serve::augment_args(Command::new("serve"));
        for flag in command.get_arguments() {
            let name = variable_of(flag.get_long().unwrap());
            assert!(
                !name.ends_with("_SERVICE_HOST") && !name.split('_').any(|word| word == "PORT"),
                "{name}"
            );
        }
    }
}
