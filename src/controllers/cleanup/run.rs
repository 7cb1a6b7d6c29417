//! One run of one policy. It holds a page of candidates at a time.
//!
//! A page is a consistent read, and a deletion is pinned to the uid and resourceVersion in it. So
//! the server deletes an object only as it was judged.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::reads::NotedLookups;
use super::{identify, read};
use crate::admission::report::redact::publishable;
use crate::admission::rights::needs::with_advice;
use crate::admission::rights::reads::AuthorCheck;
use crate::cluster::Cluster;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::{ApiResource, Catalog};
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::controllers::background::writer::{Cause, Writer};
use crate::engine::{self, Exclusions, Request, RequestParts, RuleResult, Status};
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::reference::{ObjectReference, is_terminating};
use crate::policy::{Policy, PolicySet, Selected};

/// For the errors that a run keeps. It counts the rest.
const MAX_ERRORS: usize = 10;
/// For an object that keeps changing between its read and its deletion.
const MAX_ATTEMPTS: usize = 3;
/// How long candidates share the answers to their lookups, unless one of them is deleted.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);
/// The pages in memory, over all runs. Runs take turns by the page.
static PAGES: Semaphore = Semaphore::const_new(4);
/// Those of them that namespaced policies may hold, so that slow ones cannot hold up the others.
static TENANT_PAGES: Semaphore = Semaphore::const_new(2);

async fn turn(is_tenants: bool) -> [Option<SemaphorePermit<'static>>; 2] {
    let share = match is_tenants {
        true => TENANT_PAGES.acquire().await.ok(),
        false => None,
    };
    [share, PAGES.acquire().await.ok()]
}

/// How far a list has come, for when it outlives its continue token. Lists are in order of path.
#[derive(Default)]
struct Position {
    last: String,
    resumed_after: String,
}

impl Position {
    /// False for an object that an earlier list has shown.
    fn advance(&mut self, path: String) -> bool {
        let is_new = path > self.resumed_after;
        if is_new {
            self.last = path;
        }
        is_new
    }

    /// False if the last list got no further than the one before it.
    fn resume(&mut self) -> bool {
        std::mem::replace(&mut self.resumed_after, self.last.clone()) != self.last
    }
}

pub(super) trait Observer: Sync {
    /// Asked before each page and each deletion.
    fn may_go_on(&self) -> bool;

    fn deleted(&self, object: &ObjectReference) -> impl Future<Output = ()> + Send;

    fn failed(&self, object: &ObjectReference, cause: &str) -> impl Future<Output = ()> + Send;
}

pub(super) struct Unobserved;

impl Observer for Unobserved {
    fn may_go_on(&self) -> bool {
        true
    }

    async fn deleted(&self, _: &ObjectReference) {}

    async fn failed(&self, _: &ObjectReference, _: &str) {}
}

#[derive(Default)]
pub(super) struct RunSummary {
    pub(super) deleted: usize,
    pub(super) errors: Vec<String>,
    pub(super) failures: usize,
    /// Whether another try could soon do better.
    pub(super) is_transient: bool,
    pub(super) was_stopped: bool,
}

impl RunSummary {
    fn note(&mut self, place: &str, error: &RunError) {
        self.failures += 1;
        self.is_transient |= matches!(error, RunError::Api(error) if error.is_transient());
        if self.errors.len() < MAX_ERRORS {
            self.errors.push(format!("{place}: {error}"));
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum RunError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("{0}")]
    Rule(Arc<str>),
    #[error("the server has no such kind that this policy could list and delete")]
    NotServed,
    #[error("the run was stopped")]
    Stopped,
}

pub(super) struct CleanupRun<'a, O> {
    pub(super) cluster: &'a Cluster,
    pub(super) set: &'a PolicySet,
    pub(super) policy: &'a Arc<Policy>,
    pub(super) exclusions: &'a Exclusions,
    pub(super) writer: &'a Writer,
    pub(super) observer: &'a O,
}

impl<'a, O: Observer> CleanupRun<'a, O> {
    pub(super) async fn run(&self) -> RunSummary {
        let mut summary = RunSummary::default();
        let is_own = |it: &Selected| self.is_own(it) && it.rule.body.cleanup().is_some();
        let Some(selected) = self.set.background_rules().find(is_own) else {
            return summary;
        };
        let catalog = match self.cluster.catalog.get().await {
            Ok(catalog) => catalog,
            Err(error) => {
                summary.note("discovery", &error.into());
                return summary;
            }
        };
        let anywhere = || BTreeSet::from([String::new()]);
        for served in self.kinds(&selected, &catalog, &mut summary) {
            let named = selected.namespaces().filter(|_| served.namespaced);
            for namespace in named.unwrap_or_else(anywhere) {
                match self.visit_all(served, &namespace, &mut summary).await {
                    Ok(()) => {}
                    Err(RunError::Stopped) => {
                        summary.was_stopped = true;
                        return summary;
                    }
                    Err(error) => summary.note(&served.kind, &error),
                }
            }
        }
        summary
    }

    fn is_own(&self, selected: &Selected) -> bool {
        Arc::ptr_eq(selected.policy, self.policy)
    }

    fn cause(&self) -> Cause<'a> {
        let policy = Some(self.policy.key());
        Cause { policy, rule: "" }
    }

    /// Each kind in the first version that a selector names. Conditions that were written for one
    /// version could misjudge another.
    fn kinds<'c>(
        &self,
        selected: &Selected,
        catalog: &'c Catalog,
        summary: &mut RunSummary,
    ) -> Vec<&'c ApiResource> {
        let is_deletable = |it: &&ApiResource| {
            let has = |verb: &&str| it.verbs.iter().any(|served| served == verb);
            it.subresource.is_empty()
                && ["list", "delete"].iter().all(has)
                && (it.namespaced || self.policy.key().namespace.is_none())
        };
        let deletable = catalog.served.iter().filter(is_deletable);
        let deletable = Vec::from_iter(deletable.map(|it| (it, it.target(Operation::Create))));
        let (mut found, mut served_names) = (Vec::new(), BTreeSet::new());
        for selector in selected.rule.matches.kinds() {
            let mut seen = BTreeSet::new();
            for (served, target) in deletable.iter().filter(|it| selector.matches(&it.1)) {
                served_names.extend(selector.name());
                let is_wanted = seen.insert((&served.group, &served.resource))
                    && !self.exclusions.covers(target, None);
                if is_wanted && !found.contains(served) {
                    found.push(*served);
                }
            }
        }
        let names = selected.rule.matches.kinds().filter_map(|it| it.name());
        for name in BTreeSet::from_iter(names).difference(&served_names) {
            summary.note(name, &RunError::NotServed);
        }
        found
    }

    async fn visit_all(
        &self,
        served: &ApiResource,
        namespace: &str,
        summary: &mut RunSummary,
    ) -> Result<(), RunError> {
        let collection = served.collection().within(namespace);
        (self.writer.check_reads(self.cause(), &[collection.path()])).await?;
        let mut pages = self.cluster.api.pages(collection.path());
        // One refusal by RBAC stands for the rest of its namespace, which comes next in the list.
        let mut forbidden_in = None;
        let mut position = Position::default();
        loop {
            let _turn = turn(self.policy.key().namespace.is_some()).await;
            self.go_on()?;
            let page = pages.next().await;
            if matches!(&page, Err(error) if error.code() == Some(410)) && position.resume() {
                pages = self.cluster.api.pages(collection.path());
                continue;
            }
            let Some(page) = page.map_err(|error| with_advice(error, self.cause().policy))? else {
                return Ok(());
            };
            let mut shared = None;
            for mut object in page {
                identify(&mut object, collection, &served.kind);
                let reference = ObjectReference::to(&object);
                if !position.advance(reference.path())
                    || forbidden_in.as_ref() == Some(&reference.namespace)
                {
                    continue;
                }
                match self.visit(served, object, &mut shared).await {
                    Ok(false) => {}
                    Ok(true) => {
                        summary.deleted += 1;
                        self.observer.deleted(&reference).await;
                    }
                    Err(RunError::Stopped) => return Err(RunError::Stopped),
                    Err(error) => {
                        self.observer.failed(&reference, &error.to_string()).await;
                        if matches!(&error, RunError::Api(it) if it.to_string().contains("\" cannot delete resource "))
                        {
                            forbidden_in = Some(reference.namespace.clone());
                        }
                        summary.note(&format!("{} {}", served.kind, reference.path()), &error);
                    }
                }
            }
        }
    }

    fn go_on(&self) -> Result<(), RunError> {
        (self.observer.may_go_on().then_some(())).ok_or(RunError::Stopped)
    }

    /// Whether it was deleted.
    async fn visit(
        &self,
        served: &ApiResource,
        mut object: Value,
        shared: &mut Option<(LookupScope<'a>, Instant)>,
    ) -> Result<bool, RunError> {
        let ObjectReference {
            namespace, name, ..
        } = ObjectReference::to(&object);
        let collection = served.collection().within(&namespace);
        let target = served.target(Operation::Create).at(&namespace, &name);
        let own = self
            .set
            .select_background(&target)
            .only(|it| self.is_own(it));
        if (own.rules().iter()).any(|it| it.paused.is_in(&target.namespace)) {
            return Ok(false);
        }
        let rule = self.policy.rules().first();
        let propagation = rule.and_then(|rule| rule.body.cleanup()?.propagation);
        let mut attempts = 0;
        while !is_terminating(&object) && !self.exclusions.covers(&target, Some(&name)) {
            shared.take_if(|(_, since)| since.elapsed() > LOOKUP_LIFETIME);
            let (lookups, _) = shared.get_or_insert_with(|| {
                let lookups = LookupScope::new(&self.cluster.lookups, Authorization::Confirmed);
                (lookups, Instant::now())
            });
            let (result, paths, judged) = self.judge(&target, object, lookups);
            let Some(result) = result.filter(|it| it.deletes() || it.status == Status::Error)
            else {
                break;
            };
            // The rule's own message is withheld if the read that was refused is of a Secret.
            self.writer.check_reads(self.cause(), &paths).await?;
            if !result.deletes() {
                return Err(RunError::Rule(publishable(&result, &target).message));
            }
            self.go_on()?;
            *shared = None;
            attempts += 1;
            match (self
                .writer
                .delete(self.cause(), collection, &judged, propagation))
            .await
            {
                Err(error) if error.code() == Some(409) && attempts < MAX_ATTEMPTS => {}
                outcome => return Ok(outcome.map(|()| true)?),
            }
            let Some(live) = read(&self.cluster.api, collection, &served.kind, &name).await? else {
                break;
            };
            object = live;
        }
        Ok(false)
    }

    /// The result, the paths that were read for it, and the object again.
    fn judge(
        &self,
        target: &Target,
        object: Value,
        source: &LookupScope<'_>,
    ) -> (Option<RuleResult>, Vec<String>, Value) {
        let selection = (self.set.select_background(target)).only(|it| self.is_own(it));
        let request = Request::new(RequestParts::of(target.clone(), object));
        let paths = Default::default();
        let author = AuthorCheck {
            rights: self.writer.rights(),
            policy: self.policy.key(),
            rule: "",
        };
        let lookups = NotedLookups {
            source,
            author,
            paths,
        };
        // Requests that share this worker thread must not wait behind a run.
        let mut results =
            tokio::task::block_in_place(|| engine::background(&selection, &request, &lookups));
        (results.pop(), lookups.paths.take(), request.into_object())
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn tenants_leave_room_for_cluster_wide_policies() {
        let turns = [true, true, true, true, false, false].map(|it| turn(it).now_or_never());
        let expected = [true, true, false, false, true, true];
        assert_eq!(turns.each_ref().map(Option::is_some), expected);
    }

    #[test]
    fn a_list_that_expired_goes_on_where_it_was_while_it_makes_progress() {
        let mut position = Position::default();
        assert!(position.advance("a/1".to_owned()) && position.resume());
        assert_eq!(
            ["a/0", "a/1", "b/0"].map(|it| position.advance(it.to_owned())),
            [false, false, true]
        );
        assert!(position.resume() && !position.resume());
    }
}
