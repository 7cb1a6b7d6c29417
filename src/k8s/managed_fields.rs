//! What an object's `managedFields` say of its writes. A client can forge them.

use serde_json::Value;

use super::pointer::{items, text};

/// The entries of those who wrote anything but the status.
pub(crate) fn writers(object: &Value) -> impl Iterator<Item = &Value> {
    let entries = items(object, "/metadata/managedFields").iter();
    entries.filter(|entry| text(entry, "/subresource") != "status")
}

/// In seconds since 1970, as below. 0 if it is not known.
pub(crate) fn created_at(object: &Value) -> i64 {
    seconds(text(object, "/metadata/creationTimestamp"))
}

/// When anything but the status was last written.
pub(crate) fn written_at(object: &Value) -> i64 {
    let now = jiff::Timestamp::now().as_second();
    let times = writers(object).map(|entry| seconds(text(entry, "/time")).min(now));
    times.fold(created_at(object), i64::max)
}

fn seconds(time: &str) -> i64 {
    time.parse().map_or(0, jiff::Timestamp::as_second)
}
