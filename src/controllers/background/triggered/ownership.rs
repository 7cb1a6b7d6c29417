//! What a downstream says of its origin: Kyverno's labels, and a signed annotation.
//!
//! Anybody who can write an object can forge labels. So labels are only a claim, which holds if the
//! rule would generate that very object. Only a signature lets kubegate delete.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::rules::{RuleId, TriggeredRule};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::owned::MANAGED_BY;
use crate::k8s::collection::SECRETS;
use crate::k8s::kinds::group_version;
use crate::k8s::names::is_label_value;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::policy::{Key, PolicyKind};

const PREFIX: &str = "generate.kyverno.io/";
/// Every downstream has it.
pub(super) const POLICY_LABEL: &str = "generate.kyverno.io/policy-name";
const RECORD: &str = "kubegate.io/generated";
const SIGNATURE: &str = "kubegate.io/generated-signature";
const KEY_SECRET: &str = "kubegate-background";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Record {
    pub(super) rule: RuleId,
    pub(super) trigger: ObjectReference,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) source: Option<ObjectReference>,
    pub(super) digests: Digests,
    /// Whether the rule gives another result without the request that fired it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) needs_request: bool,
}

/// Keyed, so that they tell nothing of a Secret.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Digests {
    pub(super) rule: u32,
    /// Of the rule, the trigger and all that was looked up.
    pub(super) input: u64,
    /// Of everything that the rule generated for the trigger.
    pub(super) output: u64,
    pub(super) object: u64,
}

impl Digests {
    /// Other inputs that give the same object are no reason to write.
    pub(super) fn are_current(self, wanted: Self) -> bool {
        (self.rule, self.object) == (wanted.rule, wanted.object)
    }
}

#[derive(Clone)]
pub(super) enum Origin {
    Signed(Record),
    /// By labels alone. The trigger may lack its name or, from Kyverno 1.10, its uid.
    Claimed {
        rule: RuleId,
        trigger: ObjectReference,
    },
}

impl Origin {
    pub(super) fn rule(&self) -> &RuleId {
        match self {
            Self::Signed(Record { rule, .. }) | Self::Claimed { rule, .. } => rule,
        }
    }

    pub(super) fn trigger(&self) -> &ObjectReference {
        match self {
            Self::Signed(Record { trigger, .. }) | Self::Claimed { trigger, .. } => trigger,
        }
    }

    pub(super) fn record(&self) -> Option<&Record> {
        match self {
            Self::Signed(record) => Some(record),
            Self::Claimed { .. } => None,
        }
    }

    pub(super) fn is_of_rule(&self, rule: &TriggeredRule) -> bool {
        match self {
            Self::Signed(record) => record.rule == rule.id,
            Self::Claimed { rule: claimed, .. } => *claimed == rule.id_in_labels(),
        }
    }

    pub(super) fn is_for(&self, trigger: &ObjectReference) -> bool {
        let own = self.trigger();
        match own.uid.as_str() {
            "" => (&own.kind, own.path()) == (&trigger.kind, trigger.path()),
            uid => uid == trigger.uid,
        }
    }
}

/// Without a key it believes every record. That is for a dry run by someone who may not read it.
pub(super) struct Signer(Option<hmac::Key>);

impl Signer {
    /// The first leader that needs the key makes it.
    pub(super) async fn load(
        api: &Api,
        namespace: &str,
        is_dry_run: bool,
    ) -> Result<Self, ApiError> {
        let secrets = SECRETS.within(namespace);
        let path = secrets.item(KEY_SECRET);
        let secret: Value = match api.find(&path).await {
            Ok(Some(secret)) => secret,
            _ if is_dry_run => return Ok(Self(None)),
            Err(error) => return Err(error),
            Ok(None) => {
                let secret = json!({
                    "metadata": {"name": KEY_SECRET, "labels": {MANAGED_BY: "kubegate"}},
                    "immutable": true,
                    "data": {"key": STANDARD.encode(rand::random::<[u8; 32]>())},
                });
                match api.post(&secrets.path(), &secret).await {
                    Err(error) if error.code() == Some(409) => api.get(&path).await?,
                    made => made?,
                }
            }
        };
        match STANDARD.decode(text(&secret, "/data/key")) {
            Ok(key) if key.len() >= 32 => Ok(Self::new(&key)),
            _ => Err(ApiError::Unreadable {
                path,
                cause: "it has no `key` of 32 bytes; delete it, and kubegate makes another".into(),
            }),
        }
    }

    fn new(key: &[u8]) -> Self {
        Self(Some(hmac::Key::new(hmac::HMAC_SHA256, key)))
    }

    pub(super) fn has_key(&self) -> bool {
        self.0.is_some()
    }

    fn tag(&self, value: &impl Serialize) -> Option<hmac::Tag> {
        Some(hmac::sign(
            self.0.as_ref()?,
            &serde_json::to_vec(value).ok()?,
        ))
    }

    pub(super) fn digest(&self, value: &impl Serialize) -> u64 {
        let start = |tag: hmac::Tag| tag.as_ref().first_chunk().copied();
        (self.tag(&("digest", value)).and_then(start)).map_or(0, u64::from_be_bytes)
    }

    /// It covers the object's address, so a copy under another name has no record.
    fn signature(&self, object: &Value, record: &str) -> Option<String> {
        let tag = self.tag(&("record", address(&ObjectReference::to(object)), record))?;
        Some(STANDARD.encode(tag))
    }

    pub(super) fn origin(&self, object: &Value) -> Option<Origin> {
        let metadata = |map: &str, key: &str| object.get("metadata")?.get(map)?.get(key)?.as_str();
        let signed = || {
            let (record, given) = (
                metadata("annotations", RECORD)?,
                metadata("annotations", SIGNATURE)?,
            );
            let is_right = |right: String| {
                aws_lc_rs::constant_time::verify_slices_are_equal(
                    right.as_bytes(),
                    given.as_bytes(),
                )
                .is_ok()
            };
            (self.signature(object, record).is_none_or(is_right))
                .then(|| serde_json::from_str(record).ok())?
        };
        if let Some(record) = signed() {
            return Some(Origin::Signed(record));
        }
        let label = |name: &str| metadata("labels", &format!("{PREFIX}{name}")).unwrap_or_default();
        let namespace = Some(label("policy-namespace").to_owned()).filter(|it| !it.is_empty());
        let kind = match (label("rule-name"), &namespace) {
            ("", _) => PolicyKind::GeneratingPolicy,
            (_, Some(_)) => PolicyKind::Policy,
            (_, None) => PolicyKind::ClusterPolicy,
        };
        let name = metadata("labels", POLICY_LABEL)?.to_owned();
        let trigger = ObjectReference::new(
            "",
            label("trigger-kind"),
            label("trigger-namespace"),
            label("trigger-name"),
        );
        Some(Origin::Claimed {
            rule: RuleId::new(
                &Key {
                    kind,
                    namespace,
                    name,
                },
                label("rule-name"),
            ),
            trigger: trigger.with_uid(label("trigger-uid")),
        })
    }

    /// `object` with the labels and the annotations of a downstream.
    pub(super) fn marked(&self, mut object: Value, rule: &TriggeredRule, record: &Record) -> Value {
        let (policy, is_cel) = (rule.policy.key(), rule.is_cel());
        let mut labels = Map::from_iter([(MANAGED_BY.to_owned(), "kyverno".into())]);
        // What cannot be a label's value is still in the record.
        let mut label = |name: &str, value: &str| {
            let value = if is_label_value(value) { value } else { "" };
            labels.insert(format!("{PREFIX}{name}"), value.into());
        };
        label("policy-name", &policy.name);
        if is_cel {
            label("trigger-name", &record.trigger.name);
        } else {
            label(
                "policy-namespace",
                policy.namespace.as_deref().unwrap_or_default(),
            );
            label("rule-name", &rule.rule().name);
        }
        let source = record.source.iter().map(|source| ("source", source));
        for (role, named) in source.chain([("trigger", &record.trigger)]) {
            label(&format!("{role}-uid"), &named.uid);
            if role == "trigger" || !is_cel {
                let (group, version) = group_version(&named.api_version);
                label(&format!("{role}-group"), group);
                label(&format!("{role}-version"), version);
                label(&format!("{role}-kind"), &named.kind);
                label(&format!("{role}-namespace"), &named.namespace);
            }
        }
        let record = json!(record).to_string();
        let annotations = json!({SIGNATURE: self.signature(&object, &record), RECORD: record});
        json_patch::merge(
            &mut object,
            &json!({"metadata": {"labels": labels, "annotations": annotations}}),
        );
        object
    }
}

/// `object` as something that no rule answers for.
pub(super) fn released(mut object: Value) -> Value {
    let labels = ["policy-name", "policy-namespace", "rule-name"];
    let labels = Value::from_iter(labels.map(|name| (format!("{PREFIX}{name}"), Value::Null)));
    let annotations = json!({RECORD: null, SIGNATURE: null});
    json_patch::merge(
        &mut object,
        &json!({"metadata": {"labels": labels, "annotations": annotations}}),
    );
    object
}

/// The same in every version of the object's API.
pub(super) fn address(object: &ObjectReference) -> String {
    let (group, _) = group_version(&object.api_version);
    format!(
        "{group}/{}/{}/{}",
        object.kind, object.namespace, object.name
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Objects in clusters hold this text, so it must always be read.
    #[test]
    fn a_record_holds_only_under_its_key_and_on_its_object() {
        let record = r#"{"digests":{"input":1,"object":2,"output":3,"rule":4},"rule":"ClusterPolicy//p/r","trigger":{"apiVersion":"v1","kind":"Namespace","name":"a","uid":"u"}}"#;
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {
            "namespace": "a", "name": "c",
            "labels": {POLICY_LABEL: "p", "generate.kyverno.io/rule-name": "r"},
            "annotations": {RECORD: record, SIGNATURE: "CRqg5L4S96q3302Zsrnk/9bNJ+Li3lfL1tVRuGLdE8U="},
        }});
        let is_signed = |key: &[u8], change: Value| {
            let mut object = object.clone();
            json_patch::merge(&mut object, &json!({"metadata": change}));
            let origin = Signer::new(key).origin(&object).unwrap();
            assert_eq!(origin.rule().to_string(), "ClusterPolicy p, rule r");
            origin.record().is_some()
        };
        assert!(is_signed(&[7; 32], json!({})));
        assert!(!is_signed(&[8; 32], json!({})));
        assert!(!is_signed(&[7; 32], json!({"name": "other"})));
        let edited = record.replace("\"u\"", "\"v\"");
        assert!(!is_signed(
            &[7; 32],
            json!({"annotations": {RECORD: edited}})
        ));
    }
}
