//! The command line: one file a command.

mod admin;
mod apply;
mod audit;
mod background;
mod backstop;
#[cfg(feature = "bench")]
pub mod bench;
mod certificates;
mod cluster_access;
mod compare;
mod completions;
mod console;
mod doctor;
mod dry_run;
mod environment;
mod ephemeral_proxy;
mod exception;
mod exec;
mod explain;
mod flags;
mod input;
mod judging;
mod kubeconfig;
mod logging;
mod objects;
mod offline;
mod pause;
mod personal;
mod plan;
mod plugin;
mod progress;
mod registry;
mod reporting;
mod scan;
mod serve;
mod serve_flags;
mod stored_policies;
mod test;
mod text;
mod unregister;
mod verify;
mod why;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use cluster_access::block_on;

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
    Test(test::TestCommand),
    Scan(Box<scan::ScanCommand>),
    Compare(compare::Compare),
    Verify(verify::Verify),
    Why(why::Why),
    Backstop(backstop::BackstopCommand),
    Background(background::BackgroundCommand),
    Report(audit::ReportCommand),
    Denials(audit::DenialsCommand),
    Doctor(doctor::Doctor),
    Exception(exception::ExceptionCommand),
    Pause(pause::PauseCommand),
    Resume(pause::ResumeCommand),
    Unregister(unregister::Unregister),
    Completions(completions::Completions),
}

fn command() -> clap::Command {
    environment::with_variables(Cli::command())
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let command = plugin::named_as_called(command());
    let arguments = environment::arguments(&command);
    let matches = command.try_get_matches_from(&arguments);
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && arguments.get(1).is_some_and(|name| name == "exec") => {
            // If standard error is closed, the exit code still reports the failure.
            let _ = error.print();
            return ExitCode::from(exec::OWN_FAILURE);
        }
        Err(error) => error.exit(),
    };
    let mut notes = Vec::new();
    let result = match cli.command {
        // These two have exit codes of their own.
        Command::Serve(serve) => return serve.run(),
        Command::Exec(exec) => return exec.run(),
        Command::Kubeconfig(kubeconfig) => block_on(kubeconfig.run(&mut notes)),
        Command::Apply(apply) => apply.run(&mut notes),
        Command::Test(test) => block_on(async { test.run(&mut notes) }),
        Command::Scan(scan) => block_on(scan.run(&mut notes)),
        Command::Compare(compare) => block_on(compare.run(&mut notes)),
        Command::Verify(verify) => block_on(verify.run(&mut notes)),
        Command::Why(why) => block_on(why.run(&mut notes)),
        Command::Backstop(backstop) => backstop.run(&mut notes),
        Command::Background(background) => block_on(background.run(&mut notes)),
        Command::Report(report) => block_on(report.run(&mut notes)),
        Command::Denials(denials) => block_on(denials.run(&mut notes)),
        Command::Doctor(doctor) => block_on(doctor.run(&mut notes)),
        Command::Exception(exception) => block_on(exception.run(&mut notes)),
        Command::Pause(pause) => block_on(pause.run()),
        Command::Resume(resume) => block_on(resume.run()),
        Command::Unregister(unregister) => block_on(unregister.run()),
        Command::Completions(completions) => completions.run(),
    };
    console::finish(result, &notes)
}
