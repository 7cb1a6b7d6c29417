//! `generate` rules.

pub(crate) struct Generation {
    pub(crate) synchronize: bool,
    /// `orphanDownstreamOnPolicyDelete`. Where it is not written, clones are kept and the rest not.
    pub(crate) orphans_downstream: Option<bool>,
    pub(crate) uses_server_side_apply: bool,
}
