//! Results as a table, JSON or JUnit XML.

use std::fmt::Write;

use serde_json::{Value, json};

use super::{FileResource, RuleOutcome};
use crate::cli::explain;
use crate::cli::text::{BOLD, GREEN, RED, YELLOW, aligned, indented, paint, printable};
use crate::engine::{Explanation, RuleResult};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum ReportFormat {
    Text,
    Json,
    Junit,
}

/// One rule on one resource.
#[derive(Default)]
pub(crate) struct ReportRow {
    pub(super) policy: String,
    pub(super) rule: String,
    pub(super) resource: String,
    pub(super) expected: Option<RuleOutcome>,
    /// `None` when what the row names does not exist.
    pub(super) outcome: Option<RuleOutcome>,
    pub(super) message: String,
    pub(super) offenders: Vec<String>,
    pub(super) diff: String,
    /// For a test, if they were asked for.
    pub(super) explanations: Vec<Explanation>,
    /// Whether the row makes the command fail.
    pub(crate) failed: bool,
}

impl ReportRow {
    pub(crate) fn of(result: &RuleResult, resource: &FileResource, outcome: RuleOutcome) -> Self {
        Self {
            policy: result.policy.key().to_string(),
            rule: result.rule.to_string(),
            resource: match &result.target {
                Some(target) => format!("{}/{}", target.kind, target.path()),
                None => resource.to_string(),
            },
            outcome: Some(outcome),
            message: result.message.to_string(),
            offenders: result.offenders.clone(),
            ..Self::default()
        }
    }

    /// For a rejection that is no rule's result.
    pub(crate) fn of_cluster(
        resource: &FileResource,
        outcome: RuleOutcome,
        message: String,
    ) -> Self {
        Self {
            policy: "(cluster)".to_owned(),
            rule: "(dry run)".to_owned(),
            resource: resource.to_string(),
            outcome: Some(outcome),
            message,
            failed: true,
            ..Self::default()
        }
    }

    pub(super) fn failing(self, message: String) -> Self {
        Self {
            message,
            failed: true,
            ..self
        }
    }

    /// Whether a test does not hold, or its rule objects.
    pub(crate) fn is_notable(&self) -> bool {
        self.failed || !matches!(self.outcome, Some(RuleOutcome::Pass | RuleOutcome::Skip))
    }

    fn json(&self, source: &str) -> Value {
        let mut row = json!({
            "source": source,
            "policy": self.policy,
            "rule": self.rule,
            "resource": self.resource,
            "result": self.outcome.map(RuleOutcome::as_str),
            "message": self.message,
            "ok": !self.failed,
        });
        // A merge patch leaves out the fields that are null.
        let diff = Some(&self.diff).filter(|diff| !diff.is_empty());
        let optional = json!({"expected": self.expected.map(RuleOutcome::as_str), "diff": diff});
        json_patch::merge(&mut row, &optional);
        let offenders = Some(&self.offenders).filter(|all| !all.is_empty());
        json_patch::merge(&mut row, &json!({"offenders": offenders}));
        if let Some(fields) = row
            .as_object_mut()
            .filter(|_| !self.explanations.is_empty())
        {
            fields.insert("rules".to_owned(), json!(self.explanations));
        }
        row
    }

    /// The message, after the outcomes where they disagree.
    fn explanation(&self) -> String {
        match (self.expected, self.outcome) {
            (Some(expected), Some(actual)) if expected != actual => {
                let (expected, actual) = (expected.as_str(), actual.as_str());
                format!("expected {expected}, got {actual}: {}", self.message)
            }
            _ => self.message.clone(),
        }
    }
}

/// The rows of one test file, or of one resource.
#[derive(Default)]
pub(crate) struct ReportSection {
    /// `file:line`.
    pub(crate) source: String,
    pub(crate) rows: Vec<ReportRow>,
    /// What mutation changed.
    pub(crate) diff: String,
    /// With the name of the resource, if they were asked for.
    pub(crate) explanations: Option<(String, Vec<Explanation>)>,
}

impl ReportSection {
    fn explained(&self, is_verbose: bool) -> String {
        let Some((resource, explanations)) = &self.explanations else {
            return String::new();
        };
        let rules = explain::of_object(&Vec::from_iter(explanations), is_verbose);
        format!("{}, rule by rule:\n", printable(resource)) + &indented(2, &rules)
    }
}

/// What a command found.
#[derive(Default)]
pub(crate) struct Report {
    /// Whether rows are tests, which hold or not, rather than verdicts.
    of_tests: bool,
    /// Whether the text has every step of an explanation.
    pub(crate) is_verbose: bool,
    pub(crate) sections: Vec<ReportSection>,
    /// What the policies would write to a cluster. Only JSON has it.
    pub(crate) plan: Option<Value>,
}

impl Report {
    pub(crate) fn of_tests() -> Self {
        Self {
            of_tests: true,
            ..Self::default()
        }
    }

    fn rows(&self) -> impl Iterator<Item = &ReportRow> {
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
        let count = |outcome| self.rows().filter(|it| it.outcome == Some(outcome)).count();
        Vec::from(RuleOutcome::ALL.map(|outcome| (outcome.as_str(), count(outcome))))
    }

    /// In text, `everything` includes the rows that need no attention.
    pub(crate) fn render(&self, format: ReportFormat, everything: bool, colour: bool) -> String {
        match format {
            ReportFormat::Text => self.text(everything, colour),
            ReportFormat::Json => format!("{:#}\n", self.json()),
            ReportFormat::Junit => self.junit(),
        }
    }

    fn needs_attention(&self, row: &ReportRow) -> bool {
        row.failed || (!self.of_tests && row.outcome == Some(RuleOutcome::Warn))
    }

    fn text(&self, everything: bool, colour: bool) -> String {
        let mut out = String::new();
        for section in &self.sections {
            // A skip may be a violation that was let through.
            let is_skip =
                |row: &ReportRow| !self.of_tests && row.outcome == Some(RuleOutcome::Skip);
            let is_shown =
                |row: &&ReportRow| everything || self.needs_attention(row) || is_skip(row);
            let mut rows = Vec::from_iter(section.rows.iter().filter(is_shown));
            rows.sort_by_key(|row| !everything && is_skip(row));
            if !rows.is_empty() || !section.diff.is_empty() || section.explanations.is_some() {
                out += &(paint(colour, BOLD, &printable(&section.source)) + "\n");
                out += &indented(2, &self.table(&rows, colour));
                out += &indented(2, &painted_diff(&section.diff, colour));
                out += &indented(2, &section.explained(self.is_verbose));
                out.push('\n');
            }
        }
        let totals = self.totals().into_iter();
        let totals = Vec::from_iter(totals.map(|(name, count)| format!("{count} {name}")));
        out + &totals.join(", ") + "\n"
    }

    fn table(&self, rows: &[&ReportRow], colour: bool) -> String {
        let cells = |row: &&ReportRow| {
            let outcome = row.outcome.map_or("-", RuleOutcome::as_str);
            let mut cells =
                Vec::from([outcome, &row.policy, &row.rule, &row.resource].map(printable));
            if self.of_tests {
                cells.insert(0, if row.failed { "WRONG" } else { "ok   " }.to_owned());
            }
            if row.outcome == Some(RuleOutcome::Skip) && !row.failed {
                cells.push(printable(&row.message));
            }
            let style = match (row.failed, self.needs_attention(row)) {
                (true, _) => RED,
                (false, true) => YELLOW,
                (false, false) => GREEN,
            };
            if let Some(first) = cells.first_mut() {
                *first = paint(colour, style, first);
            }
            cells
        };
        let mut out = String::new();
        for (row, line) in rows.iter().zip(aligned(rows.iter().map(cells))) {
            out += &(line + "\n");
            if self.needs_attention(row) {
                for text in row.explanation().lines() {
                    out += &format!("    {}\n", printable(text));
                }
                for offender in &row.offenders {
                    out += &format!("      - {}\n", printable(offender));
                }
                out += &indented(4, &painted_diff(&row.diff, colour));
            }
            out += &indented(
                4,
                &explain::of_rules(&Vec::from_iter(&row.explanations), self.is_verbose),
            );
        }
        out
    }

    fn json(&self) -> Value {
        let (mut results, mut explanations) = (Vec::new(), Vec::new());
        for section @ ReportSection { source, .. } in &self.sections {
            results.extend(section.rows.iter().map(|row| row.json(source)));
            if let Some((resource, rules)) = &section.explanations {
                explanations.push(json!({"source": source, "resource": resource, "rules": rules}));
            }
        }
        let mut page = json!({"results": results, "summary": Value::from_iter(self.totals())});
        if !explanations.is_empty() {
            json_patch::merge(&mut page, &json!({"explanations": explanations}));
        }
        json_patch::merge(&mut page, &json!({"plan": self.plan}));
        page
    }

    fn junit(&self) -> String {
        let element = |row: &ReportRow| match (row.failed, row.outcome) {
            (true, Some(RuleOutcome::Error)) => "error",
            (true, _) => "failure",
            (false, Some(RuleOutcome::Skip)) if !self.of_tests => "skipped",
            _ => "",
        };
        let mut out = String::from(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"kubegate\">\n",
        );
        for section @ ReportSection { source, rows, .. } in &self.sections {
            let [failures, errors, skipped] = ["failure", "error", "skipped"]
                .map(|name| rows.iter().filter(|row| element(row) == name).count());
            let counts = format!(
                r#"tests="{}" failures="{failures}" errors="{errors}" skipped="{skipped}""#,
                rows.len()
            );
            let _ = writeln!(out, r#"  <testsuite name="{}" {counts}>"#, xml(source));
            for row in rows {
                let class = xml(&format!("{}.{}", row.policy, row.rule));
                let name = xml(&row.resource);
                let _ = write!(out, r#"    <testcase classname="{class}" name="{name}">"#);
                let (message, diff) = (xml(&row.explanation()), xml(&row.diff));
                let _ = match element(row) {
                    "" if self.needs_attention(row) => {
                        write!(out, "<system-out>{message}</system-out>")
                    }
                    "" => Ok(()),
                    tag => write!(out, r#"<{tag} message="{message}">{diff}</{tag}>"#),
                };
                if !row.explanations.is_empty() {
                    let explained =
                        xml(&explain::of_rules(&Vec::from_iter(&row.explanations), true));
                    let _ = write!(out, "<system-out>{explained}</system-out>");
                }
                out.push_str("</testcase>\n");
            }
            if section.explanations.is_some() {
                let explained = xml(&section.explained(true));
                let _ = writeln!(out, "    <system-out>{explained}</system-out>");
            }
            out.push_str("  </testsuite>\n");
        }
        out + "</testsuites>\n"
    }
}

fn painted_diff(diff: &str, colour: bool) -> String {
    let painted = |line: String| match line.chars().next() {
        Some('+') => paint(colour, GREEN, &line) + "\n",
        Some('-') => paint(colour, RED, &line) + "\n",
        _ => line + "\n",
    };
    diff.lines().map(printable).map(painted).collect()
}

fn xml(text: &str) -> String {
    let escaped = text
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;");
    printable(&escaped.replace('\n', "&#10;")).replace(['\u{fffe}', '\u{ffff}'], " ")
}
