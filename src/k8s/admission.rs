//! Where the server keeps its own admission configuration.

use crate::k8s::collection::Collection;

pub(crate) const GROUP: &str = "admissionregistration.k8s.io";
pub(crate) const VALIDATING: Collection<'static> =
    Collection::new(GROUP, "v1", "validatingwebhookconfigurations");
pub(crate) const MUTATING: Collection<'static> =
    Collection::new(GROUP, "v1", "mutatingwebhookconfigurations");
pub(crate) const POLICIES: Collection<'static> =
    Collection::new(GROUP, "v1", "validatingadmissionpolicies");
pub(crate) const BINDINGS: Collection<'static> =
    Collection::new(GROUP, "v1", "validatingadmissionpolicybindings");
