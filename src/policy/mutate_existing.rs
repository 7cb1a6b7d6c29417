//! Mutate rules that change other objects than the trigger.

pub(crate) struct ExistingMutation {}
