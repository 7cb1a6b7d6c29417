//! The label that has an object deleted after a while.

use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::cleanup::PROPAGATIONS;
use super::reader::{LoadedFrom, Node, PolicyReader};
use crate::k8s::duration;
use crate::k8s::pointer::text;
use crate::k8s::reference::created;
use crate::k8s::support::clipped;

pub(crate) const LABEL: &str = "cleanup.kyverno.io/ttl";
const PROPAGATION: &str = "/metadata/annotations/cleanup.kyverno.io~1propagation-policy";

#[derive(Debug, thiserror::Error)]
#[error(
    "`{0}` is not a TTL; write a duration such as 12h or 7d, or a time such as 2030-01-31 or 2030-01-31T003000Z"
)]
pub(crate) struct BadTtl(String);

pub(crate) fn label(object: &Value) -> Option<&str> {
    object.get("metadata")?.get("labels")?.get(LABEL)?.as_str()
}

/// When the label ends `object`. A duration has no end until the object is stored.
pub(crate) fn end(object: &Value) -> Result<Option<Timestamp>, BadTtl> {
    let Some(ttl) = label(object) else {
        return Ok(None);
    };
    if let Some(end) = moment(ttl) {
        return Ok(Some(end));
    }
    let lifetime = lifetime(ttl).ok_or_else(|| BadTtl(clipped(ttl, 63)))?;
    Ok(created(object).and_then(|it| it.checked_add(lifetime).ok()))
}

/// As in Kyverno, an unknown value leaves it to the server.
pub(crate) fn propagation(object: &Value) -> Option<&'static str> {
    (PROPAGATIONS.into_iter()).find(|name| *name == text(object, PROPAGATION))
}

/// For the writer of an object whose label cannot be read.
pub(crate) fn warning(object: &Value) -> Option<String> {
    let error = end(object).err()?;
    Some(format!("the label {LABEL} deletes nothing: {error}"))
}

impl PolicyReader {
    /// When an exception ends, whether or not it has been deleted by then.
    pub(super) fn end_of_ttl(&mut self, root: &Node) -> Option<Timestamp> {
        let label = label_node(root)?;
        let ttl = self.as_text(&label)?;
        let end = self.parsed(&label.path, end(root.value))?;
        if end.is_none() && self.source == LoadedFrom::File {
            let message = format!("{ttl} counts from `creationTimestamp`, which this file lacks");
            self.warn(&label.path, message);
        }
        end
    }

    pub(super) fn warn_of_ttl(&mut self, root: &Node) {
        if let Some(label) = label_node(root) {
            let plural = self.key.kind.plural();
            let message = warning(root.value).unwrap_or_else(|| {
                format!("the policy stays in force past its TTL, unless it is in a cluster where kubegate's cleanup role covers {plural}")
            });
            self.warn(&label.path, message);
        }
    }
}

fn label_node<'v>(root: &Node<'v>) -> Option<Node<'v>> {
    root.get("metadata")?.get("labels")?.get(LABEL)
}

/// A date, or a time without colons, which a label's value may not hold.
fn moment(text: &str) -> Option<Timestamp> {
    let time = DateTime::strptime("%Y-%m-%dT%H%M%SZ", text);
    let time = time.or_else(|_| Date::strptime("%Y-%m-%d", text).map(DateTime::from));
    Offset::UTC.to_timestamp(time.ok()?).ok()
}

/// Go's notation, which may start with weeks and days.
pub(crate) fn lifetime(text: &str) -> Option<SignedDuration> {
    let (mut total, mut rest) = (0_i64, text);
    for (unit, hours) in [('w', 7 * 24), ('d', 24)] {
        if let Some((count, after)) = rest.split_once(unit) {
            let length = duration::parse(&format!("{count}h"))?.checked_mul(hours)?;
            (total, rest) = (total.checked_add(length)?, after);
        }
    }
    if !rest.is_empty() || text.is_empty() {
        total = total.checked_add(duration::parse(rest)?)?;
    }
    Some(SignedDuration::from_nanos(total))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ttl_is_a_time_or_a_duration() {
        let at = |text| moment(text).map(|end| end.to_string());
        assert_eq!(at("2030-01-31").unwrap(), "2030-01-31T00:00:00Z");
        assert_eq!(at("2030-01-31T003005Z").unwrap(), "2030-01-31T00:30:05Z");
        for (text, minutes) in [("90m", 90), ("1d", 1440), ("1w1d1h", 11_580)] {
            assert_eq!(lifetime(text), Some(SignedDuration::from_mins(minutes)));
        }
        for text in ["", "d", "5", "soon", "2030-13-01", "99999999w"] {
            assert_eq!((at(text), lifetime(text)), (None, None), "{text}");
        }
    }
}
