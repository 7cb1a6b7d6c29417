//! Small helpers that belong to no one module.

use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Our critical sections leave their data whole at every step, so poisoning means nothing.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The time as Kubernetes writes it.
pub(crate) fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

/// Text fit for a header or a table cell.
pub(crate) fn one_line(text: &str, max_chars: usize) -> String {
    let plain = |c: char| if c.is_control() { ' ' } else { c };
    let mut line: String = text.trim().chars().take(max_chars).map(plain).collect();
    if text.trim().chars().nth(max_chars).is_some() {
        line.push_str("...");
    }
    line
}

/// At most `max_bytes`, with an ellipsis where text is missing.
pub(crate) fn clipped(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let end = text.floor_char_boundary(max_bytes.saturating_sub(3));
    format!("{}...", text.get(..end).unwrap_or_default())
}

/// The wait after so many earlier `failures`. It doubles with each.
pub(crate) fn back_off(
    (first, longest): (Duration, Duration),
    failures: impl TryInto<u32>,
) -> Duration {
    let factor = 2u32.saturating_pow(failures.try_into().unwrap_or(u32::MAX));
    first.saturating_mul(factor).min(longest)
}

/// The one of `known` that is fewest edits from `word`, if that is `max_edits` at most.
pub(crate) fn nearest<'k>(
    word: &str,
    known: impl Iterator<Item = &'k str>,
    max_edits: usize,
) -> Option<&'k str> {
    let alike = known.filter(|it| it.len().abs_diff(word.len()) <= max_edits);
    let (edits, found) = alike.map(|it| (strsim::osa_distance(word, it), it)).min()?;
    (edits <= max_edits).then_some(found)
}

/// A hash that holds within one process.
pub(crate) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The start of `text` on one line, for a message.
pub(crate) fn excerpt(text: &str, length: usize) -> String {
    let mut characters = text
        .split_whitespace()
        .flat_map(|word| std::iter::once(' ').chain(word.chars()))
        .skip(1);
    let mut start: String = characters.by_ref().take(length).collect();
    if characters.next().is_some() {
        start.push_str("...");
    }
    start
}

/// Decides when a lasting state is worth telling: when it changes, and again after an interval.
#[derive(Clone)]
pub(crate) struct Reminder<T> {
    interval: Duration,
    told: Option<(T, Instant)>,
}

impl<T: PartialEq> Reminder<T> {
    pub(crate) fn new(interval: Duration) -> Self {
        let told = None;
        Self { interval, told }
    }

    pub(crate) fn is_due(&mut self, state: T) -> bool {
        self.told.take_if(|(_, at)| at.elapsed() >= self.interval);
        self.is_new(state)
    }

    /// For a state that needs no reminder.
    pub(crate) fn is_new(&mut self, state: T) -> bool {
        let is_new = self.told.as_ref().is_none_or(|(told, _)| *told != state);
        if is_new {
            self.told = Some((state, Instant::now()));
        }
        is_new
    }
}

impl Reminder<Option<String>> {
    /// The error of `outcome`, if it is due to be logged.
    pub(crate) fn due_error<T>(&mut self, outcome: &Result<T, impl Display>) -> Option<String> {
        let error = outcome.as_ref().err().map(ToString::to_string);
        self.is_due(error.clone()).then_some(error)?
    }
}

/// For a failure that is logged once for as long as it lasts.
impl<T: PartialEq> Default for Reminder<T> {
    fn default() -> Self {
        Self::new(Duration::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_new_after_a_success_or_another_failure() {
        let mut last = Reminder::default();
        let outcomes = [Err("a"), Err("a"), Err("b"), Ok(()), Err("b")];
        let told = outcomes.map(|outcome| last.due_error(&outcome).unwrap_or("-".to_owned()));
        assert_eq!(told, ["a", "-", "b", "-", "b"]);
    }
}
