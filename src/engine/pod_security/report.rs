//! Describes violations as the properties of a policy report's result.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{FailedCheck, template_path};
use crate::k8s::image::Image;
use crate::k8s::json::at_path;
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::policy::pod_security::{Control, Level, PodSecurity};

pub(crate) fn properties(
    rule: &PodSecurity,
    violations: &[FailedCheck],
    kind: &str,
    object: &Value,
) -> BTreeMap<String, String> {
    let spec = at_path(object, template_path(kind).iter().chain(&["spec"]));
    let containers = CONTAINER_LISTS
        .iter()
        .filter_map(|list| spec?.get(list)?.as_array());
    let images: BTreeSet<String> = containers
        .flatten()
        .filter_map(|container| container.get("image")?.as_str())
        .map(|text| Image::parse(text).map_or_else(|_| text.to_owned(), |image| image.reference()))
        .collect();
    let images = json!(images);
    // Written by hand, since readers compare the text and the keys are not in sorted order.
    let describe = |violation: &FailedCheck| {
        let (id, name) = (json!(violation.id()), json!(violation.control.name()));
        format!(r#"{{"ID":{id},"Name":{name},"Images":{images}}}"#)
    };
    let ids: Vec<&str> = violations.iter().map(FailedCheck::id).collect();
    let described: Vec<String> = violations.iter().map(describe).collect();
    let properties = [
        ("standard", rule.level.to_string()),
        ("version", rule.version.to_string()),
        ("controls", ids.join(",")),
        ("controlsJSON", format!("[{}]", described.join(","))),
    ];
    properties
        .map(|(key, value)| (key.to_owned(), value))
        .into()
}

impl FailedCheck {
    /// The name that Kubernetes gives the check.
    fn id(&self) -> &'static str {
        match (self.control, self.level) {
            (Control::AppArmor, _) => "appArmorProfile",
            (Control::Capabilities, Level::Restricted) => "capabilities_restricted",
            (Control::Capabilities, _) => "capabilities_baseline",
            (Control::HostNamespaces, _) => "hostNamespaces",
            (Control::HostPathVolumes, _) => "hostPathVolumes",
            (Control::HostPorts, _) => "hostPorts",
            (Control::HostProbes, _) => "hostProbesAndHostLifecycle",
            (Control::HostProcess, _) => "windowsHostProcess",
            (Control::PrivilegeEscalation, _) => "allowPrivilegeEscalation",
            (Control::PrivilegedContainers, _) => "privileged",
            (Control::ProcMount, _) => "procMount",
            (Control::RunAsNonRoot, _) => "runAsNonRoot",
            (Control::RunAsNonRootUser, _) => "runAsUser",
            (Control::SeLinux, _) => "seLinuxOptions",
            (Control::Seccomp, Level::Restricted) => "seccompProfile_restricted",
            (Control::Seccomp, _) => "seccompProfile_baseline",
            (Control::Sysctls, _) => "sysctls",
            (Control::VolumeTypes, _) => "restrictedVolumes",
        }
    }
}
