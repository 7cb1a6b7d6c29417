//! A diagnosis as text.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::Health;
use super::diagnosis::Diagnosis;
use super::paths::RuleCoverage;
use crate::cli::text::{aligned, table};
use crate::k8s::support::one_line;
use crate::policy::written_name;

const HEADING: [&str; 7] = [
    "POLICY",
    "RULE",
    "ACTION",
    "COVERED BY",
    "DIRECT WRITES",
    "IN AN OUTAGE",
    "NOTES",
];
/// More rules than this that are covered alike are only counted.
const MAX_ALIKE: usize = 3;

type Row = [String; HEADING.len()];

/// Makes text from the cluster fit on one line of the output.
pub(super) fn cell(text: &str) -> String {
    one_line(text, 2000)
}

pub(super) fn text(diagnosis: &Diagnosis, is_verbose: bool) -> String {
    let mut checks = Vec::from_iter(&diagnosis.checks);
    checks.sort_by_key(|it| std::cmp::Reverse(it.status));
    let checks = checks.iter().map(|result| {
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
        let mut rows = Vec::from_iter(diagnosis.rules.iter().map(row));
        if !is_verbose {
            rows = folded(rows);
        }
        let (all, shown) = (diagnosis.rules.len(), rows.len());
        page += "\n";
        page += &table(HEADING, rows.into_iter());
        if shown < all {
            page +=
                &format!("--verbose lists all {all} rules, with the copies for Pod controllers.\n");
        }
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

fn row(rule: &RuleCoverage) -> Row {
    let paths = match (rule.paths.join(", "), rule.unknown.join(", ")) {
        (paths, unknown) if paths.is_empty() && unknown.is_empty() => "nothing".to_owned(),
        (paths, unknown) if unknown.is_empty() => paths,
        (paths, unknown) => format!("{paths} (cannot see: {unknown})"),
    };
    let notes = rule.notes.join("; ");
    let [direct, outage] = [&rule.direct, &rule.outage].map(|it| it.as_deref().unwrap_or("-"));
    [
        &*rule.policy,
        &rule.rule,
        &rule.action,
        &paths,
        direct,
        outage,
        &notes,
    ]
    .map(cell)
}

/// The rules with a note, and then the rest, of which many that are covered alike share a row.
/// A copy for Pod controllers is left out if it says nothing new.
fn folded(rows: Vec<Row>) -> Vec<Row> {
    let (mut seen, mut noted) = (HashSet::new(), Vec::new());
    let mut alike: BTreeMap<[String; 5], Vec<Row>> = BTreeMap::new();
    for row in rows {
        let [policy, rule, coverage @ ..] = row.clone();
        if seen.insert((policy, written_name(&rule).to_owned(), coverage.clone())) {
            match &coverage {
                [_, paths, .., notes] if !notes.is_empty() || paths == "nothing" => noted.push(row),
                _ => alike.entry(coverage).or_default().push(row),
            }
        }
    }
    for ([action, paths, direct, outage, notes], rows) in alike {
        if rows.len() <= MAX_ALIKE {
            noted.extend(rows);
            continue;
        }
        let policies = BTreeSet::from_iter(rows.iter().map(|[policy, ..]| policy));
        let policies = match policies.first().filter(|_| policies.len() == 1) {
            Some(only) => (*only).clone(),
            None => format!("({} policies)", policies.len()),
        };
        let rules = format!("({} rules)", rows.len());
        noted.push([policies, rules, action, paths, direct, outage, notes]);
    }
    noted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_lead_and_rules_that_are_covered_alike_share_a_row() {
        let row = |policy: &str, rule: &str, notes: &str| {
            [policy, rule, "Enforce", "proxy", "-", "-", notes].map(str::to_owned)
        };
        let plain = ["a", "b", "c", "d"].map(|it| [row(it, "r", ""), row(it, "autogen-r", "")]);
        let odd = ["autogen-r", "autogen-cronjob-r"].map(|it| row("e", it, "left out"));
        assert_eq!(
            folded([plain.concat(), odd.to_vec()].concat()),
            [
                row("e", "autogen-r", "left out"),
                row("(4 policies)", "(4 rules)", "")
            ]
        );
    }
}
