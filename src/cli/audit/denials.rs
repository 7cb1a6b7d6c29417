//! `kubegate denials`: who was denied what.

use std::collections::HashMap;

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use serde::Serialize;
use serde_json::{Value, json};

use super::{AuditArgs, Format};
use crate::admission::report::recent_denials::{CONFIG_MAP, DenialEntry, RETENTION, RecentDenials};
use crate::cli::console::CommandResult;
use crate::cli::{ephemeral_proxy, flags};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::cluster::heartbeat;
use crate::controllers::events::BLOCKED;
use crate::k8s::collection::EVENTS;
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::k8s::support::digest;

const EXAMPLES: &str = "\
Examples:
  kubegate denials --since 1h
  kubegate denials --since 7d -n shop -o csv";
const ADMISSION: &str = "kubegate-admission";
/// Only Events tell of the native policies' denials.
const BACKSTOP: &str = "kubegate-backstop";
const UNVERIFIED: &str = "unverified rows come from Events, which anyone who may write Events can \
    forge or delete, and which the API server keeps for an hour by default";

/// List who was denied what
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct DenialsCommand {
    /// How far to look back, such as 10m, 1h or 7d
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = lookback)]
    since: SignedDuration,
    /// Where kubegate runs
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = flags::namespace)]
    kubegate_namespace: String,
    #[command(flatten)]
    audit: AuditArgs,
}

fn lookback(text: &str) -> Result<SignedDuration, &'static str> {
    let exact = |span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok();
    (text.parse().ok().and_then(exact))
        .filter(SignedDuration::is_positive)
        .ok_or("expected a time with a unit, such as 10m, 1h30m or 7d")
}

#[derive(Serialize)]
struct Denial {
    #[serde(flatten)]
    entry: DenialEntry,
    /// Whether it is from kubegate's own namespace, where no tenant can write.
    verified: bool,
}

impl DenialsCommand {
    pub(crate) async fn run(self, notes: &mut Vec<String>) -> CommandResult {
        let cluster = &self.audit.cluster;
        let context = cluster.files()?.context(cluster.context.as_deref())?;
        let api = Api::new(ephemeral_proxy::reach(&context).await?);
        let start = (Timestamp::now().checked_sub(self.since)).unwrap_or(Timestamp::MIN);
        let namespace = self.audit.namespace();
        let recorded = self.recorded(&api, start, notes).await?;
        let reporters: &[&str] = match recorded {
            Some(_) => &[BACKSTOP],
            None => &[ADMISSION, BACKSTOP],
        };
        let mut told = from_events(&api, namespace, reporters).await;
        if let Err(error) = &told
            && error.code() == Some(403)
            && self.audit.may_narrow()
        {
            let own = &context.namespace;
            notes.push(format!(
                "reading Events only in the namespace {own}: {error}"
            ));
            told = from_events(&api, own, reporters).await;
        }
        let told = match told {
            Err(error) if recorded.is_some() => {
                notes.push(format!("the backstop's denials are left out: {error}"));
                Vec::new()
            }
            told => told?,
        };
        let recorded = recorded.into_iter().flatten().map(|entry| (entry, true));
        let all = recorded.chain(told.into_iter().map(|entry| (entry, false)));
        let mut all = Vec::from_iter(all.map(|(entry, verified)| Denial { entry, verified }));
        all.retain(|Denial { entry, .. }| {
            entry.last() >= start && ["", entry.namespace.as_str()].contains(&namespace)
        });
        all.sort_by_cached_key(|denial| denial.entry.last());
        if all.iter().any(|denial| !denial.verified) {
            notes.push(UNVERIFIED.to_owned());
        }
        let rows = rows(&all, self.audit.output);
        (self.audit).print(&json!({"items": all}), rows, "No denials found.")?;
        Ok(true)
    }

    /// `None` if kubegate's own record cannot be seen.
    async fn recorded(
        &self,
        api: &Api,
        start: Timestamp,
        notes: &mut Vec<String>,
    ) -> Result<Option<Vec<DenialEntry>>, InputError> {
        let home = &self.kubegate_namespace;
        let address = CONFIG_MAPS.within(home).item(CONFIG_MAP);
        let is_installed = async || {
            heartbeat::read(api, home)
                .await
                .is_ok_and(|it| !it.is_empty())
        };
        let cause = match api.find::<Value>(&address).await {
            Ok(Some(stored)) => {
                let recent = RecentDenials::read(&stored);
                let dropped = Timestamp::from_second(recent.dropped_until).unwrap_or_default();
                if recent.dropped_until >= start.as_second().max(1) {
                    notes.push(format!(
                        "some denials up to {dropped} were dropped for lack of room; the audit log has them"
                    ));
                }
                if self.since > RETENTION {
                    notes.push("denials are kept for 7 days; the audit log has older ones".into());
                }
                return Ok(Some(recent.items));
            }
            Ok(None) if is_installed().await => return Ok(Some(Vec::new())),
            Ok(None) => {
                format!("no kubegate runs in the namespace {home} (see --kubegate-namespace)")
            }
            Err(error) if error.code() == Some(403) => error.to_string(),
            Err(error) => return Err(error.into()),
        };
        notes.push(format!(
            "cannot read kubegate's own record, so only denials that still have an Event are listed: {cause}"
        ));
        Ok(None)
    }
}

/// A denial can have Events on several policies and owners. It is listed once.
async fn from_events(
    api: &Api,
    namespace: &str,
    reporters: &[&str],
) -> Result<Vec<DenialEntry>, ApiError> {
    let list = async |namespace: &str, reporter: &str| {
        let selector = format!("reason%3DPolicyViolation,reportingComponent%3D{reporter}");
        let path = format!(
            "{}?fieldSelector={selector}",
            EVENTS.within(namespace).path()
        );
        api.list(path, |event| told(&event)).await
    };
    let mut found: HashMap<u64, DenialEntry> = HashMap::new();
    for reporter in reporters {
        let mut entries = list(namespace, reporter).await?;
        // A cluster policy's Events are there, for those who may read them.
        if !matches!(namespace, "" | "default") {
            entries.extend(list("default", reporter).await.unwrap_or_default());
        }
        for entry in entries.into_iter().flatten() {
            let what = (&entry.kind, &entry.namespace, &entry.name);
            let key = digest((&entry.id, &entry.user, what, &entry.rules));
            if found
                .get(&key)
                .is_none_or(|known| known.count < entry.count)
            {
                found.insert(key, entry);
            }
        }
    }
    Ok(found.into_values().collect())
}

fn told(event: &Value) -> Option<DenialEntry> {
    let field = |pointer: &str| text(event, pointer).to_owned();
    let annotation = |name: &str| field(&format!("/metadata/annotations/kubegate.io~1{name}"));
    let last = Some(field("/series/lastObservedTime")).filter(|time| !time.is_empty());
    let count = event.pointer("/series/count").and_then(Value::as_u64);
    let rules = annotation("rules");
    let entry = DenialEntry {
        first_timestamp: field("/eventTime"),
        last_timestamp: last.unwrap_or_else(|| field("/eventTime")),
        count: count.unwrap_or(1),
        user: annotation("user"),
        verb: annotation("operation").to_lowercase(),
        kind: field("/related/kind"),
        namespace: field("/related/namespace"),
        name: field("/related/name"),
        rules: rules.split_terminator(',').map(str::to_owned).collect(),
        message: field("/message"),
        id: annotation("denial-id"),
        ..DenialEntry::default()
    };
    (text(event, "/action") == BLOCKED && !entry.kind.is_empty()).then_some(entry)
}

/// With the heading. A message is too long for a table.
fn rows(all: &[Denial], format: Format) -> Vec<Vec<String>> {
    let heading = "time,user,verb,namespace,object,rules,count,id,source,message";
    let mut rows = vec![Vec::from_iter(heading.split(',').map(str::to_owned))];
    for Denial { entry, verified } in all {
        let user = match (entry.impersonated_by.as_str(), entry.user.as_str()) {
            (_, "") => "(unknown)".to_owned(),
            ("", user) => user.to_owned(),
            (holder, user) => format!("{holder} as {user}"),
        };
        let object = format!("{}/{}/{}", entry.kind, entry.name, entry.subresource);
        let source = if *verified {
            "kubegate"
        } else {
            "Event (unverified)"
        };
        rows.push(vec![
            format!("{:.0}", entry.last()),
            user,
            entry.verb.clone(),
            entry.namespace.clone(),
            object.trim_end_matches('/').to_owned(),
            entry.rules.join(","),
            entry.count.to_string(),
            entry.id.clone(),
            source.to_owned(),
            entry.message.clone(),
        ]);
    }
    for row in rows.iter_mut().filter(|_| format == Format::Table) {
        row.pop();
    }
    rows
}
