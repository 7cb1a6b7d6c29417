//! `kubegate apply`: judges manifests, with no cluster or as a cluster would.

mod cluster;
mod files;
mod sender;

use std::{
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use serde_json::Value;

use self::sender::SenderArgs;
use super::console::{self, Conclusion};
use super::judging::JudgingArgs;
use super::personal::{self, ContextArgs};
use super::serve_flags::exception_scope;
use crate::admission::policies::ExceptionScope;
use crate::cli::offline::{
    Account, Assignment, Format, Outcome, Report, Resource, Row, Section, diff,
};
use crate::engine::RuleResult;
use crate::k8s::documents::{self, Document, InputError};
use crate::k8s::yaml;

const STANDARD_INPUT: &str = "-";
const EXAMPLES: &str = "\
Examples:
  kubegate apply policies/ --resource deployment.yaml
  helm template ./chart | kubegate apply policies/ --resource - --namespace shop
  kubegate apply policies/ --resource manifests/ --output yaml > mutated.yaml
  kubegate apply policies/ --resource manifests/ --output junit > report.xml
  kubegate apply policies/ --resource pod.yaml --explain --user ada --namespace-label stage=live
  kubegate apply --cluster --resource manifests/

Exit code: 0 when clean, 1 when a rule fails or has an error, 2 on bad input.";

/// Judge manifests against policies, with no cluster or with one's dry run
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Apply {
    /// Files or folders of policies and their exceptions; - is standard input [default with --cluster: the cluster's]
    #[arg(value_name = "POLICY", required_unless_present = "cluster")]
    policies: Vec<PathBuf>,

    /// A file or folder of manifests; - is standard input
    #[arg(
        short,
        long = "resource",
        value_name = "FILE",
        required_unless_present = "payloads"
    )]
    resources: Vec<PathBuf>,

    /// A JSON or YAML document of any shape, for policies with evaluation.mode: JSON
    #[arg(long = "json", value_name = "FILE")]
    payloads: Vec<PathBuf>,

    /// A file or folder of policy exceptions
    #[arg(short, long = "exception", value_name = "FILE")]
    exceptions: Vec<PathBuf>,

    /// The namespace of manifests that name none [default: default, or with --cluster the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,

    /// Variables and namespace labels, in Kyverno's format
    #[arg(short = 'f', long, value_name = "FILE")]
    values_file: Option<PathBuf>,

    /// A variable for every rule, as in request.operation=UPDATE
    #[arg(short, long, value_name = "NAME=VALUE")]
    set: Vec<Assignment>,

    /// Objects that policies can look up, beside the manifests themselves
    #[arg(long = "context-file", value_name = "FILE")]
    context_files: Vec<PathBuf>,

    /// Count what a cluster would let through, such as Audit failures, as warnings
    #[arg(long)]
    audit_warn: bool,

    /// Also list the rules that pass or skip
    #[arg(short, long)]
    verbose: bool,

    /// What to print
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,

    /// Show why each rule matched or not, its variables and exceptions, and where it failed
    #[arg(long)]
    explain: bool,

    #[command(flatten, next_help_heading = "The request")]
    sender: SenderArgs,

    /// Judge the API server's dry run of each manifest, with live lookups. Nothing is stored
    #[arg(
        short,
        long,
        help_heading = "With a cluster",
        conflicts_with_all = ["payloads", "values_file", "set", "context_files"]
    )]
    cluster: bool,

    /// The namespace whose PolicyExceptions in the cluster count, or * for all [default: none]
    #[arg(long, value_name = "NAME", value_parser = exception_scope, help_heading = "With a cluster")]
    exception_namespace: Option<ExceptionScope>,

    #[command(flatten, next_help_heading = "With a cluster")]
    source: ContextArgs,

    #[command(flatten, next_help_heading = "Judging, as for serve")]
    judging: JudgingArgs,
}

/// What became of one manifest.
struct Finding {
    resource: Resource,
    account: Account,
    /// What would stop the write, beside the rules' results.
    obstacle: Option<(Outcome, String)>,
    /// The manifest as written, with its mutations.
    mutated: Value,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Output {
    /// Violations, and a diff of each mutation
    Text,
    /// Every result
    Json,
    /// Every result, as JUnit XML
    Junit,
    /// The manifests that are not denied, after mutation; violations go to standard error
    Yaml,
}

impl Apply {
    pub(super) fn run(self) -> ExitCode {
        console::finish(|notes| self.conclude(notes))
    }

    fn conclude(&self, notes: &mut Vec<String>) -> Conclusion {
        let paths = self.policies.iter().chain(&self.exceptions);
        if paths
            .chain(&self.resources)
            .filter(|path| is_standard_input(path))
            .count()
            > 1
        {
            return Err(InputError(
                "standard input (-) can be read only once".to_owned(),
            ));
        }
        let findings = match self.cluster {
            true => personal::block_on(self.judge_live(notes))?,
            false => self.judge_offline(notes)?,
        };
        let mut report = Report::of_verdicts();
        let mut admitted = Vec::new();
        for finding in findings {
            let is_blocked = finding.account.results.iter().any(|result| result.blocks);
            if self.output == Output::Yaml && !is_blocked && finding.obstacle.is_none() {
                admitted.push(yaml::to_string(&finding.mutated));
            }
            report.add(self.section(finding));
        }
        if report.is_empty() {
            notes.push("no rule applies to any of the resources".to_owned());
        }
        let render = |format, colour| report.render(format, self.verbose, colour);
        let text = match self.output {
            Output::Text => render(Format::Text, console::has_colour(&io::stdout())),
            Output::Json => render(Format::Json, false),
            Output::Junit => render(Format::Junit, false),
            Output::Yaml => {
                console::print(
                    io::stderr(),
                    &render(Format::Text, console::has_colour(&io::stderr())),
                )?;
                admitted.join("---\n")
            }
        };
        console::print(io::stdout(), &text)?;
        Ok(!report.has_failures())
    }

    fn policy_documents(&self, notes: &mut Vec<String>) -> Result<Vec<Document>, InputError> {
        let mut documents = read(&[self.policies.as_slice(), &self.exceptions].concat())?;
        notes.extend(self.judging.selector().narrow(&mut documents));
        Ok(documents)
    }

    fn manifests(
        &self,
        namespace: &str,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Resource>, InputError> {
        let resources = Resource::all(read(&self.resources)?, namespace, notes)?;
        if resources.is_empty() && !self.resources.is_empty() {
            return Err(nothing_in(&self.resources, "Kubernetes object"));
        }
        Ok(resources)
    }

    fn section(&self, finding: Finding) -> Section {
        let (resource, account) = (&finding.resource, finding.account);
        let rows = (account.results.iter()).map(|result| self.row(result, resource));
        let obstacle =
            (finding.obstacle).map(|(outcome, why)| Row::of_cluster(resource, outcome, why));
        let diff = match &account.mutation {
            Some([before, after]) if self.output == Output::Text && before != after => {
                match account.is_tainted {
                    true => "the change is withheld, as it may quote a Secret".to_owned(),
                    false => diff([&resource.to_string(), "mutated"], before, after),
                }
            }
            _ => String::new(),
        };
        Section {
            source: resource.origin.to_string(),
            rows: rows.chain(obstacle).collect(),
            diff,
            explanations: (self.explain).then(|| (resource.to_string(), account.explanations)),
        }
    }

    /// Whatever a cluster would deny counts against the exit code, scored or not.
    fn row(&self, result: &RuleResult, resource: &Resource) -> Row {
        let outcome = match Outcome::of(result, resource) {
            Outcome::Warn if result.blocks => Outcome::Fail,
            Outcome::Fail if self.audit_warn && !result.blocks => Outcome::Warn,
            outcome => outcome,
        };
        let mut row = Row::of(result, resource, outcome);
        row.failed = matches!(outcome, Outcome::Fail | Outcome::Error);
        row
    }
}

fn is_standard_input(path: &Path) -> bool {
    path == STANDARD_INPUT
}

pub(super) fn read(paths: &[PathBuf]) -> Result<Vec<Document>, InputError> {
    let (piped, files): (Vec<_>, Vec<_>) = paths
        .iter()
        .cloned()
        .partition(|path| is_standard_input(path));
    let mut documents = documents::read(&files)?;
    if !piped.is_empty() {
        documents.extend(documents::read_stream("<stdin>", io::stdin().lock())?);
    }
    Ok(documents)
}

pub(super) fn nothing_in(paths: &[PathBuf], wanted: &str) -> InputError {
    let name = |path: &PathBuf| {
        if is_standard_input(path) {
            "standard input".to_owned()
        } else {
            path.display().to_string()
        }
    };
    InputError(format!(
        "no {wanted} was found in {}",
        paths.iter().map(name).collect::<Vec<_>>().join(", ")
    ))
}
