//! Keeps this process's entry among the instances fresh.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Method;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::admission::pause::PauseSwitch;
use crate::admission::policies::Policies;
use crate::cluster::access;
use crate::cluster::api::Api;
use crate::cluster::config_maps::{CONFIG_MAPS, merge_data};
use crate::cluster::heartbeat::{Instance, NAME, read};
use crate::cluster::leader::Leadership;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::net::tls::Certificates;

const INTERVAL: Duration = Duration::from_secs(10);
const OBSERVER_POLL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Heartbeat {
    pub(crate) api: Api,
    pub(crate) namespace: String,
    pub(crate) policies: Arc<Policies>,
    pub(crate) pause: Arc<PauseSwitch>,
    pub(crate) certificates: Arc<Certificates>,
    pub(crate) instance: Instance,
    pub(crate) cannot_lead: watch::Receiver<Option<String>>,
    pub(crate) background_holds: watch::Receiver<Vec<String>>,
}

impl Controller for Heartbeat {
    const NAME: &str = "heartbeat";
    const JOB: &str =
        "write the ConfigMap kubegate-instances, so `kubegate doctor` will not find us";
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), INTERVAL);

    fn triggers(&self) -> Vec<Trigger> {
        let policies = Arc::clone(&self.policies);
        let readiness = move || {
            let pause = policies
                .current()
                .map(|it| (it.pause.clone(), it.pause_problems()));
            (
                pause,
                policies.pause_installed().is_some(),
                policies.reasons_for_hold(),
            )
        };
        vec![
            triggers::distinct(triggers::changes(self.policies.changes()), readiness),
            triggers::changes(self.pause.changes()),
            triggers::changes(self.cannot_lead.clone()),
            triggers::changes(self.background_holds.clone()),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        (self.policies.metrics).certificates(self.certificates.expiries());
        let others = read(&self.api, &self.namespace).await?;
        let user = access::own_user(&self.api).await?;
        let snapshot = self.policies.current();
        let lag = (self.policies.pause_installed())
            .map(|it| it.saturating_duration_since(Instant::now()));
        let instance = Instance {
            partial_pause: (snapshot.as_ref()).and_then(|it| Some(it.pause.as_ref()?.to_string())),
            pause_problems: snapshot.map(|it| it.pause_problems()).unwrap_or_default(),
            has_installed_pause: lag.is_some_and(|it| it.is_zero()),
            user,
            paused_until: self.pause.current().map(|pause| pause.until.as_second()),
            cannot_lead: self.cannot_lead.borrow().clone(),
            background_holds: self.background_holds.borrow().clone(),
            is_ready: self.policies.current().is_some(),
            certificates: self.certificates.expiries(),
            has_broken_files: self.policies.has_broken_files(),
            held_by: self.policies.reasons_for_hold(),
            seen: jiff::Timestamp::now().as_second(),
            ..self.instance.clone()
        };
        let silent = others.into_iter().filter(|(_, other)| !other.is_running());
        let mut data: BTreeMap<_, _> = silent.map(|(key, _)| (key, None)).collect();
        data.insert(instance.key(), Some(json!(instance).to_string()));
        merge_data(&self.api, &self.namespace, NAME, &json!(data)).await?;
        Ok(Some(
            lag.filter(|it| !it.is_zero())
                .unwrap_or(INTERVAL)
                .min(INTERVAL),
        ))
    }
}

/// Stands in for the election in an observer, which publishes only where no enforcer does.
pub(crate) struct ObserverLeadership {
    pub(crate) api: Api,
    pub(crate) namespace: String,
    pub(crate) leadership: watch::Sender<Leadership>,
}

impl Controller for ObserverLeadership {
    const NAME: &str = "observer";
    const JOB: &str = "tell whether an enforcing kubegate runs";

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let instances = read(&self.api, &self.namespace).await?;
        (self.leadership).send_replace(match instances.values().any(Instance::is_enforcer) {
            true => Leadership::No,
            false => Leadership::Unopposed,
        });
        Ok(Some(OBSERVER_POLL))
    }
}

pub(crate) async fn leave(api: &Api, namespace: &str, instance: &Instance) {
    let patch = json!({"data": {instance.key(): null}});
    let path = CONFIG_MAPS.within(namespace).item(NAME);
    // At worst the entry falls silent by itself.
    let _ = tokio::time::timeout(
        Duration::from_secs(1),
        api.send::<Value>(Method::PATCH, &path, Some(&patch)),
    )
    .await;
}
