//! The built-in kinds that hold a Pod template.

use serde_json::Value;

use super::kinds::group_version;
use super::pointer::text;

/// The path to the Pod template in every controller but a CronJob.
pub(crate) const TEMPLATE: &[&str] = &["spec", "template"];
pub(crate) const JOB_TEMPLATE: &[&str] = &["spec", "jobTemplate", "spec", "template"];
/// Where the kind PodTemplate keeps its Pod. It controls no Pods, so it is not among the controllers.
pub(crate) const POD_TEMPLATE_PATH: &[&str] = &["template"];
/// The fields of a Pod's spec that hold containers.
pub(crate) const CONTAINER_LISTS: [&str; 3] =
    ["containers", "initContainers", "ephemeralContainers"];

/// Each is served as `v1`.
pub(crate) struct PodController {
    pub(crate) group: &'static str,
    pub(crate) resource: &'static str,
    pub(crate) kind: &'static str,
    pub(crate) template: &'static [&'static str],
}

pub(crate) static POD_CONTROLLERS: [PodController; 7] = [
    controller("apps", "daemonsets", "DaemonSet", TEMPLATE),
    controller("apps", "deployments", "Deployment", TEMPLATE),
    controller("batch", "jobs", "Job", TEMPLATE),
    controller("apps", "replicasets", "ReplicaSet", TEMPLATE),
    controller(
        "",
        "replicationcontrollers",
        "ReplicationController",
        TEMPLATE,
    ),
    controller("apps", "statefulsets", "StatefulSet", TEMPLATE),
    controller("batch", "cronjobs", "CronJob", JOB_TEMPLATE),
];

const fn controller(
    group: &'static str,
    resource: &'static str,
    kind: &'static str,
    template: &'static [&'static str],
) -> PodController {
    PodController {
        group,
        resource,
        kind,
        template,
    }
}

impl PodController {
    pub(crate) fn of(kind: &str) -> Option<&'static Self> {
        POD_CONTROLLERS.iter().find(|known| known.kind == kind)
    }

    /// `None` also for a custom kind of the same name.
    pub(crate) fn of_object(object: &Value) -> Option<&'static Self> {
        let is_own = |it: &&Self| it.group == group_version(text(object, "/apiVersion")).0;
        Self::of(text(object, "/kind")).filter(is_own)
    }
}

/// Where a built-in kind keeps its Pod: the empty path for a Pod itself.
pub(crate) fn pod_path(kind: &str) -> Option<&'static [&'static str]> {
    match kind {
        "Pod" => Some(&[]),
        _ => Some(PodController::of(kind)?.template),
    }
}
