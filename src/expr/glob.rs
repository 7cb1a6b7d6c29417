//! Whole-string, case-sensitive globs: `*` is any run of characters and `?` is exactly one.

use crate::k8s::member::is_same;

/// A glob that knows whether it has any wildcard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Glob {
    pattern: Box<str>,
    form: GlobKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum GlobKind {
    Literal,
    /// A lone `*`, as in the group and version of most kinds.
    Anything,
    General,
}

impl Glob {
    pub(crate) fn new(pattern: &str) -> Self {
        let form = match pattern {
            "*" => GlobKind::Anything,
            _ if has_wildcard(pattern) => GlobKind::General,
            _ => GlobKind::Literal,
        };
        Self {
            pattern: pattern.into(),
            form,
        }
    }

    /// Matches `text` alone, even if it has a `*`.
    pub(crate) fn literal(text: &str) -> Self {
        Self {
            pattern: text.into(),
            form: GlobKind::Literal,
        }
    }

    #[inline]
    pub(crate) fn matches(&self, text: &str) -> bool {
        match self.form {
            GlobKind::Literal => is_same(&self.pattern, text),
            GlobKind::Anything => true,
            GlobKind::General => matches(&self.pattern, text),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.pattern
    }

    pub(crate) fn is_literal(&self) -> bool {
        self.form == GlobKind::Literal
    }
}

pub(crate) fn has_wildcard(text: &str) -> bool {
    text.bytes().any(|byte| byte == b'*' || byte == b'?')
}

/// Matches without allocating or backtracking.
pub(crate) fn matches(pattern: &str, text: &str) -> bool {
    let is_star = |byte| byte == b'*';
    let Some(first) = pattern.bytes().position(is_star) else {
        return strip_start(pattern, text) == Some("");
    };
    let last = pattern.bytes().rposition(is_star).unwrap_or(first);
    let between_ends = || {
        let rest = strip_start(pattern.get(..first)?, text)?;
        strip_end(pattern.get(last + 1..)?, rest)
    };
    // Between two stars, the earliest place for a piece leaves the most room for the rest.
    between_ends().is_some_and(|text| {
        let middle = pattern.get(first + 1..last);
        middle.is_none_or(|middle| middle.split('*').try_fold(text, strip_through).is_some())
    })
}

fn accepts(wanted: char, found: Option<char>) -> bool {
    found.is_some_and(|found| wanted == '?' || wanted == found)
}

fn strip_start<'t>(piece: &str, text: &'t str) -> Option<&'t str> {
    let mut rest = text.chars();
    let matched = piece.chars().all(|wanted| accepts(wanted, rest.next()));
    matched.then_some(rest.as_str())
}

fn strip_end<'t>(piece: &str, text: &'t str) -> Option<&'t str> {
    let mut rest = text.chars();
    let matched = piece
        .chars()
        .rev()
        .all(|wanted| accepts(wanted, rest.next_back()));
    matched.then_some(rest.as_str())
}

/// What follows the first occurrence of `piece`.
fn strip_through<'t>(text: &'t str, piece: &str) -> Option<&'t str> {
    if !piece.contains('?') {
        return text.split_once(piece).map(|(_, rest)| rest);
    }
    text.char_indices()
        .find_map(|(start, _)| strip_start(piece, text.get(start..)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_whole_strings_by_character() {
        for (pattern, text, expected) in [
            ("", "", true),
            ("", "a", false),
            ("*", "", true),
            ("?*", "", false),
            ("?", "é", true),
            ("*:latest", "ghcr.io/a/b:latest", true),
            ("a*a", "a", false),
            ("Pod", "pod", false),
            ("*b?d*", "abbcde", true),
        ] {
            assert_eq!(
                Glob::new(pattern).matches(text),
                expected,
                "{pattern} {text}"
            );
        }
    }

    #[test]
    fn agrees_with_a_regex_on_random_input() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = |letters: &[char]| -> String {
            (0..random.usize(..7))
                .map(|_| letters[random.usize(..letters.len())])
                .collect()
        };
        for _ in 0..200 {
            let pattern = word(&['a', 'é', '*', '?']);
            let regex = format!("^{}$", pattern.replace('?', ".").replace('*', ".*"));
            let regex = regex::Regex::new(&regex).unwrap();
            for _ in 0..30 {
                let text = word(&['a', 'é', 'b']);
                let expected = regex.is_match(&text);
                assert_eq!(matches(&pattern, &text), expected, "{pattern} {text}");
                assert_eq!(Glob::new(&pattern).matches(&text), expected);
            }
        }
    }

    #[test]
    fn many_stars_do_not_backtrack() {
        assert!(!matches(&("*a".repeat(5000) + "*b*"), &"a".repeat(100_000)));
    }
}
