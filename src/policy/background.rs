//! What the rules that run after a write, or on a schedule, have in common.

/// Empty in a rule that runs at admission.
#[derive(Default)]
pub(crate) struct Background {
    /// Whether a write of a trigger fires the rule.
    pub(crate) fires_on_write: bool,
    /// Whether a pass over the existing triggers fires it, as under `generateExisting`.
    pub(crate) fires_on_existing: bool,
    pub(crate) skips_background_requests: bool,
    /// Whether a filter or a variable depends on who wrote the trigger.
    pub(crate) reads_user: bool,
    pub(crate) reads_old_object: bool,
    /// Of everything in the document that bears on this rule. It is the same in every process.
    pub(crate) digest: String,
    /// The kinds that it reads and writes, as far as the document spells them out.
    pub(crate) access: Vec<Access>,
}

/// Something that a rule does to objects of one kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    /// Empty where the rule gives only a kind.
    pub(crate) api_version: String,
    pub(crate) kind: String,
    pub(crate) subresource: String,
    /// `None` where it depends on the trigger, or is any.
    pub(crate) namespace: Option<String>,
    pub(crate) verbs: Vec<&'static str>,
    /// The place in the document, for a message.
    pub(crate) field: String,
}
