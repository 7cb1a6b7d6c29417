//! The requests that fire a generate or mutate-existing rule for which a watch shows too little.
//!
//! They wait in the memory of the replica that saw them. So one can be lost, and that is told.

mod handover;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::warn;

use super::metrics::Metrics;
use crate::cluster::lookup_scope::size;
use crate::cluster::queue::Queue;
use crate::engine::Request;
use crate::k8s::pointer::items;
use crate::policy::{Key, PolicySet};
pub(crate) use handover::{DIGEST, HOOK, digest};

/// In bytes of memory.
const CAPACITY: usize = 32 << 20;
/// For all but the objects.
const OVERHEAD: usize = 4096;

pub(crate) struct TriggerRequest {
    pub(crate) request: Request,
    /// Those whose rules it may still fire.
    pub(crate) policies: Vec<Key>,
    /// The rules that another attempt must not repeat.
    pub(crate) finished: BTreeSet<String>,
    /// For each rule that failed, the uids of the targets that it did patch.
    pub(crate) patched: BTreeMap<String, BTreeSet<String>>,
    /// Set until the write is known to be stored: where to read its object.
    pub(crate) unconfirmed: Option<String>,
    pub(crate) seen: Timestamp,
    size: usize,
    _open: Arc<()>,
}

pub(crate) struct Triggers {
    /// Each request has a key of its own.
    pub(crate) queue: Arc<Queue<u64, TriggerRequest>>,
    serial: AtomicU64,
    /// Each request holds a copy, while it waits and while its rules run.
    open: Arc<()>,
    /// When each policy last lost a request here, until that is published.
    pub(crate) dropped: watch::Sender<BTreeMap<Key, Timestamp>>,
    pub(crate) metrics: Arc<Metrics>,
    registration: handover::Registration,
}

/// An eviction carries its own options.
fn is_dry_run(request: &Request) -> bool {
    request.dry_run() || !items(request.object(), "/deleteOptions/dryRun").is_empty()
}

impl Triggers {
    pub(crate) fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            queue: Arc::new(Queue::weighted(CAPACITY, |it| it.size)),
            serial: AtomicU64::new(0),
            open: Arc::default(),
            dropped: watch::Sender::default(),
            metrics,
            registration: handover::Registration::default(),
        }
    }

    /// It never waits.
    pub(crate) fn offer(&self, request: Request, set: &PolicySet, unconfirmed: Option<String>) {
        if is_dry_run(&request) {
            return;
        }
        let selection = set.select_by_request(request.target());
        let mut policies =
            Vec::from_iter(selection.rules().iter().map(|it| it.policy.key().clone()));
        policies.dedup();
        let item = TriggerRequest {
            size: OVERHEAD + size(request.object()) + size(request.old_object()),
            request,
            policies: policies.clone(),
            finished: BTreeSet::new(),
            patched: BTreeMap::new(),
            unconfirmed,
            seen: Timestamp::now(),
            _open: Arc::clone(&self.open),
        };
        let (key, subject) = (
            self.serial.fetch_add(1, Ordering::Relaxed),
            subject(&item.request),
        );
        if !self.queue.push(key, Some(item), Instant::now()) {
            self.note_dropped(&subject, &policies, "queue_full", "too many are waiting");
        }
    }

    /// Gives those that wait a last chance, since no other replica knows of them.
    pub(crate) async fn finish(&self, grace: Duration) {
        let deadline = Instant::now() + grace;
        while Arc::strong_count(&self.open) > 1 && Instant::now() < deadline {
            tokio::time::sleep(grace / 50).await;
        }
        let requests = Arc::strong_count(&self.open) - 1;
        if requests > 0 {
            warn!(
                requests,
                "dropped requests that may have fired a rule: kubegate is stopping"
            );
        }
    }

    pub(crate) fn give_up(&self, item: &TriggerRequest, cause: &str) {
        self.note_dropped(&subject(&item.request), &item.policies, "failed", cause);
    }

    fn note_dropped(&self, request: &str, policies: &[Key], outcome: &'static str, cause: &str) {
        self.metrics.trigger_request(outcome);
        let names = Vec::from_iter(policies.iter().map(ToString::to_string)).join(",");
        warn!(
            request,
            policies = names,
            "dropped a request that may have fired a rule: {cause}"
        );
        let now = Timestamp::now();
        (self.dropped).send_modify(|all| all.extend(policies.iter().map(|key| (key.clone(), now))));
    }
}

fn subject(request: &Request) -> String {
    let target = request.target();
    let resource = format!("{}/{}", target.resource, target.subresource);
    let (operation, resource) = (target.operation.as_str(), resource.trim_end_matches('/'));
    format!(
        "{operation} {resource} {}/{}",
        target.object_namespace(),
        request.name()
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::engine::RequestParts;
    use crate::k8s::attributes::{Gvk, Operation, Target};
    use crate::policy::{Options, compile};

    fn set(filter: serde_json::Value) -> PolicySet {
        let generate =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": "a", "name": "c"});
        let document = json!({
            "apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"},
            "spec": {"background": false, "rules": [{"name": "r", "match": {"any": [filter]}, "generate": generate}]},
        });
        PolicySet::new([compile(&document, &Options::default())])
    }

    fn pod(line: &str) -> Target {
        let (operation, subresource) = line.split_once(' ').unwrap_or((line, ""));
        Target {
            group: String::new(),
            version: "v1".to_owned(),
            kind: "Pod".to_owned(),
            resource: "pods".to_owned(),
            subresource: subresource.to_owned(),
            namespace: "a".to_owned(),
            operation: Operation::parse(operation).unwrap(),
        }
    }

    #[test]
    fn only_what_no_watch_shows_is_taken_from_requests() {
        let all = [
            "CREATE",
            "UPDATE",
            "DELETE",
            "UPDATE status",
            "CREATE eviction",
            "CONNECT exec",
        ];
        let kinds = |kinds: &[&str]| json!({"resources": {"kinds": kinds}});
        let by_user = |operations: &[&str]| json!({"clusterRoles": ["edit"], "resources": {"kinds": ["Pod"], "operations": operations}});
        for (filter, is_watched, taken) in [
            (kinds(&["Pod"]), true, ""),
            (kinds(&["*"]), true, ""),
            (kinds(&["*/*"]), true, "CREATE eviction"),
            (
                kinds(&["Pod/*"]),
                false,
                "UPDATE status,CREATE eviction,CONNECT exec",
            ),
            (kinds(&["Pod/status"]), false, "UPDATE status"),
            (kinds(&["Pod", "Pod/exec"]), true, "CONNECT exec"),
            (by_user(&[]), false, "CREATE,UPDATE"),
            (by_user(&["DELETE"]), false, "DELETE"),
        ] {
            let set = set(filter.clone());
            let found = all
                .into_iter()
                .filter(|it| !set.select_by_request(&pod(it)).is_empty());
            let rule = set.background_rules().next().unwrap().rule;
            assert_eq!(
                (!rule.needs_request(), &*Vec::from_iter(found).join(",")),
                (is_watched, taken),
                "{filter}"
            );
        }
    }

    #[tokio::test]
    async fn a_full_queue_drops_a_request_and_says_whose_it_was() {
        let triggers = Triggers::new(Arc::new(Metrics::new()));
        let set = set(json!({"resources": {"kinds": ["Pod/eviction"]}}));
        for object in [
            json!({"deleteOptions": {"dryRun": ["All"]}}),
            json!("x".repeat(CAPACITY)),
        ] {
            assert!(triggers.dropped.borrow().is_empty());
            let request = Request::new(RequestParts {
                uid: String::new(),
                target: pod("CREATE eviction"),
                name: "p".to_owned(),
                object_kind: Gvk::default(),
                user: None,
                object,
                old_object: json!(null),
                options: json!(null),
                dry_run: false,
            });
            triggers.offer(request, &set, None);
        }
        assert_eq!(
            (triggers.queue.weight(), triggers.dropped.borrow().len()),
            (0, 1)
        );
        let counted = r#"kubegate_trigger_requests_total{outcome="queue_full"} 1"#;
        assert!(triggers.metrics.render().unwrap().contains(counted));
    }
}
