//! Regular expressions in RE2's syntax, which Go uses, compiled by the `regex` crate.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use quick_cache::sync::Cache;
use regex::{Regex, RegexBuilder};

use super::{Budget, EvalError};

const MAX_PATTERN_BYTES: usize = 64 << 10;
const MAX_COMPILED_BYTES: usize = 4 << 20;
/// Patterns that compile within this are cheap enough to build during a request, and to keep.
const SMALL_COMPILED_BYTES: usize = 64 << 10;
const BUDGET_BYTES: usize = 128 << 20;
const SMALL_STEPS: u64 = 500;
const LARGE_STEPS: u64 = 500_000;

static RECENT: LazyLock<Cache<String, Arc<Regex>>> = LazyLock::new(|| Cache::new(64));

/// Compiles a pattern that a policy spells out.
pub(crate) fn compile(pattern: &str) -> Result<Regex, String> {
    build(pattern, MAX_COMPILED_BYTES).map_err(|error| describe(&error))
}

/// The memory that the patterns of one policy may take together. Clones draw on the same.
#[derive(Clone, Debug, Default)]
pub(crate) struct RegexBudget(Arc<AtomicUsize>);

impl RegexBudget {
    /// The crate does not tell a pattern's size, so each pays the first limit that it fits in.
    pub(crate) fn compile(&self, pattern: &str) -> Result<Regex, String> {
        for limit in [SMALL_COMPILED_BYTES / 4, SMALL_COMPILED_BYTES * 4] {
            self.spend(limit)?;
            match build(pattern, limit) {
                Err(regex::Error::CompiledTooBig(_)) => {}
                built => return built.map_err(|error| describe(&error)),
            }
        }
        self.spend(MAX_COMPILED_BYTES)?;
        compile(pattern)
    }

    fn spend(&self, bytes: usize) -> Result<(), String> {
        if self.0.fetch_add(bytes, Ordering::Relaxed) >= BUDGET_BYTES {
            let limit = BUDGET_BYTES >> 20;
            return Err(format!(
                "the policy's regular expressions need more than the limit of {limit} MiB"
            ));
        }
        Ok(())
    }
}

/// Compiles a pattern that is only known during evaluation. It costs the same when it is cached.
pub(crate) fn compile_within(pattern: &str, budget: &Budget) -> Result<Arc<Regex>, EvalError> {
    budget.spend(SMALL_STEPS + 10 * pattern.len() as u64)?;
    if let Some(regex) = RECENT.get(pattern) {
        return Ok(regex);
    }
    if let Ok(regex) = build(pattern, SMALL_COMPILED_BYTES).map(Arc::new) {
        RECENT.insert(pattern.to_owned(), regex.clone());
        return Ok(regex);
    }
    budget.spend(LARGE_STEPS)?;
    compile(pattern).map(Arc::new).map_err(EvalError::Other)
}

fn build(pattern: &str, size_limit: usize) -> Result<Regex, regex::Error> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(regex::Error::CompiledTooBig(size_limit));
    }
    RegexBuilder::new(&translate(pattern))
        .octal(true)
        .nest_limit(64)
        .size_limit(size_limit)
        .dfa_size_limit(size_limit.max(256 << 10))
        .build()
}

/// The cause alone: the crate's message also draws the pattern, over several lines.
fn describe(error: &regex::Error) -> String {
    let cause = match error {
        regex::Error::Syntax(text) => text.rsplit("error: ").next().unwrap_or(text),
        _ => "it is too large",
    };
    format!("invalid regular expression: {cause}")
}

/// Rewrites what the two syntaxes read differently. In RE2 `\d`, `\s`, `\w` and `\b` are ASCII,
/// `\Q..\E` quotes, a `{` that starts no count is literal, and classes neither nest nor combine.
pub(super) fn translate(pattern: &str) -> String {
    let mut out = String::with_capacity(pattern.len());
    let mut rest = pattern;
    while let Some(character) = take(&mut rest) {
        match character {
            '\\' => escape(&mut rest, &mut out),
            '[' => class(&mut rest, &mut out),
            '{' if !starts_count(rest) => out.push_str(r"\{"),
            _ => out.push(character),
        }
    }
    out
}

fn take(rest: &mut &str) -> Option<char> {
    let mut characters = rest.chars();
    let first = characters.next();
    *rest = characters.as_str();
    first
}

fn starts_count(text: &str) -> bool {
    let digit = |character: char| character.is_ascii_digit();
    let rest = text.trim_start_matches(digit);
    let rest = rest.strip_prefix(',').unwrap_or(rest);
    text.starts_with(digit) && rest.trim_start_matches(digit).starts_with('}')
}

fn escape(rest: &mut &str, out: &mut String) {
    match take(rest) {
        Some('d') => out.push_str("[0-9]"),
        Some('D') => out.push_str("[^0-9]"),
        Some('w') => out.push_str("[0-9A-Za-z_]"),
        Some('W') => out.push_str("[^0-9A-Za-z_]"),
        Some('s') => out.push_str(r"[\t\n\f\r ]"),
        Some('S') => out.push_str(r"[^\t\n\f\r ]"),
        Some('b') => out.push_str(r"(?-u:\b)"),
        Some('B') => out.push_str(r"(?-u:\B)"),
        Some(literal @ ('<' | '>')) => out.push(literal),
        Some('Q') => {
            let (quoted, tail) = rest.split_once(r"\E").unwrap_or((rest, ""));
            out.push_str(&regex::escape(quoted));
            *rest = tail;
        }
        Some(letter @ ('p' | 'P' | 'x')) if rest.starts_with('{') => {
            let (braced, tail) = rest.split_at(rest.find('}').map_or(rest.len(), |end| end + 1));
            let negated = braced.starts_with("{^");
            let opposite = if letter == 'p' { 'P' } else { 'p' };
            out.extend(['\\', if negated { opposite } else { letter }]);
            out.push_str(&braced.replacen("{^", "{", 1));
            *rest = tail;
        }
        other => out.extend(['\\'].into_iter().chain(other)),
    }
}

fn class(rest: &mut &str, out: &mut String) {
    out.push('[');
    if rest.starts_with('^') {
        out.extend(take(rest));
    }
    let mut first = true;
    while !rest.is_empty() && (first || !rest.starts_with(']')) {
        first = false;
        if member(rest, out) && rest.starts_with('-') && !rest.starts_with("-]") {
            out.extend(take(rest));
            member(rest, out);
        }
    }
    out.extend(take(rest));
}

/// Copies one member of a class. True if it is a single character, which can start a range.
fn member(rest: &mut &str, out: &mut String) -> bool {
    if let Some(named) = rest.strip_prefix("[:")
        && let Some(end) =
            named.find(|character: char| !character.is_ascii_lowercase() && character != '^')
        && let (name, tail) = named.split_at(end)
        && let Some(tail) = tail.strip_prefix(":]")
    {
        out.extend(["[:", name, ":]"]);
        *rest = tail;
        return false;
    }
    match take(rest) {
        Some('\\') => {
            let single = !rest.starts_with(['d', 'D', 'w', 'W', 's', 'S', 'p', 'P']);
            escape(rest, out);
            return single;
        }
        Some(special @ ('[' | ']' | '&' | '~' | '-')) => out.extend(['\\', special]),
        other => out.extend(other),
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clones_of_an_allowance_run_out_together() {
        let allowance = RegexBudget::default();
        allowance
            .spend(BUDGET_BYTES - 2 * SMALL_COMPILED_BYTES)
            .unwrap();
        assert!(allowance.clone().compile("^a+$").unwrap().is_match("aa"));
        assert!(
            allowance
                .clone()
                .compile(r"\pL{40}")
                .unwrap_err()
                .contains("limit of 128 MiB")
        );
        assert!(allowance.compile("a").is_err());
    }

    #[test]
    fn reads_patterns_as_re2_does() {
        for (pattern, text, expected) in [
            (r"^\d+$", "\u{663}", false),
            (r"^\w$", "é", false),
            (r"^[\w-.]+$", "a-b.c", true),
            (r"^[^\s]+$", "a\u{a0}b", true),
            (r"\bls\b", "éls", true),
            (r"^\${x}$", "${x}", true),
            (r"^a{2,}b{,1}$", "aab{,1}", true),
            (r"^\Qa.b\E.$", "a.bc", true),
            (r"^\Qa.b", "axb", false),
            (r"^\<a\>$", "<a>", true),
            (r"^[][a&&b]+$", "[&]", true),
            (r"^[a-c-e]+$", "b-e", true),
            (r"^[[:upper:]\x{e9}]\p{^Greek}$", "éa", true),
        ] {
            assert_eq!(
                compile(pattern).unwrap().is_match(text),
                expected,
                "{pattern}"
            );
        }
    }

    #[test]
    fn says_why_a_pattern_is_refused() {
        assert_eq!(
            compile("(a").unwrap_err(),
            "invalid regular expression: unclosed group"
        );
        assert!(
            compile("((a{1000}){1000}){1000}")
                .unwrap_err()
                .contains("too large")
        );
    }

    #[test]
    fn large_patterns_exhaust_the_budget() {
        let budget = Budget::default();
        let compiled = (0..20).map_while(|_| compile_within(r"\pL{10}", &budget).ok());
        assert_eq!(compiled.count(), 9);
    }
}
