//! The digests that have passed each enforcing image rule, which the API server admits by itself.
//!
//! Only the leader writes them, and only what it has verified itself. Any replica may ask for one.

pub(crate) mod command;
pub(crate) mod list;
pub(crate) mod requests;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use self::list::List;
use crate::admission::policies::Snapshot;
use crate::engine::native::verified_images;
use crate::engine::{Exclusions, ImageRule};
use crate::policy::{Key, Policy, PolicySet, Selected};

/// For the controllers that write the lists out. The one that keeps them needs a few reads.
const PATIENCE: Duration = Duration::from_secs(2);

/// An image rule shares one list with its copies for controllers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ListId {
    pub(crate) key: Key,
    pub(crate) rule: Arc<str>,
}

impl ListId {
    /// `None` unless the rule verifies images.
    pub(crate) fn of(Selected { policy, rule, .. }: Selected) -> Option<Self> {
        rule.body.image_verification().map(|_| Self {
            key: policy.key().clone(),
            rule: Arc::clone(&rule.original),
        })
    }

    pub(crate) fn variable(&self) -> String {
        verified_images::variable(&self.rule)
    }

    /// The rule and its copies.
    pub(crate) fn rules<'s>(&self, set: &'s PolicySet) -> impl Iterator<Item = Selected<'s>> {
        (set.rules()).filter(move |it| Self::of(*it).as_ref() == Some(self))
    }

    pub(crate) fn reach<'s>(&self, set: &'s PolicySet, exclusions: &'s Exclusions) -> Reach<'s> {
        let mut namespaces = self.rules(set).map(|it| it.namespaces());
        Reach {
            namespaces: namespaces.try_fold(BTreeSet::new(), |all, own| Some(&all | &own?)),
            excluded: exclusions.whole_namespaces(),
            rule: self.rules(set).find_map(ImageRule::of),
        }
    }
}

/// The namespaces in which a list's rule may match.
pub(crate) struct Reach<'s> {
    namespaces: Option<BTreeSet<String>>,
    excluded: Vec<&'s str>,
    rule: Option<ImageRule<'s>>,
}

impl<'s> Reach<'s> {
    pub(crate) fn rule(&self, namespace: &str) -> Option<ImageRule<'s>> {
        let is_named = (self.namespaces.as_ref()).is_none_or(|all| all.contains(namespace));
        (self.rule).filter(|_| is_named && !self.excluded.contains(&namespace))
    }
}

impl fmt::Display for ListId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.key.kind.kind(), self.key)?;
        match &*self.rule {
            "" => Ok(()),
            rule => write!(out, " rule {rule}"),
        }
    }
}

/// A list as the leader wants it stored.
#[derive(Clone)]
pub(crate) struct Kept {
    pub(crate) list: Arc<List>,
    /// The version of the policy that `trust` was worked out for.
    pub(crate) policy: Weak<Policy>,
    pub(crate) trust: String,
    /// Whether the policy has just changed, and what is running has yet to be verified under it.
    pub(crate) is_catching_up: bool,
    /// Why good images may be denied, as a reason and a message.
    pub(crate) problem: Option<(&'static str, String)>,
}

impl Kept {
    pub(crate) fn is_for(&self, set: &PolicySet) -> bool {
        (set.policies().iter()).any(|it| std::ptr::eq(Arc::as_ptr(it), self.policy.as_ptr()))
    }
}

pub(crate) type ListStates = BTreeMap<ListId, (bool, Option<(&'static str, String)>)>;
pub(crate) type KeptLists = Arc<BTreeMap<ListId, Kept>>;

/// What this replica has read from the native policies.
#[derive(Default)]
pub(crate) struct Stored {
    /// The policies that call for just these lists.
    pub(crate) snapshot: Weak<Snapshot>,
    pub(crate) lists: BTreeMap<ListId, StoredList>,
}

#[derive(Default)]
pub(crate) struct StoredList {
    /// For each image: when the server surely admits it, and its entry's `wanted`.
    pub(crate) images: HashMap<String, (Instant, i64)>,
    /// False while the native policy stands by for the webhook.
    pub(crate) is_bound: bool,
}

#[derive(Default)]
pub(crate) struct VerifiedImages {
    /// Empty unless this replica leads.
    pub(crate) kept: watch::Sender<KeptLists>,
    pub(crate) stored: watch::Sender<Arc<Stored>>,
    /// When each request was last sent, and for which namespace, by its key.
    asked: Mutex<HashMap<String, (Instant, String)>>,
}

impl VerifiedImages {
    /// What the status says of each list: whether it denies yet, and its problem.
    pub(crate) fn states(&self) -> ListStates {
        let kept = self.kept.borrow();
        (kept
            .iter()
            .map(|(id, it)| (id.clone(), (it.list.denies, it.problem.clone()))))
        .collect()
    }

    /// Waits a little for the lists to follow `set`, and gives them as they are then.
    pub(crate) async fn kept_for(
        &self,
        set: &PolicySet,
        lists: &BTreeMap<ListId, String>,
    ) -> KeptLists {
        let is_current =
            |all: &KeptLists| (lists.keys()).all(|id| all.get(id).is_some_and(|it| it.is_for(set)));
        let mut changes = self.kept.subscribe();
        drop(timeout(PATIENCE, changes.wait_for(is_current)).await);
        Arc::clone(&self.kept.borrow())
    }
}
