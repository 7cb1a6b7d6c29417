//! Explanations as text: in brief with what failed first, or whole for `--verbose`.

use std::collections::BTreeMap;

use crate::cli::text::counted;
use crate::engine::{Explanation, TraceStep};
use crate::k8s::support::one_line;
use crate::policy::written_name;

const MAX_LINE: usize = 400;

/// For the rules of every policy on one object. Those that only pass or do not apply are folded.
pub(super) fn of_object(all: &[&Explanation], is_verbose: bool) -> String {
    if is_verbose {
        return all.iter().map(ToString::to_string).collect();
    }
    let mut rules = without_copies(all);
    // Why it does not apply is all there is to say of a lone policy.
    let is_lone = rules
        .windows(2)
        .all(|pair| matches!(pair, [a, b] if a.policy == b.policy));
    if is_lone && !rules.iter().any(|it| it.matched) {
        return rules.into_iter().map(brief).collect();
    }
    rules.sort_by_key(|it| (!it.blocks, !matches!(it.result, Some("fail" | "error"))));
    let (mut text, mut passed, mut others) = (String::new(), Vec::new(), 0);
    let mut not_run: BTreeMap<&str, usize> = BTreeMap::new();
    for rule in rules {
        let mut notes = rule.steps.iter().map(|it| it.text.as_str());
        // Which signature counted is what one asks of an image rule that passes.
        let has_signatures = rule.steps.iter().any(|it| it.kind == "signature");
        match (rule.result, notes.find(|it| it.starts_with("not run: "))) {
            (Some("pass"), _) if rule.phase == "validate" && !has_signatures => {
                passed.push(
                    format!("{} {}", rule.policy, rule.rule)
                        .trim_end()
                        .to_owned(),
                );
            }
            (None, Some(reason)) => *not_run.entry(reason).or_default() += 1,
            (None, None) if !rule.matched => others += 1,
            _ => text += &brief(rule),
        }
    }
    text.extend(
        (not_run.iter()).map(|(reason, count)| format!("{} {reason}\n", counted(*count, "rule"))),
    );
    if !passed.is_empty() {
        let names = one_line(&passed.join(", "), MAX_LINE);
        text += &format!("{} passed: {names}\n", counted(passed.len(), "rule"));
    }
    if others > 0 {
        text += &format!("{} did not apply\n", counted(others, "rule"));
    }
    text + "--verbose shows every rule and step\n"
}

/// For a few rules and their copies, of which none is folded.
pub(super) fn of_rules(all: &[&Explanation], is_verbose: bool) -> String {
    match is_verbose {
        true => all.iter().map(ToString::to_string).collect(),
        false => without_copies(all).into_iter().map(brief).collect(),
    }
}

/// Of a rule and its copies, the one for the object's kind, or else the one that was written.
fn without_copies<'e>(all: &[&'e Explanation]) -> Vec<&'e Explanation> {
    let is_for_kind = |it: &Explanation| {
        let mut unmet = it
            .steps
            .iter()
            .filter(|step| step.holds == Some(false))
            .peekable();
        it.matched || unmet.peek().is_none() || unmet.any(|step| !step.at.ends_with("kind"))
    };
    let has_copy_for_kind = |rule: &Explanation| {
        all.iter().any(|it| {
            it.policy == rule.policy && written_name(&it.rule) == rule.rule && is_for_kind(it)
        })
    };
    let is_kept = |it: &&Explanation| {
        is_for_kind(it) || written_name(&it.rule) == it.rule && !has_copy_for_kind(it)
    };
    all.iter().copied().filter(is_kept).collect()
}

/// A rule that matched needs no proof that it did.
fn brief(rule: &Explanation) -> String {
    let is_filter = |it: &TraceStep| it.depth == 0 && matches!(it.kind, "match" | "exclude");
    let steps = rule
        .steps
        .iter()
        .filter(|it| !(rule.matched && is_filter(it)));
    steps.fold(rule.heading() + "\n", |text, step| {
        text + &format!("  {step}\n")
    })
}
