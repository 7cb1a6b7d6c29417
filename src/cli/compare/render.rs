//! Comparisons as a table, or as JSON.

use serde_json::{Value, json};

use super::comparison::{Agreement, ObjectComparison, PerPath};
use crate::cli::dry_run::{DryRunResult, DryRunVerdict};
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
        } + &explained(comparison);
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

fn details(comparison: &ObjectComparison, colour: bool) -> String {
    let mut details = String::new();
    let results = comparison.paths.iter().flat_map(|paths| paths.named());
    for (path, result) in results.filter(|(_, result)| result.verdict != DryRunVerdict::Allowed) {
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
fn explained(comparison: &ObjectComparison) -> String {
    let [proxy, mut offline] = ["proxy", "offline"].map(|path| {
        let rules = comparison.explanations.get(path).into_iter().flatten();
        rules.map(ToString::to_string).collect::<Vec<_>>()
    });
    offline.retain(|rule| !proxy.contains(rule));
    let title = match proxy.is_empty() {
        true => "offline, rule by rule",
        false => "offline, where it differs",
    };
    let mut text = String::new();
    for (title, rules) in [("proxy, rule by rule", proxy), (title, offline)] {
        if !rules.is_empty() {
            text += &format!("  {title}:\n{}", indented(4, &rules.concat()));
        }
    }
    text
}
