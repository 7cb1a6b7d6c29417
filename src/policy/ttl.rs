//! The label that has Kyverno delete an object after a while.

use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::reader::{Node, PolicyReader};
use crate::k8s::duration;

const LABEL: &str = "cleanup.kyverno.io/ttl";

impl PolicyReader {
    /// When an exception ends. kubegate does not delete it, but stops honouring it then.
    pub(super) fn end_of_ttl(&mut self, root: &Node) -> Option<Timestamp> {
        let label = label(root)?;
        let text = self.as_text(&label)?;
        let created = root.value.pointer("/metadata/creationTimestamp");
        let created = created
            .and_then(Value::as_str)
            .and_then(|it| it.parse().ok());
        let (end, when) = match (moment(text), lifetime(text)) {
            (Some(end), _) => (Some(end), format!("at {end}")),
            (None, Some(lifetime)) => (
                created.and_then(|created: Timestamp| created.checked_add(lifetime).ok()),
                format!("{text} after its `creationTimestamp`, which a file may lack"),
            ),
            (None, None) => {
                let forms = "write a duration such as 12h or 7d, or a time such as 2030-01-31 or 2030-01-31T003000Z";
                return self.invalid(&label, format!("`{text}` is not a TTL; {forms}"));
            }
        };
        let message = format!("kubegate does not delete this exception, but it ends {when}");
        self.warn(&label.path, message);
        end
    }

    pub(super) fn warn_of_ttl(&mut self, root: &Node) {
        if let Some(label) = label(root) {
            let message = "kubegate does not delete this policy, so it stays in force past its TTL";
            self.warn(&label.path, message);
        }
    }
}

fn label<'v>(root: &Node<'v>) -> Option<Node<'v>> {
    root.get("metadata")?.get("labels")?.get(LABEL)
}

/// A date, or a time without colons, which a label's value may not hold.
fn moment(text: &str) -> Option<Timestamp> {
    let time = DateTime::strptime("%Y-%m-%dT%H%M%SZ", text);
    let time = time.or_else(|_| Date::strptime("%Y-%m-%d", text).map(DateTime::from));
    Offset::UTC.to_timestamp(time.ok()?).ok()
}

/// Go's notation, which may start with weeks and days.
fn lifetime(text: &str) -> Option<SignedDuration> {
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
