//! What the commands that act with a person's own kubeconfig have in common.

use std::path::PathBuf;
use std::sync::Arc;

use super::compare;
use super::judging::JudgingArgs;
use crate::admission::metrics::Metrics;
use crate::admission::policies::{ExceptionScope, Policies};
use crate::admission::probe::Probe;
use crate::admission::report::{Links, Recorder};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::Served;
use crate::cluster::kubeconfig::Files;
use crate::k8s::documents;
use crate::k8s::documents::InputError;
use crate::net::shards;
use crate::policy::{self, Compiled};
use crate::proxy::Parts;

#[derive(clap::Args)]
pub(super) struct ContextArgs {
    /// Your kubeconfig [default: as kubectl]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context with the cluster and your credentials [default: the current one]
    #[arg(long, value_name = "NAME")]
    pub(super) context: Option<String>,
}

impl ContextArgs {
    pub(super) fn is_given(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub(super) fn files(&self) -> Result<Files, InputError> {
        Files::read(self.kubeconfig.as_deref())
    }
}

pub(super) fn read_policies(
    judging: &JudgingArgs,
    paths: &[PathBuf],
    notes: &mut Vec<String>,
) -> Result<Vec<Compiled>, InputError> {
    let mut documents = documents::read(paths)?;
    notes.extend(judging.selector().narrow(&mut documents));
    let compiled = policy::compile_documents(&documents, &judging.options())?;
    if !compiled
        .iter()
        .any(|each| matches!(each, Compiled::Policy(_)))
    {
        return Err(InputError(format!(
            "--policies: no policy was found in {paths:?}{}",
            judging.narrowing()
        )));
    }
    notes.extend(
        compiled
            .iter()
            .flat_map(Compiled::warnings)
            .map(ToString::to_string),
    );
    Ok(compiled)
}

pub(super) fn unusable(error: ApiError) -> InputError {
    InputError(error.to_string())
}

/// For a command that was given no policies.
pub(super) struct ClusterPolicies<'a> {
    pub(super) judging: &'a JudgingArgs,
    pub(super) exceptions: Option<&'a ExceptionScope>,
    /// What to do if there are none to be had.
    pub(super) otherwise: &'static str,
}

impl ClusterPolicies<'_> {
    pub(super) async fn fetch(
        &self,
        server: &Api,
        catalog: &[Served],
        notes: &mut Vec<String>,
    ) -> Result<Vec<Compiled>, InputError> {
        let (judging, otherwise) = (self.judging, self.otherwise);
        let exceptions = self.exceptions.unwrap_or(&ExceptionScope::Nowhere);
        let (options, selector) = (judging.options(), judging.selector());
        let fetched =
            compare::policies::fetch(server, catalog, &options, exceptions, &selector).await;
        let policies = fetched.map_err(|error| {
            InputError(format!(
                "cannot read the cluster's policies: {error}\n{otherwise}"
            ))
        })?;
        if policies.is_empty() {
            return Err(InputError(format!(
                "the cluster has no policies{}; {otherwise}",
                judging.narrowing()
            )));
        }
        notes.extend((policies.iter().flat_map(Compiled::problems)).map(ToString::to_string));
        Ok(policies)
    }
}

/// For a proxy that writes nothing of its own to the cluster.
pub(super) fn proxy_parts(
    judging: &JudgingArgs,
    api: Api,
    policies: Vec<Compiled>,
    probe: Option<Arc<Probe>>,
) -> Result<Arc<Parts>, InputError> {
    let metrics = Arc::new(Metrics::new());
    let links = Links::load(&[]).map_err(InputError)?;
    let overrides = probe.as_ref().map(|probe| Arc::clone(&probe.overrides));
    let policies = Policies::fixed(judging.options(), policies, Arc::clone(&metrics));
    Ok(Arc::new(Parts {
        cluster: Arc::new(judging.cluster(api).for_a_person(overrides)),
        policies: Arc::new(policies),
        exclusions: Arc::new(judging.exclusions("")),
        recorder: Arc::new(Recorder::new(
            Arc::clone(&metrics),
            links,
            Vec::new(),
            false,
        )),
        metrics,
        pause: Arc::default(),
        backstop: None,
        webhook: None,
        probe,
        observes: false,
    }))
}

pub(super) fn block_on<T>(
    work: impl Future<Output = Result<T, InputError>>,
) -> Result<T, InputError> {
    let runtime = shards::runtime(shards::count())
        .build()
        .map_err(|error| InputError(error.to_string()))?;
    let outcome = runtime.block_on(work);
    // A credential plugin may be waiting for an answer that nobody needs any more.
    runtime.shutdown_background();
    outcome
}
