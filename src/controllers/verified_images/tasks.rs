//! The work that may take long, and so runs beside the reconciliations.

use std::sync::{Arc, Weak};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use super::Parts;
use super::ledger::{Candidate, Verdict};
use super::workloads::{self, Named};
use crate::admission::backstop::images::ListId;
use crate::admission::backstop::images::requests::now;
use crate::admission::policies::Snapshot;
use crate::cluster::api::ApiError;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::engine::{ImageRule, Lookups, ResolvedTrust, Status};
use crate::k8s::support::one_line;
use crate::policy::Policy;

const MAX_CAUSE: usize = 600;

pub(super) enum Done {
    Trust(ListId, Weak<Policy>, ResolvedTrust),
    /// With the seconds that it took.
    Workloads(Result<Named, ApiError>, i64),
    Verdict(Job, Verdict),
}

pub(super) struct Job {
    pub(super) list: ListId,
    /// The list's, when it began.
    pub(super) trust: String,
    pub(super) candidate: Candidate,
    /// The key of the request that it answers.
    pub(super) request: Option<String>,
}

pub(super) struct Tasks {
    parts: Parts,
    sender: UnboundedSender<Done>,
    results: UnboundedReceiver<Done>,
    reading: Option<AbortOnDropHandle<()>>,
}

impl Tasks {
    pub(super) fn new(parts: &Parts) -> Self {
        let (sender, results) = unbounded_channel();
        Self {
            parts: parts.clone(),
            sender,
            results,
            reading: None,
        }
    }

    pub(super) fn next(&mut self) -> Option<Done> {
        self.results.try_recv().ok()
    }

    fn reporter(&self) -> impl FnOnce(Done) + use<> {
        let (sender, finished) = (self.sender.clone(), self.parts.finished.clone());
        move |done| {
            // Nobody listens once the term is over.
            drop(sender.send(done));
            finished.send_replace(());
        }
    }

    fn with_rule(
        &self,
        snapshot: &Arc<Snapshot>,
        id: &ListId,
        work: impl FnOnce(ImageRule, &dyn Lookups) -> Done + Send + 'static,
    ) {
        let (snapshot, id, report) = (Arc::clone(snapshot), id.clone(), self.reporter());
        let cluster = Arc::clone(&self.parts.cluster);
        tokio::task::spawn_blocking(move || {
            let lookups = LookupScope::new(&cluster.lookups, Authorization::Confirmed);
            if let Some(rule) = id.rules(&snapshot.set).find_map(ImageRule::of) {
                report(work(rule, &lookups));
            }
        });
    }

    pub(super) fn read_trust(&self, snapshot: &Arc<Snapshot>, id: &ListId) {
        let own = id.clone();
        self.with_rule(snapshot, id, move |rule, lookups| {
            Done::Trust(own, Arc::downgrade(rule.policy), rule.trust(lookups))
        });
    }

    pub(super) fn verify(
        &self,
        snapshot: &Arc<Snapshot>,
        id: &ListId,
        trust: &str,
        candidate: Candidate,
        request: Option<String>,
    ) {
        let job = Job {
            list: id.clone(),
            trust: trust.to_owned(),
            candidate,
            request,
        };
        self.with_rule(snapshot, id, move |rule, lookups| {
            let verdict = verdict(rule, &job.candidate, lookups);
            Done::Verdict(job, verdict)
        });
    }

    pub(super) fn read_workloads(&mut self) {
        let (api, report) = (self.parts.cluster.api.clone(), self.reporter());
        self.reading = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let began = now();
            let named = workloads::read(&api).await;
            report(Done::Workloads(named, (now() - began - 1).max(0)));
        })));
    }
}

/// An error may be that of one use's credentials, so the next is tried.
fn verdict(rule: ImageRule, candidate: &Candidate, lookups: &dyn Lookups) -> Verdict {
    let (mut failure, mut error) = (None, None);
    for by in &candidate.uses {
        match rule.verify(&candidate.image, &by.namespace, &by.pull_secrets, lookups) {
            Ok(()) => return Verdict::Passed(by.clone()),
            Err((Status::Error, cause)) => drop(error.get_or_insert(cause)),
            Err((_, cause)) => drop(failure.get_or_insert(cause)),
        }
    }
    match failure {
        Some(cause) => Verdict::Failed(one_line(&cause, MAX_CAUSE)),
        None => Verdict::Unknown(one_line(&error.unwrap_or_default(), MAX_CAUSE)),
    }
}
