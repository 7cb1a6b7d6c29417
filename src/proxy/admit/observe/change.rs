//! What mutate rules would change, and whether somebody else has changed it so.

use serde_json::Value;

use crate::k8s::diff::{Place, includes, is_zero};

const MAX_SHOWN: usize = 10;

pub(super) struct ObservedChange {
    pub(super) before: Value,
    pub(super) after: Value,
}

impl ObservedChange {
    /// `None` if they are the same.
    pub(super) fn between(before: Value, after: Value) -> Option<Self> {
        let differs = !Place::differing(&before, &after).is_empty();
        differs.then_some(Self { before, after })
    }

    pub(super) fn paths(&self) -> String {
        listed(Vec::from_iter(Place::differing(&self.before, &self.after)))
    }

    /// The paths at which `object` lacks the change. The server may have added defaults to it.
    pub(super) fn missing_from(&self, object: &Value) -> Option<String> {
        let is_missing = |place: &Place<'_>| {
            let [before, wanted, found] =
                [&self.before, &self.after, object].map(|whole| place.within(whole));
            let is_dropped_zero = is_zero(wanted) && found.is_null();
            !is_dropped_zero && (found == before || !includes(found, wanted))
        };
        let places = Place::differing(&self.before, &self.after).into_iter();
        let missing = Vec::from_iter(places.filter(is_missing));
        (!missing.is_empty()).then(|| listed(missing))
    }
}

fn listed(places: Vec<Place<'_>>) -> String {
    let more = places.len().saturating_sub(MAX_SHOWN);
    let shown = places.iter().take(MAX_SHOWN).map(ToString::to_string);
    Vec::from_iter(shown.chain((more > 0).then(|| format!("and {more} more")))).join(", ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_is_found_under_defaults_and_missed_where_it_is_absent() {
        let before = json!({"c": [{"name": "a"}], "old": 1, "list": ["x", "y"]});
        let after = json!({"c": [{"name": "a", "cpu": "1000m"}], "host": false, "list": ["x"]});
        let change = ObservedChange::between(before.clone(), after).unwrap();
        assert_eq!(change.paths(), "c[a].cpu, host, list, old");
        let stored = json!({"c": [{"name": "z"}, {"name": "a", "cpu": "1"}], "list": ["x"]});
        assert_eq!(change.missing_from(&stored), None);
        assert_eq!(change.missing_from(&before).unwrap(), "c[a].cpu, list, old");
    }
}
