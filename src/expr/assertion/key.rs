//! The spelling of a key in an assertion tree: `~index.(expression)->name`.

use std::fmt;

#[derive(Clone, Copy)]
pub(crate) struct Key<'k> {
    /// What stands between `~` and its dot.
    pub(crate) each: Option<&'k str>,
    pub(crate) term: Term<'k>,
    pub(crate) binding: Option<&'k str>,
}

/// A leaf, or a key less its modifiers.
#[derive(Clone, Copy)]
pub(crate) enum Term<'t> {
    Expression(&'t str),
    /// Backslashes at both ends, which keep text from being anything else, are taken off.
    Text(&'t str),
}

impl<'k> Key<'k> {
    pub(crate) fn parse(written: &'k str) -> Self {
        let is_name =
            |name: &str| (name.bytes()).all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let modifier = written.strip_prefix('~').and_then(|it| it.split_once('.'));
        let (each, rest) = modifier.filter(|(name, _)| is_name(name)).unzip();
        let rest = rest.unwrap_or(written);
        let arrow =
            (rest.rsplit_once("->")).map(|(term, name)| (term.trim_end(), name.trim_start()));
        let (term, binding) = (arrow.filter(|(_, name)| !name.is_empty() && is_name(name))).unzip();
        Self {
            each,
            term: Term::parse(term.unwrap_or(rest)),
            binding,
        }
    }
}

impl<'t> Term<'t> {
    pub(super) fn parse(written: &'t str) -> Self {
        let between = |open, close| {
            let inner = written.strip_prefix(open)?.strip_suffix(close);
            inner.filter(|inner: &&str| !inner.is_empty())
        };
        match between('(', ')') {
            Some(source) => Self::Expression(source),
            None => Self::Text(between('\\', '\\').unwrap_or(written)),
        }
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.each.iter()).try_for_each(|name| write!(out, "~{name}."))?;
        match self.term {
            Term::Expression(source) => write!(out, "({source})")?,
            Term::Text(text) => write!(out, "\\{text}\\")?,
        }
        (self.binding.iter()).try_for_each(|name| write!(out, "->{name}"))
    }
}
