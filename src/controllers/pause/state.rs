//! Keeps a replica's switch in step with the ConfigMap, and records each change.
//!
//! While the ConfigMap cannot be read, what was last seen holds, and a pause still ends on time.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tracing::{info, warn};

use crate::admission::pause::PauseSwitch;
use crate::admission::pause::stored::{self, NAME, PauseState};
use crate::admission::policies::Policies;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::cluster::events::Event;
use crate::cluster::shared_watches::{Change, Subscription};
use crate::controllers::events::EventWriter;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;

/// In case the watch is broken.
const POLL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);

pub(crate) struct PauseReader {
    api: Api,
    namespace: String,
    switch: Arc<PauseSwitch>,
    policies: Arc<Policies>,
    events: Arc<EventWriter>,
    /// As last read.
    object: Option<Value>,
    state: PauseState,
    _subscription: Subscription,
}

impl Controller for PauseReader {
    const NAME: &str = "pause";
    const JOB: &str = "read the ConfigMap kubegate-pause, so a pause would go unnoticed";
    const BACK_OFF: (Duration, Duration) = (RETRY, RETRY);

    fn triggers(&self) -> Vec<Trigger> {
        let config_maps = CONFIG_MAPS.within(&self.namespace);
        vec![triggers::objects(&self.api, config_maps, |it| it == NAME)]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        self.read().await?;
        let left = |until: Timestamp| Duration::try_from(until.duration_since(Timestamp::now()));
        let left = (self.state.in_force()).map(|pause| left(pause.until).unwrap_or_default());
        Ok(Some(left.unwrap_or(POLL).min(POLL)))
    }
}

impl PauseReader {
    /// Reads the ConfigMap once, so that a replica which starts during a pause enforces nothing.
    pub(crate) async fn start(
        api: Api,
        namespace: &str,
        switch: Arc<PauseSwitch>,
        policies: Arc<Policies>,
        events: Arc<EventWriter>,
    ) -> Self {
        // A pause may come and go between two reads, and still needs its scan.
        let pause = switch.pause.clone();
        let _subscription = api.subscribe(CONFIG_MAPS.within(namespace), move |change| {
            if matches!(change, Change::Object { name: NAME, .. }) {
                pause.send_modify(|_| {});
            }
        });
        let mut reader = Self {
            api,
            namespace: namespace.to_owned(),
            switch,
            policies,
            events,
            object: None,
            state: PauseState::Absent,
            _subscription,
        };
        // The first reconciliation reads it again, and logs a failure.
        let _ = reader.read().await;
        reader
    }

    async fn read(&mut self) -> Result<(), ApiError> {
        let earlier = self.object.clone();
        let found = self.api.find(&stored::path(&self.namespace)).await;
        let outcome = found.map(|object| self.object = object);
        let state = PauseState::of(self.object.as_ref(), Timestamp::now());
        if state != self.state {
            self.enter(state, earlier.as_ref());
        }
        outcome
    }

    fn enter(&mut self, state: PauseState, earlier: Option<&Value>) {
        let pause = state.in_force();
        let partial = pause.filter(|it| it.is_partial());
        (self.policies.metrics).paused(pause.map(|it| it.until), partial.is_some());
        // The new pause begins before the one that it replaces ends.
        if partial.is_some() {
            self.policies.set_partial_pause(partial);
        }
        (self.switch.pause).send_replace(pause.filter(|it| !it.is_partial()).cloned());
        self.policies.set_partial_pause(partial);
        if let Some(ended) = self.state.in_force().filter(|_| pause.is_none()) {
            let how = match state {
                PauseState::Over(_) => "ran out",
                _ => "was ended early",
            };
            let note = format!("enforcement resumes, as the pause {how}. It was {ended}");
            info!("{note}");
            self.tell(earlier, false, "EnforcementResumed", &note);
        }
        let object = self.object.as_ref();
        match &state {
            PauseState::Paused(pause) => {
                warn!(until = %pause.until, by = pause.by, reason = pause.reason, "enforcement is paused{}", pause.scope);
                let note = format!("enforcement is {pause}");
                self.tell(object, true, "EnforcementPaused", &note);
            }
            PauseState::Malformed(problem) => {
                warn!("{problem}");
                self.tell(object, true, "PauseMalformed", problem);
            }
            PauseState::Absent | PauseState::Over(_) => {}
        }
        self.state = state;
    }

    /// Every replica gives the Event the same name, so that there is one.
    fn tell(&self, object: Option<&Value>, is_warning: bool, reason: &'static str, note: &str) {
        let field = |pointer| object.map_or("", |object| text(object, pointer));
        let regarding = ObjectReference::new("v1", "ConfigMap", &self.namespace, NAME)
            .with_uid(field("/metadata/uid"));
        let event = Event {
            is_warning,
            ..Event::warning(regarding, reason, "Pause", note)
        };
        let version = field("/metadata/resourceVersion");
        let name = format!("{NAME}.{version}.{}", reason.to_lowercase());
        self.events.send(name, event);
    }
}
