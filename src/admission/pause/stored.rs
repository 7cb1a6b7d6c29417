//! The ConfigMap that holds a pause. People write it with plain kubectl too.

use std::collections::BTreeSet;
use std::fmt;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
pub(crate) use crate::cluster::config_maps::PAUSE as NAME;
use crate::k8s::names::is_dns_label;
use crate::k8s::pointer::{items, text};
use crate::k8s::support::one_line;
use crate::policy::PauseScope;

pub(crate) const LONGEST: SignedDuration = SignedDuration::from_hours(24);
/// For a writer whose clock is ahead of the server's.
const SLACK: SignedDuration = SignedDuration::from_mins(5);
const MAX_TEXT: usize = 256;
/// Of policies, and of namespaces.
pub(crate) const MAX_NAMES: usize = 32;
/// Holds the end of a partial pause. A release that knows only `until` then pauses nothing.
const PARTIAL: &str = "partialUntil";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pause {
    pub(crate) until: Timestamp,
    pub(crate) reason: String,
    /// In the writer's own words. The server's audit log has the proof.
    pub(crate) by: String,
    pub(crate) scope: PauseScope,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum PauseState {
    #[default]
    Absent,
    Paused(Pause),
    Over(Pause),
    /// With what is wrong. It pauses nothing.
    Malformed(String),
}

impl Pause {
    pub(crate) fn warning(&self) -> String {
        let how = if self.is_partial() { " in full" } else { "" };
        format!("kubegate did not judge this request{how}: enforcement is {self}")
    }

    pub(crate) fn is_partial(&self) -> bool {
        !self.scope.is_everything()
    }

    pub(crate) fn object(&self) -> Value {
        let until = self.until.to_string();
        let mut data = json!({"until": until, "reason": self.reason, "by": self.by});
        if self.is_partial() {
            let list = |names: &BTreeSet<String>| Vec::from_iter(names.iter().cloned()).join(",");
            let (policies, namespaces) = (list(&self.scope.policies), list(&self.scope.namespaces));
            // An apply would leave an `until` that another writer has set.
            let partial = json!({"until": "", PARTIAL: until, "policies": policies, "namespaces": namespaces});
            json_patch::merge(&mut data, &partial);
        }
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME}, "data": data})
    }

    fn parse(object: &Value, now: Timestamp) -> Result<Self, String> {
        let field = |key: &str| one_line(text(object, &format!("/data/{key}")), MAX_TEXT);
        let (key, scope) = match (field("until").is_empty(), field(PARTIAL).is_empty()) {
            (true, false) => (PARTIAL, scope(object)?),
            (_, true) if !(field("policies") + &field("namespaces")).is_empty() => {
                return Err(format!(
                    "data.policies and data.namespaces need data.{PARTIAL} in place of data.until"
                ));
            }
            // It outranks what is left of a partial pause, as it does for older releases.
            _ => ("until", PauseScope::default()),
        };
        let (until, reason, by) = (field(key), field("reason"), field("by"));
        let until: Timestamp = until.parse().map_err(|_| {
            format!("data.{key} is {until:?}, not a time such as 2030-01-31T12:00:00Z")
        })?;
        // Counted from the write, or a date far off would turn into a pause one day by itself.
        let edits = items(object, "/metadata/managedFields").iter();
        let written = (edits.map(|edit| text(edit, "/time")))
            .chain([text(object, "/metadata/creationTimestamp")])
            .filter_map(|time| time.parse::<Timestamp>().ok())
            .max();
        if until.duration_since(written.unwrap_or(now).min(now)) > LONGEST + SLACK {
            return Err(format!(
                "data.{key} is over {LONGEST:#} after it was written"
            ));
        }
        if reason.is_empty() {
            return Err("data.reason is missing".to_owned());
        }
        Ok(Self {
            until,
            reason,
            by,
            scope,
        })
    }
}

fn scope(object: &Value) -> Result<PauseScope, String> {
    let names = |key: &str, is_valid: fn(&str) -> bool| {
        let names = text(object, &format!("/data/{key}")).split([',', ' ', '\n']);
        let names = BTreeSet::from_iter(names.filter(|it| !it.is_empty()).map(str::to_owned));
        match names.len() <= MAX_NAMES && names.iter().all(|it| is_valid(it)) {
            true => Ok(names),
            false => Err(format!(
                "data.{key} is not a list of up to {MAX_NAMES} names"
            )),
        }
    };
    let scope = PauseScope {
        policies: names("policies", is_policy_name)?,
        namespaces: names("namespaces", is_dns_label)?,
    };
    match scope.is_everything() {
        true => Err(format!(
            "data.{PARTIAL} needs data.policies or data.namespaces"
        )),
        false => Ok(scope),
    }
}

/// With room for a kind and a namespace before it.
pub(crate) fn is_policy_name(text: &str) -> bool {
    (1..=360).contains(&text.len())
        && (text.chars()).all(|it| it.is_ascii_alphanumeric() || "-._/".contains(it))
}

impl fmt::Display for Pause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "paused{} until {}", self.scope, self.until)?;
        if !self.by.is_empty() {
            write!(out, " by {}", self.by)?;
        }
        write!(out, ": {}", self.reason)
    }
}

impl PauseState {
    pub(crate) fn of(object: Option<&Value>, now: Timestamp) -> Self {
        match object.map(|object| Pause::parse(object, now)) {
            None => Self::Absent,
            Some(Ok(pause)) if now < pause.until => Self::Paused(pause),
            Some(Ok(pause)) => Self::Over(pause),
            Some(Err(problem)) => {
                Self::Malformed(format!("the ConfigMap {NAME} pauses nothing: {problem}"))
            }
        }
    }

    pub(crate) fn in_force(&self) -> Option<&Pause> {
        match self {
            Self::Paused(pause) => Some(pause),
            _ => None,
        }
    }

    pub(crate) async fn read(api: &Api, namespace: &str) -> Result<Self, ApiError> {
        let object = api.find(&path(namespace)).await?;
        Ok(Self::of(object.as_ref(), Timestamp::now()))
    }
}

pub(crate) fn path(namespace: &str) -> String {
    CONFIG_MAPS.within(namespace).item(NAME)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(data: Value, now: &str) -> PauseState {
        let metadata = json!({
            "creationTimestamp": "2029-01-01T00:00:00Z",
            "managedFields": [{"time": "2030-01-01T00:00:00Z"}],
        });
        let object = json!({"metadata": metadata, "data": data});
        PauseState::of(Some(&object), now.parse().unwrap())
    }

    #[test]
    fn a_pause_lasts_until_its_time() {
        let data = || json!({"until": "2030-01-02T01:00:00+01:00", "reason": "an\noutage"});
        let PauseState::Paused(pause) = state(data(), "2030-01-01T23:59:59Z") else {
            panic!("not paused");
        };
        assert_eq!(
            pause.to_string(),
            "paused until 2030-01-02T00:00:00Z: an outage"
        );
        assert_eq!(
            state(data(), "2030-01-02T00:00:00Z"),
            PauseState::Over(pause)
        );
    }

    #[test]
    fn a_partial_pause_is_never_taken_for_a_pause_of_everything() {
        let (now, until) = ("2030-01-01T00:00:00Z", "2030-01-01T01:00:00Z");
        let data = json!({PARTIAL: until, "reason": "r", "policies": "b, a", "namespaces": "shop"});
        let pause = state(data, now).in_force().unwrap().clone();
        let said = format!("paused for the policies a, b in the namespace shop until {until}: r");
        assert_eq!(pause.to_string(), said);
        let mut data = pause.object()["data"].clone();
        assert_eq!(state(data.clone(), now), PauseState::Paused(pause));
        assert_eq!(data["until"], "", "older releases read only this");
        data["until"] = until.into();
        assert!(!state(data, now).in_force().unwrap().is_partial());
        for data in [
            json!({"until": until, "reason": "r", "policies": "a"}),
            json!({PARTIAL: until, "reason": "r", "policies": ","}),
            json!({PARTIAL: until, "reason": "r", "namespaces": "sh'op"}),
            json!({PARTIAL: "2030-01-03T00:00:00Z", "reason": "r", "policies": "a"}),
        ] {
            let found = state(data, now);
            assert!(matches!(found, PauseState::Malformed(_)), "{found:?}");
        }
    }

    #[test]
    fn what_is_wrong_is_named_and_never_ripens() {
        for (until, reason, expected) in [
            ("", "r", "not a time"),
            ("30m", "r", "not a time"),
            ("2030-01-09T00:30:00", "r", "not a time"),
            ("2030-01-09T00:30:00Z", "r", "over 24h after"),
            ("9999-01-01T00:00:00Z", "r", "over 24h after"),
            ("2030-01-01T00:30:00Z", " ", "reason is missing"),
        ] {
            for now in ["2030-01-01T00:00:00Z", "2030-01-09T00:00:00Z"] {
                let found = state(json!({"until": until, "reason": reason}), now);
                assert!(
                    matches!(&found, PauseState::Malformed(problem) if problem.contains(expected)),
                    "{until}: {found:?}"
                );
            }
        }
    }
}
