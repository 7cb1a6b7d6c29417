//! Works out which places of an object a rule's result can depend on.
//!
//! Two objects that agree on a rule's [`Footprint`] get the same result from it, and the same
//! change. A missed read would let a write be judged on something other than what is stored, so
//! what is not understood is read whole, and each compiled form is taken apart in full: a new
//! field or variant does not compile until it is accounted for here.
//!
//! That promise takes for granted that:
//! - the objects are well formed for the kind that the rules were selected for;
//! - no rule runs into a limit on its work, which the size of any part may bring nearer;
//! - the old object, the clock, random values and lookups are the same, and no variable is preset.

mod cel;
mod family;
mod hidden;
mod jmespath;
mod merge;
mod patch;
mod pod;
mod rule;
#[cfg(test)]
mod tests;
mod tracer;
mod variables;

use std::sync::{Arc, OnceLock};

pub(super) use self::family::Family;
pub(crate) use self::hidden::Part;
use super::Selected;

/// The places of an object on which a result may depend, as a tree.
///
/// Of a place in the tree these are read: whether it is there, its JSON type, its value if it is
/// a scalar and its length if it is a list. Of a map nothing more is, not even whether it is
/// empty, unless the methods say so.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reads {
    is_whole: bool,
    fields: Box<[(Box<str>, Reads)]>,
    each: Option<Box<Reads>>,
}

impl Reads {
    /// Whether everything beneath this place is read.
    pub(crate) fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// The members that are read by name, should this place be a map.
    pub(crate) fn fields(&self) -> impl Iterator<Item = (&str, &Self)> {
        self.fields.iter().map(|(name, reads)| (&**name, reads))
    }

    /// What is read, beside `fields`, of every item of a list or every member of a map. A map's
    /// set of keys is then read too.
    pub(crate) fn each(&self) -> Option<&Self> {
        self.each.as_deref()
    }

    /// Whether nothing is read but the type, `metadata` and what `allows` of that.
    fn stays_in_metadata(&self, allows: impl Fn(&Self) -> bool) -> bool {
        let is_within = |(name, reads): (&str, &Self)| match name {
            "apiVersion" | "kind" => true,
            "metadata" => allows(reads),
            _ => false,
        };
        !self.is_whole && self.each.is_none() && self.fields().all(is_within)
    }

    /// Whether more is read than a request's path says of its object.
    fn goes_beyond_name(&self) -> bool {
        let is_name = |(name, _): (&str, &Self)| matches!(name, "name" | "namespace");
        !self.stays_in_metadata(|it| !it.is_whole && it.each.is_none() && it.fields().all(is_name))
    }

    /// A dotted path, in which `*` is each item or member and a last `**` all that is beneath.
    #[cfg(test)]
    pub(crate) fn along(path: &str) -> Self {
        path.rsplit('.').fold(Self::default(), |inner, step| Self {
            is_whole: step == "**",
            each: (step == "*").then(|| Box::new(inner.clone())),
            fields: (!step.starts_with('*'))
                .then(|| (step.into(), inner))
                .into_iter()
                .collect(),
        })
    }
}

/// What one rule depends on, with its policy's match conditions and the exceptions that name it.
#[derive(Debug, Default)]
pub(crate) struct Footprint {
    /// Includes every place that a mutation may write. In a deletion, these are places of the old
    /// object.
    pub(crate) object: Reads,
    /// Whether it may ask the cluster or a service for more than the Namespace and ConfigMaps.
    pub(crate) looks_up: bool,
    old_object: Reads,
}

impl Footprint {
    pub(crate) fn is_within_metadata(&self) -> bool {
        let mut objects = [&self.object, &self.old_object].into_iter();
        objects.all(|reads| reads.stays_in_metadata(|_| true))
    }
}

/// A rule's footprint on each family of kinds, worked out when it is first asked for.
#[derive(Default)]
pub(super) struct Footprints([OnceLock<Arc<Footprint>>; 6]);

impl Footprints {
    pub(super) fn of(&self, selected: Selected, family: Family) -> &Arc<Footprint> {
        let [pod, controller, cron_job, namespace, built_in, other] = &self.0;
        let kept = match family {
            Family::Pod => pod,
            Family::Controller => controller,
            Family::CronJob => cron_job,
            Family::Namespace => namespace,
            Family::BuiltIn => built_in,
            Family::Other => other,
        };
        kept.get_or_init(|| Arc::new(rule::footprint(selected, family)))
    }
}
