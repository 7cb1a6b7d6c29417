//! `kubegate backstop`: prints the native policies that `serve --backstop` would install.

use std::path::PathBuf;

use serde_json::json;

use super::console::{self, CommandResult};
use super::judging::JudgingArgs;
use super::{flags, input};
use crate::admission::backstop::{Plan, ServerFacts};
use crate::cluster::owned::MANAGED_BY;
use crate::k8s::yaml;
use crate::policy::PolicySet;

const EXAMPLES: &str = "\
Examples:
  kubegate backstop policies/ > backstop.yaml
  kubectl get clusterpolicies -o yaml | kubegate backstop - | kubectl apply -f -

Give every mutating policy and exception too, and the flags that serve runs with: without them the
output may deny what kubegate allows. Rules that are left out are named on standard error.

Exit code: 0, or 1 under --strict when a rule is not enforced in full, or 2 on bad input.";

/// Print policies as ValidatingAdmissionPolicies, which the API server enforces by itself
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct BackstopCommand {
    /// Files or folders of policies and their exceptions; - is standard input
    #[arg(value_name = "POLICY", required = true)]
    policies: Vec<PathBuf>,
    /// Exit 1 unless every enforcing rule is translated in full
    #[arg(long)]
    strict: bool,
    /// kubegate's own namespace, which policies do not apply to
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = flags::namespace)]
    namespace: String,
    #[command(flatten)]
    judging: JudgingArgs,
}

impl BackstopCommand {
    pub(super) fn run(&self, notes: &mut Vec<String>) -> CommandResult {
        let documents = input::read(&self.policies)?;
        let set = PolicySet::new(input::compile(&self.judging, documents, notes)?);
        if set.policies().is_empty() {
            return Err(input::nothing_in(&self.policies, "policy"));
        }
        let exceptions = set
            .rules()
            .flat_map(|it| it.exceptions)
            .filter(|it| !it.has_expired());
        let ending = Vec::from_iter(exceptions.filter_map(|it| {
            let (key, end) = (&it.key, it.expires?);
            Some(format!("the exception {key} ends at {end}, and the API server has no clock: print these again then"))
        }));
        let exclusions = self.judging.exclusions(&self.namespace);
        let plan =
            Plan::new(&set, &exclusions, &self.namespace, &ServerFacts::default()).validating;
        let mut is_complete = ending.is_empty();
        notes.extend(ending);
        for (key, rules) in &plan.coverage {
            for rule in rules.iter().filter(|rule| !rule.is_complete()) {
                notes.push(format!("{} {key}: {rule}", key.kind.kind()));
                is_complete = false;
            }
        }
        if plan.coverage.is_empty() {
            let note = "no policy has an enforcing validate rule, so there is nothing to print";
            notes.push(note.to_owned());
        }
        // These get no instance label, or `serve` would delete them as its own leftovers.
        let label = json!({"metadata": {"labels": {MANAGED_BY: "kubegate"}}});
        let objects = plan
            .natives
            .into_values()
            .flat_map(|native| [native.policy(), native.binding]);
        let documents = objects.map(|mut object| {
            json_patch::merge(&mut object, &label);
            yaml::to_string(&object)
        });
        console::print(&Vec::from_iter(documents).join("---\n"))?;
        Ok(is_complete || !self.strict)
    }
}
