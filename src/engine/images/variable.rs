//! Finds the images in an object, and makes the variable `images` of them.

use serde_json::{Map, Value};

use crate::engine::scope::Frame;
use crate::expr::EvalError;
use crate::k8s::image::Image;
use crate::k8s::json::at_path;
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::k8s::pointer::{escape, text};
use crate::policy::ImageExtractor;

/// An image at its place in an object.
pub(in crate::engine) struct FoundImage<'g> {
    pub(in crate::engine) group: &'g str,
    /// Its container's name.
    pub(in crate::engine) key: String,
    pub(in crate::engine) written: String,
    pub(in crate::engine) pointer: String,
    /// Whether `written` was computed from what stands at `pointer`.
    pub(in crate::engine) is_computed: bool,
}

impl FoundImage<'_> {
    pub(in crate::engine) fn parse(&self) -> Result<Image, String> {
        Image::parse(&self.written).map_err(|error| format!("{error} at {}", self.pointer))
    }
}

/// The images of the Pod at `path` in `object`.
pub(in crate::engine) fn of_pod(
    object: &Value,
    path: &[impl AsRef<str>],
) -> Vec<FoundImage<'static>> {
    let steps = || path.iter().map(AsRef::as_ref).chain(["spec"]);
    let spec = at_path(object, steps());
    let prefix: String = steps().flat_map(|step| ["/", step]).collect();
    let mut found = Vec::new();
    for group in CONTAINER_LISTS {
        let containers = spec.and_then(|spec| spec.get(group)?.as_array());
        for (index, container) in containers.into_iter().flatten().enumerate() {
            found.push(FoundImage {
                group,
                key: text(container, "/name").to_owned(),
                written: text(container, "/image").to_owned(),
                pointer: format!("{prefix}/{group}/{index}/image"),
                is_computed: false,
            });
        }
    }
    found.retain(|it| !it.written.trim().is_empty());
    found
}

/// The images that a rule's own extractors find. `frame` evaluates their `jmesPath`.
pub(in crate::engine) fn extract<'e>(
    object: &Value,
    extractors: impl Iterator<Item = &'e ImageExtractor>,
    frame: &Frame,
) -> Result<Vec<FoundImage<'e>>, EvalError> {
    let mut found = Vec::new();
    for extractor in extractors {
        for (pointer, holder) in holders(object, &extractor.path) {
            let Some(mut reference) = holder.get(&extractor.image_field).cloned() else {
                continue;
            };
            if let Some(query) = &extractor.query {
                reference = frame.view(0).search(query, &reference)?;
            }
            let pointer = format!("{pointer}/{}", escape(&extractor.image_field));
            let key = match &extractor.key_field {
                Some(field) => holder.get(field).and_then(Value::as_str),
                None => Some(pointer.as_str()),
            };
            let (Some(reference), Some(key)) = (reference.as_str(), key) else {
                let message = format!("the image at {pointer}, or its key, is not a string");
                return Err(EvalError::Other(message));
            };
            found.push(FoundImage {
                group: &extractor.group,
                key: key.to_owned(),
                written: reference.to_owned(),
                pointer,
                is_computed: extractor.query.is_some(),
            });
        }
    }
    found.retain(|it| !it.written.trim().is_empty());
    Ok(found)
}

/// The values that `path` leads to, each with its JSON pointer.
fn holders<'v>(object: &'v Value, path: &[String]) -> Vec<(String, &'v Value)> {
    let mut found = vec![(String::new(), object)];
    for step in path {
        for (pointer, value) in std::mem::take(&mut found) {
            if let Some(items) = value.as_array().filter(|_| step == "*") {
                let indexed = items.iter().enumerate();
                found.extend(indexed.map(|(index, item)| (format!("{pointer}/{index}"), item)));
            }
            let fields = value.as_object().into_iter().flatten();
            let named = fields.filter(|(key, _)| step == "*" || step == *key);
            found.extend(named.map(|(key, field)| (format!("{pointer}/{}", escape(key)), field)));
        }
    }
    found
}

/// The variable `images`: by group, and then by key.
pub(in crate::engine) fn variable(found: Vec<FoundImage>) -> Result<Option<Value>, EvalError> {
    let mut groups = Map::new();
    for each in found {
        let mut described = describe(each.parse().map_err(EvalError::Other)?);
        described.insert("jsonPointer".to_owned(), each.pointer.into());
        let group = groups.entry(each.group);
        if let Value::Object(images) = group.or_insert_with(|| Map::new().into()) {
            images.insert(each.key, described.into());
        }
    }
    Ok((!groups.is_empty()).then_some(groups.into()))
}

pub(super) fn describe(image: Image) -> Map<String, Value> {
    let fields = [
        ("reference", image.reference()),
        ("referenceWithTag", image.reference_with_tag()),
        ("registry", image.registry),
        ("path", image.path),
        ("name", image.name),
        ("tag", image.tag),
        ("digest", image.digest),
    ];
    let filled = fields.into_iter().filter(|(_, text)| !text.is_empty());
    (filled.map(|(key, text)| (key.to_owned(), text.into()))).collect()
}
