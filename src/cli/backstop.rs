//! `kubegate backstop`: prints the native policies that `serve --backstop` would install.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::json;

use super::apply::{nothing_in, read};
use super::console::{self, Conclusion};
use super::judging::JudgingArgs;
use crate::admission::backstop::Plan;
use crate::cluster::owned::MANAGED_BY;
use crate::k8s::yaml;
use crate::policy::{self, Compiled, PolicySet};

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
pub(super) struct Backstop {
    /// Files or folders of policies and their exceptions; - is standard input
    #[arg(value_name = "POLICY", required = true)]
    policies: Vec<PathBuf>,
    /// Exit 1 unless every enforcing rule is translated in full
    #[arg(long)]
    strict: bool,
    /// kubegate's own namespace, which policies do not apply to
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = super::cluster_access::namespace)]
    pub(crate) namespace: String,
    #[command(flatten)]
    judging: JudgingArgs,
}

impl Backstop {
    pub(super) fn run(self) -> ExitCode {
        console::finish(|notes| self.conclude(notes))
    }

    fn conclude(&self, notes: &mut Vec<String>) -> Conclusion {
        let options = self.judging.options();
        let mut documents = read(&self.policies)?;
        notes.extend(self.judging.selector().narrow(&mut documents));
        let compiled = policy::compile_documents(&documents, &options)?;
        notes.extend(
            compiled
                .iter()
                .flat_map(Compiled::warnings)
                .map(ToString::to_string),
        );
        let set = PolicySet::new(compiled);
        if set.policies().is_empty() {
            return Err(nothing_in(&self.policies, "policy"));
        }
        let plan = Plan::new(
            &set,
            &self.judging.exclusions(&self.namespace),
            &self.namespace,
            None,
        );
        let mut is_complete = true;
        for (key, rules) in &plan.coverage {
            for rule in rules.iter().filter(|rule| !rule.is_complete()) {
                notes.push(format!("{} {key}: {rule}", key.kind.kind()));
                is_complete = false;
            }
        }
        if plan.coverage.is_empty() {
            notes.push(
                "no policy has an enforcing validate rule, so there is nothing to print".to_owned(),
            );
        }
        // With no instance label, `serve` does not take these for leftovers of its own.
        let label = json!({"metadata": {"labels": {MANAGED_BY: "kubegate"}}});
        let objects = plan
            .natives
            .into_values()
            .flat_map(|native| [native.policy, native.binding]);
        let documents = objects.map(|mut object| {
            json_patch::merge(&mut object, &label);
            yaml::to_string(&object)
        });
        console::print(io::stdout(), &Vec::from_iter(documents).join("---\n"))?;
        Ok(is_complete || !self.strict)
    }
}
