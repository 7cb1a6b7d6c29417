//! Writes values in kubectl's layout, quoted so that Kubernetes reads the same value back.

use std::fmt::Write;

use serde_json::Value;

use super::scalar::{self, Plain};

/// Parsers look at most 1024 characters ahead for a key's colon.
const MAX_SIMPLE_KEY_BYTES: usize = 1000;

/// One document with sorted keys and a two-space indent, ending in a line break.
pub(crate) fn to_string(value: &Value) -> String {
    let mut out = String::new();
    node(&mut out, value, 0);
    out
}

/// JSON that reads the same as YAML, which folds or refuses some characters that stand bare.
pub(crate) fn as_json(value: &Value) -> String {
    let mut text = String::new();
    for character in value.to_string().chars() {
        if needs_escape(character) {
            let _ = write!(text, "\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    text
}

/// Writes `value` from the current position, and any further lines of it at `indent`.
fn node(out: &mut String, value: &Value, indent: usize) {
    match value {
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                pad(out, if index == 0 { 0 } else { indent });
                out.push_str("- ");
                node(out, item, indent + 2);
            }
        }
        Value::Object(entries) if !entries.is_empty() => {
            for (index, (key, item)) in entries.iter().enumerate() {
                pad(out, if index == 0 { 0 } else { indent });
                entry(out, key, item, indent);
            }
        }
        Value::String(text) if fits_block(text) => block(out, text, indent.max(2)),
        Value::String(text) => {
            out.push_str(&inline(text));
            out.push('\n');
        }
        other => {
            let _ = writeln!(out, "{other}");
        }
    }
}

fn entry(out: &mut String, key: &str, value: &Value, indent: usize) {
    let key = inline(key);
    if key.len() > MAX_SIMPLE_KEY_BYTES {
        let _ = writeln!(out, "? {key}");
        pad(out, indent);
    } else {
        out.push_str(&key);
    }
    let nested = match value {
        Value::Array(items) if !items.is_empty() => indent,
        Value::Object(entries) if !entries.is_empty() => indent + 2,
        _ => {
            out.push_str(": ");
            return node(out, value, indent + 2);
        }
    };
    out.push_str(":\n");
    pad(out, nested);
    node(out, value, nested);
}

fn pad(out: &mut String, width: usize) {
    out.extend(std::iter::repeat_n(' ', width));
}

fn needs_escape(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
        )
}

fn fits_block(text: &str) -> bool {
    text.contains('\n')
        && !text.starts_with([' ', '\n'])
        && !text.ends_with("\n\n")
        && text
            .split('\n')
            .all(|line| !line.ends_with(' ') && !line.contains(needs_escape))
}

fn block(out: &mut String, text: &str, indent: usize) {
    out.push_str(if text.ends_with('\n') { "|\n" } else { "|-\n" });
    for line in text.lines() {
        pad(out, if line.is_empty() { 0 } else { indent });
        out.push_str(line);
        out.push('\n');
    }
}

fn inline(text: &str) -> String {
    if text.contains(needs_escape) || reads_as_another_type(text) {
        double_quoted(text)
    } else if reads_as_syntax(text) {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        text.to_owned()
    }
}

/// Includes dates and base-60 numbers, which other YAML 1.1 readers convert.
fn reads_as_another_type(text: &str) -> bool {
    let date_or_time = text.starts_with(|first: char| first.is_ascii_digit())
        && text.contains([':', '-'])
        && text
            .chars()
            .all(|character| "0123456789-+:._TtZ ".contains(character));
    date_or_time || matches!(text, "<<" | "=") || scalar::resolve(text) != Plain::Text
}

fn reads_as_syntax(text: &str) -> bool {
    text.starts_with(|first| " #,[]{}&*!|>'\"%@`".contains(first))
        || text.ends_with([' ', ':'])
        || matches!(text, "-" | "?")
        || ["- ", "? ", "---", "..."]
            .iter()
            .any(|start| text.starts_with(start))
        || text.contains(": ")
        || text.contains(" #")
}

fn double_quoted(text: &str) -> String {
    let mut out = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => out.extend(['\\', character]),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            _ if needs_escape(character) => {
                let _ = write!(out, "\\u{:04X}", u32::from(character));
            }
            _ => out.push(character),
        }
    }
    out.push('"');
    out
}
