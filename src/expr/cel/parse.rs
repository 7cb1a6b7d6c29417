//! The `cel` crate's parser, behind limits on what it is given.

use std::{fmt, thread};

use cel::IdedExpr;
use cel::common::ast::{Expr, SourceInfo};

use crate::k8s::support::excerpt;

const MAX_BYTES: usize = 100_000;
/// The parser's time grows faster than its input, so this is the tighter limit.
const MAX_TOKENS: usize = 10_000;
const MAX_BRACKETS: usize = 50;
/// How deep operations may nest, counting those of the variables that they read.
pub(super) const MAX_DEPTH: usize = 200;
/// The generated parser needs far more stack for [`MAX_DEPTH`] than a worker thread has.
const PARSER_STACK: usize = 64 << 20;

/// Why an expression cannot be compiled, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CompileError {
    line: usize,
    column: usize,
    /// The source from that place on.
    near: String,
    cause: String,
}

impl CompileError {
    pub(super) fn at(source: &str, offset: usize, cause: impl Into<String>) -> Self {
        let (before, after) = source.split_at(source.floor_char_boundary(offset));
        Self {
            line: before.split('\n').count(),
            column: before.chars().rev().take_while(|c| *c != '\n').count() + 1,
            near: excerpt(after, 30),
            cause: cause.into(),
        }
    }
}

impl fmt::Display for CompileError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "invalid CEL at line {}, column {}",
            self.line, self.column
        )?;
        if !self.near.is_empty() {
            write!(out, " (`{}`)", self.near)?;
        }
        write!(out, ": {}", self.cause)
    }
}

impl std::error::Error for CompileError {}

/// A syntax tree in which macros are still calls.
pub(super) struct Parsed {
    pub(super) root: IdedExpr,
    positions: SourceInfo,
}

impl Parsed {
    /// Where the node's own token starts, in bytes.
    pub(super) fn offset(&self, node: &IdedExpr) -> usize {
        let range = self.positions.offset_for(node.id);
        range.map_or(0, |(start, _)| start as usize)
    }

    pub(super) fn error(&self, node: &IdedExpr, cause: impl Into<String>) -> CompileError {
        let (source, offset) = (&self.positions.source, self.offset(node));
        // A call's token is its bracket, but a reader looks for the name.
        let name = match &node.expr {
            Expr::Call(call) => call.func_name.as_str(),
            _ => "",
        };
        let before = source
            .get(..offset)
            .and_then(|before| before.strip_suffix(name));
        CompileError::at(source, before.map_or(offset, str::len), cause)
    }
}

/// Parses `source` and hands the tree to `then`, both on a stack that is deep enough.
pub(super) fn with_tree<T: Send>(
    source: &str,
    then: impl FnOnce(&Parsed) -> Result<T, CompileError> + Send,
) -> Result<T, CompileError> {
    check_size(source)?;
    let failed = |cause: String| CompileError::at(source, 0, cause);
    thread::scope(|scope| {
        thread::Builder::new()
            .stack_size(PARSER_STACK)
            .spawn_scoped(scope, || then(&parse(source)?))
            .map_err(|cause| failed(format!("the parser did not start: {cause}")))?
            .join()
            .map_err(|_| failed("the parser failed on this expression".to_owned()))?
    })
}

fn parse(source: &str) -> Result<Parsed, CompileError> {
    let parser = cel::Env::default()
        .parser()
        .enable_ident_escape_syntax(true)
        .max_recursion_depth(MAX_DEPTH as u16)
        .error_recovery_limit(1);
    match parser.parse_with_source_info(source) {
        Ok((root, positions)) => Ok(Parsed { root, positions }),
        Err(failure) => {
            // An error with no position only says that the parser gave up.
            let first = failure.errors.iter().min_by_key(|error| error.pos.0 < 1);
            Err(first.map_or_else(
                || CompileError::at(source, 0, "syntax error"),
                |error| CompileError::at(source, offset(source, error.pos), cause(&error.msg)),
            ))
        }
    }
}

fn offset(source: &str, (line, column): (isize, isize)) -> usize {
    let before = |position: isize| usize::try_from(position - 1).unwrap_or(0);
    let lines = source.split_inclusive('\n').take(before(line));
    let start: usize = lines.map(str::len).sum();
    let rest = source.get(start..).unwrap_or_default();
    start + (rest.chars().take(before(column)).map(char::len_utf8)).sum::<usize>()
}

/// The parser's message, less its long list of every token that could have come instead.
fn cause(message: &str) -> String {
    if message.contains("Recursion limit") {
        return too_deep();
    }
    let message = message
        .split_once(" expecting {")
        .map_or(message, |(start, _)| start);
    excerpt(&message.replace("'<EOF>'", "at the end"), 160)
}

pub(super) fn too_deep() -> String {
    format!("the expression is nested deeper than the limit of {MAX_DEPTH} operations")
}

fn check_size(source: &str) -> Result<(), CompileError> {
    if source.len() > MAX_BYTES {
        let cause = format!("the expression is longer than the limit of {MAX_BYTES} bytes");
        return Err(CompileError::at(source, 0, cause));
    }
    let (mut rest, mut tokens, mut brackets) = (source.trim_start(), 0, 0_usize);
    if rest.is_empty() {
        return Err(CompileError::at(source, 0, "the expression is empty"));
    }
    while let Some(first) = rest.chars().next() {
        match first {
            '(' | '[' | '{' => brackets += 1,
            ')' | ']' | '}' => brackets = brackets.saturating_sub(1),
            _ => {}
        }
        tokens += 1;
        let refuse = |cause| Err(CompileError::at(source, source.len() - rest.len(), cause));
        if brackets > MAX_BRACKETS {
            return refuse(format!(
                "brackets nest deeper than the limit of {MAX_BRACKETS}"
            ));
        }
        if tokens > MAX_TOKENS {
            return refuse(format!(
                "the expression has more than the limit of {MAX_TOKENS} tokens"
            ));
        }
        match after_token(rest) {
            Some(after) => rest = after.trim_start(),
            None => return refuse("the string is not closed".to_owned()),
        }
    }
    Ok(())
}

/// What follows the word, string, comment or single character that `text` starts with.
fn after_token(text: &str) -> Option<&str> {
    if text.starts_with("//") {
        return Some(text.trim_start_matches(|c| c != '\n'));
    }
    let after_word = text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let word = text.strip_suffix(after_word)?;
    let raw = ["r", "br", "rb"]
        .iter()
        .any(|prefix| word.eq_ignore_ascii_case(prefix));
    let mut quotes = ["\"\"\"", "'''", "\"", "'", "`"].into_iter();
    let Some(quote) = quotes.find(|quote| after_word.starts_with(quote)) else {
        let mut characters = text.chars();
        characters.next();
        return Some(if word.is_empty() {
            characters.as_str()
        } else {
            after_word
        });
    };
    let mut inside = after_word.strip_prefix(quote)?.chars();
    loop {
        if let Some(after) = inside.as_str().strip_prefix(quote) {
            return Some(after);
        }
        match inside.next()? {
            '\\' if !raw => drop(inside.next()),
            '\n' | '\r' if quote.len() == 1 => return None,
            _ => {}
        }
    }
}
