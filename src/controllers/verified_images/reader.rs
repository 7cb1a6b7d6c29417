//! Tells this replica which digests the native policies hold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use crate::admission::backstop::images::list::List;
use crate::admission::backstop::images::{ListId, Stored, StoredList};
use crate::admission::backstop::{Backstop, SERVER_LAG};
use crate::admission::policies::Policies;
use crate::cluster::Cluster;
use crate::cluster::owned::may_be_ours;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::k8s::admission::{BINDINGS, POLICIES, matches_nothing};

/// What the API server takes to compile each entry of a list, with room to spare.
const COMPILE_TIME: Duration = Duration::from_micros(100);
/// A busy server picks a list up late, and then denies the first Pod of a rollout.
const BUSY_MARGIN: Duration = Duration::from_millis(600);

pub(crate) struct ListReader {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) policies: Arc<Policies>,
    pub(crate) backstop: Arc<Backstop>,
}

impl Controller for ListReader {
    const NAME: &str = "verified-images-reader";
    const JOB: &str = "read which verified images the API server admits";
    const MIN_INTERVAL: Duration = Duration::from_millis(100);

    fn triggers(&self) -> Vec<Trigger> {
        vec![
            triggers::policy_set(&self.policies),
            triggers::changes(self.backstop.replanned.subscribe()),
            triggers::objects(&self.cluster.api, POLICIES, may_be_ours),
            triggers::objects(&self.cluster.api, BINDINGS, may_be_ours),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let Some(snapshot) = self.policies.current() else {
            return Ok(None);
        };
        let (api, before) = (&self.cluster.api, &self.backstop.images.stored);
        let (before, mut lists) = (Arc::clone(&before.borrow()), BTreeMap::new());
        let wanted = super::lists(&self.cluster, &self.backstop, &snapshot).await?;
        let wanted = Vec::from_iter(wanted);
        for of_policy in wanted.chunk_by(|(_, a), (_, b)| a == b) {
            let name = of_policy.first().map_or("", |(_, name)| name);
            let policy: Value = api.find(&POLICIES.item(name)).await?.unwrap_or_default();
            let binding: Option<Value> = api.find(&BINDINGS.item(name)).await?;
            let read = |(id, _): &(ListId, _)| (id.clone(), List::read(&policy, &id.variable()));
            let found = Vec::from_iter(of_policy.iter().map(read));
            let count: usize = found.iter().map(|(_, it)| it.entries.len()).sum();
            let compiling = COMPILE_TIME * count.try_into().unwrap_or(0);
            let from = Instant::now() + SERVER_LAG + BUSY_MARGIN + compiling;
            for (id, list) in found {
                let known = |image: &str| Some(before.lists.get(&id)?.images.get(image)?.0);
                let images = list.entries.into_iter().map(|(image, entry)| {
                    let from = known(&image).unwrap_or(from);
                    (image, (from, entry.wanted))
                });
                let list = StoredList {
                    images: images.collect(),
                    is_bound: binding.as_ref().is_some_and(|it| !matches_nothing(it)),
                };
                lists.insert(id, list);
            }
        }
        let snapshot = Arc::downgrade(&snapshot);
        (self.backstop.images.stored).send_replace(Arc::new(Stored { snapshot, lists }));
        Ok(None)
    }
}
