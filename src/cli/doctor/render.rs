//! A diagnosis as text.

use super::{Diagnosis, Health};
use crate::cli::text::aligned;
use crate::k8s::support::one_line;

pub(super) const MAX_CELL_CHARS: usize = 2000;

pub(crate) fn text(diagnosis: &Diagnosis) -> String {
    let checks = diagnosis.checks.iter().map(|finding| {
        let status = match finding.status {
            Health::Ok => "ok",
            Health::Unknown => "unknown",
            Health::Warning => "warning",
            Health::Broken => "BROKEN",
        };
        [
            status.to_owned(),
            finding.check.to_owned(),
            finding.message.clone(),
        ]
    });
    let mut page = table(checks.collect());
    if !diagnosis.rules.is_empty() {
        let rules = diagnosis.rules.iter().map(|row| {
            let paths = match (row.paths.join(", "), row.unknown.join(", ")) {
                (paths, unknown) if paths.is_empty() && unknown.is_empty() => "nothing".to_owned(),
                (paths, unknown) if unknown.is_empty() => paths,
                (paths, unknown) => format!("{paths} (cannot see: {unknown})"),
            };
            [
                row.policy.clone(),
                row.rule.clone(),
                row.action.clone(),
                paths,
                row.notes.join("; "),
            ]
        });
        let heading = ["POLICY", "RULE", "ACTION", "COVERED BY", "NOTES"].map(str::to_owned);
        page = format!(
            "{page}\n{}",
            table(std::iter::once(heading).chain(rules).collect())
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

pub(super) fn table<const N: usize>(rows: Vec<[String; N]>) -> String {
    let shortened = |row: [String; N]| row.map(|cell| one_line(&cell, MAX_CELL_CHARS));
    let lines = aligned(rows.into_iter().map(shortened));
    lines.into_iter().map(|line| line + "\n").collect()
}
