//! What makes a controller reconcile, besides its own timer.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{BoxStream, unfold};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::admission::policies::Policies;
use crate::cluster::api::Api;
use crate::cluster::shared_watches::Change;
use crate::k8s::collection::Collection;

/// Gives the keys to reconcile.
pub(crate) type Trigger<K = ()> = BoxStream<'static, K>;

pub(crate) fn changes<T: Send + Sync + 'static>(receiver: watch::Receiver<T>) -> Trigger {
    let next = async |mut receiver: watch::Receiver<T>| {
        receiver.changed().await.ok().map(|()| ((), receiver))
    };
    unfold(receiver, next).boxed()
}

/// Passes on only the ticks at which `value` has changed.
pub(crate) fn distinct<T: PartialEq + Send + 'static>(
    trigger: Trigger,
    value: impl Fn() -> T + Send + 'static,
) -> Trigger {
    let mut last = value();
    let has_changed = move |(): &()| ready(std::mem::replace(&mut last, value()) != last);
    trigger.filter(has_changed).boxed()
}

/// Ticks once `trigger` has been still for `quiet`, or has kept ticking for `longest`.
pub(crate) fn debounced(trigger: Trigger, quiet: Duration, longest: Duration) -> Trigger {
    let next = move |mut trigger: Trigger| async move {
        trigger.next().await?;
        let latest = Instant::now() + longest;
        while Instant::now() < latest {
            let deadline = latest.min(Instant::now() + quiet);
            if timeout_at(deadline, trigger.next()).await != Ok(Some(())) {
                break;
            }
        }
        Some(((), trigger))
    };
    unfold(trigger.fuse().boxed(), next).boxed()
}

/// Ticks when another set of policies comes into force.
pub(crate) fn policy_set(policies: &Arc<Policies>) -> Trigger {
    let (ticks, policies) = (changes(policies.changes()), Arc::clone(policies));
    distinct(ticks, move || Some(policies.current()?.revision.clone()))
}

/// Ticks when an object whose name is `wanted` has changed, or may have.
pub(crate) fn objects(api: &Api, collection: Collection<'_>, wanted: fn(&str) -> bool) -> Trigger {
    let (sender, receiver) = watch::channel(());
    let subscription = api.subscribe(collection, move |change| {
        if !matches!(change, Change::Object { name, .. } if !wanted(name)) {
            sender.send_replace(());
        }
    });
    let keep_subscribed = move |()| {
        let _held = &subscription;
    };
    changes(receiver).map(keep_subscribed).boxed()
}
