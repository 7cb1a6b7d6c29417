//! The ConfigMap that holds a pause. People write it with plain kubectl too.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
pub(crate) use crate::cluster::config_maps::PAUSE as NAME;
use crate::k8s::pointer::{items, text};
use crate::k8s::support::one_line;

pub(crate) const LONGEST: SignedDuration = SignedDuration::from_hours(24);
/// For a writer whose clock is ahead of the server's.
const SLACK: SignedDuration = SignedDuration::from_mins(5);
const MAX_TEXT: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pause {
    pub(crate) until: Timestamp,
    pub(crate) reason: String,
    /// In the writer's own words. The server's audit log has the proof.
    pub(crate) by: String,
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
        format!("kubegate did not judge this request: enforcement is {self}")
    }

    pub(crate) fn object(&self) -> Value {
        json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME},
            "data": {"until": self.until.to_string(), "reason": self.reason, "by": self.by},
        })
    }

    fn parse(object: &Value, now: Timestamp) -> Result<Self, String> {
        let field = |key: &str| one_line(text(object, &format!("/data/{key}")), MAX_TEXT);
        let (until, reason, by) = (field("until"), field("reason"), field("by"));
        let until: Timestamp = until.parse().map_err(|_| {
            format!("data.until is {until:?}, not a time such as 2030-01-31T12:00:00Z")
        })?;
        // Counted from the write, or a date far off would turn into a pause one day by itself.
        let edits = items(object, "/metadata/managedFields").iter();
        let written = (edits.map(|edit| text(edit, "/time")))
            .chain([text(object, "/metadata/creationTimestamp")])
            .filter_map(|time| time.parse::<Timestamp>().ok())
            .max();
        if until.duration_since(written.unwrap_or(now).min(now)) > LONGEST + SLACK {
            return Err(format!(
                "data.until is over {LONGEST:#} after it was written"
            ));
        }
        if reason.is_empty() {
            return Err("data.reason is missing".to_owned());
        }
        Ok(Self { until, reason, by })
    }
}

impl fmt::Display for Pause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "paused until {}", self.until)?;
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
