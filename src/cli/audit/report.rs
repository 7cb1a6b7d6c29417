//! `kubegate report`: sums up the policy reports, with one result for each workload and policy.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::AuditArgs;
use crate::cli::console::CommandResult;
use crate::cli::objects::{Objects, within};
use crate::cluster::api::ApiError;
use crate::cluster::shared_watches::METADATA_LIST;
use crate::controllers::reports::workloads::{Workloads, identity};
use crate::controllers::reports::{ReportApi, SEVERITIES, VERDICTS};
use crate::k8s::collection::{Collection, escape};
use crate::k8s::documents::InputError;
use crate::k8s::pointer::{items, text};
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::digest;

const EXAMPLES: &str = "\
Examples:
  kubegate report --by namespace
  kubegate report --by policy -n shop -l app=web
  kubegate report --by severity,policy -o csv";
/// Of a workload's results under one policy, the latest in this list counts.
const WORST_LAST: [&str; 5] = ["skip", "pass", "warn", "error", "fail"];

/// Sum up the policy reports, counting each workload once for each policy
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct ReportCommand {
    /// What each row stands for
    #[arg(
        long,
        value_name = "FIELD,...",
        value_enum,
        value_delimiter = ',',
        default_value = "namespace"
    )]
    by: Vec<Field>,
    /// Only the results of objects with these labels, such as app=web,tier!=db
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<String>,
    #[command(flatten)]
    audit: AuditArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Field {
    Namespace,
    Policy,
    Severity,
}

impl Field {
    fn name(self) -> &'static str {
        match self {
            Self::Namespace => "namespace",
            Self::Policy => "policy",
            Self::Severity => "severity",
        }
    }
}

/// A row's fields. Severities sort by rank, and the rest by name.
type Row = Vec<(usize, String)>;

struct Summary<'a> {
    command: &'a ReportCommand,
    objects: &'a Objects,
    namespace: &'a str,
    workloads: Workloads<'a>,
    /// For each kind, the objects that the selector selects.
    selected: HashMap<u64, HashSet<u64>>,
    /// For each row, the worst result of each workload and policy.
    rows: BTreeMap<Row, HashMap<u64, usize>>,
    notes: Vec<String>,
}

impl ReportCommand {
    pub(crate) async fn run(self, notes: &mut Vec<String>) -> CommandResult {
        let objects = Objects::connect(&self.audit.cluster).await?;
        let is_served = |api: &ReportApi| api.is_served(&objects.served);
        let apis = Vec::from_iter(ReportApi::ALL.into_iter().filter(is_served));
        if apis.is_empty() {
            let cause =
                "the cluster has the report CRDs of neither wgpolicyk8s.io nor openreports.io";
            return Err(InputError(cause.to_owned()));
        }
        let own = &objects.context.namespace;
        let summary = match self.sum_up(&objects, &apis, self.audit.namespace()).await {
            Err(error) if error.code() == Some(403) && self.audit.may_narrow() => {
                notes.push(format!("showing only the namespace {own}: {error}"));
                self.sum_up(&objects, &apis, own).await?
            }
            outcome => outcome?,
        };
        notes.extend(summary.notes);
        if let Some(error) = summary.workloads.forbidden {
            notes.push(format!(
                "some Pods count apart from their workload: {error}"
            ));
        }
        let heading = Vec::from_iter(self.by.iter().map(|it| it.name()).chain(VERDICTS));
        let mut table = vec![Vec::from_iter(heading.iter().map(|it| (*it).to_owned()))];
        let mut found = Vec::new();
        for (row, results) in summary.rows {
            let counts = VERDICTS.map(|column| {
                let is_it = |rank: &&usize| WORST_LAST.get(**rank) == Some(&column);
                results.values().filter(is_it).count()
            });
            let fields = row.into_iter().map(|(_, field)| field);
            let values = (fields.clone().map(Value::from)).chain(counts.map(Value::from));
            found.push(Value::from_iter(heading.iter().copied().zip(values)));
            table.push(fields.chain(counts.map(|it| it.to_string())).collect());
        }
        let json = json!({"items": found});
        self.audit.print(&json, table, "No results found.")?;
        Ok(true)
    }

    /// Fails if no API shows the namespaced reports.
    async fn sum_up<'a>(
        &'a self,
        objects: &'a Objects,
        apis: &[ReportApi],
        namespace: &'a str,
    ) -> Result<Summary<'a>, ApiError> {
        let mut summary = Summary {
            command: self,
            objects,
            namespace,
            workloads: Workloads::new(&objects.api, Some(namespace)),
            selected: HashMap::new(),
            rows: BTreeMap::new(),
            notes: Vec::new(),
        };
        let mut refusals = Vec::new();
        for api in apis {
            let [namespaced, cluster_wide] = api.collections();
            refusals.push(summary.read(namespaced.within(namespace)).await?);
            if namespace.is_empty() {
                summary.read(cluster_wide).await?;
            }
        }
        let refusals: Option<Vec<ApiError>> = refusals.into_iter().collect();
        refusals
            .and_then(|mut all| all.pop())
            .map_or(Ok(summary), Err)
    }
}

impl Summary<'_> {
    /// Gives the refusal, if the user may not list these reports.
    async fn read(&mut self, reports: Collection<'_>) -> Result<Option<ApiError>, ApiError> {
        let objects = self.objects;
        let mut pages = objects.api.pages(reports.path());
        loop {
            match pages.next().await {
                Err(error) if error.code() == Some(403) => {
                    self.notes
                        .push(format!("some results may be missing: {error}"));
                    return Ok(Some(error));
                }
                page => match page? {
                    None => return Ok(None),
                    Some(page) => {
                        for report in &page {
                            self.add(report).await?;
                        }
                    }
                },
            }
        }
    }

    async fn add(&mut self, report: &Value) -> Result<(), ApiError> {
        let namespace = text(report, "/metadata/namespace");
        for result in items(report, "/results") {
            let is_it = |known: &&str| *known == text(result, "/result");
            let Some(rank) = WORST_LAST.iter().position(is_it) else {
                continue;
            };
            let (policy, severity) = (text(result, "/policy"), text(result, "/severity"));
            let place = SEVERITIES.iter().position(|known| *known == severity);
            let row = Vec::from_iter(self.command.by.iter().map(|field| match field {
                Field::Namespace => (0, namespace.to_owned()),
                Field::Policy => (0, policy.to_owned()),
                Field::Severity => (place.unwrap_or(SEVERITIES.len()), severity.to_owned()),
            }));
            for object in subjects(report, result) {
                if self.selects(&object).await? {
                    let key = digest((self.workloads.of(object).await?, policy));
                    let results = self.rows.entry(row.clone()).or_default();
                    let worst = results.entry(key).or_default();
                    *worst = rank.max(*worst);
                }
            }
        }
        Ok(())
    }

    /// A report does not have its object's labels, so the server is asked once for each kind.
    async fn selects(&mut self, object: &ObjectReference) -> Result<bool, ApiError> {
        let (objects, command) = (self.objects, self.command);
        let Some(selector) = &command.selector else {
            return Ok(true);
        };
        let Some(served) = objects.of_kind(&object.api_version, &object.kind) else {
            return Ok(false);
        };
        let kind = digest((&served.group, &served.kind));
        if let Some(selected) = self.selected.get(&kind) {
            return Ok(selected.contains(&identity(object)));
        }
        let path = within(served, self.namespace).path();
        let mut pages = (objects.api).pages(format!("{path}?labelSelector={}", escape(selector)));
        pages.accept = METADATA_LIST;
        let selected = self.selected.entry(kind).or_default();
        loop {
            let page = match pages.next().await {
                Err(error) if error.code() == Some(403) => {
                    self.notes
                        .push(format!("--selector leaves out a kind: {error}"));
                    None
                }
                page => page?,
            };
            let Some(page) = page else {
                return Ok(selected.contains(&identity(object)));
            };
            selected.extend(page.iter().map(|live| {
                identity(&ObjectReference {
                    api_version: object.api_version.clone(),
                    kind: object.kind.clone(),
                    ..ObjectReference::to(live)
                })
            }));
        }
    }
}

/// What a result is about. Other tools name objects in each result, or none at all.
fn subjects(report: &Value, result: &Value) -> Vec<ObjectReference> {
    let named = match items(result, "/resources") {
        [] => Vec::from_iter(report.get("scope")),
        resources => resources.iter().collect(),
    };
    let placed = |named: &Value| ObjectReference {
        namespace: text(report, "/metadata/namespace").to_owned(),
        ..ObjectReference::deserialize(named).unwrap_or_default()
    };
    match named.is_empty() {
        true => vec![ObjectReference::to(report)],
        false => named.into_iter().map(placed).collect(),
    }
}
