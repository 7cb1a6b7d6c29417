//! `kubegate compare`.

mod comparison;
mod denials;
mod differences;
mod render;

use std::path::PathBuf;
use std::sync::Arc;

use super::cluster_access::ContextArgs;
use super::console::{self, CommandResult};
use super::dry_run::ApiServer;
use super::flags::{exception_scope, namespace};
use super::input;
use super::judging::JudgingArgs;
use super::offline::FileResource;
use super::progress::ProgressBar;
use crate::admission::policies::ExceptionScope;
use crate::cluster::discovery::Discovery;
use crate::cluster::kubeconfig::Context;
use crate::expr::glob::Glob;
use crate::k8s::documents::InputError;
use comparison::{Agreement, Comparer, PerPath};

const EXAMPLES: &str = "\
Examples:
  kubegate compare -f manifests/
  kubegate compare -f manifests/ --proxy-context prod-kubegate --output json
  helm template ./chart | kubegate compare -f - --policies policies/ --namespace shop

Exit code: 0 when the paths agree, 1 when they do not, 2 on bad input or when nothing could be compared.";

/// Dry-run manifests through the proxy, at the API server and in the engine, side by side
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Compare {
    /// A file or folder of manifests; - is standard input
    #[arg(short, long, value_name = "MANIFESTS", required = true)]
    filename: Vec<PathBuf>,
    /// The namespace of manifests that name none [default: the context's]
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// The context of a running proxy [default: start a temporary one]
    #[arg(long, value_name = "NAME")]
    proxy_context: Option<String>,
    /// Policies for the engine and a temporary proxy [default: the cluster's]
    #[arg(long, value_name = "PATH")]
    policies: Vec<PathBuf>,
    /// The namespace whose PolicyExceptions in the cluster count, or * for all [default: none]
    #[arg(long, value_name = "NAME", value_parser = exception_scope)]
    exception_namespace: Option<ExceptionScope>,
    /// A field to leave out, such as a time that a policy sets, as in 'metadata.annotations.*-at'
    #[arg(long, value_name = "GLOB")]
    ignore_field: Vec<String>,
    /// Show where each rule failed, with its variables and exceptions
    #[arg(long)]
    explain: bool,
    /// With --explain, show every rule and step
    #[arg(short, long)]
    verbose: bool,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: CompareFormat,
    #[command(flatten)]
    source: ContextArgs,
    #[command(flatten, next_help_heading = "Judging")]
    judging: JudgingArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CompareFormat {
    #[value(alias = "table")]
    Text,
    Json,
}

impl Compare {
    pub(super) async fn run(&self, notes: &mut Vec<String>) -> CommandResult {
        let files = self.source.files()?;
        let (direct, mut proxied) = files.direct_and_proxied(self.source.context.as_deref())?;
        let current = &proxied.as_ref().unwrap_or(&direct).namespace;
        let namespace = self.namespace.as_ref().unwrap_or(current).clone();
        if let Some(name) = &self.proxy_context {
            proxied = Some(files.context(Some(name))?);
        }
        if proxied.as_ref().is_some_and(|it| it.name == direct.name) {
            let problem = "--proxy-context is also the server's context; name that with --context";
            return Err(InputError(problem.to_owned()));
        }
        let manifests = input::manifests(&self.filename, &namespace, notes)?;
        let about = (&*manifests, &*namespace);
        let (comparer, sources) = (self.connect(&direct, proxied.as_ref(), about, notes)).await?;
        let mut progress = ProgressBar::new(manifests.len());
        let mut comparisons = Vec::new();
        for manifest in manifests {
            comparisons.push(comparer.compare(manifest, &namespace).await?);
            progress.show(comparisons.len());
        }
        drop(progress);

        let colour = console::has_colour(&std::io::stdout());
        console::print(&match self.output {
            CompareFormat::Text => render::text(&sources, &comparisons, self.verbose, colour),
            CompareFormat::Json => render::json(&sources, &comparisons),
        })?;
        for comparison in &comparisons {
            if let Some(reason) = &comparison.reason {
                notes.push(format!("{} is skipped: {reason}", comparison.object));
            }
        }
        if comparisons
            .iter()
            .all(|it| it.outcome == Agreement::Skipped)
        {
            return Err(InputError("no object could be compared".to_owned()));
        }
        Ok(comparisons
            .iter()
            .all(|it| it.outcome != Agreement::Disagree))
    }

    /// Also returns a description of where each path leads.
    async fn connect(
        &self,
        direct: &Context,
        proxied: Option<&Context>,
        about: (&[FileResource], &str),
        notes: &mut Vec<String>,
    ) -> Result<(Comparer, PerPath<String>), InputError> {
        let server = ApiServer::connect(direct, &self.judging).await?;
        let (policies, origin, is_partial) = if self.policies.is_empty() {
            let exceptions = self.exception_namespace.as_ref();
            let advice = "give them with --policies";
            let stored = server.policies(exceptions, about, advice, notes).await?;
            let origin = match stored.is_partial {
                true => "the cluster's policies that you may read",
                false => "the cluster's policies",
            };
            (stored.compiled, origin, stored.is_partial)
        } else {
            let given = input::policies_flag(&self.judging, &self.policies, notes)?;
            (given, "--policies", false)
        };
        let sources = PerPath {
            proxy: match proxied {
                Some(context) => format!("the context {}", context.name),
                None => format!("a temporary one, with {origin}"),
            },
            server: format!("the context {}", direct.name),
            offline: format!("{origin} ({})", input::count_policies(&policies)),
        };
        let probe = self.explain.then(Arc::default);
        let runner = server.dry_runner(policies, probe.clone(), proxied).await?;
        let comparer = Comparer {
            behind_proxy: Discovery::new(runner.proxy.clone()),
            runner,
            probe,
            is_partial,
            is_ephemeral: proxied.is_none(),
            ignored: self.ignore_field.iter().map(|it| Glob::new(it)).collect(),
        };
        Ok((comparer, sources))
    }
}
