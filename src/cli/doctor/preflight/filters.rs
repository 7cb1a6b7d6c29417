//! Reduces Kyverno's `resourceFilters` to the fewest `--exclude-resource` flags with the same effect.

use crate::engine::ResourceFilter;
use crate::expr::glob::Glob;

/// A filter's text, and its parsed form.
pub(super) type WrittenFilter = (String, ResourceFilter);

/// The entries, in brackets. Kyverno reads nothing else of the text.
pub(super) fn entries(text: &str) -> impl Iterator<Item = String> {
    let inner = text.split('[').skip(1);
    inner.filter_map(|rest| {
        let parts = rest.split_once(']')?.0.split(',').map(str::trim);
        Some(format!("[{}]", Vec::from_iter(parts).join(",")))
    })
}

/// Whether `filters` leave out all that `wanted` does.
pub(super) fn cover(filters: &[WrittenFilter], wanted: &ResourceFilter) -> bool {
    let is_covered = |part: &ResourceFilter| filters.iter().any(|(_, each)| includes(each, part));
    // `Node/*` is often written as `Node` and `Node/?*`.
    let half = |subresource| {
        let mut half = wanted.clone();
        half.kind.subresource = Glob::new(subresource);
        half
    };
    is_covered(wanted) || is_covered(&half("")) && is_covered(&half("?*"))
}

/// The filters that neither `given` nor another of the filters already covers.
pub(super) fn beyond(given: &[ResourceFilter], filters: &[WrittenFilter]) -> Vec<String> {
    let mut kept: Vec<&WrittenFilter> = Vec::new();
    for written in filters {
        let mut known = given.iter().chain(kept.iter().map(|(_, filter)| filter));
        if !known.any(|known| includes(known, &written.1)) {
            kept.retain(|(_, earlier)| !includes(&written.1, earlier));
            kept.push(written);
        }
    }
    kept.into_iter().map(|(text, _)| text.clone()).collect()
}

/// Whether `wide` matches all that `narrow` does. False when unsure, which only keeps a spare filter.
fn includes(wide: &ResourceFilter, narrow: &ResourceFilter) -> bool {
    fn globs(filter: &ResourceFilter) -> [&Glob; 6] {
        let kind = &filter.kind;
        [
            &kind.group,
            &kind.version,
            &kind.kind,
            &kind.subresource,
            &filter.namespace,
            &filter.name,
        ]
    }
    let mut pairs = globs(wide).into_iter().zip(globs(narrow));
    pairs.all(|(wide, narrow)| {
        ["*", narrow.as_str()].contains(&wide.as_str())
            || narrow.is_literal() && wide.matches(narrow.as_str())
    })
}
