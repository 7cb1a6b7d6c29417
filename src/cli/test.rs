//! `kubegate test`: runs the tests that are written for Kyverno's CLI.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::console::{self, CommandResult};
use super::offline::{Report, ReportFormat, ReportRow, ReportSection, Suite, TestCaseSelector};
use super::registry::RegistryArgs;
use crate::cluster::image_scope::ImageSource;
use crate::k8s::documents::{self, InputError};
use crate::policy::{AutogenController, Options};

const EXAMPLES: &str = "\
Examples:
  kubegate test policies/
  kubegate test . --test-case-selector 'policy=require-labels, resource=web-*'
  kubegate test . --fail-only --explain
  kubegate test . --output junit > report.xml

Exit code: 0 when every expected result holds, 1 when one does not, 2 on bad input.";

/// Check policies against the results that kyverno-test.yaml files expect
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct TestCommand {
    /// Folders to search for test files, or test files themselves
    #[arg(value_name = "DIR", required = true)]
    paths: Vec<PathBuf>,

    /// The name of the test files
    #[arg(short, long, value_name = "NAME", default_value = "kyverno-test.yaml")]
    file_name: String,

    /// Check only some results, as in 'policy=NAME, rule=NAME, resource=NAME'; names may be globs
    #[arg(short, long, value_name = "SELECTOR")]
    test_case_selector: Option<TestCaseSelector>,

    /// List only the results that do not hold
    #[arg(long)]
    fail_only: bool,

    /// Show the steps behind each result that does not hold, and behind each violation
    #[arg(long)]
    explain: bool,

    /// With --explain, show every step of every result
    #[arg(short, long)]
    verbose: bool,

    /// How to print the results
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: ReportFormat,

    /// A further controller that Pod rules apply to, as in argoproj.io/Rollout=spec.template
    #[arg(long = "pod-controller", value_name = "GROUP/KIND=PATH")]
    controllers: Vec<AutogenController>,

    #[command(flatten)]
    registry: RegistryArgs,
}

impl TestCommand {
    pub(super) fn run(&self, notes: &mut Vec<String>) -> CommandResult {
        let mut report = Report::of_tests();
        report.is_verbose = self.verbose;
        // One broken test file does not hide the results of the others.
        let mut problems = Vec::new();
        let images = Arc::new(self.registry.source(None)?);
        for file in self.files()? {
            if let Err(problem) = self.run_file(&file, &images, &mut report, notes) {
                problems.push(problem.0);
            }
        }
        if !report.is_empty() {
            let colour = console::has_colour(&std::io::stdout());
            console::print(&report.render(self.output, !self.fail_only, colour))?;
        } else if problems.is_empty() {
            problems.push("--test-case-selector matches no result".to_owned());
        }
        if problems.is_empty() {
            Ok(!report.has_failures())
        } else {
            Err(InputError(problems.join("\n")))
        }
    }

    fn files(&self) -> Result<Vec<PathBuf>, InputError> {
        let mut files = Vec::new();
        for path in &self.paths {
            let found = documents::find(path, &self.file_name)?;
            if found.is_empty() {
                let (path, name) = (path.display(), &self.file_name);
                return Err(InputError(format!("{path}: no {name} is in or under it")));
            }
            files.extend(found);
        }
        Ok(files)
    }

    fn run_file(
        &self,
        file: &Path,
        images: &Arc<ImageSource>,
        report: &mut Report,
        notes: &mut Vec<String>,
    ) -> Result<(), InputError> {
        let options = Options {
            controllers: self.controllers.clone(),
            ..Options::default()
        };
        let tests = documents::read(&[file.to_owned()])?;
        if tests.is_empty() {
            return Err(InputError(format!("{}: the file is empty", file.display())));
        }
        let folder = file.parent().unwrap_or(file);
        for test in tests {
            let explains = |row: &ReportRow| self.explain && (self.verbose || row.is_notable());
            let mut rows = Suite::read(&test, folder, &options, images, notes)?.run(explains);
            if let Some(selector) = &self.test_case_selector {
                rows.retain(|row| selector.keeps(row));
            }
            report.sections.push(ReportSection {
                source: test.origin.to_string(),
                rows,
                ..ReportSection::default()
            });
        }
        Ok(())
    }
}
