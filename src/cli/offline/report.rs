//! Results as a table, JSON or JUnit XML.

use std::fmt::Write;

use anstyle::Style;
use serde_json::{Value, json};

use super::{Outcome, Resource};
use crate::cli::text::{BOLD, GREEN, RED, YELLOW, aligned, paint};
use crate::engine::{Explanation, RuleResult};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
    Junit,
}

/// One rule on one resource.
#[derive(Default)]
pub(crate) struct Row {
    pub(super) policy: String,
    pub(super) rule: String,
    pub(super) resource: String,
    pub(super) expected: Option<Outcome>,
    /// `None` when what the row names does not exist.
    pub(super) outcome: Option<Outcome>,
    pub(super) message: String,
    pub(super) diff: String,
    /// Whether the row makes the command fail.
    pub(crate) failed: bool,
}

impl Row {
    pub(crate) fn of(result: &RuleResult, resource: &Resource, outcome: Outcome) -> Self {
        Self {
            policy: result.policy.key().to_string(),
            rule: result.rule.to_string(),
            resource: resource.to_string(),
            outcome: Some(outcome),
            message: result.message.to_string(),
            ..Self::default()
        }
    }

    /// For what stops a write and is no rule's result.
    pub(crate) fn of_cluster(resource: &Resource, outcome: Outcome, message: String) -> Self {
        Self {
            policy: "(cluster)".to_owned(),
            rule: "(dry run)".to_owned(),
            resource: resource.to_string(),
            outcome: Some(outcome),
            ..Self::default()
        }
        .failing(message)
    }

    pub(super) fn failing(self, message: String) -> Self {
        Self {
            message,
            failed: true,
            ..self
        }
    }

    /// The message, after the outcomes where they disagree.
    fn explanation(&self) -> String {
        match (self.expected, self.outcome) {
            (Some(expected), Some(actual)) if expected != actual => {
                format!(
                    "expected {}, got {}: {}",
                    expected.as_str(),
                    actual.as_str(),
                    self.message
                )
            }
            _ => self.message.clone(),
        }
    }
}

/// The rows of one test file, or of one resource.
#[derive(Default)]
pub(crate) struct Section {
    /// `file:line`.
    pub(crate) source: String,
    pub(crate) rows: Vec<Row>,
    /// What mutation changed.
    pub(crate) diff: String,
    /// With the name of the resource, if they were asked for.
    pub(crate) explanations: Option<(String, Vec<Explanation>)>,
}

impl Section {
    fn explained(&self) -> String {
        let Some((resource, explanations)) = &self.explanations else {
            return String::new();
        };
        let rules: String = explanations.iter().map(ToString::to_string).collect();
        let lines = rules.lines().map(|line| format!("  {line}\n"));
        format!("{}, rule by rule:\n", printable(resource)) + &lines.collect::<String>()
    }
}

/// What a command found.
pub(crate) struct Report {
    /// Whether rows are tests, which hold or not, rather than verdicts.
    of_tests: bool,
    sections: Vec<Section>,
}

impl Report {
    pub(crate) fn of_tests() -> Self {
        Self {
            of_tests: true,
            sections: Vec::new(),
        }
    }

    pub(crate) fn of_verdicts() -> Self {
        Self {
            of_tests: false,
            sections: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, section: Section) {
        self.sections.push(section);
    }

    fn rows(&self) -> impl Iterator<Item = &Row> {
        self.sections.iter().flat_map(|section| &section.rows)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows().next().is_none()
    }

    pub(crate) fn has_failures(&self) -> bool {
        self.rows().any(|row| row.failed)
    }

    fn totals(&self) -> Vec<(&'static str, usize)> {
        if self.of_tests {
            let count = |failed| self.rows().filter(|row| row.failed == failed).count();
            return vec![("passed", count(false)), ("failed", count(true))];
        }
        let count = |outcome| {
            self.rows()
                .filter(|row| row.outcome == Some(outcome))
                .count()
        };
        Outcome::ALL
            .map(|outcome| (outcome.as_str(), count(outcome)))
            .into()
    }

    /// In text, `everything` includes the rows that need no attention.
    pub(crate) fn render(&self, format: Format, everything: bool, colour: bool) -> String {
        match format {
            Format::Text => self.text(everything, Painter { colour }),
            Format::Json => format!("{:#}\n", self.json()),
            Format::Junit => self.junit(),
        }
    }

    fn needs_attention(&self, row: &Row) -> bool {
        row.failed || (!self.of_tests && row.outcome == Some(Outcome::Warn))
    }

    fn text(&self, everything: bool, painter: Painter) -> String {
        let mut out = String::new();
        for section in &self.sections {
            let rows: Vec<&Row> = section
                .rows
                .iter()
                .filter(|row| everything || self.needs_attention(row))
                .collect();
            if !rows.is_empty() || !section.diff.is_empty() || section.explanations.is_some() {
                let _ = writeln!(out, "{}", painter.paint(BOLD, &printable(&section.source)));
                self.table(&mut out, &rows, painter);
                painter.diff(&mut out, &section.diff, 2);
                for line in section.explained().lines() {
                    let _ = writeln!(out, "  {line}");
                }
                out.push('\n');
            }
        }
        let totals: Vec<String> = self
            .totals()
            .iter()
            .map(|(name, count)| format!("{count} {name}"))
            .collect();
        out + &totals.join(", ") + "\n"
    }

    fn table(&self, out: &mut String, rows: &[&Row], painter: Painter) {
        let cells = |row: &&Row| {
            let outcome = row.outcome.map_or("-", Outcome::as_str);
            let mut cells =
                Vec::from([outcome, &row.policy, &row.rule, &row.resource].map(printable));
            if self.of_tests {
                cells.insert(0, if row.failed { "WRONG" } else { "ok   " }.to_owned());
            }
            let style = match (row.failed, self.needs_attention(row)) {
                (true, _) => RED,
                (false, true) => YELLOW,
                (false, false) => GREEN,
            };
            if let Some(first) = cells.first_mut() {
                *first = painter.paint(style, first);
            }
            cells
        };
        for (row, line) in rows.iter().zip(aligned(rows.iter().map(cells))) {
            let _ = writeln!(out, "  {line}");
            if self.needs_attention(row) {
                for text in row.explanation().lines() {
                    let _ = writeln!(out, "      {}", printable(text));
                }
                painter.diff(out, &row.diff, 6);
            }
        }
    }

    fn json(&self) -> Value {
        let results = self.sections.iter().flat_map(|section| {
            section.rows.iter().map(move |row| {
                let always = [
                    ("source", json!(section.source)),
                    ("policy", json!(row.policy)),
                    ("rule", json!(row.rule)),
                    ("resource", json!(row.resource)),
                    ("result", json!(row.outcome.map(Outcome::as_str))),
                    ("message", json!(row.message)),
                    ("ok", json!(!row.failed)),
                ];
                let expected = row
                    .expected
                    .map(|expected| ("expected", json!(expected.as_str())));
                let diff = (!row.diff.is_empty()).then(|| ("diff", json!(row.diff)));
                always
                    .into_iter()
                    .chain(expected)
                    .chain(diff)
                    .collect::<Value>()
            })
        });
        let explained = self.sections.iter().filter_map(|section| {
            let (resource, rules) = section.explanations.as_ref()?;
            Some(json!({"source": section.source, "resource": resource, "rules": rules}))
        });
        let explained = Some(Vec::from_iter(explained)).filter(|all| !all.is_empty());
        let always = [
            ("results", results.collect::<Value>()),
            ("summary", self.totals().into_iter().collect()),
        ];
        let explained = explained.map(|all| ("explanations", all.into()));
        always.into_iter().chain(explained).collect()
    }

    fn junit(&self) -> String {
        let element = |row: &Row| match (row.failed, row.outcome) {
            (true, Some(Outcome::Error)) => "error",
            (true, _) => "failure",
            (false, Some(Outcome::Skip)) if !self.of_tests => "skipped",
            _ => "",
        };
        let mut out = String::from(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"kubegate\">\n",
        );
        for section @ Section { source, rows, .. } in &self.sections {
            let [failures, errors, skipped] = ["failure", "error", "skipped"]
                .map(|name| rows.iter().filter(|row| element(row) == name).count());
            let counts = format!(
                r#"tests="{}" failures="{failures}" errors="{errors}" skipped="{skipped}""#,
                rows.len()
            );
            let _ = writeln!(out, r#"  <testsuite name="{}" {counts}>"#, xml(source));
            for row in rows {
                let (class, name) = (
                    xml(&format!("{}.{}", row.policy, row.rule)),
                    xml(&row.resource),
                );
                let _ = write!(out, r#"    <testcase classname="{class}" name="{name}">"#);
                let (message, diff) = (xml(&row.explanation()), xml(&row.diff));
                let _ = match element(row) {
                    "" if self.needs_attention(row) => {
                        write!(out, "<system-out>{message}</system-out>")
                    }
                    "" => Ok(()),
                    tag => write!(out, r#"<{tag} message="{message}">{diff}</{tag}>"#),
                };
                out.push_str("</testcase>\n");
            }
            if section.explanations.is_some() {
                let _ = writeln!(
                    out,
                    "    <system-out>{}</system-out>",
                    xml(&section.explained())
                );
            }
            out.push_str("  </testsuite>\n");
        }
        out + "</testsuites>\n"
    }
}

#[derive(Clone, Copy)]
struct Painter {
    colour: bool,
}

impl Painter {
    fn paint(self, style: Style, text: &str) -> String {
        paint(self.colour, style, text)
    }

    fn diff(self, out: &mut String, diff: &str, indent: usize) {
        for line in diff.lines().map(printable) {
            let line = match line.chars().next() {
                Some('+') => self.paint(GREEN, &line),
                Some('-') => self.paint(RED, &line),
                _ => line,
            };
            let _ = writeln!(out, "{:indent$}{line}", "");
        }
    }
}

/// Names and messages come from manifests, which must not steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn xml(text: &str) -> String {
    let escaped = text
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;");
    printable(&escaped.replace('\n', "&#10;")).replace(['\u{fffe}', '\u{ffff}'], " ")
}
