//! The keys of patterns and merge patches, and the lists that `foreach` walks.

use std::convert::identity;

use serde_json::Value;

use super::{Finder, Place, list};
use crate::k8s::pointer::text;
use crate::policy::Anchor;
use crate::policy::reader::Node;

impl Finder<'_> {
    pub(super) fn patterns(&mut self, rule: &Node, object: &Place) {
        if let Some(validate) = rule.get("validate") {
            self.validation(&validate, object, &Place::open(), object);
        }
        // The patch of a rule with targets is for other kinds than it matches.
        if let Some(mutate) = rule
            .get("mutate")
            .filter(|it| it.filled("targets").is_none())
        {
            self.mutation(&mutate, object, &Place::open());
        }
    }

    /// Patterns apply to `subject`.
    fn validation<'a>(
        &mut self,
        node: &Node,
        object: &Place<'a>,
        element: &Place<'a>,
        subject: &Place<'a>,
    ) {
        let patterns = node.get("pattern").into_iter();
        for pattern in patterns.chain(list(node, "anyPattern")) {
            self.keys(&pattern, subject);
        }
        for entry in list(node, "foreach") {
            let element = self.elements(&entry, object, element);
            let is_scoped = entry.value.get("elementScope") != Some(&Value::Bool(false));
            let subject = if is_scoped { &element } else { subject };
            self.validation(&entry, object, &element, subject);
        }
    }

    fn mutation<'a>(&mut self, node: &Node, object: &Place<'a>, element: &Place<'a>) {
        if let Some(patch) = node.get("patchStrategicMerge") {
            self.keys(&patch, object);
        }
        for entry in list(node, "foreach") {
            let element = self.elements(&entry, object, element);
            self.mutation(&entry, object, &element);
        }
    }

    fn keys(&mut self, node: &Node, place: &Place) {
        for (index, item) in node.value.as_array().into_iter().flatten().enumerate() {
            self.keys(&node.item(index, item), &place.item());
        }
        for (key, value) in node.value.as_object().into_iter().flatten() {
            let name = Anchor::bare_name(key);
            // Variables, wildcards, directives such as `$patch`, and broken anchors.
            if !name.contains(['{', '*', '?', '$', '(', ')']) {
                let child = node.child(key, value);
                let field = self.field(place, name, &child.path);
                self.keys(&child, &field);
            }
        }
    }

    /// Follows a `list` that is a plain path, as in `request.object.spec.[containers, initContainers][]`.
    fn elements<'a>(&mut self, entry: &Node, object: &Place<'a>, outer: &Place<'a>) -> Place<'a> {
        let source = text(entry.value, "/list").replace([' ', '\n'], "");
        let source = source.trim_end_matches("||`[]`");
        let starts = [("request.object.", object), ("element.", outer)];
        let found = (starts.iter()).find_map(|(at, it)| Some((source.strip_prefix(at)?, *it)));
        let Some((path, start)) = found else {
            return Place::open();
        };
        let (mut place, at) = (start.clone(), entry.path_to("list"));
        for step in path.split('.') {
            let step = step.trim_end_matches("[]").trim_end_matches("[*]");
            let several = step.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
            let names = several.unwrap_or(step).split(',');
            let is_name = |it: &str| {
                it.starts_with(char::is_alphabetic) && it.chars().all(char::is_alphanumeric)
            };
            if !names.clone().all(is_name) {
                return Place::open();
            }
            let fields = names.map(|name| self.field(&place, name, &at).items(identity));
            place = fields.fold(Place::default(), Place::or);
        }
        place
    }
}
