//! `kubegate compare`.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use super::render::{self, Sources};
use super::{Comparer, Comparison, Outcome};
use crate::admission::policies::ExceptionScope;
use crate::admission::probe::Probe;
use crate::cli::apply::{nothing_in, read};
use crate::cli::cluster_access::namespace;
use crate::cli::console::{self, Conclusion};
use crate::cli::ephemeral_proxy;
use crate::cli::judging::JudgingArgs;
use crate::cli::offline::Resource;
use crate::cli::personal::{self, ContextArgs, unusable};
use crate::cli::progress::Progress;
use crate::cli::serve_flags::exception_scope;
use crate::cluster::api::Api;
use crate::cluster::catalog::{self, Served};
use crate::cluster::kubeconfig::Context;
use crate::expr::glob::Glob;
use crate::k8s::documents::InputError;
use crate::policy::Compiled;

const EXAMPLES: &str = "\
Examples:
  kubegate compare -f manifests/
  kubegate compare -f manifests/ --proxy-context prod-kubegate --output json
  helm template ./chart | kubegate compare -f - --policies policies/ --namespace shop

Exit code: 0 when the paths agree, 1 when they do not, 2 on bad input or when nothing could be compared.";

/// Dry-run manifests through the proxy, at the API server and in the engine, side by side
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Compare {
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
    /// Show why each rule matched or not, its variables and exceptions, and where it failed
    #[arg(long)]
    explain: bool,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    #[command(flatten)]
    source: ContextArgs,
    #[command(flatten, next_help_heading = "Judging")]
    judging: JudgingArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    #[value(alias = "table")]
    Text,
    Json,
}

impl Compare {
    pub(crate) fn run(self) -> ExitCode {
        console::finish(|notes| personal::block_on(self.conclude(notes)))
    }

    async fn conclude(&self, notes: &mut Vec<String>) -> Conclusion {
        let files = self.source.files()?;
        let (direct, proxied) = files.direct_and_proxied(self.source.context.as_deref())?;
        let named = self
            .proxy_context
            .as_deref()
            .map(|name| files.context(Some(name)));
        let namespace = self
            .namespace
            .as_ref()
            .unwrap_or(&proxied.as_ref().unwrap_or(&direct).namespace)
            .clone();
        let proxied = named.transpose()?.or(proxied);
        if proxied
            .as_ref()
            .is_some_and(|proxied| proxied.name == direct.name)
        {
            let problem = "--proxy-context is also the server's context; name that with --context";
            return Err(InputError(problem.to_owned()));
        }
        let manifests = Resource::all(read(&self.filename)?, &namespace, notes)?;
        if manifests.is_empty() {
            return Err(nothing_in(&self.filename, "Kubernetes object"));
        }
        let (comparer, sources) = self.prepare(&direct, proxied.as_ref(), notes).await?;
        let mut progress = Progress::new(manifests.len());
        let mut comparisons = Vec::new();
        for manifest in &manifests {
            comparisons.push(comparer.compare(manifest, &namespace).await?);
            progress.show(comparisons.len());
        }
        drop(progress);
        self.report(&sources, &comparisons, notes)
    }

    async fn prepare(
        &self,
        direct: &Context,
        proxied: Option<&Context>,
        notes: &mut Vec<String>,
    ) -> Result<(Comparer, Sources), InputError> {
        let sessions = ephemeral_proxy::reach(direct).await?;
        let server = Api::new(sessions.clone());
        let catalog = catalog::fetch(&server).await.map_err(unusable)?;
        let policies = self.policies(&server, &catalog, notes).await?;
        let count = policies
            .iter()
            .filter(|each| matches!(each, Compiled::Policy(_)))
            .count();
        let origin = if self.policies.is_empty() {
            "the cluster's policies"
        } else {
            "--policies"
        };
        let probe = self.explain.then(|| Arc::new(Probe::default()));
        let parts = personal::proxy_parts(&self.judging, server, policies, probe)?;
        let proxy = match proxied {
            Some(context) => ephemeral_proxy::reach(context).await?,
            None => ephemeral_proxy::reach_ephemeral(Arc::clone(&parts), sessions, direct).await?,
        };
        let sources = Sources {
            proxy: proxied.map_or(format!("a temporary one, with {origin}"), |context| {
                format!("the context {}", context.name)
            }),
            server: format!("the context {}", direct.name),
            offline: format!("{origin} ({count})"),
        };
        let ignored = self
            .ignore_field
            .iter()
            .map(|field| Glob::new(field))
            .collect();
        let comparer = Comparer::new(
            &parts,
            (Api::new(proxy), proxied.is_none()),
            catalog,
            ignored,
        )
        .await;
        Ok((comparer.map_err(unusable)?, sources))
    }

    async fn policies(
        &self,
        server: &Api,
        catalog: &[Served],
        notes: &mut Vec<String>,
    ) -> Result<Vec<Compiled>, InputError> {
        if !self.policies.is_empty() {
            return personal::read_policies(&self.judging, &self.policies, notes);
        }
        let source = personal::ClusterPolicies {
            judging: &self.judging,
            exceptions: self.exception_namespace.as_ref(),
            otherwise: "give them with --policies",
        };
        source.fetch(server, catalog, notes).await
    }

    fn report(
        &self,
        sources: &Sources,
        comparisons: &[Comparison],
        notes: &mut Vec<String>,
    ) -> Conclusion {
        let page = match self.output {
            Output::Text => render::text(sources, comparisons, console::has_colour(&io::stdout())),
            Output::Json => render::json(sources, comparisons),
        };
        console::print(io::stdout(), &page)?;
        let skipped = |each: &Comparison| {
            Some(format!(
                "{} is skipped: {}",
                each.object,
                each.reason.as_ref()?
            ))
        };
        notes.extend(comparisons.iter().filter_map(skipped));
        if render::count(comparisons, Outcome::Skipped) == comparisons.len() {
            return Err(InputError("no object could be compared".to_owned()));
        }
        Ok(render::count(comparisons, Outcome::Disagree) == 0)
    }
}
