//! Which lists of the built-in kinds merge, and by which keys.
//!
//! The facts are the `x-kubernetes-patch-merge-key` and `x-kubernetes-list-map-keys` entries in
//! the OpenAPI v3 of Kubernetes 1.34. A table, rather than a lookup, gives offline commands and
//! the cluster the same result.

use serde_json::Value;

/// What is known of one position in an object.
#[derive(Clone, Copy)]
pub(crate) enum Schema<'a> {
    /// A map, with those of its fields that lead to a merged list.
    Map(Fields),
    /// A list whose elements are identified by these keys.
    Keyed(&'static [&'static str], Fields),
    /// A list of scalars that merges as a set.
    Set,
    /// A map in a custom resource that has a Pod template at this path beneath it.
    AboveTemplate(&'a [&'a str]),
}

type Fields = &'static [(&'static str, Schema<'static>)];

use Schema::{AboveTemplate, Keyed, Map, Set};

/// Every list here and below is replaced whole.
pub(crate) const UNKNOWN: Schema = Map(&[]);

const BY_NAME: Schema = Keyed(&["name"], &[]);
const BY_IP: Schema = Keyed(&["ip"], &[]);
const BY_TYPE: Schema = Keyed(&["type"], &[]);
const BY_UID: Schema = Keyed(&["uid"], &[]);

const METADATA: (&str, Schema) = (
    "metadata",
    Map(&[("finalizers", Set), ("ownerReferences", BY_UID)]),
);
const CONDITIONS: (&str, Schema) = ("conditions", BY_TYPE);
const STATUS: (&str, Schema) = ("status", Map(&[CONDITIONS]));

const CONTAINERS: Schema = Keyed(
    &["name"],
    &[
        ("env", BY_NAME),
        ("ports", Keyed(&["containerPort", "protocol"], &[])),
        ("volumeDevices", Keyed(&["devicePath"], &[])),
        ("volumeMounts", Keyed(&["mountPath"], &[])),
    ],
);
const EPHEMERAL_VOLUME: Schema = Map(&[("volumeClaimTemplate", Map(&[METADATA]))]);
const POD_SPEC: Schema = Map(&[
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
const POD_STATUS: Schema = Map(&[
    CONDITIONS,
    ("hostIPs", BY_IP),
    ("podIPs", BY_IP),
    ("resourceClaimStatuses", BY_NAME),
]);
const POD_TEMPLATE: Schema = Map(&[METADATA, ("spec", POD_SPEC)]);
const CONTROLLER: Schema = Map(&[
    METADATA,
    ("spec", Map(&[("template", POD_TEMPLATE)])),
    STATUS,
]);
const WEBHOOKS: Schema = Keyed(&["name"], &[("matchConditions", BY_NAME)]);

/// Groups whose kinds have at least the standard metadata and conditions.
const BUILT_IN_GROUPS: &[&str] = &[
    "",
    "admissionregistration.k8s.io",
    "apiextensions.k8s.io",
    "apiregistration.k8s.io",
    "apps",
    "autoscaling",
    "batch",
    "certificates.k8s.io",
    "coordination.k8s.io",
    "discovery.k8s.io",
    "events.k8s.io",
    "flowcontrol.apiserver.k8s.io",
    "networking.k8s.io",
    "node.k8s.io",
    "policy",
    "rbac.authorization.k8s.io",
    "resource.k8s.io",
    "scheduling.k8s.io",
    "storage.k8s.io",
];

/// Group, kinds, and the schema of each.
const KINDS: &[(&str, &[&str], Schema)] = &[
    (
        "",
        &["Pod"],
        Map(&[METADATA, ("spec", POD_SPEC), ("status", POD_STATUS)]),
    ),
    (
        "",
        &["PodTemplate"],
        Map(&[METADATA, ("template", POD_TEMPLATE)]),
    ),
    ("", &["ReplicationController"], CONTROLLER),
    (
        "",
        &["Service"],
        Map(&[
            METADATA,
            ("spec", Map(&[("ports", Keyed(&["port", "protocol"], &[]))])),
            STATUS,
        ]),
    ),
    (
        "",
        &["ServiceAccount"],
        Map(&[METADATA, ("secrets", BY_NAME)]),
    ),
    (
        "",
        &["Node"],
        Map(&[
            METADATA,
            ("spec", Map(&[("podCIDRs", Set)])),
            ("status", Map(&[CONDITIONS, ("addresses", BY_TYPE)])),
        ]),
    ),
    (
        "apps",
        &["DaemonSet", "Deployment", "ReplicaSet", "StatefulSet"],
        CONTROLLER,
    ),
    ("batch", &["Job"], CONTROLLER),
    (
        "batch",
        &["CronJob"],
        Map(&[METADATA, ("spec", Map(&[("jobTemplate", CONTROLLER)]))]),
    ),
    (
        "admissionregistration.k8s.io",
        &[
            "MutatingWebhookConfiguration",
            "ValidatingWebhookConfiguration",
        ],
        Map(&[METADATA, ("webhooks", WEBHOOKS)]),
    ),
    (
        "admissionregistration.k8s.io",
        &["ValidatingAdmissionPolicy"],
        Map(&[
            METADATA,
            (
                "spec",
                Map(&[("matchConditions", BY_NAME), ("variables", BY_NAME)]),
            ),
        ]),
    ),
    (
        "apiextensions.k8s.io",
        &["CustomResourceDefinition"],
        Map(&[METADATA]),
    ),
    (
        "certificates.k8s.io",
        &["CertificateSigningRequest"],
        Map(&[METADATA]),
    ),
    (
        "resource.k8s.io",
        &["ResourceClaim"],
        Map(&[METADATA, ("status", Map(&[("reservedFor", BY_UID)]))]),
    ),
    (
        "resource.k8s.io",
        &["ResourceClaimTemplate"],
        Map(&[METADATA, ("spec", Map(&[METADATA]))]),
    ),
    (
        "storage.k8s.io",
        &["CSINode"],
        Map(&[METADATA, ("spec", Map(&[("drivers", BY_NAME)]))]),
    ),
];

impl<'a> Schema<'a> {
    /// The schema of a built-in object, and `None` for a custom resource.
    pub(crate) fn built_in(object: &Value) -> Option<Self> {
        let kind = object.get("kind")?.as_str()?;
        let api_version = object.get("apiVersion")?.as_str()?;
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        KINDS
            .iter()
            .find(|(known, kinds, _)| *known == group && kinds.contains(&kind))
            .map(|(_, _, schema)| *schema)
            .or_else(|| {
                BUILT_IN_GROUPS
                    .contains(&group)
                    .then_some(Map(&[METADATA, STATUS]))
            })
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
