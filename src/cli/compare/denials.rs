//! Reads which rules a denial names. A running proxy and the server give only its text.

use std::collections::BTreeMap;

use crate::policy::written_name;

const BLOCKED: &str = " was blocked due to the following policies";
const OFFENDERS: &str = "\n\nWhat to change:\n";

/// The message of each rule, by policy and rule. A CEL policy's rule has no name.
pub(super) type RuleMessages = BTreeMap<[String; 2], String>;

/// Empty for a text in no form that kubegate or Kyverno gives.
pub(super) fn by_rule(denial: &str) -> RuleMessages {
    let mut found = RuleMessages::new();
    if let Some((_, reason)) = denial.split_once("' denied request: ") {
        found.extend(native(reason));
        return found;
    }
    let (denial, offenders) = denial.split_once(OFFENDERS).unwrap_or((denial, ""));
    let (before, list) = denial.split_once(BLOCKED).unwrap_or((denial, ""));
    let mut lines = list.trim_start().lines().peekable();
    while let Some(policy) = lines.next_if(|it| it.ends_with(':') && !it.contains(' ')) {
        while let Some(line) = lines.next_if(|it| it.starts_with("  ")) {
            let (rule, start) = line.trim().split_once(": ").unwrap_or((line.trim(), ""));
            let mut message = vec![start];
            while let Some(more) = lines.next_if(|it| it.starts_with("    ")) {
                message.push(more.trim());
            }
            let message = match message.as_slice() {
                ["|-" | "|", rest @ ..] => rest.join("\n"),
                folded => unquoted(&folded.join(" ")),
            };
            found.insert(
                [unquoted(policy.trim_end_matches(':')), unquoted(rule)],
                message,
            );
        }
    }
    for text in [before, &Vec::from_iter(lines).join("\n")] {
        found.extend(cel(text));
    }
    let mut name = rule_name("", "");
    for line in offenders.lines() {
        if let Some(heading) = line.strip_suffix(':').filter(|_| !line.starts_with(' ')) {
            let (policy, rule) = heading.split_once('/').unwrap_or((heading, ""));
            name = rule_name(policy, rule);
        } else if let Some(message) = found.get_mut(&name) {
            *message += &format!("\n{}", line.trim());
        }
    }
    found
}

/// `Policy NAME failed: MESSAGE`, between semicolons.
fn cel(text: &str) -> Vec<([String; 2], String)> {
    let mut found: Vec<([String; 2], String)> = Vec::new();
    for part in text.split("Policy ").skip(1) {
        let (name, rest) = part.split_once(' ').unwrap_or((part, ""));
        match (
            rest.strip_prefix("failed: ")
                .or(rest.strip_prefix("error: ")),
            found.last_mut(),
        ) {
            (Some(message), _) => {
                found.push(([name.to_owned(), String::new()], message.to_owned()))
            }
            (None, Some((_, message))) => *message += &format!("Policy {part}"),
            (None, None) => {}
        }
    }
    for (_, message) in &mut found {
        *message = message.trim_end_matches([';', ' ', '\n']).to_owned();
    }
    found
}

/// `policy KEY rule NAME: MESSAGE`, from the backstop.
fn native(reason: &str) -> Option<([String; 2], String)> {
    let (heading, message) = reason.strip_prefix("policy ")?.split_once(": ")?;
    let (key, rule) = heading.split_once(" rule ").unwrap_or((heading, ""));
    Some((rule_name(key.rsplit('/').next()?, rule), message.to_owned()))
}

/// A CEL policy's denial does not say which of its copies made it.
fn rule_name(policy: &str, rule: &str) -> [String; 2] {
    let is_cel = written_name(rule).is_empty();
    [policy, if is_cel { "" } else { rule }].map(str::to_owned)
}

fn unquoted(text: &str) -> String {
    let quoted = text.strip_prefix('\'').and_then(|it| it.strip_suffix('\''));
    quoted.map_or_else(|| text.to_owned(), |it| it.replace("''", "'"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_denial_is_taken_apart() {
        let read = |text: &str| {
            let rules = by_rule(text).into_iter();
            Vec::from_iter(
                rules.map(|([policy, rule], message)| format!("{policy}/{rule}={message}")),
            )
        };
        let both = "\n\nresource Pod/a/b was blocked due to the following policies \n\n\
            p:\n  one: 'it''s: bad'\n  two: |-\n    first\n    x: second\nq:\n  r: plain\n\n\
            Policy c failed: no NetworkPolicy here; Policy d error: broken\n\nWhat to change:\nq/r:\n  - this\nc/autogen:\n  - that\n";
        assert_eq!(
            read(both),
            [
                "c/=no NetworkPolicy here\n- that",
                "d/=broken",
                "p/one=it's: bad",
                "p/two=first\nx: second",
                "q/r=plain\n- this"
            ]
        );
        let native = "ValidatingAdmissionPolicy 'n' with binding 'n' denied request: ";
        assert_eq!(
            read(&format!("{native}policy shop/p rule r: no")),
            ["p/r=no"]
        );
        assert_eq!(
            read(&format!("{native}policy c rule autogen: no")),
            ["c/=no"]
        );
        assert!(read(&format!("{native}somebody else's")).is_empty());
    }
}
