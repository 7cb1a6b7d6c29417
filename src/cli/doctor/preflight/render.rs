//! A preflight as text.

use super::policies::{RuleSupport, Support};
use super::settings::EquivalentSettings;
use super::{Kyverno, Preflight};
use crate::cli::doctor::kyverno::{Deployment, REMOVE_WEBHOOKS};
use crate::cli::doctor::render::cell;
use crate::cli::text::table;
use crate::k8s::yaml;

const GENERAL: &str = "docs/compatibility.md lists the differences that hold for every rule.\n";
const KEEP_CRDS: &str = "Installing kubegate leaves Kyverno's CRDs as they are. Uninstalling Kyverno deletes \
                         them, and every policy: see docs/migration.md.\n";
const NEXT_STEPS: &str = "Leave those policies to Kyverno with --policy-selector, or start with \
                       --observe: see docs/migration.md.\n";

pub(crate) fn text(preflight: &Preflight) -> String {
    let verdict = match (preflight.risks.as_slice(), preflight.safe) {
        ([], true) => "Safe to install with the settings above.\n".to_owned(),
        ([], false) => "No risk was found in what could be read.\n".to_owned(),
        (risks, _) => section("Not safe to enforce yet:", risks) + NEXT_STEPS,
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
    let indent = |line: &str| format!("  {}\n", cell(line));
    match String::from_iter(lines.into_iter().map(|line| indent(line.as_ref()))) {
        body if body.is_empty() => body,
        body => format!("{heading}\n{body}"),
    }
}

fn rules(rows: &[RuleSupport]) -> String {
    if rows.is_empty() {
        return "No policy was found.\n".to_owned();
    }
    let cells = |row: &RuleSupport| {
        let (support, effect) = match (row.support, &row.denies) {
            (Support::WillRun, _) => ("will run", None),
            (Support::Differs, _) => ("will run with a difference", None),
            (Support::NotSelected, _) => ("left to Kyverno", None),
            (Support::CannotRun, Some(writes)) => {
                ("cannot run", Some(format!("WOULD DENY {writes}")))
            }
            (Support::CannotRun, None) => ("cannot run", Some("denies nothing".to_owned())),
        };
        let policy = format!("{} {}", row.kind, row.policy);
        let notes = Vec::from_iter(effect.iter().chain(&row.notes).map(String::as_str)).join("; ");
        [&policy, &row.rule, support, &notes].map(cell)
    };
    let heading = ["POLICY", "RULE", "IN KUBEGATE", "NOTES"];
    table(heading, rows.iter().map(cells)) + GENERAL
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

fn settings(settings: &EquivalentSettings) -> String {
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
    // Not indented, because Helm would ignore unindented keys that are appended to such a file.
    let values = yaml::to_string(&settings.values);
    let values = match flags.is_empty() {
        true => String::new(),
        false => format!("Or as the chart's values:\n\n{values}\n"),
    };
    let gaps =
        (settings.no_equivalent.iter()).map(|gap| format!("{}: {}", gap.setting, gap.advice));
    let all = [source, flags, values, section("No equivalent:", gaps)].concat();
    format!("{}\n", all.trim_end())
}
