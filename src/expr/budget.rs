//! The limit on the work and memory of one rule's evaluation.

use std::cell::Cell;

use serde_json::Value;

use super::EvalError;

/// A step is about one expression node visited, or 16 bytes read or written.
const STEPS: u64 = 5_000_000;
const BYTES_PER_STEP: usize = 16;
/// Above the base64 form of the largest object that the API server stores.
const MAX_TEXT_BYTES: usize = 8 << 20;
/// Twice the depth of any document that we read, and well within a thread's stack.
const MAX_VALUE_DEPTH: usize = 256;

/// Counts the steps left to one rule. Once it is spent, every further step fails.
#[derive(Debug)]
pub(crate) struct Budget {
    granted: u64,
    remaining: Cell<u64>,
}

thread_local! {
    /// The steps that the budgets of this thread have left between them, during [`Budget::within`].
    static SHARED: Cell<Option<u64>> = const { Cell::new(None) };
}

impl Default for Budget {
    fn default() -> Self {
        let granted = SHARED.get().map_or(STEPS, |left| left.min(STEPS));
        Self {
            granted,
            remaining: Cell::new(granted),
        }
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        let spent = self.granted - self.remaining.get();
        SHARED.set(SHARED.get().map(|left| left.saturating_sub(spent)));
    }
}

impl Budget {
    /// Runs `work` outside any [`Budget::within`], for a result that outlives the request.
    pub(crate) fn apart<T>(work: impl FnOnce() -> T) -> T {
        let _restore = scopeguard::guard(SHARED.take(), |left| SHARED.set(left));
        work()
    }

    /// Runs `work` with `steps` shared among all the budgets that it makes. `None` if they ran out.
    pub(crate) fn within<T>(steps: u64, work: impl FnOnce() -> T) -> Option<T> {
        SHARED.set(Some(steps));
        // Also after a panic, or the thread's later rules would get only what was left.
        scopeguard::defer!(SHARED.set(None));
        let outcome = work();
        SHARED.get().filter(|left| *left > 0).map(|_| outcome)
    }

    #[inline]
    pub(crate) fn spend(&self, steps: u64) -> Result<(), EvalError> {
        let remaining = self.remaining.get().checked_sub(steps);
        self.remaining.set(remaining.unwrap_or(0));
        remaining.map(drop).ok_or_else(exhausted)
    }

    /// Gives back `steps`, up to what was first granted.
    pub(crate) fn refill(&self, steps: u64) {
        (self.remaining).update(|left| left.saturating_add(steps).min(self.granted));
    }

    /// Pays for visiting `count` entries of a list or map.
    pub(crate) fn spend_items(&self, count: usize) -> Result<(), EvalError> {
        self.spend(count as u64)
    }

    /// Pays for reading or writing `length` bytes.
    pub(crate) fn spend_bytes(&self, length: usize) -> Result<(), EvalError> {
        self.spend_items(1 + length / BYTES_PER_STEP)
    }

    /// Pays for a new string of `length` bytes, which may not pass the limit on one string.
    pub(crate) fn spend_text(&self, length: usize) -> Result<(), EvalError> {
        check_length(length)?;
        self.spend_bytes(length)
    }

    /// Pays for adding `piece` to `text`, within the same limit.
    pub(crate) fn append(&self, text: &mut String, piece: &str) -> Result<(), EvalError> {
        check_length(text.len().saturating_add(piece.len()))?;
        self.spend_bytes(piece.len())?;
        text.push_str(piece);
        Ok(())
    }

    /// Pays for a copy of `value`, before it is made.
    pub(crate) fn spend_copy(&self, value: &Value) -> Result<(), EvalError> {
        self.spend_copy_at(value, 0)
    }

    /// The same for a copy that will lie `depth` levels down in a new value.
    pub(super) fn spend_copy_at(&self, value: &Value, depth: usize) -> Result<(), EvalError> {
        match value {
            Value::String(text) => self.spend_bytes(size_of::<Value>() + text.len()),
            Value::Array(items) => {
                self.spend_list(depth)?;
                items
                    .iter()
                    .try_for_each(|item| self.spend_copy_at(item, depth + 1))
            }
            Value::Object(entries) => {
                self.spend_map(depth)?;
                entries.iter().try_for_each(|(key, item)| {
                    self.spend_bytes(key.len())?;
                    self.spend_copy_at(item, depth + 1)
                })
            }
            _ => self.spend(2),
        }
    }

    /// Pays for an empty list `depth` levels down.
    pub(super) fn spend_list(&self, depth: usize) -> Result<(), EvalError> {
        if depth >= MAX_VALUE_DEPTH {
            return Err(EvalError::Limit(format!(
                "the result is nested deeper than the limit of {MAX_VALUE_DEPTH} levels"
            )));
        }
        self.spend(2)
    }

    /// Pays for an empty map, whose first entry allocates a whole tree node.
    pub(super) fn spend_map(&self, depth: usize) -> Result<(), EvalError> {
        self.spend_list(depth)?;
        self.spend(16)
    }
}

fn check_length(length: usize) -> Result<(), EvalError> {
    if length > MAX_TEXT_BYTES {
        return Err(EvalError::Limit(format!(
            "the result is larger than the limit of {} MiB",
            MAX_TEXT_BYTES >> 20
        )));
    }
    Ok(())
}

#[cold]
fn exhausted() -> EvalError {
    EvalError::Limit(format!(
        "the rule needs more than the limit of {STEPS} evaluation steps"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stays_spent_after_a_refusal() {
        let budget = Budget::default();
        assert_eq!(budget.spend(STEPS - 10), Ok(()));
        assert!(matches!(budget.spend(11), Err(EvalError::Limit(_))));
        assert!(budget.spend(1).is_err());
    }

    #[test]
    fn budgets_share_the_steps_of_a_bounded_run_and_only_of_that() {
        let three_rules = || [(); 3].map(|()| Budget::default().spend(40).is_ok());
        assert_eq!(Budget::within(121, three_rules), Some([true; 3]));
        assert_eq!(Budget::within(100, three_rules), None);
        assert_eq!(Budget::default().spend(STEPS), Ok(()));
    }

    #[test]
    fn a_bounded_run_that_panics_leaves_no_bound_behind() {
        assert!(std::panic::catch_unwind(|| Budget::within(1, || panic!("a bug"))).is_err());
        assert_eq!(Budget::default().spend(STEPS), Ok(()));
    }

    #[test]
    fn refuses_text_past_the_limit_without_growing_it() {
        let mut text = "x".repeat(MAX_TEXT_BYTES);
        let error = Budget::default().append(&mut text, "y").unwrap_err();
        assert!(error.to_string().contains("8 MiB"), "{error}");
        assert_eq!(text.len(), MAX_TEXT_BYTES);
    }

    #[test]
    fn refuses_to_copy_an_over_deep_value() {
        let deep = (0..300).fold(Value::Null, |inner, _| Value::Array(vec![inner]));
        let error = Budget::default().spend_copy(&deep).unwrap_err();
        assert!(error.to_string().contains("256 levels"), "{error}");
    }
}
