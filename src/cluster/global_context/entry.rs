//! One version of a GlobalContextEntry, and the data that was last loaded for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::engine::GlobalValue;
use crate::k8s::credential::{self, WITHHELD};
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::policy::GlobalEntry;

/// Requests wait for a new entry's first data only until it is this old.
const FIRST_LOAD: Duration = Duration::from_secs(5);

pub(crate) struct Entry {
    pub(crate) reference: ObjectReference,
    pub(crate) generation: i64,
    /// Or its problems.
    pub(super) spec: Result<GlobalEntry, String>,
    started: Instant,
    state: watch::Sender<State>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    /// `Some` only while it can be trusted.
    data: Option<Arc<Value>>,
    /// Those that have been read since the data changed.
    projected: BTreeMap<String, Arc<Value>>,
    holds_credential: bool,
    /// When the data was last known to be current.
    refreshed: Option<Timestamp>,
    failure: Option<String>,
}

fn generation(document: &Value) -> i64 {
    let found = document.pointer("/metadata/generation");
    found.and_then(Value::as_i64).unwrap_or_default()
}

impl Entry {
    pub(super) fn new(document: &Value, changed: watch::Sender<()>) -> Self {
        let spec = GlobalEntry::compile(document, &Default::default()).map_err(|it| it.join("; "));
        let failure = spec.as_ref().err().cloned();
        Self {
            reference: ObjectReference::to(document),
            generation: generation(document),
            spec,
            started: Instant::now(),
            state: watch::Sender::new(State {
                failure,
                ..State::default()
            }),
            changed,
        }
    }

    pub(super) fn is_as_new_as(&self, document: &Value) -> bool {
        self.reference.uid == text(document, "/metadata/uid")
            && self.generation >= generation(document)
    }

    pub(crate) fn is_polled(&self) -> bool {
        self.spec.as_ref().is_ok_and(GlobalEntry::is_polled)
    }

    pub(crate) fn refreshed(&self) -> Option<Timestamp> {
        self.state.borrow().refreshed
    }

    /// Whether its data can be read. `None` until the first attempt to load it has ended.
    pub(crate) fn health(&self) -> Option<Result<(), String>> {
        let state = self.state.borrow();
        (state.failure.clone().map(Err)).or(state.data.as_ref().map(|_| Ok(())))
    }

    /// Why a projection fails on the present data, if one does.
    pub(crate) fn broken_projection(&self) -> Option<String> {
        let mut names = self.spec.iter().flat_map(GlobalEntry::projections);
        names.find_map(|name| Some(format!("the entry {}", self.current(name).err()?)))
    }

    pub(super) fn set(&self, data: Value) {
        let holds_credential = credential::in_object(&data)
            || self.spec.as_ref().is_ok_and(GlobalEntry::reads_credentials);
        self.state.send_replace(State {
            data: Some(Arc::new(data)),
            holds_credential,
            refreshed: Some(Timestamp::now()),
            ..State::default()
        });
        self.changed.send_replace(());
    }

    /// The list is copied only if a request is reading it.
    pub(super) fn edit(&self, change: impl FnOnce(&mut Vec<Value>)) {
        self.state.send_modify(|state| {
            if let Some(Value::Array(items)) = state.data.as_mut().map(Arc::make_mut) {
                change(items);
            }
            state.projected.clear();
        });
        self.confirm();
    }

    pub(super) fn confirm(&self) {
        (self.state).send_modify(|state| state.refreshed = Some(Timestamp::now()));
    }

    pub(super) fn fail(&self, cause: String) {
        self.state.send_modify(|state| {
            *state = State {
                refreshed: state.refreshed,
                failure: Some(cause),
                ..State::default()
            }
        });
        self.changed.send_replace(());
    }

    /// An error completes a sentence that starts with the entry's name.
    pub(super) async fn read(&self, projection: &str) -> Result<GlobalValue, String> {
        let mut state = self.state.subscribe();
        let has_ended = state.wait_for(|it| it.data.is_some() || it.failure.is_some());
        // Past the time, `current` says that it is not loaded.
        drop(timeout_at(self.started + FIRST_LOAD, has_ended).await);
        let found = self.current(projection)?;
        match found.data.is_null() && self.is_polled() {
            true => Err("has no data there: the value is null".to_owned()),
            false => Ok(found),
        }
    }

    fn current(&self, projection: &str) -> Result<GlobalValue, String> {
        let spec = (self.spec.as_ref()).map_err(|problems| format!("is invalid: {problems}"))?;
        let state = self.state.borrow();
        let whole = state.data.clone().ok_or_else(|| self.absence(&state))?;
        let holds_credential = state.holds_credential;
        let known = state.projected.get(projection).cloned();
        drop(state);
        let data = match known {
            _ if projection.is_empty() => whole,
            Some(known) => known,
            None => {
                let found = spec.project(projection, &whole);
                let found = found.ok_or_else(|| format!("has no projection {projection}"))?;
                let found = Arc::new(found.map_err(|error| {
                    let cause = if holds_credential { WITHHELD } else { &error };
                    format!("fails in the projection {projection}: {cause}")
                })?);
                self.state.send_modify(|state| {
                    if (state.data.as_ref()).is_some_and(|now| Arc::ptr_eq(now, &whole)) {
                        (state.projected).insert(projection.to_owned(), Arc::clone(&found));
                    }
                });
                found
            }
        };
        Ok(GlobalValue {
            data,
            holds_credential,
        })
    }

    fn absence(&self, state: &State) -> String {
        let cause = state.failure.as_deref().unwrap_or("no answer has come yet");
        match (state.refreshed).map(|at| Timestamp::now().duration_since(at).as_secs()) {
            Some(age) => format!("is stale, last loaded {age}s ago: {cause}"),
            None => {
                let age = self.started.elapsed().as_secs();
                format!("is not loaded, {age}s after it was first seen: {cause}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn entry(resource: &str, path: &str) -> Entry {
        let spec = json!({
            "kubernetesResource": {"version": "v1", "resource": resource},
            "projections": [{"name": "p", "jmesPath": path}],
        });
        Entry::new(&json!({"spec": spec}), watch::Sender::new(()))
    }

    #[tokio::test(start_paused = true)]
    async fn data_is_shared_while_it_is_current_and_is_an_error_otherwise() {
        let entry = entry("pods", "length(@)");
        let error = async |name| entry.read(name).await.err().unwrap();
        let data = async |name| entry.read(name).await.unwrap().data;
        assert!(error("").await.starts_with("is not loaded, 5s after"));
        entry.set(json!([{}]));
        for name in ["", "p"] {
            assert!(Arc::ptr_eq(&data(name).await, &data(name).await));
        }
        let held = data("").await;
        entry.edit(|items| items.push(json!({})));
        assert_eq!((&*held, &*data("p").await), (&json!([{}]), &json!(2)));
        assert_eq!(error("q").await, "has no projection q");
        entry.fail("down".to_owned());
        assert_eq!(error("p").await, "is stale, last loaded 0s ago: down");
    }

    #[test]
    fn a_projection_of_secrets_is_a_credential_and_its_error_quotes_nothing() {
        let entry = entry("secrets", "[].base64_decode(word)");
        entry.set(json!([{"word": "b3Blbg=="}]));
        assert!(entry.current("p").unwrap().holds_credential);
        entry.set(json!([{"word": "sesame!"}]));
        assert!(entry.broken_projection().unwrap().ends_with(WITHHELD));
    }
}
