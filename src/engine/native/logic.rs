//! Conditions that are true, false or unknown, as CEL.
//!
//! CEL cannot catch an error, so an error cannot stand for "unknown". A condition that may be
//! unknown is a pair of expressions instead: where it surely holds, and where it possibly does.

use std::fmt::{self, Display};
use std::ops::{BitAnd, BitOr, Not};
use std::rc::Rc;

use super::code::{Code, code};

/// How tightly the outermost operator of a test binds.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Precedence {
    Or,
    And,
    Comparison,
    Primary,
}

/// A condition. It may raise an error only where an `&&` or `||` around it ignores its result.
#[derive(Clone, PartialEq)]
pub(super) enum Test {
    Fixed(bool),
    Open(Code, Precedence),
    Not(Code),
    /// Where it surely holds, and where it possibly does. Neither is itself a pair.
    Between(Rc<(Test, Test)>),
}

pub(super) const TRUE: Test = Test::Fixed(true);
pub(super) const FALSE: Test = Test::Fixed(false);

impl Test {
    pub(super) fn of(code: Code) -> Self {
        Self::with_precedence(&code, Precedence::Primary)
    }

    pub(super) fn with_precedence(code: &Code, precedence: Precedence) -> Self {
        let (code, is_unknown) = code.split();
        Self::Open(code, precedence).unknown_if(is_unknown)
    }

    pub(super) fn unknown() -> Self {
        Self::between(FALSE, TRUE)
    }

    pub(super) fn between(surely: Self, possibly: Self) -> Self {
        match surely == possibly {
            true => surely,
            false => Self::Between(Rc::new((surely, possibly))),
        }
    }

    /// Where `test` may hold, this is not evaluated.
    pub(super) fn unknown_if(self, test: Self) -> Self {
        let test = test.possibly();
        Self::between(!test.clone() & self.surely(), test | self.possibly())
    }

    pub(super) fn surely(&self) -> Self {
        match self {
            Self::Between(pair) => pair.0.clone(),
            exact => exact.clone(),
        }
    }

    pub(super) fn possibly(&self) -> Self {
        match self {
            Self::Between(pair) => pair.1.clone(),
            exact => exact.clone(),
        }
    }

    pub(super) fn is_exact(&self) -> bool {
        !matches!(self, Self::Between(_))
    }

    pub(super) fn is_unknown(&self) -> Self {
        match self.is_exact() {
            true => FALSE,
            false => self.possibly() & !self.surely(),
        }
    }

    pub(super) fn any(tests: impl IntoIterator<Item = Self>) -> Self {
        tests.into_iter().fold(FALSE, BitOr::bitor)
    }

    pub(super) fn all(tests: impl IntoIterator<Item = Self>) -> Self {
        tests.into_iter().fold(TRUE, BitAnd::bitand)
    }

    /// `self ? then : otherwise`.
    pub(super) fn choose(self, then: Self, otherwise: Self) -> Self {
        match (self, then, otherwise) {
            (TRUE, then, _) => then,
            (FALSE, _, otherwise) => otherwise,
            (_, then, otherwise) if then == otherwise => then,
            (test, TRUE, otherwise) => test | otherwise,
            (test, FALSE, otherwise) => !test & otherwise,
            (test, then, TRUE) => !test | then,
            (test, then, FALSE) => test & then,
            (test, then, otherwise)
                if test.is_exact() && then.is_exact() && otherwise.is_exact() =>
            {
                Self::of(code!("({test} ? {then} : {otherwise})").part())
            }
            (test, then, otherwise) => {
                // Asked only where `test` does not surely hold.
                let is_unknown = if test.is_exact() {
                    FALSE
                } else {
                    test.possibly()
                };
                let otherwise = otherwise.unknown_if(is_unknown);
                Self::between(
                    test.surely().choose(then.surely(), otherwise.surely()),
                    test.surely().choose(then.possibly(), otherwise.possibly()),
                )
            }
        }
    }

    pub(super) fn negated_if(self, negates: bool) -> Self {
        if negates { !self } else { self }
    }

    /// One of two expressions of the same type.
    pub(super) fn pick(&self, then: Code, otherwise: Code) -> Code {
        let ((then, own), (otherwise, other)) = (then.split(), otherwise.split());
        let test = self.surely();
        let picked = match test {
            TRUE => then,
            FALSE => otherwise,
            _ => code!("({test} ? {then} : {otherwise})").part(),
        };
        picked.unknown_if(self.is_unknown() | test.choose(own, other))
    }

    pub(super) fn within(&self, precedence: Precedence) -> Code {
        match self {
            Self::Open(code, own) if *own < precedence => code!("({code})"),
            _ => code!("{self}"),
        }
    }

    fn combine(self, other: Self, decisive: bool, operator: &str, precedence: Precedence) -> Self {
        match (self, other) {
            (Self::Fixed(fixed), rest) | (rest, Self::Fixed(fixed)) => match fixed == decisive {
                true => Self::Fixed(fixed),
                false => rest,
            },
            (left, right) if left == right => left,
            (left, right) if left.is_exact() && right.is_exact() => {
                let (left, right) = (left.within(precedence), right.within(precedence));
                Self::Open(code!("{left} {operator} {right}").part(), precedence)
            }
            (left, right) => Self::between(
                (left.surely()).combine(right.surely(), decisive, operator, precedence),
                (left.possibly()).combine(right.possibly(), decisive, operator, precedence),
            ),
        }
    }
}

impl From<bool> for Test {
    fn from(holds: bool) -> Self {
        Self::Fixed(holds)
    }
}

impl BitAnd for Test {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.combine(other, false, "&&", Precedence::And)
    }
}

impl BitOr for Test {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.combine(other, true, "||", Precedence::Or)
    }
}

impl Not for Test {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::Fixed(holds) => Self::Fixed(!holds),
            Self::Not(code) => Self::Open(code, Precedence::Primary),
            Self::Between(_) => Self::between(!self.possibly(), !self.surely()),
            Self::Open(code, Precedence::Comparison)
                if let Some(left) = code.before(" == null") =>
            {
                left.is("!=", "null")
            }
            open => Self::Not(open.within(Precedence::Primary)),
        }
    }
}

/// As a value, a pair is the test that surely holds, marked as unknown where the two differ.
impl Display for Test {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(holds) => holds.fmt(out),
            Self::Open(code, _) => code.fmt(out),
            Self::Not(code) => write!(out, "!{code}"),
            Self::Between(pair) => {
                let surely = pair.0.within(Precedence::Primary);
                surely.unknown_if(self.is_unknown()).fmt(out)
            }
        }
    }
}
