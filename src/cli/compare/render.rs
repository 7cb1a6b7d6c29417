//! Comparisons as a table, or as JSON.

use serde::Serialize;
use serde_json::{Value, json};

use super::{Answer, Comparison, Outcome, Verdict};
use crate::cli::text::{GREEN, RED, YELLOW, aligned, paint};
use crate::k8s::support::one_line;

const MAX_VALUE: usize = 48;
const MAX_TEXT: usize = 600;

/// Where each path led.
#[derive(Serialize)]
pub(crate) struct Sources {
    pub(crate) proxy: String,
    pub(crate) server: String,
    pub(crate) offline: String,
}

pub(crate) fn count(comparisons: &[Comparison], outcome: Outcome) -> usize {
    comparisons
        .iter()
        .filter(|each| each.outcome == outcome)
        .count()
}

pub(crate) fn json(sources: &Sources, comparisons: &[Comparison]) -> String {
    let count = |outcome| count(comparisons, outcome);
    let summary = json!({
        "agree": count(Outcome::Agree),
        "disagree": count(Outcome::Disagree),
        "skipped": count(Outcome::Skipped),
    });
    format!(
        "{:#}\n",
        json!({"sources": sources, "objects": comparisons, "summary": summary})
    )
}

pub(crate) fn text(sources: &Sources, comparisons: &[Comparison], colour: bool) -> String {
    let Sources {
        proxy,
        server,
        offline,
    } = sources;
    let mut page = format!("proxy:   {proxy}\nserver:  {server}\noffline: {offline}\n\n");
    let head = [
        "OBJECT",
        "OPERATION",
        "PROXY",
        "SERVER",
        "OFFLINE",
        "RESULT",
    ];
    page += &table("", head, comparisons.iter().map(|each| row(each, colour)));
    for comparison in comparisons {
        let details = match comparison.outcome {
            Outcome::Skipped => String::new(),
            _ => details(comparison, colour),
        } + &explained(comparison);
        if !details.is_empty() {
            let title = one_line(
                &format!("{} ({})", comparison.object, comparison.origin),
                MAX_TEXT,
            );
            page += &format!("\n{title}\n{details}");
        }
    }
    let [agree, disagree, skipped] = [Outcome::Agree, Outcome::Disagree, Outcome::Skipped]
        .map(|outcome| count(comparisons, outcome));
    page + &format!("\n{agree} agree, {disagree} disagree, {skipped} skipped\n")
}

fn word(outcome: Outcome, colour: bool) -> String {
    match outcome {
        Outcome::Agree => paint(colour, GREEN, "agree"),
        Outcome::Disagree => paint(colour, RED, "DISAGREE"),
        Outcome::Skipped => paint(colour, YELLOW, "skipped"),
    }
}

fn row(comparison: &Comparison, colour: bool) -> [String; 6] {
    let cell = |(_, answer): (_, &Answer)| {
        let verdict = json!(answer.verdict);
        format!(
            "{:7} {:6.1} ms",
            verdict.as_str().unwrap_or_default(),
            answer.milliseconds
        )
    };
    let cells = comparison
        .paths
        .as_ref()
        .map(|paths| paths.named().map(cell));
    let [proxy, server, offline] = cells.unwrap_or_else(|| ["-"; 3].map(str::to_owned));
    let (object, operation) = (
        one_line(&comparison.object, MAX_TEXT),
        comparison.operation.unwrap_or("-"),
    );
    [
        object,
        operation.to_owned(),
        proxy,
        server,
        offline,
        word(comparison.outcome, colour),
    ]
}

fn details(comparison: &Comparison, colour: bool) -> String {
    let mut details = String::new();
    let answers = comparison.paths.iter().flat_map(|paths| paths.named());
    let objections = answers.filter(|(_, answer)| answer.verdict != Verdict::Allowed);
    // When all agree, one of them speaks for the rest.
    for (path, answer) in objections.take(if comparison.outcome == Outcome::Agree {
        1
    } else {
        3
    }) {
        let words: Vec<&str> = answer.message.split_whitespace().collect();
        details += &format!("  {path}: {}\n", one_line(&words.join(" "), MAX_TEXT));
    }
    let cell = |value: &Value| match value {
        Value::Null => "-".to_owned(),
        value => one_line(&value.to_string(), MAX_VALUE),
    };
    let rows = comparison.fields.iter().map(|field| {
        let [proxy, server, offline] = field.values.named().map(|(_, value)| cell(value));
        let outcome = if field.agrees {
            Outcome::Agree
        } else {
            Outcome::Disagree
        };
        [
            one_line(&field.field, MAX_TEXT),
            cell(&field.manifest),
            proxy,
            server,
            offline,
            word(outcome, colour),
        ]
    });
    if !comparison.fields.is_empty() {
        details += &table(
            "  ",
            ["FIELD", "MANIFEST", "PROXY", "SERVER", "OFFLINE", "RESULT"],
            rows,
        );
    }
    details
}

/// The proxy's rules, and then those that the engine alone saw differently.
fn explained(comparison: &Comparison) -> String {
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
            text += &format!("  {title}:\n");
            text.extend(rules.concat().lines().map(|line| format!("    {line}\n")));
        }
    }
    text
}

fn table(indent: &str, head: [&str; 6], rows: impl Iterator<Item = [String; 6]>) -> String {
    let lines = aligned(std::iter::once(head.map(str::to_owned)).chain(rows));
    lines
        .iter()
        .map(|line| format!("{indent}{line}\n"))
        .collect()
}
