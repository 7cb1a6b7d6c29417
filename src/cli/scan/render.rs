//! A scan's findings as text, JSON or YAML, written an owner at a time.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::findings::{Finding, Findings};
use crate::cli::text::{
    BOLD, GREEN, RED, YELLOW, aligned, counted, indented, paint, printable, table,
};
use crate::k8s::reference::ObjectReference;
use crate::k8s::yaml;

fn owners(found: &Findings) -> impl Iterator<Item = (ObjectReference, &Vec<Finding>)> {
    (found.owners.iter()).map(|([namespace, kind, name, api_version], all)| {
        (
            ObjectReference::new(api_version, kind, namespace, name),
            all,
        )
    })
}

pub(super) fn text(out: &mut impl Write, found: &Findings, colour: bool) -> io::Result<()> {
    for (owner, all) in owners(found) {
        let title = printable(&format!("{}/{}", owner.kind, owner.path()));
        writeln!(out, "{}", paint(colour, BOLD, &title))?;
        let own = format!("{}/{}", owner.kind, owner.name);
        let cells = |it: &Finding| {
            let style = match it.result {
                "fail" | "error" => RED,
                "warn" => YELLOW,
                _ => GREEN,
            };
            let place = match (it.objects, *it.object == own) {
                (1, true) => String::new(),
                (1, false) => it.object.to_string(),
                (count, true) => counted(count, "object"),
                (count, false) => format!("{}, such as {}", counted(count, "object"), it.object),
            };
            let action = if it.blocks { "would be denied" } else { "" };
            let [policy, rule, action, place] =
                [&*it.policy, &it.rule, action, &place].map(printable);
            [paint(colour, style, it.result), policy, rule, action, place]
        };
        for (finding, line) in all.iter().zip(aligned(all.iter().map(cells))) {
            writeln!(out, "  {line}")?;
            for text in finding.message.lines().filter(|_| finding.result != "pass") {
                writeln!(out, "      {}", printable(text))?;
            }
        }
        writeln!(out)?;
    }
    if !found.skips.is_empty() {
        let rows = (found.skips.iter()).map(|([policy, rule, reason], (count, first))| {
            [&**policy, rule, &count.to_string(), first, reason].map(printable)
        });
        let skips = table(["POLICY", "RULE", "OBJECTS", "SUCH AS", "REASON"], rows);
        writeln!(out, "Skipped\n{}", indented(2, &skips))?;
    }
    let totals = found
        .totals()
        .map(|(name, count)| format!("{count} {name}"));
    let (objects, failing) = (counted(found.objects, "object"), found.failing_owners());
    writeln!(
        out,
        "{objects}: {}. Owners that fail: {failing}",
        totals.join(", ")
    )
}

fn owner_values(found: &Findings) -> impl Iterator<Item = Value> {
    owners(found).map(|(owner, all)| json!({"owner": owner, "results": all}))
}

/// Everything but the owners.
fn rest(found: &Findings) -> [(&'static str, Value); 3] {
    let skips = (found.skips.iter()).map(|([policy, rule, reason], (count, first))| {
        json!({"policy": policy, "rule": rule, "reason": reason, "objects": count, "object": first})
    });
    let counts = [
        ("objects", found.objects),
        ("failingOwners", found.failing_owners()),
    ];
    [
        ("skips", skips.collect()),
        ("unread", json!(found.unread)),
        (
            "summary",
            found.totals().into_iter().chain(counts).collect(),
        ),
    ]
}

pub(super) fn json(out: &mut impl Write, found: &Findings) -> io::Result<()> {
    write!(out, "{{\n  \"owners\": [")?;
    for (index, owner) in owner_values(found).enumerate() {
        let comma = if index == 0 { "" } else { "," };
        write!(
            out,
            "{comma}\n{}",
            indented(4, &format!("{owner:#}")).trim_end()
        )?;
    }
    write!(out, "\n  ]")?;
    for (name, value) in rest(found) {
        write!(
            out,
            ",\n  \"{name}\": {}",
            indented(2, &format!("{value:#}")).trim()
        )?;
    }
    writeln!(out, "\n}}")
}

pub(super) fn yaml(out: &mut impl Write, found: &Findings) -> io::Result<()> {
    writeln!(
        out,
        "owners:{}",
        if found.owners.is_empty() { " []" } else { "" }
    )?;
    for owner in owner_values(found) {
        write!(out, "{}", yaml::to_string(&json!([owner])))?;
    }
    write!(out, "{}", yaml::to_string(&Value::from_iter(rest(found))))
}
