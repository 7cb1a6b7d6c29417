//! Lists the objects that the rules match, and judges them a page at a time.

use std::io::{self, IsTerminal};

use serde_json::{Value, json};

use super::findings::Findings;
use crate::admission::report::is_record;
use crate::cli::objects::{Objects, SelectionArgs, within};
use crate::cli::offline::{RuleOutcome, with_reason};
use crate::cli::progress::ProgressBar;
use crate::cluster::Cluster;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::ApiResource;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::controllers::reports::judge_stored;
use crate::engine::{Exclusions, Phase};
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::collection::api_version;
use crate::k8s::pointer::items;
use crate::k8s::reference::ObjectReference;
use crate::policy::{KindSelector, PolicySet, Selected, Selection};

pub(super) struct Scanner<'a> {
    pub(super) objects: &'a Objects,
    pub(super) cluster: &'a Cluster,
    pub(super) selection: &'a SelectionArgs,
    pub(super) set: &'a PolicySet,
    pub(super) exclusions: &'a Exclusions,
}

/// A resource at one version, and the rules that no more preferred version meets.
type List<'a> = (&'a ApiResource, Selection<'a>);

impl<'a> Scanner<'a> {
    pub(super) async fn run(&self, is_verbose: bool, notes: &mut Vec<String>) -> Findings {
        let lists = self.lists();
        notes.extend(self.left_out(&lists));
        let mut sizes = Vec::new();
        for (served, _) in &lists {
            sizes.push(self.size(served).await);
        }
        let (mut found, mut done) = (Findings::new(is_verbose), 0);
        let mut progress = ProgressBar::new(sizes.iter().sum());
        for (list @ (served, _), size) in lists.iter().zip(sizes) {
            let show = |read: usize| progress.show(done + read.min(size));
            if let Err(error) = self.visit(list, &mut found, show).await {
                (found.unread).push(format!("cannot see all {}: {error}", served.resource));
            }
            done += size;
        }
        if found.objects == 0 && found.unread.is_empty() && !lists.is_empty() {
            notes.push(match self.namespace() {
                "" => "no rule applies to any object".to_owned(),
                name => format!(
                    "no rule applies to any object in the namespace {name}; -A scans them all"
                ),
            });
        }
        found
    }

    fn namespace(&self) -> &str {
        self.selection.namespace(&self.objects.context)
    }

    fn lists(&self) -> Vec<List<'a>> {
        let mut lists: Vec<List> = Vec::new();
        for served in &self.objects.served {
            let mut target = served.target(Operation::Create);
            if served.namespaced && !self.namespace().is_empty() {
                self.namespace().clone_into(&mut target.namespace);
            }
            let is_named = |it: &Selected| {
                (it.rule.matches.kinds()).any(|kind| kind.name().is_some() && kind.selects(&target))
            };
            // A wildcard is not meant for reports, nor for the cluster's objects beside one namespace's.
            let is_for_wildcards = (served.namespaced || self.namespace().is_empty())
                && !is_record(&served.group, &served.resource)
                && !self
                    .exclusions
                    .covers(&served.target(Operation::Create), None);
            let all = (self.set.select_for_stored(&target))
                .only(|it| !it.rule.reads_user && (is_for_wildcards || is_named(it)));
            let earlier = (lists.iter())
                .filter(|(it, _)| it.group == served.group && it.resource == served.resource);
            let rules = earlier.fold(all, |rest, (_, seen)| rest.without(seen));
            let is_listable =
                served.subresource.is_empty() && served.verbs.iter().any(|it| it == "list");
            if is_listable && !rules.is_empty() {
                lists.push((served, rules));
            }
        }
        lists
    }

    /// A note for each written rule that no list meets.
    fn left_out(&self, lists: &[List]) -> Vec<String> {
        let listed = lists.iter().flat_map(|(_, rules)| rules.rules());
        let note = |Selected { policy, rule, .. }: Selected| {
            let is_listed = listed.clone().any(|it| std::ptr::eq(it.rule, rule));
            if is_listed || !rule.pod_template.is_empty() || rule.body.image_pinning().is_some() {
                return None;
            }
            let mut filters = rule.matches.filters.iter();
            let reason = if rule.phase == Phase::Background {
                "it generates, mutates existing objects or deletes; `kubegate apply --cluster` lists what it would write"
            } else if rule.reads_user {
                "it depends on who writes, which a stored object does not say"
            } else if !filters
                .any(|it| it.operations.is_empty() || it.operations.contains(&Operation::Create))
            {
                "it does not match CREATE, as which a stored object is judged"
            } else if rule.matches.kinds().all(KindSelector::is_subresource_only) {
                "it matches only subresources, which are not stored"
            } else if self.namespace().is_empty() {
                "it matches no kind that the cluster stores"
            } else {
                "it matches no kind that the cluster stores, or only in other namespaces; -A scans them all"
            };
            let name = format!("{}/{}", policy.key(), rule.name);
            Some(format!(
                "{} is skipped: {reason}",
                name.trim_end_matches('/')
            ))
        };
        self.set.all_rules().filter_map(note).collect()
    }

    /// For the progress bar. The server counts only a list that has no selector.
    async fn size(&self, served: &ApiResource) -> usize {
        if !io::stderr().is_terminal() {
            return 0;
        }
        let path = format!("{}?limit=1", within(served, self.namespace()).path());
        let page: Value = self.objects.api.get(&path).await.unwrap_or_default();
        let rest = page.pointer("/metadata/remainingItemCount");
        let rest = rest.and_then(|it| usize::try_from(it.as_u64()?).ok());
        items(&page, "/items").len() + rest.unwrap_or_default()
    }

    async fn visit(
        &self,
        (served, rules): &List<'_>,
        found: &mut Findings,
        mut show: impl FnMut(usize),
    ) -> Result<(), ApiError> {
        // The items of a built-in list do not say what they are.
        let identity =
            json!({"apiVersion": api_version(&served.group, &served.version), "kind": served.kind});
        let path = self.selection.path(served, &self.objects.context);
        let (mut pages, mut read) = (self.objects.api.pages(path), 0);
        while let Some(page) = pages.next().await? {
            for mut object in page {
                json_patch::merge(&mut object, &identity);
                let target = served.target(Operation::Create).of_object(&object);
                let is_listed = |it: &Selected| {
                    rules
                        .rules()
                        .iter()
                        .any(|own| std::ptr::eq(own.rule, it.rule))
                };
                let rules = self.set.select_for_stored(&target).only(is_listed);
                if !rules.is_empty() {
                    self.judge(&target, &rules, object, found).await?;
                }
                read += 1;
            }
            show(read);
        }
        Ok(())
    }

    async fn judge(
        &self,
        target: &Target,
        rules: &Selection<'_>,
        object: Value,
        found: &mut Findings,
    ) -> Result<(), ApiError> {
        let reference = ObjectReference::to(&object);
        if self.exclusions.covers(target, Some(&reference.name)) {
            found.pass_over(&reference, "excluded from all policies");
            return Ok(());
        }
        let lookups = LookupScope::new(&self.cluster.lookups, Authorization::Confirmed);
        let results = judge_stored(target, rules, object.clone(), &lookups);
        let results = Vec::from_iter(results.into_iter().map(|result| {
            let outcome = match RuleOutcome::on(&result, &object) {
                RuleOutcome::Fail if result.phase == Phase::Mutate => RuleOutcome::Warn,
                RuleOutcome::Warn if result.blocks => RuleOutcome::Fail,
                outcome => outcome,
            };
            (outcome, with_reason(result))
        }));
        let owner = match results.iter().any(|(outcome, _)| found.lists(*outcome)) {
            true => self.objects.top_owner(&object).await?,
            false => reference.clone(),
        };
        found.add(&owner, &reference, results);
        Ok(())
    }
}
