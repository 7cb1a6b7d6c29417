//! The parts of a proxy that runs with the user's own kubeconfig.

use std::sync::Arc;

use super::judging::JudgingArgs;
use crate::admission::metrics::Metrics;
use crate::admission::policies::Policies;
use crate::admission::probe::Probe;
use crate::admission::report::{Links, Recorder};
use crate::cluster::api::Api;
use crate::k8s::documents::InputError;
use crate::policy::Compiled;
use crate::proxy::Parts;

/// Such a proxy writes no Events, reports or registrations to the cluster.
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
    let recorder = Recorder::new(Arc::clone(&metrics), links, Vec::new(), false);
    Ok(Arc::new(Parts {
        cluster: Arc::new(judging.cluster(api, None)?.for_a_person(overrides)),
        policies: Arc::new(policies),
        exclusions: Arc::new(judging.exclusions("")),
        recorder: Arc::new(recorder),
        metrics,
        pause: Arc::default(),
        backstop: None,
        webhook: None,
        rights: None,
        triggers: None,
        probe,
        observes: false,
    }))
}
