//! Strings, and the engine's ways to read them: as globs, quantities and durations.

use super::code::{Code, call, code};
use super::logic::{FALSE, TRUE, Test};
use crate::expr::glob::{self, Glob};
use crate::k8s::duration;
use crate::k8s::quantity::Quantity;
use crate::policy::Relation;

/// The server's own parser is laxer: it reads a bare `Mi` as zero.
const QUANTITY: &str =
    "^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][+-]?[0-9]+)?$";
/// The server would work these out digit by digit, at no cost to its budget.
const HUGE_QUANTITY: &str = "[eE][+-]?[0-9]{3}|.{32}";
const DURATION: &str = "^[+-]?(0|(([0-9]+[.]?[0-9]*|[.][0-9]+)([nuµμm]?s|m|h))+)$";

#[derive(Clone)]
pub(super) enum Str {
    Known(String),
    /// An expression of type string.
    Computed(Code),
}

impl From<&str> for Str {
    fn from(text: &str) -> Self {
        Self::Known(text.to_owned())
    }
}

impl Str {
    pub(super) fn code(&self) -> Code {
        match self {
            Self::Known(text) => Code::string(text),
            Self::Computed(code) => code.clone(),
        }
    }

    pub(super) fn join(parts: Vec<Self>) -> Self {
        match <[Self; 1]>::try_from(parts) {
            Ok([only]) => only,
            Err(parts) => Self::Computed(code!(
                "({})",
                Code::join(parts.iter().map(Self::code), " + ")
            )),
        }
    }

    pub(super) fn bind(&self, test: impl FnOnce(&Self) -> Test) -> Test {
        match self {
            Self::Known(_) => test(self),
            Self::Computed(code) => code.bind(|bound| test(&Self::Computed(bound.clone()))),
        }
    }

    pub(super) fn equals(&self, other: &Self) -> Test {
        match (self, other) {
            (Self::Known(own), Self::Known(other)) => (own == other).into(),
            _ => self.code().is("==", other.code()),
        }
    }

    pub(super) fn is_among<'t>(&self, texts: impl IntoIterator<Item = &'t str>) -> Test {
        let texts: Vec<&str> = texts.into_iter().collect();
        match self {
            Self::Computed(code) if texts.len() > 1 => {
                code.is("in", Code::list(texts.into_iter().map(Code::string)))
            }
            _ => Test::any(texts.into_iter().map(|text| self.equals(&text.into()))),
        }
    }

    pub(super) fn matches(&self, regex: &str) -> Test {
        call!("{}.matches({})", self.code(), Code::string(regex))
    }

    /// Whether this matches the glob `pattern`.
    pub(super) fn fits(&self, pattern: &str) -> Test {
        let text = match self {
            Self::Known(text) => return glob::matches(pattern, text).into(),
            Self::Computed(text) => text,
        };
        let core = pattern.trim_matches('*');
        let method = match (pattern.starts_with('*'), pattern.ends_with('*')) {
            (false, false) if !glob::has_wildcard(core) => return self.equals(&pattern.into()),
            _ if core.is_empty() => return TRUE,
            (true, _) | (_, true) if core == "?" => return text.is("!=", "''"),
            _ if glob::has_wildcard(core) => return self.matches(&glob_regex(pattern)),
            (true, true) => "contains",
            (true, false) => "endsWith",
            (false, _) => "startsWith",
        };
        call!("{text}.{method}({})", Code::string(core))
    }

    pub(super) fn fits_any<'g>(&self, globs: impl IntoIterator<Item = &'g Glob>) -> Test {
        let (plain, wild): (Vec<_>, Vec<_>) = globs.into_iter().partition(|glob| glob.is_literal());
        self.is_among(plain.into_iter().map(Glob::as_str))
            | Test::any(wild.into_iter().map(|glob| self.fits(glob.as_str())))
    }

    pub(super) fn has_wildcard(&self) -> Test {
        match self {
            Self::Known(text) => glob::has_wildcard(text).into(),
            Self::Computed(text) => call!("{text}.contains('*')") | call!("{text}.contains('?')"),
        }
    }

    /// Whether this, read as a glob, matches `text`.
    pub(super) fn covers(&self, text: &Self) -> Test {
        match self {
            Self::Known(pattern) => text.fits(pattern),
            Self::Computed(pattern) => {
                let quoted = code!(r"{pattern}.replace('*', '\\E.*\\Q').replace('?', '\\E.\\Q')");
                let fits = call!(r"{}.matches('(?s)^\\Q' + {quoted} + '\\E$')", text.code());
                call!(r"{pattern}.contains('\\')").choose(Test::unknown(), fits)
            }
        }
    }

    pub(super) fn is_quantity(&self) -> Test {
        match self {
            Self::Known(text) => Quantity::parse(text).is_some().into(),
            Self::Computed(_) => self.matches(QUANTITY),
        }
    }

    pub(super) fn is_duration(&self) -> Test {
        match self {
            Self::Known(text) => duration::parse(text).is_some().into(),
            Self::Computed(_) => self.matches(DURATION),
        }
    }

    /// For a string that [`Self::is_duration`].
    pub(super) fn duration(&self) -> Code {
        match self {
            Self::Known(text) => duration::parse(text)
                .map_or_else(Code::unknown, |length| code!("duration('{length}ns')")),
            // It could overflow.
            Self::Computed(text) => code!("duration({text})").unknown_if(self.matches("[0-9]{7}")),
        }
    }

    /// For two strings of which [`Self::is_quantity`] holds.
    pub(super) fn compare_quantities(&self, relation: Relation, other: &Self) -> Test {
        let is_huge = |side: &Self| match side {
            Self::Known(text) => {
                let exponent = text.rsplit_once(['e', 'E']).map_or("", |parts| parts.1);
                (text.len() >= 32 || exponent.trim_start_matches(['+', '-']).len() >= 3).into()
            }
            Self::Computed(_) => side.matches(HUGE_QUANTITY),
        };
        if self.is_quantity() == FALSE || other.is_quantity() == FALSE {
            return FALSE;
        }
        let order = code!(
            "quantity({}).compareTo(quantity({}))",
            self.code(),
            other.code()
        );
        (is_huge(self) | is_huge(other)).choose(Test::unknown(), order.is(symbol(relation), 0))
    }
}

pub(super) fn symbol(relation: Relation) -> &'static str {
    match relation {
        Relation::Equal => "==",
        Relation::NotEqual => "!=",
        Relation::Greater => ">",
        Relation::GreaterOrEqual => ">=",
        Relation::Less => "<",
        Relation::LessOrEqual => "<=",
    }
}

fn glob_regex(pattern: &str) -> String {
    let mut regex = String::from("(?s)^");
    for character in pattern.chars() {
        match character {
            '*' => regex.push_str(".*"),
            '?' => regex.push('.'),
            _ if r"\.+()|[]{}^$".contains(character) => regex.extend(['\\', character]),
            _ => regex.push(character),
        }
    }
    regex + "$"
}
