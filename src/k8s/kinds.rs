//! The built-in kinds, their groups and the names of their resources.

use super::pod_controllers::POD_CONTROLLERS;

/// The stored kinds that every cluster has, by group, beside the Pod controllers.
#[rustfmt::skip]
const BUILT_IN: [(&str, &[&str]); 18] = [
    ("", &["ConfigMap", "Endpoints", "Event", "LimitRange", "Namespace", "Node", "PersistentVolume",
           "PersistentVolumeClaim", "Pod", "PodTemplate", "ResourceQuota",
           "Secret", "Service", "ServiceAccount"]),
    ("admissionregistration.k8s.io", &["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"]),
    ("apiextensions.k8s.io", &["CustomResourceDefinition"]),
    ("apiregistration.k8s.io", &["APIService"]),
    ("apps", &["ControllerRevision"]),
    ("autoscaling", &["HorizontalPodAutoscaler"]),
    ("certificates.k8s.io", &["CertificateSigningRequest"]),
    ("coordination.k8s.io", &["Lease"]),
    ("discovery.k8s.io", &["EndpointSlice"]),
    ("events.k8s.io", &["Event"]),
    ("flowcontrol.apiserver.k8s.io", &["FlowSchema", "PriorityLevelConfiguration"]),
    ("networking.k8s.io", &["Ingress", "IngressClass", "NetworkPolicy"]),
    ("node.k8s.io", &["RuntimeClass"]),
    ("policy", &["PodDisruptionBudget"]),
    ("rbac.authorization.k8s.io", &["ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"]),
    ("resource.k8s.io", &["DeviceClass", "ResourceClaim", "ResourceClaimTemplate"]),
    ("scheduling.k8s.io", &["PriorityClass"]),
    ("storage.k8s.io", &["CSIDriver", "CSINode", "StorageClass", "VolumeAttachment"]),
];

/// The kinds with a subresource other than `status`, whose request body may be of another kind.
#[rustfmt::skip]
pub(crate) const WITH_SUBRESOURCES: [&str; 10] = [
    "Pod", "Service", "ServiceAccount", "Node", "Namespace", "ReplicationController", "Deployment",
    "ReplicaSet", "StatefulSet", "CertificateSigningRequest",
];

/// The group and name of each built-in kind.
pub(crate) fn built_in() -> impl Iterator<Item = (&'static str, &'static str)> {
    let listed =
        |(group, kinds): &'static (&str, &[&str])| kinds.iter().map(|kind| (*group, *kind));
    let controllers = POD_CONTROLLERS.iter().map(|it| (it.group, it.kind));
    BUILT_IN.iter().flat_map(listed).chain(controllers)
}

pub(crate) fn is_built_in_group(group: &str) -> bool {
    built_in().any(|(known, _)| known == group)
}

/// The group of a built-in kind. An Event counts as the core group's.
pub(crate) fn group_of(kind: &str) -> Option<&'static str> {
    built_in().find_map(|(group, known)| (known == kind).then_some(group))
}

/// The kind of a built-in resource.
pub(crate) fn kind_of(group: &str, resource: &str) -> Option<&'static str> {
    built_in().find_map(|(own, kind)| (own == group && plural(kind) == resource).then_some(kind))
}

/// The two parts of an `apiVersion`. The core group is empty.
pub(crate) fn group_version(api_version: &str) -> (&str, &str) {
    api_version.split_once('/').unwrap_or(("", api_version))
}

/// The usual English plural, which is what nearly every kind's resource is called.
pub(crate) fn plural(kind: &str) -> String {
    let kind = kind.to_lowercase();
    match kind.strip_suffix('y') {
        Some(stem) if !stem.ends_with(['a', 'e', 'o', 'u']) => format!("{stem}ies"),
        _ if kind == "endpoints" || kind.is_empty() => kind,
        _ if ["s", "x", "ch", "sh"].iter().any(|end| kind.ends_with(end)) => kind + "es",
        _ => kind + "s",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plurals_are_the_names_that_resources_have() {
        for (kind, resource) in [
            ("Endpoints", "endpoints"),
            ("Ingress", "ingresses"),
            ("NetworkPolicy", "networkpolicies"),
            ("Gateway", "gateways"),
            ("Prometheus", "prometheuses"),
            ("Elasticsearch", "elasticsearches"),
        ] {
            assert_eq!(plural(kind), resource);
        }
    }
}
