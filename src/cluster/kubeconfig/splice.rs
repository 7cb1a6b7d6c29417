//! Edits block-style YAML by lines, so that comments, order and quoting survive.
//!
//! These are guesses: the caller reads the result back before it trusts one.

use std::ops::Range;

use serde_json::{Value, json};

use crate::k8s::yaml;

/// Sets the top-level `key`.
pub(super) fn field(text: &str, key: &str, value: &Value) -> String {
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let range = block(&lines, key).unwrap_or(lines.len()..lines.len());
    replace(&lines, range, &json!({key: value}), "")
}

/// Replaces the item at `index` of the top-level list `key`, or adds one at its end.
pub(super) fn item(text: &str, key: &str, index: Option<usize>, item: &Value) -> Option<String> {
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let list = block(&lines, key).unwrap_or_default();
    let inside = || lines.iter().enumerate().take(list.end).skip(list.start + 1);
    let Some((_, first)) = inside().find(|(_, line)| has_content(line)) else {
        return Some(field(text, key, &json!([item])));
    };
    let (indent, _) = first.split_once('-')?;
    let starts_item = |line: &str| {
        line.strip_prefix(indent)
            .is_some_and(|rest| rest.starts_with('-'))
    };
    let mut starts = inside()
        .filter(|(_, line)| starts_item(line))
        .map(|(at, _)| at);
    let range = match index {
        Some(index) => trimmed(
            &lines,
            starts.nth(index)?..starts.next().unwrap_or(list.end),
        ),
        None => list.end..list.end,
    };
    Some(replace(&lines, range, &json!([item]), indent))
}

fn has_content(line: &str) -> bool {
    !line.trim().is_empty() && !line.trim_start().starts_with('#')
}

/// The lines of a top-level key and its value.
fn block(lines: &[&str], key: &str) -> Option<Range<usize>> {
    let start = lines.iter().position(|line| {
        let rest = line.trim_start_matches('\u{feff}').strip_prefix(key);
        rest.is_some_and(|rest| rest.starts_with(':'))
    })?;
    let is_beyond = |line: &&str| {
        has_content(line) && (!line.starts_with([' ', '-']) || line.starts_with("---"))
    };
    let length = lines.iter().skip(start + 1).position(is_beyond);
    Some(trimmed(
        lines,
        start..length.map_or(lines.len(), |length| start + 1 + length),
    ))
}

/// Comments at the end of a range belong to what follows it.
fn trimmed(lines: &[&str], range: Range<usize>) -> Range<usize> {
    let last = range
        .clone()
        .rfind(|at| lines.get(*at).is_some_and(|line| has_content(line)));
    range.start..last.map_or(range.end, |last| last + 1)
}

fn replace(lines: &[&str], range: Range<usize>, value: &Value, indent: &str) -> String {
    let is_crlf = lines.first().is_some_and(|line| line.ends_with("\r\n"));
    let newline = if is_crlf { "\r\n" } else { "\n" };
    let mut text: String = lines.iter().take(range.start).copied().collect();
    if !text.is_empty() && !text.ends_with('\n') {
        text += newline;
    }
    for line in yaml::to_string(value).lines() {
        text.extend([indent, line, newline]);
    }
    text.extend(lines.iter().skip(range.end).copied());
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_takes_the_place_and_manner_of_its_neighbours() {
        let two =
            "l:\n  # first\n  - a: 1\n    b:\n    - x\n  # second\n  - a: 2\n\n# next\nm: 0\n";
        for (before, index, after) in [
            ("m: 0", None, "m: 0\nl:\n- a: 9\n"),
            ("l: []\nm: 0\n", None, "l:\n- a: 9\nm: 0\n"),
            (
                "l:\r\n- a: 1\r\nm: 0\r\n",
                None,
                "l:\r\n- a: 1\r\n- a: 9\r\nm: 0\r\n",
            ),
            (two, None, &two.replace("2\n", "2\n  - a: 9\n")),
            (two, Some(0), &two.replace("1\n    b:\n    - x", "9")),
            (two, Some(1), &two.replace('2', "9")),
        ] {
            assert_eq!(item(before, "l", index, &json!({"a": 9})).unwrap(), after);
        }
    }
}
