//! The digests that have passed one rule, as variables of its native policy.
//!
//! They are not `params`: an API server stops following a built-in kind for good once no binding
//! names it, and denies for a while after a restart if the kind is a custom one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::k8s::names::{is_dns_label, is_dns_subdomain};
use crate::k8s::pointer::{items, text};

/// The API server parses no expression of over 100,000 characters.
const PART_BYTES: usize = 70_000;
const MAX_PULL_SECRETS: usize = 16;
/// Of their names together, which are stored with each digest.
const MAX_NAME_BYTES: usize = 512;

/// Where an image is used, which decides the credentials that it is read with.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Use {
    pub(crate) namespace: String,
    pub(crate) pull_secrets: Vec<String>,
}

impl Use {
    /// Drops the names that no Secret can have.
    pub(crate) fn new<'n>(namespace: &str, pull_secrets: impl Iterator<Item = &'n str>) -> Self {
        let mut bytes = 0;
        let names = (pull_secrets.filter(|it| is_dns_subdomain(it))).take_while(|it| {
            bytes += it.len();
            bytes <= MAX_NAME_BYTES
        });
        Self {
            namespace: namespace.to_owned(),
            pull_secrets: names.take(MAX_PULL_SECRETS).map(str::to_owned).collect(),
        }
    }

    /// Of a Pod's `spec`.
    pub(crate) fn of(namespace: &str, spec: &Value) -> Self {
        let secrets = items(spec, "/imagePullSecrets").iter();
        Self::new(namespace, secrets.map(|it| text(it, "/name")))
    }

    pub(crate) fn is_valid(&self) -> bool {
        (self.namespace.is_empty() || is_dns_label(&self.namespace))
            && *self == Self::new(&self.namespace, self.pull_secrets.iter().map(|it| &**it))
    }
}

/// Times are in seconds since 1970.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ListedImage {
    /// The use for which it passed. Its namespace is charged for the room.
    pub(crate) by: Use,
    /// The rule's trust then.
    pub(crate) trust: String,
    pub(crate) verified: i64,
    /// When it was last asked for, or found in a workload.
    pub(crate) wanted: i64,
}

impl ListedImage {
    fn encoded(&self) -> String {
        let (by, trust) = (&self.by, &self.trust);
        let (namespace, secrets) = (&by.namespace, by.pull_secrets.join(","));
        let (verified, wanted) = (self.verified, self.wanted);
        format!("{namespace} {secrets} {trust} {verified} {wanted}")
    }

    fn decoded(text: &str) -> Option<Self> {
        let [namespace, secrets, trust, verified, wanted] = *Vec::from_iter(text.split(' ')) else {
            return None;
        };
        let time = |text: &str| Some(i64::from(text.parse::<u32>().ok()?));
        Some(Self {
            by: Use::new(namespace, secrets.split(',')),
            trust: trust.to_owned(),
            verified: time(verified)?,
            wanted: time(wanted)?,
        })
    }

    /// The bytes that it takes in the stored policy.
    pub(crate) fn size(&self, image: &str) -> usize {
        let secrets = self.by.pull_secrets.iter().map(|it| it.len() + 1);
        image.len() + self.by.namespace.len() + secrets.sum::<usize>() + self.trust.len() + 30
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct List {
    /// By `registry/path@digest`.
    pub(crate) entries: BTreeMap<String, ListedImage>,
    /// False until what is already running has been verified.
    pub(crate) denies: bool,
}

impl List {
    /// What `policy` holds under the variable `name`. An empty list if it holds none.
    pub(crate) fn read(policy: &Value, name: &str) -> Self {
        let mut list = Self::default();
        for variable in items(policy, "/spec/variables") {
            let expression = text(variable, "/expression");
            match text(variable, "/name").strip_prefix(name) {
                Some("_denies") => list.denies = expression == "true",
                Some("") | None => {}
                Some(_) => {
                    let part: BTreeMap<String, String> =
                        serde_json::from_str(expression).unwrap_or_default();
                    let entries = part.into_iter();
                    (list.entries).extend(
                        entries.filter_map(|(key, it)| Some((key, ListedImage::decoded(&it)?))),
                    );
                }
            }
        }
        list
    }

    pub(crate) fn any_denies(policy: &Value) -> bool {
        let mut variables = items(policy, "/spec/variables").iter();
        variables
            .any(|it| text(it, "/name").ends_with("_denies") && text(it, "/expression") == "true")
    }

    /// Puts it in the place of whatever `policy` holds under `name`.
    pub(crate) fn write(&self, policy: &mut Value, name: &str) {
        let parts = in_parts(&self.entries, |(image, entry)| entry.size(image));
        let names = Vec::from_iter((0..parts.len()).map(|number| format!("{name}_{number}")));
        let variable = |name: &str, it: String| json!({"name": name, "expression": it});
        // A map of strings is the same in JSON and in CEL. An empty one would have no type.
        let mut variables = Vec::from_iter(names.iter().zip(parts).map(|(name, part)| {
            let entries = part.into_iter().map(|(key, it)| (&**key, it.encoded()));
            let map = BTreeMap::from_iter(entries.chain([("", String::new())]));
            variable(name, json!(map).to_string())
        }));
        let all = Vec::from_iter(names.iter().map(|it| format!("variables.{it}"))).join(", ");
        variables.push(variable(name, format!("[{all}]")));
        variables.push(variable(&format!("{name}_denies"), self.denies.to_string()));
        let others = items(policy, "/spec/variables").iter();
        variables.extend((others.filter(|it| !text(it, "/name").starts_with(name))).cloned());
        json_patch::merge(policy, &json!({"spec": {"variables": variables}}));
    }
}

/// In parts that each fit an expression. There is at least one.
pub(crate) fn in_parts<T>(
    all: impl IntoIterator<Item = T>,
    size: impl Fn(&T) -> usize,
) -> Vec<Vec<T>> {
    let (mut parts, mut part, mut bytes) = (Vec::new(), Vec::new(), 0);
    for item in all {
        if bytes + size(&item) > PART_BYTES {
            parts.push(std::mem::take(&mut part));
            bytes = 0;
        }
        bytes += size(&item);
        part.push(item);
    }
    parts.push(part);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_stored_in_parts_and_read_back() {
        let entry = ListedImage {
            by: Use::new("shop", ["a", "not a name", "b"].into_iter()),
            trust: "0a1b2c3d".to_owned(),
            verified: 1_767_000_000,
            wanted: 1_767_000_001,
        };
        assert_eq!(entry.by.pull_secrets, ["a", "b"]);
        let image = |number: u32| format!("r.example/app@sha256:{number:064}");
        let list = List {
            entries: (0..2000).map(|it| (image(it), entry.clone())).collect(),
            denies: true,
        };
        let mut policy = json!({"spec": {"variables": [{"name": "p0", "expression": "1"}]}});
        List::default().write(&mut policy, "other");
        list.write(&mut policy, "own");
        let expressions = items(&policy, "/spec/variables").iter();
        let sizes = Vec::from_iter(expressions.map(|it| text(it, "/expression").len()));
        assert!(sizes.iter().all(|it| *it < PART_BYTES + 1000), "{sizes:?}");
        assert_eq!(List::read(&policy, "own"), list);
        assert_eq!(List::read(&policy, "other"), List::default());

        List::default().write(&mut policy, "own");
        assert_eq!(items(&policy, "/spec/variables").len(), 7);
        assert_eq!(List::read(&policy, "own"), List::default());
    }
}
