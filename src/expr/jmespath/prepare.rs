//! Makes an expression fit for the `jmespath` crate's parser.
//!
//! That parser recurses without limit and knows nothing of nested variables. It also refuses some
//! text that Go's accepts: loose commas, `-0`, indexes past 32 bits, and `\\'` in a raw string.

use super::json;
use super::lex::{self, Token, TokenKind};
use super::slot::Slot;
use crate::expr::ParseError;
use crate::expr::template::{self, Part};

const MAX_BYTES: usize = 64 << 10;
const MAX_DEPTH: usize = 128;
/// Written indexes are held to this, far past the end of any list.
const MAX_INDEX: i32 = 1_000_000_000;

/// Functions that assertion trees know by another name.
const ASSERTION_NAMES: [(&str, &str); 3] = [
    ("lower", "to_lower"),
    ("upper", "to_upper"),
    ("wildcard", "pattern_match"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Policy,
    Assertion,
}

/// The rewritten text, in which placeholders mark the places of the slots.
pub(super) struct Prepared {
    pub(super) text: String,
    pub(super) slots: Vec<Slot>,
}

/// The slot that a field name stands in for.
pub(super) fn slot_of_name(name: &str) -> Option<usize> {
    name.strip_prefix('\0')?.parse().ok()
}

/// The slot that an index stands in for.
pub(super) fn slot_of_index(index: i32) -> Option<usize> {
    index.checked_sub(MAX_INDEX + 1)?.try_into().ok()
}

pub(super) fn prepare(
    source: &str,
    nesting: usize,
    dialect: Dialect,
) -> Result<Prepared, ParseError> {
    let error = |cause: String| ParseError::new(source, cause);
    if source.len() > MAX_BYTES {
        return Err(error(format!(
            "it is longer than the limit of {} KiB",
            MAX_BYTES >> 10
        )));
    }
    let tokens = lex::tokens(source);
    if depth(&tokens) > MAX_DEPTH {
        return Err(error(format!(
            "it nests or chains deeper than the limit of {MAX_DEPTH}"
        )));
    }
    let mut prepared = Prepared {
        text: String::new(),
        slots: Vec::new(),
    };
    let mut brackets = Vec::new();
    let (mut previous, mut previous_end) = ("", 0);
    for (position, token) in tokens.iter().enumerate() {
        let next = tokens.get(position + 1).map_or("", |next| next.text);
        prepared
            .text
            .extend(source.get(previous_end..token.range.start));
        if matches!(brackets.last(), Some(&("{" | ".{")))
            && next == ":"
            && !matches!(previous, "{" | ",")
        {
            prepared.text.push(',');
        }
        // In Go a projection ends after `.{}`. The crate ends one only after `.[]`, so the map is
        // put in a list, marked with `&` for the lowering to take it out again.
        let mut spelling = token.text;
        match token.text {
            "{" if previous == "." => {
                brackets.push(".{");
                spelling = "[&{";
            }
            "(" | "[" | "{" => brackets.push(token.text),
            ")" | "]" | "}" if brackets.pop() == Some(".{") && token.text == "}" => spelling = "}]",
            _ => {}
        }
        let is_index = brackets.last() == Some(&"[")
            && matches!(previous, "[" | ":")
            && matches!(next, "]" | ":");
        let is_assertion = dialect == Dialect::Assertion;
        let is_name =
            |text: &str| text.starts_with(|it: char| it.is_ascii_alphabetic() || it == '_');
        let usual_name = (ASSERTION_NAMES.iter())
            .find(|(name, _)| is_assertion && next == "(" && *name == token.text);
        match token.kind {
            TokenKind::Symbol if is_assertion && token.text == "$" && is_name(next) => {}
            TokenKind::Word if is_assertion && previous == "$" => {
                prepared.slot(Slot::Binding(token.text.to_owned()));
            }
            TokenKind::Word if let Some((_, name)) = usual_name => prepared.text.push_str(name),
            TokenKind::Unclosed => return Err(error("a quote is not closed".to_owned())),
            TokenKind::Symbol if token.text == "," && next == ")" && previous != "(" => {}
            TokenKind::Symbol => prepared.text.push_str(spelling),
            TokenKind::Word => {
                prepared.word(token.text, template::parts(token.text, nesting)?, is_index)
            }
            TokenKind::Quoted(quote) => {
                let inner = token.text.get(1..token.text.len() - 1).unwrap_or_default();
                prepared
                    .quoted(quote, template::parts(inner, nesting)?)
                    .map_err(error)?;
            }
        }
        (previous, previous_end) = (token.text, token.range.end);
    }
    Ok(prepared)
}

impl Prepared {
    fn word(&mut self, text: &str, parts: Vec<Part>, is_index: bool) {
        if has_variable(&parts) {
            self.slot(if is_index {
                Slot::Index(parts)
            } else {
                Slot::Path(parts)
            });
        } else if let Ok(index) = text.parse::<i128>() {
            let limit = i128::from(MAX_INDEX);
            self.text.push_str(&index.clamp(-limit, limit).to_string());
        } else {
            self.text.push_str(text);
        }
    }

    fn quoted(&mut self, quote: u8, mut parts: Vec<Part>) -> Result<(), String> {
        let mut whole = String::new();
        for part in &mut parts {
            if let Part::Text(text) = part {
                *text = match quote {
                    b'\'' => text.replace("\\'", "'"),
                    b'`' => text.replace("\\`", "`"),
                    _ => serde_json::from_str(&format!("\"{text}\""))
                        .map_err(|_| "a quoted name is not a valid JSON string")?,
                };
                whole.push_str(text);
            }
        }
        let literal = |json: &str| format!("`{}`", json.replace('`', "\\u0060"));
        match (quote, has_variable(&parts)) {
            (b'\'', true) => self.slot(Slot::Text(parts)),
            (b'`', true) => self.slot(Slot::Json(parts)),
            (_, true) => self.slot(Slot::Field(parts)),
            (b'\'', _) if whole.contains(['\\', '\'']) => {
                self.text.push_str(&literal(&json::quoted(&whole)))
            }
            (b'\'', _) => self.text.extend(["'", &whole, "'"]),
            (b'`', _) => self.text.push_str(&literal(&whole)),
            _ if whole.starts_with('\0') => return Err("a name cannot start with NUL".to_owned()),
            _ => self.text.push_str(&json::quoted(&whole)),
        }
        Ok(())
    }

    fn slot(&mut self, slot: Slot) {
        let number = self.slots.len();
        self.text.push_str(&match slot {
            Slot::Index(_) => (MAX_INDEX as usize + 1 + number).to_string(),
            _ => format!("\"\\u0000{number}\""),
        });
        self.slots.push(slot);
    }
}

fn has_variable(parts: &[Part]) -> bool {
    parts.iter().any(|part| matches!(part, Part::Variable(_)))
}

/// An upper bound on the depth of the parser's recursion, of the tree, and of the values that the
/// expression can wrap around its input.
fn depth(tokens: &[Token<'_>]) -> usize {
    let mut outer = Vec::new();
    let mut level = BracketDepths::default();
    for token in tokens
        .iter()
        .filter(|token| token.kind == TokenKind::Symbol)
    {
        match token.text {
            "(" | "[" | "{" => outer.push(std::mem::take(&mut level)),
            ")" | "]" | "}" => level = level.close(outer.pop().unwrap_or_default()),
            "," => {
                level = BracketDepths {
                    earlier_items: level.total(),
                    ..BracketDepths::default()
                }
            }
            "||" | "&&" => {
                level.stages += 1;
                level.earlier_operands = level
                    .earlier_operands
                    .max(std::mem::take(&mut level.operand));
            }
            "|" | "&" => {
                level.stages += 1 + level.operand.max(level.earlier_operands);
                (level.operand, level.earlier_operands) = (0, 0);
            }
            "?" | ":" | "@" => {}
            _ => level.operand += 1,
        }
    }
    outer.into_iter().rfold(level, BracketDepths::close).total()
}

/// The depths met so far within one pair of brackets. Steps in sequence add up; of items and
/// operands side by side, the deepest counts.
#[derive(Default)]
struct BracketDepths {
    earlier_items: usize,
    stages: usize,
    earlier_operands: usize,
    operand: usize,
}

impl BracketDepths {
    fn total(&self) -> usize {
        self.earlier_items
            .max(self.stages + self.operand.max(self.earlier_operands))
    }

    fn close(self, mut outer: Self) -> Self {
        outer.operand += 1 + self.total();
        outer
    }
}
