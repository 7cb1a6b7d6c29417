//! Splits an expression just far enough to tell names, quoted text and nested variables apart.

use std::{collections::HashMap, ops::Range};

use crate::expr::template;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TokenKind {
    /// A name or number, which may be partly or wholly variables.
    Word,
    /// Text in `"`, `'` or backticks.
    Quoted(u8),
    Unclosed,
    /// An operator, bracket or stray character.
    Symbol,
}

#[derive(Debug)]
pub(super) struct Token<'s> {
    pub(super) kind: TokenKind,
    pub(super) text: &'s str,
    pub(super) range: Range<usize>,
}

pub(super) fn tokens(source: &str) -> Vec<Token<'_>> {
    let lexer = Lexer {
        bytes: source.as_bytes(),
        variable_ends: template::variables(source)
            .map(|range| (range.start, range.end))
            .collect(),
    };
    let mut tokens = Vec::new();
    let mut start = 0;
    while let Some(first) = source.get(start..).and_then(|rest| rest.chars().next()) {
        let word_end = lexer.word_end(start + usize::from(first == '-'));
        let (kind, end) = match first {
            '"' | '\'' | '`' => lexer.quoted(start, first as u8),
            _ if word_end > start => (TokenKind::Word, word_end),
            _ if matches!(
                source.get(start..start + 2),
                Some("||" | "&&" | "==" | "!=" | "<=" | ">=")
            ) =>
            {
                (TokenKind::Symbol, start + 2)
            }
            _ => (TokenKind::Symbol, start + first.len_utf8()),
        };
        if !first.is_ascii_whitespace() {
            let text = source.get(start..end).unwrap_or_default();
            tokens.push(Token {
                kind,
                text,
                range: start..end,
            });
        }
        start = end;
    }
    tokens
}

struct Lexer<'s> {
    bytes: &'s [u8],
    /// By where they start.
    variable_ends: HashMap<usize, usize>,
}

impl Lexer<'_> {
    fn word_end(&self, mut at: usize) -> usize {
        loop {
            at = match (self.bytes.get(at), self.variable_ends.get(&at)) {
                (_, Some(end)) => *end,
                (Some(byte), _) if byte.is_ascii_alphanumeric() || *byte == b'_' => at + 1,
                _ => return at,
            };
        }
    }

    /// In Go's raw strings a backslash escapes only a quote, so `'\\'` is not closed.
    fn quoted(&self, start: usize, quote: u8) -> (TokenKind, usize) {
        let mut at = start + 1;
        while let Some(&byte) = self.bytes.get(at) {
            at = match self.variable_ends.get(&at) {
                Some(end) => *end,
                None if byte == quote => return (TokenKind::Quoted(quote), at + 1),
                None if byte == b'\\'
                    && (quote != b'\'' || self.bytes.get(at + 1) == Some(&quote)) =>
                {
                    at + 2
                }
                None => at + 1,
            };
        }
        (TokenKind::Unclosed, self.bytes.len())
    }
}
