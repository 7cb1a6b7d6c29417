//! Keeps a replica's switch in step with the ConfigMap, and records each change.
//!
//! While the ConfigMap cannot be read, what was last seen holds, and a pause still ends on time.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::admission::metrics::Metrics;
use crate::admission::pause::Switch;
use crate::admission::pause::stored::{self, NAME, State};
use crate::cluster::api::Api;
use crate::cluster::changes::{self, Change};
use crate::cluster::notes::CONFIG_MAPS;
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::k8s::support::one_line;

/// In case the watch is broken.
const POLL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
const EVENTS: Collection<'static> = Collection::new("events.k8s.io", "v1", "events");

struct Follower {
    api: Api,
    switch: Arc<Switch>,
    metrics: Arc<Metrics>,
    namespace: String,
    /// As last read.
    object: Option<Value>,
    state: State,
    is_unreadable: bool,
}

/// Returns after the first look, so that a replica which starts during a pause enforces nothing.
pub(crate) async fn start(api: Api, switch: Arc<Switch>, metrics: Arc<Metrics>, namespace: &str) {
    let mut follower = Follower {
        api,
        switch,
        metrics,
        namespace: namespace.to_owned(),
        object: None,
        state: State::Absent,
        is_unreadable: false,
    };
    follower.look().await;
    tokio::spawn(follower.run());
}

impl Follower {
    async fn run(mut self) {
        let (api, namespace) = (self.api.clone(), self.namespace.clone());
        let (switch, changed) = (Arc::clone(&self.switch), Notify::new());
        let watch = changes::follow(api, CONFIG_MAPS.within(&namespace), |change| {
            // A pause may come and go between two looks, and still needs its scan.
            if matches!(change, Change::Object { name: NAME, .. }) {
                switch.pause.send_modify(|_| {});
            }
            if matches!(
                change,
                Change::Following | Change::Object { name: NAME, .. }
            ) {
                changed.notify_one();
            }
        });
        let looks = async {
            loop {
                // Either way it is time to look again.
                let _ = timeout(self.next_look(), changed.notified()).await;
                self.look().await;
            }
        };
        tokio::join!(watch, looks);
    }

    fn next_look(&self) -> Duration {
        let usual = if self.is_unreadable { RETRY } else { POLL };
        let State::Paused(pause) = &self.state else {
            return usual;
        };
        let left = Duration::try_from(pause.until.duration_since(Timestamp::now()));
        left.unwrap_or_default().min(usual)
    }

    async fn look(&mut self) {
        let found = self.api.find(&stored::path(&self.namespace)).await;
        let was_unreadable = std::mem::replace(&mut self.is_unreadable, found.is_err());
        let earlier = self.object.clone();
        match found {
            Ok(object) => self.object = object,
            Err(_) if was_unreadable => {}
            Err(error) => {
                warn!(%error, "cannot read the ConfigMap {NAME}, so a pause would go unnoticed")
            }
        }
        let state = State::of(self.object.as_ref(), Timestamp::now());
        if state == self.state {
            return;
        }
        let pause = state.in_force().cloned();
        self.metrics.paused(pause.as_ref().map(|pause| pause.until));
        let ended = (self.switch.pause.send_replace(pause.clone())).filter(|_| pause.is_none());
        if let Some(ended) = ended {
            let how = match state {
                State::Over(_) => "ran out",
                _ => "was ended early",
            };
            let note = format!("enforcement resumes, as the pause {how}. It was {ended}");
            info!("{note}");
            self.tell(earlier.as_ref(), "Normal", "EnforcementResumed", &note);
        }
        let object = self.object.as_ref();
        match &state {
            State::Paused(pause) => {
                warn!(until = %pause.until, by = pause.by, reason = pause.reason, "enforcement is paused");
                let note = format!("enforcement is {pause}");
                self.tell(object, "Warning", "EnforcementPaused", &note);
            }
            State::Malformed(problem) => {
                warn!("{problem}");
                self.tell(object, "Warning", "PauseMalformed", problem);
            }
            State::Absent | State::Over(_) => {}
        }
        self.state = state;
    }

    /// Every replica gives the Event the same name, so that there is one.
    fn tell(&self, object: Option<&Value>, kind: &str, reason: &str, note: &str) {
        let field = |pointer| object.map_or("", |object| text(object, pointer));
        let version = field("/metadata/resourceVersion");
        let event = json!({
            "metadata": {"name": format!("{NAME}.{version}.{}", reason.to_lowercase())},
            "type": kind,
            "reason": reason,
            "action": "Pause",
            // The limit is 1,024 bytes.
            "note": one_line(note, if note.is_ascii() { 1000 } else { 250 }),
            "eventTime": format!("{:.6}", Timestamp::now()),
            "reportingController": "kubegate",
            "reportingInstance": "kubegate",
            "regarding": {
                "apiVersion": "v1", "kind": "ConfigMap", "namespace": self.namespace, "name": NAME,
                "uid": field("/metadata/uid"),
            },
        });
        let path = EVENTS.within(&self.namespace).path();
        tokio::spawn(post(self.api.clone(), path, event));
    }
}

async fn post(api: Api, path: String, event: Value) {
    if let Err(error) = api.post(&path, &event).await
        && error.code() != Some(409)
    {
        warn!(%error, "cannot write the Event about the pause");
    }
}
