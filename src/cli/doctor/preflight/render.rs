//! A preflight as text.

use super::policies::{Fate, Row};
use super::settings::Settings;
use super::{Kyverno, Preflight};
use crate::cli::doctor::kyverno::{Deployment, REMOVE_WEBHOOKS};
use crate::cli::doctor::render::{MAX_CELL_CHARS, table};
use crate::k8s::support::one_line;
use crate::k8s::yaml;

const GENERAL: &str = "docs/compatibility.md lists the differences that hold for every rule.\n";
const KEEP_CRDS: &str = "Installing kubegate leaves Kyverno's CRDs as they are. Uninstalling Kyverno deletes \
                         them, and every policy: see docs/migration.md.\n";
const WAYS_ON: &str = "Leave those policies to Kyverno with --policy-selector, or start with \
                       --observe: see docs/migration.md.\n";

pub(crate) fn text(preflight: &Preflight) -> String {
    let verdict = match (preflight.risks.as_slice(), preflight.safe) {
        ([], true) => "Safe to install with the settings above.\n".to_owned(),
        ([], false) => "No risk was found in what could be read.\n".to_owned(),
        (risks, _) => section("Not safe to enforce yet:", risks) + WAYS_ON,
    };
    let parts = [
        rules(&preflight.rules),
        kyverno(&preflight.kyverno),
        settings(&preflight.settings),
        section("Could not read:", &preflight.unread),
        verdict,
    ];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n")
}

/// Nothing, if there are no lines.
fn section(heading: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let indent = |line: &str| format!("  {}\n", one_line(line, MAX_CELL_CHARS));
    match String::from_iter(lines.into_iter().map(|line| indent(line.as_ref()))) {
        body if body.is_empty() => body,
        body => format!("{heading}\n{body}"),
    }
}

fn rules(rows: &[Row]) -> String {
    if rows.is_empty() {
        return "No policy was found.\n".to_owned();
    }
    let cells = |row: &Row| {
        let (fate, effect) = match (row.fate, &row.denies) {
            (Fate::WillRun, _) => ("will run", None),
            (Fate::Differs, _) => ("will run with a difference", None),
            (Fate::NotSelected, _) => ("left to Kyverno", None),
            (Fate::CannotRun, Some(writes)) => ("cannot run", Some(format!("WOULD DENY {writes}"))),
            (Fate::CannotRun, None) => ("cannot run", Some("denies nothing".to_owned())),
        };
        [
            format!("{} {}", row.kind, row.policy),
            row.rule.clone(),
            fate.to_owned(),
            Vec::from_iter(effect.iter().chain(&row.notes).map(String::as_str)).join("; "),
        ]
    };
    let heading = ["POLICY", "RULE", "IN KUBEGATE", "NOTES"].map(str::to_owned);
    table(
        std::iter::once(heading)
            .chain(rows.iter().map(cells))
            .collect(),
    ) + GENERAL
}

fn kyverno(kyverno: &Kyverno) -> String {
    let heading = match kyverno.live {
        Some(true) => "Kyverno is live:",
        Some(false) => "Kyverno is not live.",
        None => "Whether Kyverno is live could not be read.",
    };
    let deployment = |each: &Deployment| {
        format!(
            "Deployment {}/{}, {} of {} ready",
            each.namespace, each.name, each.ready_replicas, each.replicas
        )
    };
    let mut lines = Vec::from_iter(kyverno.deployments.iter().map(deployment));
    let webhooks = kyverno.webhooks.names();
    lines.extend((webhooks.iter()).map(|name| format!("webhook configuration {name}")));
    if !webhooks.is_empty() && !kyverno.deployments.iter().any(Deployment::is_admitting) {
        lines.push(format!(
            "No Deployment was seen behind them. If they are left over: {REMOVE_WEBHOOKS}"
        ));
    }
    match lines.is_empty() {
        true => format!("{heading}\n"),
        false => section(heading, lines) + KEEP_CRDS,
    }
}

fn settings(settings: &Settings) -> String {
    let source = match &settings.config_map {
        Some(place) => format!("Kyverno's settings are in the ConfigMap {place}.\n"),
        None => "No ConfigMap of Kyverno's was read, so kubegate's default exclusions stand.\n"
            .to_owned(),
    };
    let quoted = |flag: &String| format!("'{}'", flag.replace('\'', r"'\''"));
    let flags = section(
        "The same for `kubegate serve`:",
        settings.flags.iter().map(quoted),
    );
    let values = match flags.is_empty() {
        true => String::new(),
        // Not indented: Helm would ignore whatever is added to such a file.
        false => format!(
            "Or as the chart's values:

{}
",
            yaml::to_string(&settings.values)
        ),
    };
    let gaps =
        (settings.no_equivalent.iter()).map(|gap| format!("{}: {}", gap.setting, gap.advice));
    let all = [source, flags, values, section("No equivalent:", gaps)].concat();
    format!("{}\n", all.trim_end())
}
