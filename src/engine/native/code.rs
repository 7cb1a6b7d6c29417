//! CEL source text, built so that constants fold and the size is bounded.

use std::fmt::{self, Display, Write};
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::logic::{FALSE, Precedence, TRUE, Test};

const MAX_DRAFT_BYTES: usize = 400_000;
// Control characters mark up a draft; string literals escape them. `source.rs` removes them.
/// Takes the place of text that is too long.
pub(super) const OVERFLOW: &str = "\0";
/// Surrounds the number of a loop variable until it gets its name.
pub(super) const VARIABLE: char = '\u{1}';
/// These surround a part that may become a variable of the policy.
pub(super) const PART_START: char = '\u{2}';
pub(super) const PART_END: char = '\u{3}';
/// Starts a part that must become one.
pub(super) const ALWAYS: char = '\u{7}';
/// Two of these surround the test for where a value is unknown. The condition that uses the value
/// takes that test out.
const GUARD: char = '\u{4}';
/// These stand for the most elements that are looked through: in a list, and in a list of lists.
pub(super) const LIST_LIMITS: [char; 2] = ['\u{5}', '\u{6}'];

/// An expression that can stand anywhere without brackets.
#[derive(Clone, PartialEq)]
pub(super) struct Code(Rc<str>);

macro_rules! code {
    ($($format:tt)*) => { $crate::engine::native::code::Code::new(format!($($format)*)) };
}
/// A [`Test`] from a call or another expression that needs no brackets.
macro_rules! call {
    ($($format:tt)*) => { $crate::engine::native::logic::Test::of(code!($($format)*)) };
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

    /// A value that the API server cannot work out.
    pub(super) fn unknown() -> Self {
        code!("dyn({{}}).unknown").unknown_if(TRUE)
    }

    /// Where `test` may hold, a condition on this value is unknown, and does not evaluate it.
    pub(super) fn unknown_if(&self, test: Test) -> Self {
        match test.possibly() {
            FALSE => self.clone(),
            test => code!("{self}{GUARD}{}{GUARD}", test.within(Precedence::Primary)),
        }
    }

    /// The bare expression, and where it is unknown.
    pub(super) fn split(&self) -> (Self, Test) {
        if !self.0.contains(GUARD) {
            return (self.clone(), FALSE);
        }
        let (mut guards, pieces) = (Vec::new(), self.0.split(GUARD));
        for guard in pieces.clone().skip(1).step_by(2) {
            if !guards.contains(&guard) {
                guards.push(guard);
            }
        }
        let test = |guard| match guard {
            "true" => TRUE,
            _ => Test::of(code!("{guard}")),
        };
        let bare = Self::new(pieces.step_by(2).collect());
        (bare, Test::any(guards.into_iter().map(test)))
    }

    /// A loop over this list, which `write` makes of the bare `body`. A guard that speaks of
    /// `variable` has to stay inside a loop.
    pub(super) fn each(&self, variable: &Self, body: &Self, write: impl Fn(&Self) -> Self) -> Self {
        let (body, is_unknown) = body.split();
        write(&body).unknown_if(self.split().0.exists(variable, is_unknown))
    }

    pub(super) fn before(&self, suffix: &str) -> Option<Self> {
        self.0.strip_suffix(suffix).map(|rest| code!("{rest}"))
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
        match is_identifier(name) {
            true => code!("{self}.?{name}"),
            false => code!("{self}[?{}]", Self::string(name)),
        }
    }

    /// Whether this map has the field `name`, and the field, which elsewhere is an error.
    pub(super) fn member(&self, name: &str) -> (Test, Self) {
        let key = Self::string(name);
        match is_identifier(name) {
            true => (call!("has({self}.{name})"), code!("{self}.{name}")),
            false => (key.is("in", self), code!("{self}[{key}]")),
        }
    }

    /// `body` with this in place of `variable`, if that is used once and outside any loop.
    pub(super) fn inlined(&self, variable: &Self, body: &Self) -> Option<Self> {
        let (before, after) = body.0.split_once(&*variable.0)?;
        let is_once = !before.contains([VARIABLE, GUARD]) && !after.contains(&*variable.0);
        is_once.then(|| code!("{before}{self}{after}"))
    }

    /// `self operator other`.
    pub(super) fn is(&self, operator: &str, other: impl Display) -> Test {
        Test::with_precedence(&code!("{self} {operator} {other}"), Precedence::Comparison)
    }

    pub(super) fn exists(&self, variable: &Self, test: Test) -> Test {
        match test {
            Test::Fixed(false) => test,
            Test::Fixed(true) => code!("size({self})").is(">", 0),
            Test::Between(_) => Test::between(
                self.exists(variable, test.surely()).surely(),
                self.exists(variable, test.possibly()).possibly(),
            ),
            _ => Test::of(code!("{self}.exists({variable}, {test})").part()),
        }
    }

    /// The same, but unknown for a list so long that the API server could run out of budget.
    pub(super) fn exists_if_short(&self, variable: &Self, test: Test) -> Test {
        if matches!(test, Test::Fixed(_)) {
            return self.exists(variable, test);
        }
        let [inner, outer] = LIST_LIMITS;
        let is_outer = test.possibly().to_string().contains(LIST_LIMITS);
        let is_long = code!("size({self})").is(">", if is_outer { outer } else { inner });
        self.exists(variable, test).unknown_if(is_long)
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
        self.named(&variable, test(&variable))
    }

    /// `test`, in which `variable` stands for this value.
    pub(super) fn named(&self, variable: &Self, test: Test) -> Test {
        match test {
            Test::Fixed(_) => test,
            Test::Between(_) => Test::between(
                self.named(variable, test.surely()).surely(),
                self.named(variable, test.possibly()).possibly(),
            ),
            Test::Open(ref body, precedence) if let Some(code) = self.inlined(variable, body) => {
                Test::with_precedence(&code, precedence)
            }
            _ => code!("[{self}]").exists(variable, test),
        }
    }

    /// Marks this as a candidate for the policy's `variables`.
    pub(super) fn part(&self) -> Self {
        match self.is_short() {
            true => self.clone(),
            false => code!("{PART_START}{self}{PART_END}"),
        }
    }

    /// The same, however short it is.
    pub(super) fn variable(&self) -> Self {
        code!("{PART_START}{ALWAYS}{self}{PART_END}")
    }

    pub(super) fn is_short(&self) -> bool {
        self.0.len() <= 24
    }
}

fn is_identifier(name: &str) -> bool {
    const KEYWORDS: [&str; 4] = ["true", "false", "null", "in"];
    name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric())
        && !KEYWORDS.contains(&name)
}

impl Display for Code {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}
