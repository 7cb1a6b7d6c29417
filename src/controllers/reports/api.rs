//! The two APIs for reports, which differ only in their names.

use serde_json::Value;

use crate::cluster::catalog::ApiResource;
use crate::k8s::collection::{Collection, api_version};
use crate::k8s::kinds::group_version;
use crate::k8s::pointer::text;

const OPEN_REPORTS: &str = "openreports.io";

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) enum ReportApi {
    OpenReports,
    #[default]
    WgPolicy,
}

impl ReportApi {
    /// The preferred one first.
    pub(crate) const ALL: [Self; 2] = [Self::OpenReports, Self::WgPolicy];

    pub(super) fn of(report: &Value) -> Self {
        match group_version(text(report, "/apiVersion")) {
            (OPEN_REPORTS, _) => Self::OpenReports,
            _ => Self::WgPolicy,
        }
    }

    /// The namespaced reports, and the cluster's.
    pub(crate) fn collections(self) -> [Collection<'static>; 2] {
        match self {
            Self::OpenReports => ["reports", "clusterreports"]
                .map(|resource| Collection::new(OPEN_REPORTS, "v1alpha1", resource)),
            Self::WgPolicy => ["policyreports", "clusterpolicyreports"]
                .map(|resource| Collection::new("wgpolicyk8s.io", "v1alpha2", resource)),
        }
    }

    /// Where the report of an object in `namespace` is.
    pub(crate) fn collection(self, namespace: &str) -> Collection<'_> {
        let [namespaced, cluster_wide] = self.collections();
        match namespace {
            "" => cluster_wide,
            namespace => namespaced.within(namespace),
        }
    }

    pub(super) fn api_version(self) -> String {
        let [reports, _] = self.collections();
        api_version(reports.group, reports.version)
    }

    pub(super) fn kind(self, namespace: &str) -> &'static str {
        match (self, namespace) {
            (Self::OpenReports, "") => "ClusterReport",
            (Self::OpenReports, _) => "Report",
            (Self::WgPolicy, "") => "ClusterPolicyReport",
            (Self::WgPolicy, _) => "PolicyReport",
        }
    }

    pub(crate) fn is_served(self, served: &[ApiResource]) -> bool {
        self.collections().iter().all(|reports| {
            served.iter().any(|it| {
                (&*it.group, &*it.version, &*it.resource)
                    == (reports.group, reports.version, reports.resource)
            })
        })
    }
}
