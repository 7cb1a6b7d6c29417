//! Turns drafts into the source that the API server compiles.
//!
//! The time that it takes to check an expression's types grows with the square of its length. So
//! each long part that uses no loop variable from outside becomes one of the policy's `variables`,
//! where a part that repeats is also written and evaluated only once.

use std::collections::HashMap;
use std::fmt::{Display, Write};
use std::ops::Add;
use std::time::Duration;

use super::Untranslatable;
use super::code::{ALWAYS, LIST_LIMITS, OVERFLOW, PART_END, PART_START, VARIABLE};

/// The API server's parser takes no more.
const MAX_BYTES: usize = 100_000;
/// Its limit of 250 also counts operators and selections, so brackets get a share of it.
const MAX_BRACKETS: usize = 64;
/// The longest list that a policy looks through. The API server's time for a loop grows with the
/// square of its length.
const LONGEST_LIST: &str = "2000";
const LONG_PART: usize = 240;
const BINDERS: [&str; 6] = [
    ".exists(",
    ".exists_one(",
    ".all(",
    ".map(",
    ".filter(",
    ".optMap(",
];

/// How many type parameters the API server's type check makes for each of these.
const GENERIC: [(&str, u32); 13] = [
    (" == ", 1),
    (" != ", 1),
    (" ? ", 1),
    (" in ", 3),
    (" + ", 1),
    ("[]", 1),
    ("][", 6),
    ("dyn(", 1),
    ("type(", 1),
    ("size(", 3),
    ("Value(", 1),
    (".map(", 2),
    (".filter(", 3),
];

/// What decides how long the API server takes to compile an expression.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    bytes: u32,
    type_parameters: u32,
}

impl Size {
    pub(super) const TOO_LARGE: Self = Self {
        bytes: 1_000_000,
        type_parameters: 0,
    };

    pub(super) fn of(source: &str) -> Self {
        let count = |it: usize| u32::try_from(it).unwrap_or(u32::MAX);
        let each = GENERIC.map(|(text, weight)| count(source.matches(text).count()) * weight);
        Self {
            bytes: count(source.len()),
            type_parameters: each.iter().sum(),
        }
    }

    /// Fitted to kube-apiserver 1.34 on one core of an AMD EPYC.
    pub(super) fn compile_time(self) -> Duration {
        Duration::from_micros(6) * self.bytes
            + Duration::from_nanos(10) * self.bytes * self.type_parameters
    }
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            type_parameters: self.type_parameters + other.type_parameters,
        }
    }
}

/// The `variables` of one native policy, each of which uses only those before it.
#[derive(Clone, Default)]
pub(super) struct Variables {
    sources: Vec<String>,
    positions: HashMap<String, usize>,
}

impl Variables {
    /// Each name and expression.
    pub(super) fn iter(&self) -> impl Iterator<Item = (String, &String)> {
        (self.sources.iter().enumerate()).map(|(position, source)| (format!("p{position}"), source))
    }

    pub(super) fn finish(&mut self, draft: &impl Display) -> Result<String, Untranslatable> {
        let (mut text, mut starts) = (String::new(), Vec::new());
        for character in draft.to_string().chars() {
            match character {
                PART_START => starts.push(text.len()),
                PART_END => {
                    let start = starts.pop().unwrap_or_default();
                    let part = text.get(start..).unwrap_or_default();
                    if (part.len() >= LONG_PART || part.starts_with(ALWAYS)) && is_closed(part) {
                        let position = self.add(finish(&part)?);
                        text.truncate(start);
                        write!(text, "variables.p{position}").ok();
                    }
                }
                _ => text.push(character),
            }
        }
        finish(&text)
    }

    fn add(&mut self, source: String) -> usize {
        *self.positions.entry(source).or_insert_with_key(|source| {
            self.sources.push(source.clone());
            self.sources.len() - 1
        })
    }
}

/// Whether each loop variable is bound where it first appears.
fn is_closed(part: &str) -> bool {
    let (mut pieces, mut bound) = (part.split(VARIABLE), Vec::new());
    while let (Some(before), Some(variable)) = (pieces.next(), pieces.next()) {
        if BINDERS.iter().any(|binder| before.ends_with(binder)) {
            bound.push(variable);
        } else if !bound.contains(&variable) {
            return false;
        }
    }
    true
}

/// An expression in one piece, with its loop variables named in order of appearance.
pub(super) fn finish(draft: &impl Display) -> Result<String, Untranslatable> {
    let draft = draft
        .to_string()
        .replace([PART_START, PART_END, ALWAYS], "");
    let draft = draft.replace(LIST_LIMITS, LONGEST_LIST);
    if !is_closed(&draft) {
        return Err("the API server could not tell where its result is unknown".into());
    }
    let (mut source, mut names) = (String::new(), HashMap::new());
    for (position, piece) in draft.split(VARIABLE).enumerate() {
        if position % 2 == 0 {
            source.push_str(piece);
        } else {
            let next = names.len();
            write!(source, "v{}", names.entry(piece).or_insert(next)).ok();
        }
    }
    if source.contains(OVERFLOW) || source.len() > MAX_BYTES || nesting(&source) > MAX_BRACKETS {
        return Err("its CEL would be larger than the API server accepts".into());
    }
    Ok(source)
}

fn nesting(source: &str) -> usize {
    let (mut depth, mut deepest, mut is_quoted) = (0_usize, 0, false);
    let mut characters = source.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => drop(characters.next()),
            '\'' => is_quoted = !is_quoted,
            '(' | '[' | '{' if !is_quoted => depth += 1,
            ')' | ']' | '}' if !is_quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
