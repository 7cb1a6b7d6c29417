//! What each loaded rule can meet, as the running kubegate works it out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::admission::backstop::verified::RuleSet;
use crate::admission::backstop::{Backstop, Plan};
use crate::admission::policies::Policies;
use crate::admission::webhook::Webhook;
use crate::cluster::Cluster;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::ApiResource;
use crate::cluster::config_maps::{CONFIG_MAPS, merge_data};
use crate::cluster::owned::{CLUSTER_ROLES, name_prefix};
use crate::controllers::native_policies::conditions::{
    ActivePaths, Judges, shortfall, unpinned_note,
};
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::engine::Exclusions;
use crate::k8s::attributes::Operation;
use crate::k8s::pointer::text;
use crate::policy::{self, Action, Paused, Phase, Policy, PolicySet, Selected};

pub(crate) const NAME: &str = "kubegate-rules";
const REFRESH: Duration = Duration::from_secs(30);
/// A ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 900_000;

/// Other releases read this, so a field may be added but never changed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Coverage {
    pub(crate) policies: BTreeSet<String>,
    pub(crate) rules: Vec<CoveredRule>,
    pub(crate) rules_left_out: usize,
    /// The group and name of each resource that scans go through.
    pub(crate) lists: BTreeSet<(String, String)>,
    pub(crate) observes: bool,
    /// The uid of our ClusterRole. This record outlives an uninstall, and that does not.
    installation: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct CoveredRule {
    pub(crate) policy: String,
    pub(crate) rule: String,
    pub(crate) action: String,
    pub(crate) at_admission: bool,
    pub(crate) in_scans: bool,
    pub(crate) in_background: bool,
    /// The native policy that is to enforce it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) native: Option<String>,
    /// Who judges a write that goes around the proxy, if the rule enforces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) direct: Option<String>,
    /// What becomes of the rule with every replica down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) outage: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) notes: Vec<String>,
    /// Why its list of verified images may deny good ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) list_problem: Option<String>,
}

impl CoveredRule {
    fn note_pause(&mut self, paused: &Paused) {
        self.notes.push(match paused {
            Paused::Nowhere => return,
            Paused::In(names) => format!(
                "paused in {}",
                Vec::from_iter(names.iter().cloned()).join(", ")
            ),
            Paused::Everywhere => {
                (self.at_admission, self.in_background) = (false, false);
                "paused".to_owned()
            }
        });
    }

    fn named(policy: &Policy, rule: &policy::Rule) -> Self {
        let action = match rule.phase {
            Phase::Mutate => "Mutate",
            Phase::Validate if policy.base_action(rule) == Action::Enforce => "Enforce",
            Phase::Validate if policy.can_intervene(rule) => "Audit or Enforce",
            Phase::Validate => "Audit",
            Phase::Background => "Background",
        };
        Self {
            policy: policy.key().to_string(),
            rule: rule.name.to_string(),
            action: action.to_owned(),
            ..Self::default()
        }
    }
}

impl Coverage {
    /// The rules of `policies` with no kubegate to run them.
    pub(crate) fn unserved(policies: &[Arc<Policy>]) -> Self {
        let rules = policies.iter().flat_map(|policy| {
            policy
                .rules()
                .iter()
                .map(|rule| CoveredRule::named(policy, rule))
        });
        Self {
            rules: rules.collect(),
            ..Self::default()
        }
    }

    fn of(
        set: &PolicySet,
        exclusions: &Exclusions,
        catalog: &[ApiResource],
        plan: &Plan,
        paths: &ActivePaths,
    ) -> Self {
        let mut coverage = Self::default();
        let (mut admitted, mut scanned, mut excluded) =
            (RuleSet::default(), RuleSet::default(), RuleSet::default());
        for served in catalog {
            for operation in served.operations() {
                let target = served.target(operation);
                let selection = set.select_with_paused(&target);
                if exclusions.covers(&target, None) {
                    excluded.extend(selection.rules().iter().copied());
                    continue;
                }
                admitted.extend(selection.rules().iter().copied());
                if operation == Operation::Create && served.subresource.is_empty() {
                    let rules = set.select_for_scan(&target).of_phase(Phase::Validate);
                    scanned.extend(rules.rules().iter().copied());
                    if !rules.is_empty() {
                        coverage
                            .lists
                            .insert((served.group.clone(), served.resource.clone()));
                    }
                }
            }
        }
        coverage
            .policies
            .extend(set.policies().iter().map(|it| it.key().to_string()));
        for selected @ Selected { policy, rule, .. } in set
            .all_rules()
            .filter(|it| it.rule.phase != Phase::Background)
        {
            let mut row = CoveredRule::named(policy, rule);
            let note = match rule.body.unrunnable_reason() {
                Some(reason) => Some(format!("cannot run: {reason}")),
                None if admitted.has(rule) || scanned.has(rule) => {
                    (row.at_admission, row.in_scans) = (admitted.has(rule), scanned.has(rule));
                    shortfall(selected, plan)
                        .filter(|_| row.at_admission)
                        .map(|it| format!("backstop: {it}"))
                }
                None if excluded.has(rule) => {
                    Some("kubegate's exclusions cover all that it matches".to_owned())
                }
                None => Some("it matches nothing that this server serves".to_owned()),
            };
            let pins = rule.body.image_pinning();
            row.notes
                .extend(note.or(pins.map(|_| "it pins tags to digests".to_owned())));
            row.note_pause(selected.paused);
            if row.at_admission {
                let (judges, problem) = (
                    Judges::of(selected, plan, paths),
                    paths.list_problem(selected, plan),
                );
                let notes = problem
                    .iter()
                    .map(|(_, it)| it.as_str())
                    .chain(unpinned_note(selected, plan));
                row.notes.extend(notes.map(|it| format!("backstop: {it}")));
                row.list_problem = problem
                    .filter(|(reason, _)| *reason != "Verifying")
                    .map(|it| it.1);
                row.native = plan.native_of(selected).map(str::to_owned);
                row.direct = judges.map(|it| it.now.to_owned());
                row.outage = judges.map(|it| it.outage.to_owned());
            }
            coverage.rules.push(row);
        }
        for Selected {
            policy,
            rule,
            paused,
            ..
        } in set.background_rules()
        {
            let mut row = CoveredRule::named(policy, rule);
            let reason = rule.body.unrunnable_reason();
            row.notes
                .extend(reason.map(|it| format!("cannot run: {it}")));
            row.in_background = reason.is_none();
            row.note_pause(paused);
            coverage.rules.push(row);
        }
        coverage
    }

    fn encoded(mut self) -> String {
        loop {
            let text = json!(self).to_string();
            if text.len() <= MAX_BYTES || self.rules.is_empty() {
                return text;
            }
            let kept = self.rules.len() * 3 / 4;
            self.rules_left_out += self.rules.split_off(kept).len();
        }
    }

    pub(crate) fn has_policies(&self) -> bool {
        !self.policies.is_empty()
    }

    /// Whether the last record is of this very installation, and it was enforcing.
    pub(crate) async fn shows_enforcement(api: &Api, namespace: &str) -> Result<bool, ApiError> {
        let Some(last) = Self::read(api, namespace).await? else {
            return Ok(false);
        };
        let is_same = match (&last.installation, installation(api, namespace).await) {
            (Some(then), Some(now)) => *then == now,
            _ => true,
        };
        Ok(is_same && !last.observes)
    }

    pub(crate) async fn read(api: &Api, namespace: &str) -> Result<Option<Self>, ApiError> {
        let stored: Option<Value> = api.find(&CONFIG_MAPS.within(namespace).item(NAME)).await?;
        Ok(stored.and_then(|stored| serde_json::from_str(text(&stored, "/data/coverage")).ok()))
    }
}

async fn installation(api: &Api, namespace: &str) -> Option<String> {
    let path = CLUSTER_ROLES.item(&name_prefix(namespace));
    let role: Value = api.get(&path).await.ok()?;
    Some(text(&role, "/metadata/uid").to_owned())
}

#[derive(Clone)]
pub(crate) struct CoveragePublisher {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) namespace: String,
    pub(crate) policies: Arc<Policies>,
    pub(crate) exclusions: Arc<Exclusions>,
    pub(crate) backstop: Option<Arc<Backstop>>,
    pub(crate) webhook: Option<Arc<Webhook>>,
    pub(crate) observes: bool,
    /// As last read. An uninstall deletes the ClusterRole while we may still be running.
    pub(crate) installation: Option<String>,
}

/// The series are the next leader's now.
impl Drop for CoveragePublisher {
    fn drop(&mut self) {
        self.policies.metrics.enforcing_rules([]);
    }
}

impl Controller for CoveragePublisher {
    const NAME: &str = "coverage";
    const JOB: &str = "write the ConfigMap kubegate-rules";
    const MIN_INTERVAL: Duration = Duration::from_millis(500);
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), REFRESH);

    fn triggers(&self) -> Vec<Trigger> {
        let mut all = vec![
            triggers::policy_set(&self.policies),
            triggers::changes(self.cluster.catalog.changes()),
        ];
        all.extend((self.webhook.iter()).map(|it| triggers::changes(it.state.subscribe())));
        if let Some(backstop) = &self.backstop {
            all.push(triggers::changes(backstop.replanned.subscribe()));
            all.push(triggers::changes(backstop.duty.changes()));
            let (ticks, backstop) = (
                triggers::changes(backstop.images.kept.subscribe()),
                Arc::clone(backstop),
            );
            all.push(triggers::distinct(ticks, move || backstop.images.states()));
        }
        all
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let Some(snapshot) = self.policies.current() else {
            return Ok(None);
        };
        let plan = match &self.backstop {
            Some(backstop) => backstop.plan(Arc::clone(&snapshot)).await,
            None => None,
        };
        let (api, catalog) = (&self.cluster.api, self.cluster.catalog.get().await?);
        self.installation = (installation(api, &self.namespace).await).or(self.installation.take());
        let plan = plan.unwrap_or_default();
        let duty = (self.backstop.as_ref()).map_or_else(Default::default, |it| it.duty.get());
        let paths = &ActivePaths {
            webhook: self.webhook.as_deref().is_some_and(Webhook::is_live),
            natives: duty.natives_since.is_some(),
            unconditional: duty.unconditional,
            lists: self
                .backstop
                .iter()
                .flat_map(|it| it.images.states())
                .collect(),
        };
        let coverage = Coverage {
            observes: self.observes,
            installation: self.installation.clone(),
            ..Coverage::of(
                &snapshot.set,
                &self.exclusions,
                &catalog.served,
                &plan,
                paths,
            )
        };
        let enforced = coverage.rules.iter().filter(|_| !self.observes);
        let judges = enforced.filter_map(|it| Some((it.policy.clone(), it.direct.clone()?)));
        self.policies.metrics.enforcing_rules(judges);
        let data = json!({"coverage": coverage.encoded()});
        merge_data(api, &self.namespace, NAME, &data).await?;
        Ok(Some(REFRESH))
    }
}
