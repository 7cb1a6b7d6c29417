//! A diagnosis as text.

use super::Health;
use super::diagnosis::Diagnosis;
use crate::cli::text::{aligned, table};
use crate::k8s::support::one_line;

/// Makes text from the cluster fit on one line of the output.
pub(super) fn cell(text: &str) -> String {
    one_line(text, 2000)
}

pub(super) fn text(diagnosis: &Diagnosis) -> String {
    let checks = diagnosis.checks.iter().map(|result| {
        let status = match result.status {
            Health::Ok => "ok",
            Health::Unknown => "unknown",
            Health::Warning => "warning",
            Health::Broken => "BROKEN",
        };
        [status, result.check, &result.message].map(cell)
    });
    let mut page = aligned(checks).join("\n") + "\n";
    if !diagnosis.rules.is_empty() {
        let rules = diagnosis.rules.iter().map(|row| {
            let paths = match (row.paths.join(", "), row.unknown.join(", ")) {
                (paths, unknown) if paths.is_empty() && unknown.is_empty() => "nothing".to_owned(),
                (paths, unknown) if unknown.is_empty() => paths,
                (paths, unknown) => format!("{paths} (cannot see: {unknown})"),
            };
            let notes = row.notes.join("; ");
            let [direct, outage] =
                [&row.direct, &row.outage].map(|it| it.as_deref().unwrap_or("-"));
            [
                &*row.policy,
                &row.rule,
                &row.action,
                &paths,
                direct,
                outage,
                &notes,
            ]
            .map(cell)
        });
        page += "\n";
        page += &table(
            [
                "POLICY",
                "RULE",
                "ACTION",
                "COVERED BY",
                "DIRECT WRITES",
                "IN AN OUTAGE",
                "NOTES",
            ],
            rules,
        );
        page += "\nThe proxy covers only the clients that point at it. A scan reports and does not block.\n";
    }
    page + if diagnosis.has(Health::Broken) {
        "\nSomething is broken.\n"
    } else if diagnosis.has(Health::Unknown) {
        "\nNothing that could be seen is broken.\n"
    } else {
        "\nHealthy.\n"
    }
}
