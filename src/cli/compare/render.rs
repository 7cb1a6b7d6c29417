//! Comparisons as a table, or as JSON.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::comparison::{Agreement, ObjectComparison, PerPath};
use super::denials::RuleMessages;
use crate::cli::dry_run::{DryRunResult, DryRunVerdict};
use crate::cli::explain;
use crate::cli::text::{GREEN, RED, YELLOW, indented, paint, table};
use crate::k8s::support::one_line;

const MAX_VALUE: usize = 48;
const MAX_TEXT: usize = 600;

fn totals(comparisons: &[ObjectComparison]) -> [usize; 3] {
    [Agreement::Agree, Agreement::Disagree, Agreement::Skipped]
        .map(|wanted| comparisons.iter().filter(|it| it.outcome == wanted).count())
}

pub(super) fn json(sources: &PerPath<String>, comparisons: &[ObjectComparison]) -> String {
    let [agree, disagree, skipped] = totals(comparisons);
    let summary = json!({"agree": agree, "disagree": disagree, "skipped": skipped});
    let page = json!({"sources": sources, "objects": comparisons, "summary": summary});
    format!("{page:#}\n")
}

pub(super) fn text(
    sources: &PerPath<String>,
    comparisons: &[ObjectComparison],
    is_verbose: bool,
    colour: bool,
) -> String {
    let [proxy, server, offline] = sources.named().map(|(_, source)| source);
    let mut page = format!("proxy:   {proxy}\nserver:  {server}\noffline: {offline}\n\n");
    let heading = [
        "OBJECT",
        "OPERATION",
        "PROXY",
        "SERVER",
        "OFFLINE",
        "RESULT",
    ];
    page += &table(heading, comparisons.iter().map(|each| row(each, colour)));
    for comparison in comparisons {
        let details = match comparison.outcome {
            Agreement::Skipped => String::new(),
            _ => details(comparison, colour),
        } + &explained(comparison, is_verbose);
        if !details.is_empty() {
            let title = format!("{} ({})", comparison.object, comparison.origin);
            page += &format!("\n{}\n{details}", one_line(&title, MAX_TEXT));
        }
    }
    let [agree, disagree, skipped] = totals(comparisons);
    page + &format!("\n{agree} agree, {disagree} disagree, {skipped} skipped\n")
}

fn word(outcome: Agreement, colour: bool) -> String {
    match outcome {
        Agreement::Agree => paint(colour, GREEN, "agree"),
        Agreement::Disagree => paint(colour, RED, "DISAGREE"),
        Agreement::Skipped => paint(colour, YELLOW, "skipped"),
    }
}

fn row(comparison: &ObjectComparison, colour: bool) -> [String; 6] {
    let cell = |(_, result): (_, &DryRunResult)| {
        let verdict = json!(result.verdict);
        let verdict = verdict.as_str().unwrap_or_default();
        format!("{verdict:7} {:6.1} ms", result.milliseconds)
    };
    let [proxy, server, offline] = match &comparison.paths {
        Some(paths) => paths.named().map(cell),
        None => ["-"; 3].map(str::to_owned),
    };
    let object = one_line(&comparison.object, MAX_TEXT);
    let operation = comparison.operation.unwrap_or("-").to_owned();
    let result = word(comparison.outcome, colour);
    [object, operation, proxy, server, offline, result]
}

/// Each path's verdict for each rule that some path denies by, and beneath it the rule's message.
fn rules(paths: &PerPath<DryRunResult>, denials: &PerPath<RuleMessages>, colour: bool) -> String {
    let named = denials.named().map(|(_, rules)| rules);
    let names = BTreeSet::from_iter(named.iter().flat_map(|rules| rules.keys()));
    if names.is_empty() {
        return String::new();
    }
    let rows = names.iter().map(|name| {
        let cell = |path: &DryRunResult, rules: &RuleMessages| match path.verdict {
            _ if rules.contains_key(*name) => paint(colour, RED, "denied"),
            DryRunVerdict::Allowed => paint(colour, GREEN, "allowed"),
            // The path may have stopped before this rule.
            _ => "-".to_owned(),
        };
        let [policy, rule] = name.each_ref().map(|it| one_line(it, MAX_TEXT));
        let proxy = cell(&paths.proxy, &denials.proxy);
        let server = cell(&paths.server, &denials.server);
        [
            policy,
            rule,
            proxy,
            server,
            cell(&paths.offline, &denials.offline),
        ]
    });
    let table = table(["POLICY", "RULE", "PROXY", "SERVER", "OFFLINE"], rows);
    let mut lines = table.lines();
    let mut text = indented(2, lines.next().unwrap_or_default());
    for (name, line) in names.iter().zip(lines) {
        text += &indented(2, line);
        let message = named.iter().find_map(|rules| rules.get(*name));
        for line in message.into_iter().flat_map(|it| it.lines()) {
            text += &indented(6, &one_line(line, MAX_TEXT));
        }
    }
    text
}

fn details(comparison: &ObjectComparison, colour: bool) -> String {
    let Some((paths, denials)) = comparison.paths.as_ref().zip(comparison.denials.as_ref()) else {
        return String::new();
    };
    let mut details = rules(paths, denials, colour);
    for ((path, result), (_, named)) in paths.named().into_iter().zip(denials.named()) {
        if result.verdict == DryRunVerdict::Allowed || !named.is_empty() {
            continue;
        }
        let words: Vec<&str> = result.message.split_whitespace().collect();
        details += &format!("  {path}: {}\n", one_line(&words.join(" "), MAX_TEXT));
        // When the paths agree, one message is enough.
        if comparison.outcome == Agreement::Agree {
            break;
        }
    }
    let cell = |value: &Value| match value {
        Value::Null => "-".to_owned(),
        value => one_line(&value.to_string(), MAX_VALUE),
    };
    let rows = comparison.fields.iter().map(|field| {
        let (name, manifest) = (one_line(&field.field, MAX_TEXT), cell(&field.manifest));
        let [proxy, server, offline] = field.values.named().map(|(_, value)| cell(value));
        let result = word(field.agrees.into(), colour);
        [name, manifest, proxy, server, offline, result]
    });
    if !comparison.fields.is_empty() {
        let heading = ["FIELD", "MANIFEST", "PROXY", "SERVER", "OFFLINE", "RESULT"];
        details += &indented(2, &table(heading, rows));
    }
    details
}

/// The proxy's explanations, and then those of the engine that differ from them.
fn explained(comparison: &ObjectComparison, is_verbose: bool) -> String {
    let [proxy, mut offline] = ["proxy", "offline"]
        .map(|path| Vec::from_iter(comparison.explanations.get(path).into_iter().flatten()));
    let told = BTreeSet::from_iter(proxy.iter().map(ToString::to_string));
    offline.retain(|rule| !told.contains(&rule.to_string()));
    let whole = |rules| explain::of_object(rules, is_verbose);
    let parts = match proxy.is_empty() {
        true if offline.is_empty() => Vec::new(),
        true => vec![("offline, rule by rule", whole(&offline))],
        false => vec![
            ("proxy, rule by rule", whole(&proxy)),
            (
                "offline, where it differs",
                explain::of_rules(&offline, is_verbose),
            ),
        ],
    };
    let parts = parts.iter().filter(|(_, rules)| !rules.is_empty());
    (parts.map(|(title, rules)| format!("  {title}:\n{}", indented(4, rules)))).collect()
}
