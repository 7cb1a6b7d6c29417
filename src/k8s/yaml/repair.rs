//! Reads files as kubectl does, which accepts a few spellings that the parser refuses.

use serde_json::Value;
use serde_saphyr::granit_parser::{ErrorKind, ScanError};

use super::{YamlError, read};

/// Each repair costs another parse.
const MAX_REPAIRS: usize = 200;

/// What to rewrite, by the byte at which the parser stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Repair {
    /// `[cat, -]`
    LoneDash(usize),
    /// `'text'#comment`
    TightComment(usize),
    /// `"it\'s"`
    EscapedApostrophe(usize),
}

/// Every document of a file that is not empty, with the line on which its content starts.
pub(crate) fn parse_all(text: &str) -> Result<Vec<(usize, Value)>, YamlError> {
    // kubectl reads by lines, so a last block scalar has its line break even if the file has none.
    let mut text = [text, if text.ends_with('\n') { "" } else { "\n" }].concat();
    for _ in 0..MAX_REPAIRS {
        let result = read::documents(&text);
        match result
            .as_ref()
            .err()
            .and_then(|error| error.repair?.apply(&text))
        {
            Some(repaired) => text = repaired,
            None => return result,
        }
    }
    read::documents(&text)
}

impl Repair {
    pub(super) fn of(error: &ScanError) -> Option<Self> {
        let at = error.marker().byte_offset()?;
        match error.kind() {
            ErrorKind::PlainScalarStartsWithDashFlowIndicator => Some(Self::LoneDash(at)),
            ErrorKind::CommentNotSeparated => Some(Self::TightComment(at)),
            ErrorKind::UnknownQuotedScalarEscape => Some(Self::EscapedApostrophe(at)),
            _ => None,
        }
    }

    fn apply(self, text: &str) -> Option<String> {
        let (at, old, new) = match self {
            Self::LoneDash(at) => (at, "-", "'-'"),
            Self::TightComment(at) => (at, "#", " #"),
            Self::EscapedApostrophe(quote) => (escaped_apostrophe(text, quote)?, "\\'", "'"),
        };
        let (before, rest) = text.split_at_checked(at)?;
        Some([before, new, rest.strip_prefix(old)?].concat())
    }
}

/// The first `\'` in the double-quoted scalar that opens at `quote`.
fn escaped_apostrophe(text: &str, quote: usize) -> Option<usize> {
    let mut bytes = text.bytes().enumerate().skip(quote + 1);
    loop {
        match bytes.next()? {
            (_, b'"') => return None,
            (at, b'\\') if bytes.next()?.1 == b'\'' => return Some(at),
            _ => {}
        }
    }
}
