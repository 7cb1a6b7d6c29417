//! What the proxy makes of one manifest, rule by rule: a dry run through a temporary one.

use serde_json::Value;

use super::dry_run::DryRun;
use super::{Answer, Comparer, Stop, Verdict, WITHHELD};
use crate::admission::probe::Probe;
use crate::cli::offline::{self, Account, Outcome};
use crate::cluster::catalog::Served;
use crate::cluster::discovery::Origin;
use crate::engine::{Phase, RuleResult};
use crate::k8s::attributes::{Gvk, Operation, Target};
use crate::k8s::collection::Collection;
use crate::k8s::diff;
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::policy::Selected;
use crate::proxy::carry_into_manifest;

#[derive(Default)]
pub(crate) struct Previewed {
    pub(crate) account: Account,
    /// What would stop the write, beside the rules' results.
    pub(crate) obstacle: Option<(Outcome, String)>,
    /// The manifest with the change that its mutations made.
    pub(crate) mutated: Value,
    pub(crate) notes: Vec<String>,
}

impl Comparer {
    /// Gives `manifest` the namespace that its kind needs, or `namespace` if it names none.
    pub(crate) async fn preview(
        &self,
        probe: &Probe,
        manifest: &mut offline::Resource,
        namespace: &str,
    ) -> Result<Previewed, InputError> {
        let served = self.place(manifest, namespace);
        let tried = async { self.try_preview(probe, served?, &manifest.object).await };
        match tried.await {
            Ok(previewed) => Ok(previewed),
            Err(Stop::Skip(reason)) => Ok(Previewed {
                obstacle: Some((Outcome::Error, reason)),
                ..Previewed::default()
            }),
            Err(Stop::Abort(error)) => Err(InputError(format!("{manifest}: {error}"))),
        }
    }

    async fn try_preview(
        &self,
        probe: &Probe,
        served: &Served,
        manifest: &Value,
    ) -> Result<Previewed, Stop> {
        let cluster = &self.cluster;
        let collection = Collection::new(&served.group, &served.version, &served.resource)
            .within(text(manifest, "/metadata/namespace"));
        let resource = cluster.discovery.resource(collection).await?;
        let resource = resource.ok_or_else(|| Stop::Skip("its kind is not served".to_owned()))?;
        let stored = self.stored(collection, manifest).await?;
        let write = DryRun {
            collection,
            stored: stored.as_ref(),
        };
        probe.reset();
        let mut previewed = Previewed::default();
        let answer = match resource.origin {
            Origin::Aggregated => Err("an aggregated API may ignore a dry run"),
            _ => Ok(write.send(&self.proxy, manifest).await?),
        };
        let answer = answer.and_then(|answer| {
            let is_planned = probe
                .overrides
                .planned_namespaces
                .contains_key(collection.namespace);
            match is_planned && answer.message == super::no_namespace(collection.namespace) {
                true => Err("its namespace does not exist yet"),
                false => Ok(answer),
            }
        });
        let answer = match answer {
            Ok(answer) => answer,
            Err(cause) => {
                let note = format!("it is judged as written, without a preview: {cause}");
                previewed.notes.push(note);
                probe.reset();
                self.judge(&write, &resource, &write.sent(manifest))
                    .await?
                    .0
            }
        };
        let target = write.target(served, manifest);
        let (account, webhook_mutated) = self.account(probe, &target, manifest, &answer);
        if webhook_mutated {
            let note = "the cluster's webhook mutates the preview, and its changes are not shown";
            previewed.notes.push(note.to_owned());
        }
        previewed.obstacle = obstacle(answer, &account, &target);
        previewed.mutated = manifest.clone();
        previewed.account = account;
        if let Some([before, after]) = &mut previewed.account.mutation
            && before != after
        {
            let kind = Gvk {
                group: target.group,
                version: target.version,
                kind: target.kind,
            };
            let schema = cluster.schemas.of(collection, &kind).await?;
            diff::drop_bookkeeping(before);
            diff::drop_bookkeeping(after);
            carry_into_manifest(before, after, &mut previewed.mutated, schema.root());
        }
        Ok(previewed)
    }

    /// What `probe` has heard since it was reset, and whether the cluster's webhook mutated.
    pub(super) fn account(
        &self,
        probe: &Probe,
        target: &Target,
        manifest: &Value,
        answer: &Answer,
    ) -> (Account, bool) {
        let (heard, explainer) = (probe.take(), &probe.overrides.explainer);
        let results: &[RuleResult] = heard.results.as_deref().unwrap_or_default();
        let mut account = Account::new(Some(explainer), target, results);
        // Mutations may have run, but their results went no further.
        if heard.results.is_none() {
            explainer.reset();
        }
        let exclusions = &self.exclusions;
        let name = Some(text(manifest, "/metadata/name")).filter(|name| !name.is_empty());
        let not_run = |selected: &Selected| {
            let phase = selected.rule.phase;
            let is_stopped = |result: &RuleResult| result.blocks && result.phase == Phase::Mutate;
            Some(match phase {
                _ if exclusions.covers(target, name) => {
                    "the resource is excluded from all policies"
                }
                _ if exclusions.covers_user(self.user()) => {
                    "the user is excluded from all policies"
                }
                _ if !selected.policy.admission() => "the policy is not for admission",
                _ if heard.results.is_none() && answer.verdict != Verdict::Allowed => {
                    "the server refuses the write"
                }
                Phase::Mutate if heard.webhook_mutated && probe.has_cluster_policies => {
                    "the cluster's webhook has applied it to the preview"
                }
                Phase::Validate if results.iter().any(is_stopped) => "a mutation blocks the write",
                _ => return None,
            })
        };
        if let Some(snapshot) = self.policies.current() {
            account.explain(explainer, snapshot.set.rules(), target, not_run);
        }
        (account, heard.webhook_mutated)
    }
}

fn obstacle(answer: Answer, account: &Account, target: &Target) -> Option<(Outcome, String)> {
    let outcome = match answer.verdict {
        Verdict::Allowed => return None,
        _ if account.results.iter().any(|result| result.blocks) => return None,
        Verdict::Denied => Outcome::Fail,
        Verdict::Refused | Verdict::Error => Outcome::Error,
    };
    let is_near_secret =
        account.is_tainted || super::is_near_credential(&target.kind, &account.results);
    let lacks_right = format!("{} is forbidden: User ", target.resource);
    let is_harmless = answer.message == super::no_namespace(&target.namespace)
        || answer.message.starts_with(&lacks_right);
    Some(match is_near_secret && !is_harmless {
        true => (outcome, format!("the write is refused; {WITHHELD}")),
        false => (outcome, answer.message),
    })
}

impl DryRun<'_> {
    pub(super) fn target(&self, served: &Served, manifest: &Value) -> Target {
        let mut target = Target {
            group: served.group.clone(),
            version: served.version.clone(),
            kind: served.kind.clone(),
            resource: served.resource.clone(),
            subresource: String::new(),
            namespace: self.collection.namespace.to_owned(),
            operation: match self.stored {
                Some(_) => Operation::Update,
                None => Operation::Create,
            },
        };
        if target.is_namespace() {
            text(manifest, "/metadata/name").clone_into(&mut target.namespace);
        }
        target
    }

    /// About what the server would make of `manifest`, but for its defaults.
    pub(super) fn sent(&self, manifest: &Value) -> Value {
        match self.stored {
            Some(stored) => diff::laid_over(stored, manifest),
            None => manifest.clone(),
        }
    }
}
