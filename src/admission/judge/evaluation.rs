//! Keeps a costly evaluation off the threads that serve connections.
//!
//! Nearly every evaluation takes less time than handing it to another thread would, and nothing
//! tells the others apart in advance. So each starts where it is, with few steps. One that runs out
//! starts again once its thread has passed its connections on, and its user's turn has come.

use tokio::runtime::Handle;

use super::{Judge, JudgeError};
use crate::engine::Lookups;
use crate::expr::Budget;
use crate::net::limits::{self, BusyError};

/// About a millisecond, for all of a request's rules together.
const QUICK_STEPS: u64 = 50_000;

impl Judge<'_> {
    /// `rules` may run twice. The lookup scope keeps that from making any call twice.
    pub(crate) fn evaluate<T>(&self, rules: impl Fn(&dyn Lookups) -> T) -> Result<T, JudgeError> {
        let run = || rules(self.lookups);
        let quick = match self.lookups.explainer() {
            // Only a command explains, and it would hear each step twice.
            Some(_) => Some(run()),
            None => Budget::within(QUICK_STEPS, run),
        };
        let outcome = match quick {
            Some(outcome) => outcome,
            None => tokio::task::block_in_place(|| {
                let turn = limits::turn_for_long_evaluation(&self.user.username);
                let _turn = Handle::current().block_on(turn)?;
                Ok::<_, BusyError>(run())
            })?,
        };
        self.lookups.check_authorized()?;
        Ok(outcome)
    }
}
