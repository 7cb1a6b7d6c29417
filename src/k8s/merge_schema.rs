//! Which lists of the built-in kinds merge, and by which keys.
//!
//! The facts are the `x-kubernetes-patch-merge-key` and `x-kubernetes-list-map-keys` entries in
//! the OpenAPI v3 of Kubernetes 1.34. A table, rather than a lookup, gives offline commands and
//! the cluster the same result.

use std::sync::LazyLock;

use serde_json::Value;

use super::admission::GROUP;
use super::kinds;
use super::pod_controllers::{JOB_TEMPLATE, PodController};

/// What is known of one position in an object.
#[derive(Clone, Copy)]
pub(crate) enum MergeSchema<'a> {
    /// A map, with those of its fields that lead to a merged list.
    Map(SchemaFields),
    /// A list whose elements are identified by these keys.
    Keyed(&'static [&'static str], SchemaFields),
    /// A list of scalars that merges as a set.
    Set,
    /// A map in a custom resource that has a Pod template at this path beneath it.
    AboveTemplate(&'a [&'a str]),
}

type SchemaFields = &'static [(&'static str, MergeSchema<'static>)];

use MergeSchema::{AboveTemplate, Keyed, Map, Set};

/// Every list here and below is replaced whole.
pub(crate) const UNKNOWN: MergeSchema = Map(&[]);
/// What holds of any kind.
pub(crate) const CUSTOM_RESOURCE: MergeSchema = Map(&[METADATA]);

const BY_NAME: MergeSchema = Keyed(&["name"], &[]);
const BY_IP: MergeSchema = Keyed(&["ip"], &[]);
const BY_TYPE: MergeSchema = Keyed(&["type"], &[]);
const BY_UID: MergeSchema = Keyed(&["uid"], &[]);

const METADATA: (&str, MergeSchema) = (
    "metadata",
    Map(&[("finalizers", Set), ("ownerReferences", BY_UID)]),
);
const CONDITIONS: (&str, MergeSchema) = ("conditions", BY_TYPE);
const STATUS: (&str, MergeSchema) = ("status", Map(&[CONDITIONS]));

const CONTAINERS: MergeSchema = Keyed(
    &["name"],
    &[
        ("env", BY_NAME),
        ("ports", Keyed(&["containerPort", "protocol"], &[])),
        ("volumeDevices", Keyed(&["devicePath"], &[])),
        ("volumeMounts", Keyed(&["mountPath"], &[])),
    ],
);
const EPHEMERAL_VOLUME: MergeSchema = Map(&[("volumeClaimTemplate", Map(&[METADATA]))]);
const POD_SPEC: MergeSchema = Map(&[
    ("containers", CONTAINERS),
    ("ephemeralContainers", CONTAINERS),
    ("hostAliases", BY_IP),
    ("imagePullSecrets", BY_NAME),
    ("initContainers", CONTAINERS),
    ("resourceClaims", BY_NAME),
    ("schedulingGates", BY_NAME),
    (
        "topologySpreadConstraints",
        Keyed(&["topologyKey", "whenUnsatisfiable"], &[]),
    ),
    (
        "volumes",
        Keyed(&["name"], &[("ephemeral", EPHEMERAL_VOLUME)]),
    ),
]);
const POD_STATUS: MergeSchema = Map(&[
    CONDITIONS,
    ("hostIPs", BY_IP),
    ("podIPs", BY_IP),
    ("resourceClaimStatuses", BY_NAME),
]);
const POD_TEMPLATE: MergeSchema = Map(&[METADATA, ("spec", POD_SPEC)]);
const CONTROLLER: MergeSchema = Map(&[
    METADATA,
    ("spec", Map(&[("template", POD_TEMPLATE)])),
    STATUS,
]);
const WEBHOOKS: MergeSchema = Keyed(&["name"], &[("matchConditions", BY_NAME)]);
const CRON_JOB: MergeSchema = Map(&[METADATA, ("spec", Map(&[("jobTemplate", CONTROLLER)]))]);
const SERVICE_SPEC: MergeSchema = Map(&[("ports", Keyed(&["port", "protocol"], &[]))]);
const NODE_SPEC: MergeSchema = Map(&[("podCIDRs", Set)]);
const NODE_STATUS: MergeSchema = Map(&[CONDITIONS, ("addresses", BY_TYPE)]);
const POLICY_SPEC: MergeSchema = Map(&[("matchConditions", BY_NAME), ("variables", BY_NAME)]);

/// The value of a merge key that an element leaves out.
pub(crate) fn key_default(key: &str) -> Option<&'static Value> {
    static TCP: LazyLock<Value> = LazyLock::new(|| "TCP".into());
    (key == "protocol").then(|| &*TCP)
}

impl<'a> MergeSchema<'a> {
    /// The schema of a built-in object, and `None` for a custom resource.
    pub(crate) fn built_in(object: &Value) -> Option<Self> {
        let kind = object.get("kind")?.as_str()?;
        let (group, _) = kinds::group_version(object.get("apiVersion")?.as_str()?);
        if let Some(controller) = PodController::of(kind).filter(|it| it.group == group) {
            let is_cron_job = controller.template == JOB_TEMPLATE;
            return Some(if is_cron_job { CRON_JOB } else { CONTROLLER });
        }
        Some(Map(match (group, kind) {
            ("", "Pod") => &[METADATA, ("spec", POD_SPEC), ("status", POD_STATUS)],
            ("", "PodTemplate") => &[METADATA, ("template", POD_TEMPLATE)],
            ("", "Service") => &[METADATA, ("spec", SERVICE_SPEC), STATUS],
            ("", "ServiceAccount") => &[METADATA, ("secrets", BY_NAME)],
            ("", "Node") => &[METADATA, ("spec", NODE_SPEC), ("status", NODE_STATUS)],
            (GROUP, "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration") => {
                &[METADATA, ("webhooks", WEBHOOKS)]
            }
            (GROUP, "ValidatingAdmissionPolicy") => &[METADATA, ("spec", POLICY_SPEC)],
            ("apiextensions.k8s.io", "CustomResourceDefinition")
            | ("certificates.k8s.io", "CertificateSigningRequest") => &[METADATA],
            ("resource.k8s.io", "ResourceClaim") => {
                &[METADATA, ("status", Map(&[("reservedFor", BY_UID)]))]
            }
            ("resource.k8s.io", "ResourceClaimTemplate") => &[METADATA, ("spec", Map(&[METADATA]))],
            ("storage.k8s.io", "CSINode") => &[METADATA, ("spec", Map(&[("drivers", BY_NAME)]))],
            _ if kinds::is_built_in_group(group) => &[METADATA, STATUS],
            _ => return None,
        }))
    }

    /// The schema of a field of this map, or of this list's elements.
    pub(crate) fn field(self, name: &str) -> Self {
        match self {
            Map(fields) | Keyed(_, fields) => fields
                .iter()
                .find(|(field, _)| *field == name)
                .map_or(UNKNOWN, |(_, schema)| *schema),
            AboveTemplate([last]) if *last == name => POD_TEMPLATE,
            AboveTemplate([next, rest @ ..]) if *next == name => AboveTemplate(rest),
            AboveTemplate(_) | Set => UNKNOWN,
        }
    }
}
