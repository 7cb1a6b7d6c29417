//! A set of places in an object.

/// The places of an object on which a result may depend, as a tree.
///
/// Of a place in the tree these are read: whether it is there, its JSON type, its value if it is
/// a scalar and its length if it is a list. Of a map nothing more is, not even whether it is
/// empty, unless the methods say so.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reads {
    pub(crate) is_whole: bool,
    pub(crate) fields: Box<[(Box<str>, Reads)]>,
    pub(crate) each: Option<Box<Reads>>,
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
    pub(crate) fn stays_in_metadata(&self, allows: impl Fn(&Self) -> bool) -> bool {
        let is_within = |(name, reads): (&str, &Self)| match name {
            "apiVersion" | "kind" => true,
            "metadata" => allows(reads),
            _ => false,
        };
        !self.is_whole && self.each.is_none() && self.fields().all(is_within)
    }

    /// Whether more is read than a request's path says of its object.
    pub(crate) fn goes_beyond_name(&self) -> bool {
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
