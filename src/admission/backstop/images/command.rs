//! What the proxy does for `kubegate verify`: pins, verifies and lists images ahead of a write.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ListId;
use super::list::Use;
use super::requests::{ListingError, Wanted};
use crate::admission::backstop::Backstop;
use crate::admission::policies::Snapshot;
use crate::cluster::Cluster;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::engine::{self, Exclusions, Lookups, Request, RequestParts};
use crate::k8s::attributes::{Target, UserInfo};
use crate::k8s::collection::{Collection, api_version};
use crate::k8s::image::Image;
use crate::k8s::pod_controllers::POD_CONTROLLERS;

/// In the query of a create, which the command also marks as a dry run.
pub(crate) const PARAMETER: &str = "kubegateVerify";
pub(crate) const MAX_IMAGES: usize = 32;
/// For the registries of all the images together.
const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Question {
    pub(crate) images: Vec<String>,
    pub(crate) pull_secrets: Vec<String>,
}

/// There is one for each image, in order.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ImageOutcome {
    /// Pinned, if a rule is about it.
    pub(crate) image: String,
    pub(crate) errors: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

pub(crate) struct VerifyCommand<'a> {
    pub(crate) cluster: &'a Cluster,
    pub(crate) exclusions: &'a Exclusions,
    pub(crate) backstop: Option<&'a Backstop>,
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) user: &'a UserInfo,
}

/// The group, resource and kind of each workload.
pub(crate) fn workloads() -> impl Iterator<Item = [&'static str; 3]> {
    let controllers = POD_CONTROLLERS.iter();
    (controllers.map(|it| [it.group, it.resource, it.kind])).chain([["", "pods", "Pod"]])
}

impl VerifyCommand<'_> {
    /// The caller may create in `collection`. The error says what is wrong with the question.
    pub(crate) async fn run(
        &self,
        collection: Option<Collection<'_>>,
        question: Question,
    ) -> Result<Vec<ImageOutcome>, String> {
        let is_own =
            |it: &Collection| workloads().any(|[a, b, _]| (a, b) == (it.group, it.resource));
        let collection = collection.filter(|it| is_own(it) && !it.namespace.is_empty());
        let collection =
            collection.ok_or("images are verified only for a Pod or its controller")?;
        if question.images.len() > MAX_IMAGES {
            return Err(format!("at most {MAX_IMAGES} images are verified at once"));
        }
        let by = Use::new(
            collection.namespace,
            question.pull_secrets.iter().map(|it| &**it),
        );
        let mut each = tokio::task::block_in_place(|| {
            let end = Instant::now() + DEADLINE;
            let scope = || {
                let mut scope = LookupScope::new(&self.cluster.lookups, Authorization::Confirmed);
                scope.images_until = Some(end);
                scope
            };
            let matching = self.matching(collection, &scope());
            let images = question.images.iter();
            Vec::from_iter(images.map(|it| self.judge(it, &by, &matching, &scope())))
        });
        if let Some(backstop) = self.backstop {
            let all = each.iter().flat_map(|(_, wanted)| wanted.clone());
            let all = backstop.outstanding(self.snapshot, all.collect());
            let errors = match all.is_empty() {
                true => Vec::new(),
                false => backstop.list(&self.cluster.api, &all).await,
            };
            for (outcome, wanted) in &mut each {
                let own = errors.iter().filter(|error| match error {
                    ListingError::Full(it) | ListingError::Late(it) => wanted.contains(it),
                    ListingError::Unverified(it, _) => wanted.contains(it),
                    ListingError::Unsent(_) => !wanted.is_empty(),
                });
                outcome.errors.extend(own.map(ToString::to_string));
            }
        }
        Ok(each.into_iter().map(|(outcome, _)| outcome).collect())
    }

    /// The enforcing rules that match such a workload, or its Pods, whatever its name and labels.
    fn matching(&self, collection: Collection, lookups: &dyn Lookups) -> BTreeSet<ListId> {
        let mut found = BTreeSet::new();
        for [group, resource, kind] in workloads() {
            if !["pods", collection.resource].contains(&resource) {
                continue;
            }
            let metadata = json!({"namespace": collection.namespace});
            let object =
                json!({"apiVersion": api_version(group, "v1"), "kind": kind, "metadata": metadata});
            let target = Target {
                group: group.to_owned(),
                kind: kind.to_owned(),
                resource: resource.to_owned(),
                ..Target::pod(collection.namespace)
            };
            let request = Request::new(RequestParts {
                user: Some(self.user.clone()),
                dry_run: true,
                ..RequestParts::of(target, object)
            });
            let all = self.snapshot.set.select(request.target());
            for selected in all.rules() {
                let alone = || (all.clone()).only(|it| std::ptr::eq(it.rule, selected.rule));
                let matches =
                    |_: &ListId| !engine::matching(&alone(), &request, lookups).is_empty();
                found.extend(ListId::of(*selected).filter(matches));
            }
        }
        found
    }

    /// Any other rule for the namespace may match the real workload, so those are tried too.
    fn judge(
        &self,
        written: &str,
        by: &Use,
        matching: &BTreeSet<ListId>,
        lookups: &dyn Lookups,
    ) -> (ImageOutcome, Vec<Wanted>) {
        let (set, mut wanted) = (&self.snapshot.set, Vec::new());
        let mut outcome = ImageOutcome {
            image: written.to_owned(),
            ..ImageOutcome::default()
        };
        if let Err(error) = Image::parse(written) {
            outcome.errors.push(error.to_string());
            return (outcome, wanted);
        }
        let enforcing = set
            .rules()
            .filter(|it| it.policy.admission() && it.policy.can_intervene(it.rule));
        // Elsewhere the rule's credentials are not the caller's to use.
        let namespace = lookups.namespace(&by.namespace).unwrap_or_default();
        let enforcing = enforcing.filter(|it| it.rule.may_match_in(&by.namespace, &namespace));
        let mut is_named = false;
        for list in BTreeSet::from_iter(enforcing.filter_map(ListId::of)) {
            let reach = list.reach(set, self.exclusions);
            let Some(rule) = reach
                .rule(&by.namespace)
                .filter(|it| it.names(&outcome.image))
            else {
                continue;
            };
            is_named = true;
            let (namespace, secrets) = (&by.namespace, &by.pull_secrets);
            let verdict = rule
                .pin(&outcome.image, namespace, secrets, lookups)
                .and_then(|pinned| {
                    outcome.image = pinned;
                    if let Some(reason) = rule.dependence() {
                        let note = format!("{list} can judge it only in a write, because {reason}");
                        outcome.warnings.push(note);
                    } else if let Some(image) = rule.entry(&outcome.image) {
                        let verdict = rule.verify(&image, namespace, secrets, lookups);
                        verdict.map_err(|(_, cause)| cause)?;
                        let (list, by) = (list.clone(), by.clone());
                        wanted.push(Wanted { list, image, by });
                    }
                    Ok(())
                });
            match verdict {
                Ok(()) => {}
                Err(cause) if matching.contains(&list) => {
                    outcome.errors.push(format!("{list}: {cause}"));
                }
                Err(cause) => outcome
                    .warnings
                    .push(format!("where {list} matches: {cause}")),
            }
        }
        if !is_named {
            let note = format!("no enforcing rule verifies {written} in {}", by.namespace);
            outcome.warnings.push(note);
        }
        (outcome, wanted)
    }
}
