//! The command line: one file a command.

mod admin;
mod apply;
mod backstop;
#[cfg(feature = "bench")]
pub mod bench;
mod certificates;
mod cluster_access;
mod compare;
mod completions;
mod console;
mod doctor;
mod environment;
mod ephemeral_proxy;
mod exec;
mod judging;
mod kubeconfig;
mod logging;
mod offline;
mod pause;
mod personal;
mod progress;
mod reporting;
mod serve;
mod serve_flags;
mod test;
mod text;
mod unregister;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  kubegate apply policies/ --resource deployment.yaml
  kubegate exec --policies policies/ -- helm install shop ./chart
  kubegate kubeconfig --server https://kubegate.example.com --use

Every flag has a variable: --log-format is KUBEGATE_LOG_FORMAT. A flag outranks its variable.
For a flag that can be repeated, the variable holds one value a line.";

/// Enforces Kyverno policies in a proxy in front of kube-apiserver.
#[derive(Parser)]
#[command(name = "kubegate", version, arg_required_else_help = true, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(Box<serve_flags::Serve>),
    Kubeconfig(kubeconfig::Kubeconfig),
    Exec(exec::Exec),
    Apply(Box<apply::Apply>),
    Test(test::Test),
    Compare(compare::command::Compare),
    Backstop(backstop::Backstop),
    Doctor(doctor::command::Doctor),
    Pause(pause::Pause),
    Resume(pause::Resume),
    Unregister(unregister::Unregister),
    Completions(completions::Completions),
}

fn command() -> clap::Command {
    environment::with_variables(Cli::command())
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let command = command();
    let arguments = environment::arguments(&command);
    let matches = command.try_get_matches_from(&arguments);
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && arguments.get(1).is_some_and(|name| name == "exec") => {
            // With standard error closed, the code alone must tell.
            let _ = error.print();
            return ExitCode::from(exec::OWN_FAILURE);
        }
        Err(error) => error.exit(),
    };
    match cli.command {
        Command::Serve(serve) => serve.run(),
        Command::Kubeconfig(kubeconfig) => kubeconfig.run(),
        Command::Exec(exec) => exec.run(),
        Command::Apply(apply) => apply.run(),
        Command::Test(test) => test.run(),
        Command::Compare(compare) => compare.run(),
        Command::Backstop(backstop) => backstop.run(),
        Command::Doctor(doctor) => doctor.run(),
        Command::Pause(pause) => pause.run(),
        Command::Resume(resume) => resume.run(),
        Command::Unregister(unregister) => unregister.run(),
        Command::Completions(completions) => completions.run(),
    }
}
