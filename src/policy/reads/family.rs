//! The kinds that the engine treats alike, so that a rule has one footprint for them all.

use serde_json::json;

use crate::k8s::attributes::Target;
use crate::k8s::merge_schema::{self, MergeSchema};
use crate::k8s::pod_controllers::{JOB_TEMPLATE, PodController, TEMPLATE, pod_path};

/// Groups in which no kind holds free-form JSON.
const TYPED_GROUPS: [&str; 6] = [
    "",
    "autoscaling",
    "networking.k8s.io",
    "policy",
    "rbac.authorization.k8s.io",
    "storage.k8s.io",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::policy) enum KindFamily {
    Pod,
    /// A built-in kind with a Pod at `spec.template`.
    Controller,
    CronJob,
    Namespace,
    /// Any other kind of the typed groups.
    BuiltIn,
    /// Nothing is known of it.
    #[default]
    Other,
}

impl KindFamily {
    pub(in crate::policy) fn of(target: &Target) -> Self {
        let controller = PodController::of(&target.kind).filter(|it| it.group == target.group);
        let template = controller.map(|it| it.template);
        match (target.group.as_str(), target.kind.as_str()) {
            _ if target.is_namespace() => Self::Namespace,
            // Its body may be of another kind.
            _ if !target.subresource.is_empty() => Self::Other,
            ("", "Pod") => Self::Pod,
            _ if template == Some(TEMPLATE) => Self::Controller,
            _ if template == Some(JOB_TEMPLATE) => Self::CronJob,
            (group, _) if TYPED_GROUPS.contains(&group) && target.version == "v1" => Self::BuiltIn,
            _ => Self::Other,
        }
    }

    /// The API version and name of a kind that stands for the family, if it holds a Pod.
    fn workload(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Pod => Some(("v1", "Pod")),
            Self::Controller => Some(("apps/v1", "Deployment")),
            Self::CronJob => Some(("batch/v1", "CronJob")),
            Self::Namespace | Self::BuiltIn | Self::Other => None,
        }
    }

    pub(super) fn pod_path(self) -> Option<&'static [&'static str]> {
        pod_path(self.workload()?.1)
    }

    /// The lists that are sure to merge by key.
    pub(super) fn schema(self) -> MergeSchema<'static> {
        let of =
            |(version, kind)| MergeSchema::built_in(&json!({"apiVersion": version, "kind": kind}));
        self.workload()
            .and_then(of)
            .unwrap_or(merge_schema::UNKNOWN)
    }

    /// No typed kind has a list directly inside a list.
    pub(super) fn may_nest_lists(self) -> bool {
        self == Self::Other
    }
}
