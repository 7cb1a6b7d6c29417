//! CEL source text, built so that constants fold and the size is bounded.

use std::fmt::{self, Display, Write};
use std::ops::{BitAnd, BitOr, Not};
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

const MAX_DRAFT_BYTES: usize = 400_000;
// Four control characters mark up a draft; string literals escape them. `source.rs` removes them.
/// Takes the place of text that is too long.
pub(super) const OVERFLOW: &str = "\0";
/// Surrounds the number of a loop variable until it gets its name.
pub(super) const VARIABLE: char = '\u{1}';
/// These surround a part that may become a variable of the policy.
pub(super) const PART_START: char = '\u{2}';
pub(super) const PART_END: char = '\u{3}';

/// An expression that can stand anywhere without brackets.
#[derive(Clone, PartialEq)]
pub(super) struct Code(Rc<str>);

macro_rules! code {
    ($($format:tt)*) => { $crate::engine::native::code::Code::new(format!($($format)*)) };
}
/// A [`Test`] from a call or another expression that needs no brackets.
macro_rules! call {
    ($($format:tt)*) => { $crate::engine::native::code::Test::of(code!($($format)*)) };
}
pub(super) use {call, code};

impl Code {
    pub(super) fn new(text: String) -> Self {
        let is_too_long = text.len() > MAX_DRAFT_BYTES || text.contains(OVERFLOW);
        Self(if is_too_long { OVERFLOW } else { &text }.into())
    }

    /// A loop variable that no other expression uses.
    pub(super) fn fresh() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        // Fixed width: lengths decide what becomes a variable, and the output must be stable.
        code!("{VARIABLE}{number:08x}{VARIABLE}")
    }

    /// An error, which stands for a result that the API server cannot work out.
    pub(super) fn unknown() -> Self {
        code!("dyn({{}}).unknown")
    }

    pub(super) fn string(text: &str) -> Self {
        let mut quoted = String::from('\'');
        for character in text.chars() {
            match character {
                '\'' | '\\' => quoted.extend(['\\', character]),
                _ if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') => {
                    write!(quoted, "\\u{:04x}", u32::from(character)).ok();
                }
                _ => quoted.push(character),
            }
        }
        Self::new(quoted + "'")
    }

    pub(super) fn list(items: impl IntoIterator<Item = Self>) -> Self {
        code!("[{}]", Self::join(items, ", "))
    }

    /// Needs brackets around it, unless there is one item.
    pub(super) fn join(items: impl IntoIterator<Item = Self>, joint: &str) -> Self {
        let joined = (items.into_iter()).reduce(|all, item| code!("{all}{joint}{item}"));
        joined.unwrap_or_else(|| code!(""))
    }

    /// The optional field `name` of a map, or of an optional map.
    pub(super) fn maybe(&self, name: &str) -> Self {
        const KEYWORDS: [&str; 4] = ["true", "false", "null", "in"];
        let is_plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric())
            && !KEYWORDS.contains(&name);
        match is_plain {
            true => code!("{self}.?{name}"),
            false => code!("{self}[?{}]", Self::string(name)),
        }
    }

    /// `self operator other`.
    pub(super) fn is(&self, operator: &str, other: impl Display) -> Test {
        Test::Open(code!("{self} {operator} {other}"), Precedence::Comparison)
    }

    pub(super) fn exists(&self, variable: &Self, test: Test) -> Test {
        match test {
            Test::Fixed(false) => test,
            Test::Fixed(true) => code!("size({self})").is(">", 0),
            _ => Test::of(code!("{self}.exists({variable}, {test})").part()),
        }
    }

    pub(super) fn any(&self, test: impl FnOnce(&Self) -> Test) -> Test {
        let variable = Self::fresh();
        self.exists(&variable, test(&variable))
    }

    /// `test` of this value, which is written out and evaluated only once.
    pub(super) fn bind(&self, test: impl FnOnce(&Self) -> Test) -> Test {
        if self.is_short() {
            return test(self);
        }
        let variable = Self::fresh();
        match test(&variable) {
            Test::Fixed(holds) => Test::Fixed(holds),
            test => code!("[{self}]").exists(&variable, test),
        }
    }

    /// Marks this as a candidate for the policy's `variables`.
    pub(super) fn part(&self) -> Self {
        match self.is_short() {
            true => self.clone(),
            false => code!("{PART_START}{self}{PART_END}"),
        }
    }

    pub(super) fn is_short(&self) -> bool {
        self.0.len() <= 24
    }
}

impl Display for Code {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// How tightly the outermost operator of a test binds.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Precedence {
    Or,
    And,
    Comparison,
    Primary,
}

/// A condition. At run time it is true, false or an error, which `&&` and `||` treat as unknown.
#[derive(Clone, PartialEq)]
pub(super) enum Test {
    Fixed(bool),
    Open(Code, Precedence),
    Not(Code),
}

pub(super) const TRUE: Test = Test::Fixed(true);
pub(super) const FALSE: Test = Test::Fixed(false);

impl Test {
    pub(super) fn of(code: Code) -> Self {
        Self::Open(code, Precedence::Primary)
    }

    pub(super) fn unknown() -> Self {
        Self::of(Code::unknown())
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
            (test, then, otherwise) => Self::of(code!("({test} ? {then} : {otherwise})").part()),
        }
    }

    pub(super) fn negated_if(self, negates: bool) -> Self {
        if negates { !self } else { self }
    }

    /// One of two expressions of the same type.
    pub(super) fn pick(&self, then: Code, otherwise: Code) -> Code {
        match *self {
            TRUE => then,
            FALSE => otherwise,
            _ => code!("({self} ? {then} : {otherwise})").part(),
        }
    }

    fn within(&self, precedence: Precedence) -> Code {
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
            (left, right) => {
                let (left, right) = (left.within(precedence), right.within(precedence));
                Self::Open(code!("{left} {operator} {right}").part(), precedence)
            }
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
            Self::Not(code) => Self::of(code),
            Self::Open(code, Precedence::Comparison) if code.0.ends_with(" == null") => {
                code!("{}", code.0.trim_end_matches(" == null")).is("!=", "null")
            }
            open => Self::Not(open.within(Precedence::Primary)),
        }
    }
}

impl Display for Test {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(holds) => holds.fmt(out),
            Self::Open(code, _) => code.fmt(out),
            Self::Not(code) => write!(out, "!{code}"),
        }
    }
}
