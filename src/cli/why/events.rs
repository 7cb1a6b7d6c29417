//! The Warning Events of an object, and of what it owns.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::or_note;
use crate::cli::objects::Objects;
use crate::cluster::api::ApiError;
use crate::controllers::events::BLOCKED;
use crate::engine::OFFENDERS_HEADING;
use crate::k8s::collection::EVENTS;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::excerpt;

const MAX_SHOWN: usize = 10;
/// The most that are kept while the list is read.
const MAX_KEPT: usize = 1000;
const MAX_MESSAGE: usize = 1024;
/// A controller names what it makes after its owner, and cuts a long name short.
const NAME_STEM: usize = 40;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WarningEvent {
    last_seen: String,
    reason: String,
    object: ObjectReference,
    message: String,
    #[serde(skip)]
    pub(super) tells_of_a_denial: bool,
}

impl WarningEvent {
    fn of(event: &Value) -> Self {
        let times = [
            "/series/lastObservedTime",
            "/lastTimestamp",
            "/eventTime",
            "/metadata/creationTimestamp",
        ];
        let time = (times.iter()).find_map(|at| text(event, at).parse::<jiff::Timestamp>().ok());
        let (reason, message) = (text(event, "/reason"), text(event, "/message"));
        Self {
            last_seen: time.map(|it| format!("{it:.0}")).unwrap_or_default(),
            reason: reason.to_owned(),
            object: reference(event, "involvedObject"),
            message: excerpt(message, MAX_MESSAGE),
            tells_of_a_denial: reason == "FailedCreate" || text(event, "/action") == BLOCKED,
        }
    }

    pub(super) fn text(&self) -> String {
        let (kind, name) = (&self.object.kind, &self.object.name);
        format!(
            "{} {} {kind}/{name}: {}\n",
            self.last_seen, self.reason, self.message
        )
    }

    /// The same for each attempt of a controller, though each has an id of its own.
    fn gist(&self) -> (String, String, String) {
        let start = self
            .message
            .split(OFFENDERS_HEADING)
            .next()
            .unwrap_or_default();
        let start = start.split("(id ").next().unwrap_or_default();
        (
            self.object.name.clone(),
            self.reason.clone(),
            start.to_owned(),
        )
    }
}

fn reference(event: &Value, field: &str) -> ObjectReference {
    let named = event.get(field).map(ObjectReference::deserialize);
    named.and_then(Result::ok).unwrap_or_default()
}

/// The latest first. `object` has no uid if it does not exist.
pub(super) async fn about(
    objects: &Objects,
    object: &ObjectReference,
    notes: &mut Vec<String>,
) -> Vec<WarningEvent> {
    let own = Some(object.namespace.as_str()).filter(|it| !it.is_empty());
    let found = read(objects, object, own.unwrap_or("default")).await;
    let mut found = or_note(found, "its Events", notes).unwrap_or_default();
    // A denied create has an Event only on its policy, which for a cluster's is in `default`.
    if object.uid.is_empty() && own.is_some_and(|it| it != "default") {
        let on_policies = read(objects, object, "default").await;
        let what = "the Events of cluster policies";
        found.extend(or_note(on_policies, what, notes).unwrap_or_default());
    }
    keep_latest(&mut found, MAX_SHOWN);
    found
}

fn keep_latest(events: &mut Vec<WarningEvent>, count: usize) {
    events.sort_by(|a, b| b.last_seen.cmp(&a.last_seen));
    let mut seen = HashSet::new();
    events.retain(|event| seen.insert(event.gist()));
    events.truncate(count);
}

async fn read(
    objects: &Objects,
    object: &ObjectReference,
    namespace: &str,
) -> Result<Vec<WarningEvent>, ApiError> {
    let is_it = |other: &ObjectReference| {
        (&other.kind, &other.name) == (&object.kind, &object.name)
            && (other.namespace == object.namespace || other.namespace.is_empty())
            && (other.uid == object.uid || other.uid.is_empty() || object.uid.is_empty())
    };
    let stem = String::from_iter(object.name.chars().take(NAME_STEM));
    let path = format!(
        "{}?fieldSelector=type%3DWarning",
        EVENTS.within(namespace).path()
    );
    let (mut pages, mut found) = (objects.api.pages(path), Vec::new());
    while let Some(page) = pages.next().await? {
        for event in page {
            let subject = reference(&event, "involvedObject");
            let claim = json!({"metadata": {"namespace": namespace, "ownerReferences": [subject]}});
            if is_it(&subject)
                || object.uid.is_empty() && is_it(&reference(&event, "related"))
                || subject.name.starts_with(&stem) && is_it(&objects.top_owner(&claim).await?)
            {
                found.push(WarningEvent::of(&event));
            }
        }
        keep_latest(&mut found, MAX_KEPT);
    }
    Ok(found)
}
