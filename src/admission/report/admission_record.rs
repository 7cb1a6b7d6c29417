//! What is kept of a decision once its request has been answered.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Created, Decision, Outcome, Path, redact};
use crate::engine::{Phase, RuleResult};
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::collection::{Collection, api_version};
use crate::k8s::pointer::text;

/// The webhook answers before the object is stored. This is how long the store is given.
pub(crate) const STORE_TIME: Duration = Duration::from_secs(1);
/// Covers the clocks of two machines, and the rest of admission.
const CREATION_SLACK: SignedDuration = SignedDuration::from_secs(15);
/// The server cuts `generateName` to the first length, and adds the second.
const GENERATED: (usize, usize) = (58, 5);

/// Names one object. An empty `namespace` is the cluster, and an empty `uid` is not known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Reference {
    pub(crate) api_version: String,
    pub(crate) kind: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
}

impl Reference {
    pub(crate) fn to(object: &Value) -> Self {
        let field = |pointer| text(object, pointer).to_owned();
        Self {
            api_version: field("/apiVersion"),
            kind: field("/kind"),
            namespace: field("/metadata/namespace"),
            name: field("/metadata/name"),
            uid: field("/metadata/uid"),
        }
    }

    /// As an ObjectReference.
    pub(crate) fn to_json(&self) -> Value {
        let fields = [
            ("apiVersion", &self.api_version),
            ("kind", &self.kind),
            ("namespace", &self.namespace),
            ("name", &self.name),
            ("uid", &self.uid),
        ];
        let known = fields.into_iter().filter(|(_, text)| !text.is_empty());
        known.map(|(key, text)| (key, json!(text))).collect()
    }

    /// `namespace/name`, or the name alone.
    pub(crate) fn path(&self) -> String {
        match self.namespace.as_str() {
            "" => self.name.clone(),
            namespace => format!("{namespace}/{}", self.name),
        }
    }
}

/// What the live object must show for the write to have been stored.
enum Proof {
    /// The uid, where it is known, is enough.
    Identity,
    CreatedAfter(Timestamp),
    VersionOtherThan(String),
}

pub(crate) struct AdmissionRecord {
    pub(crate) path: Path,
    pub(crate) at: Instant,
    /// A hash of the sender's name.
    pub(crate) sender: u64,
    pub(super) is_denied: bool,
    /// Whether validate rules were tried, so that one without a result did not match.
    pub(crate) was_validated: bool,
    pub(crate) target: Target,
    /// An object that was denied before it had a name goes by its `generateName`.
    pub(crate) object: Reference,
    /// Fit to publish.
    pub(crate) results: Vec<RuleResult>,
    proof: Proof,
}

impl AdmissionRecord {
    /// `None` where no object can be named.
    pub(crate) fn of(
        decision: &Decision<'_>,
        created: impl FnOnce() -> Option<Created>,
    ) -> Option<Self> {
        let (request, target) = (decision.request, decision.request.target());
        let (object, old) = (request.object(), request.old_object());
        let is_denied = decision.outcome == Outcome::Denied;
        let creates = target.operation == Operation::Create && target.subresource.is_empty();
        let judged_name = match request.name() {
            "" => text(object, "/metadata/name"),
            name => name,
        };
        let prefix = text(object, "/metadata/generateName");
        let is_generated = creates && is_generated(judged_name, prefix);
        let created = (creates && !is_denied).then(created).flatten();
        let (name, uid) = match (&created, decision.path) {
            _ if !creates => (judged_name, text(old, "/metadata/uid")),
            _ if is_denied && is_generated => (prefix, ""),
            _ if is_denied => (judged_name, ""),
            (Some(created), _) => (created.name.as_str(), created.uid.as_str()),
            // The proxy judged a preview, whose uid and generated name are made up.
            (None, Path::Proxy) if is_generated => return None,
            (None, Path::Proxy) => (judged_name, ""),
            (None, _) => (judged_name, text(object, "/metadata/uid")),
        };
        if name.is_empty() || !is_denied && !is_one_segment(name) {
            return None;
        }
        let proof = match target.operation {
            _ if decision.path == Path::Proxy => Proof::Identity,
            _ if creates && uid.is_empty() => {
                Proof::CreatedAfter(Timestamp::now().checked_sub(CREATION_SLACK).ok()?)
            }
            // A write that changes nothing makes no new version.
            Operation::Update if object != old => {
                Proof::VersionOtherThan(text(old, "/metadata/resourceVersion").to_owned())
            }
            _ => Proof::Identity,
        };
        let publishable = |result| {
            let mut result = redact::publishable(result, target);
            if !judged_name.is_empty() && name != judged_name {
                result.message = result.message.replace(judged_name, name).into();
                for value in result.properties.values_mut() {
                    *value = value.replace(judged_name, name);
                }
            }
            result
        };
        Some(Self {
            path: decision.path,
            at: Instant::now(),
            sender: digest(request.user().map(|user| &user.username)),
            is_denied,
            was_validated: decision.path == Path::Proxy
                || decision
                    .results
                    .iter()
                    .all(|result| result.phase == Phase::Validate),
            target: target.clone(),
            object: Reference {
                api_version: api_version(&target.group, &target.version),
                kind: target.kind.clone(),
                namespace: target.object_namespace().to_owned(),
                name: name.to_owned(),
                uid: uid.to_owned(),
            },
            results: decision.results.iter().map(publishable).collect(),
            proof,
        })
    }

    /// Where the object is read.
    pub(crate) fn address(&self) -> String {
        let target = &self.target;
        Collection::new(&target.group, &target.version, &target.resource)
            .within(&self.object.namespace)
            .item(&self.object.name)
    }

    /// Whether `live` is the object that this write made or changed.
    pub(crate) fn is_stored_as(&self, live: &Value) -> bool {
        let uid = self.object.uid.as_str();
        (uid.is_empty() || uid == text(live, "/metadata/uid"))
            && match &self.proof {
                Proof::Identity => true,
                Proof::CreatedAfter(earliest) => text(live, "/metadata/creationTimestamp")
                    .parse::<Timestamp>()
                    .is_ok_and(|created| created >= *earliest),
                Proof::VersionOtherThan(old) => old != text(live, "/metadata/resourceVersion"),
            }
    }
}

/// Whether the server chose, or will choose, the name.
fn is_generated(name: &str, prefix: &str) -> bool {
    let (longest, added) = GENERATED;
    let kept = prefix.get(..longest).unwrap_or(prefix);
    let suffix = name.strip_prefix(kept);
    !prefix.is_empty() && (name.is_empty() || suffix.is_some_and(|suffix| suffix.len() == added))
}

/// Any other name would address a list, a subresource or another object.
pub(crate) fn is_one_segment(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '%'])
}

/// A hash that holds within one process.
pub(crate) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
