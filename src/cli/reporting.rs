//! The flags of `kubegate serve` for Events, policy reports and the audit log.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::flags::{interval, namespace};
use crate::admission::metrics::Metrics;
use crate::admission::report::audit_log::AuditLog;
use crate::admission::report::{Links, Recorder, Topic};
use crate::controllers::reports::ReportSettings;

#[derive(clap::Args)]
#[command(next_help_heading = "Reporting")]
pub(super) struct ReportArgs {
    /// What to write Kubernetes Events about
    #[arg(
        long,
        value_name = "TOPIC,...",
        value_enum,
        value_delimiter = ',',
        default_value = "violations,skips"
    )]
    events: Vec<Topic>,
    /// Write no Events about decisions
    #[arg(long, conflicts_with = "events")]
    no_events: bool,
    /// A file or folder of links from what a controller makes to the object that asked for it
    #[arg(long, value_name = "PATH")]
    links: Vec<PathBuf>,
    /// Write no policy reports, and leave those that exist alone
    #[arg(long)]
    no_reports: bool,
    /// Report only what admission sees, and do not judge stored objects
    #[arg(long)]
    no_scans: bool,
    /// The time between two scans; a change of policy starts one at once
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = interval)]
    scan_interval: Duration,
    /// The label app.kubernetes.io/managed-by of reports, for tools that select them by it
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = manager)]
    report_managed_by: String,
    /// Keep reports in wgpolicyk8s.io even where the cluster serves openreports.io
    #[arg(long)]
    no_openreports: bool,
    /// The file that takes each denial as a Kubernetes audit Event; - is standard output
    #[arg(long, value_name = "FILE", default_value = "-")]
    audit_log_path: PathBuf,
    /// Write no audit Events
    #[arg(long, conflicts_with = "audit_log_path")]
    no_audit_log: bool,
}

fn manager(text: &str) -> Result<String, &'static str> {
    namespace(text).map_err(|_| "expected lower-case letters, digits and dashes")
}

impl ReportArgs {
    pub(super) fn silence(&mut self) {
        (self.no_events, self.no_reports, self.no_audit_log) = (true, true, true);
    }

    pub(super) fn reports(&self) -> bool {
        !self.no_reports
    }

    pub(super) fn scans(&self) -> bool {
        self.reports() && !self.no_scans
    }

    pub(super) fn recorder(&self, metrics: Arc<Metrics>) -> Result<Recorder, String> {
        let links = Links::load(&self.links).map_err(|error| format!("--links: {error}"))?;
        let topics = if self.no_events { &[] } else { &*self.events };
        let mut recorder =
            Recorder::new(Arc::clone(&metrics), links, topics.to_vec(), self.reports());
        recorder.denials = Some(Arc::default());
        if !self.no_audit_log {
            let path = &self.audit_log_path;
            let failed = |error| format!("--audit-log-path {}: {error}", path.display());
            recorder.audit_log = Some(AuditLog::open(path, metrics).map_err(failed)?);
        }
        Ok(recorder)
    }

    pub(super) fn report_settings(&self) -> ReportSettings {
        ReportSettings {
            scans: !self.no_scans,
            interval: self.scan_interval,
            manager: self.report_managed_by.clone(),
            openreports: !self.no_openreports,
        }
    }
}
