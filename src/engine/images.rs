//! The variable `images`.

use serde_json::{Map, Value};

use super::scope::Frame;
use crate::expr::EvalError;
use crate::k8s::image::Image;
use crate::k8s::json::at_path;
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::k8s::pointer::text;
use crate::policy::ImageExtractor;

/// The images of the Pod at `path` in `object`, by group and container name.
pub(super) fn of_pod(object: &Value, path: &[impl AsRef<str>]) -> Result<Option<Value>, EvalError> {
    let steps = || path.iter().map(AsRef::as_ref).chain(["spec"]);
    let Some(spec) = at_path(object, steps()) else {
        return Ok(None);
    };
    let prefix: String = steps().flat_map(|step| ["/", step]).collect();
    let mut groups = Map::new();
    for group in CONTAINER_LISTS {
        let containers = spec.get(group).and_then(Value::as_array);
        for (index, container) in containers.into_iter().flatten().enumerate() {
            let (name, image) = (text(container, "/name"), text(container, "/image"));
            let pointer = format!("{prefix}/{group}/{index}/image");
            add(&mut groups, group, name, image, &pointer)?;
        }
    }
    Ok((!groups.is_empty()).then_some(groups.into()))
}

/// The images that a rule's own extractors find. `frame` evaluates their `jmesPath`.
pub(super) fn extract<'e>(
    object: &Value,
    extractors: impl Iterator<Item = &'e ImageExtractor>,
    frame: &Frame,
) -> Result<Option<Value>, EvalError> {
    let mut groups = Map::new();
    for extractor in extractors {
        for (pointer, holder) in holders(object, &extractor.path) {
            let Some(mut reference) = holder.get(&extractor.image_field).cloned() else {
                continue;
            };
            if let Some(query) = &extractor.query {
                reference = frame.view(0).search(query, &reference)?;
            }
            let pointer = format!("{pointer}/{}", extractor.image_field);
            let key = match &extractor.key_field {
                Some(field) => holder.get(field).and_then(Value::as_str),
                None => Some(pointer.as_str()),
            };
            let (Some(reference), Some(key)) = (reference.as_str(), key) else {
                let message = format!("the image at {pointer}, or its key, is not a string");
                return Err(EvalError::Other(message));
            };
            add(&mut groups, &extractor.group, key, reference, &pointer)?;
        }
    }
    Ok((!groups.is_empty()).then_some(groups.into()))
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
            found.extend(named.map(|(key, field)| (format!("{pointer}/{key}"), field)));
        }
    }
    found
}

fn add(
    groups: &mut Map<String, Value>,
    group: &str,
    key: &str,
    reference: &str,
    pointer: &str,
) -> Result<(), EvalError> {
    if reference.trim().is_empty() {
        return Ok(());
    }
    let image = Image::parse(reference)
        .map_err(|error| EvalError::Other(format!("{error} at {pointer}")))?;
    let fields = [
        ("reference", image.reference()),
        ("referenceWithTag", image.reference_with_tag()),
        ("registry", image.registry),
        ("path", image.path),
        ("name", image.name),
        ("tag", image.tag),
        ("digest", image.digest),
        ("jsonPointer", pointer.to_owned()),
    ];
    let described = fields.into_iter().filter(|(_, text)| !text.is_empty());
    if let Value::Object(images) = groups.entry(group).or_insert_with(|| Map::new().into()) {
        images.insert(key.to_owned(), described.collect());
    }
    Ok(())
}
