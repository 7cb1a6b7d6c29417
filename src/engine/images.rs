//! The variable `images`.

use serde_json::{Map, Value};

use super::scope::Frame;
use crate::expr::EvalError;
use crate::k8s::image::Image;
use crate::policy::ImageExtractor;

/// The images of the Pod at `path` in `object`, by group and container name.
pub(super) fn of_pod(object: &Value, path: &[impl AsRef<str>]) -> Result<Option<Value>, EvalError> {
    let steps = || path.iter().map(AsRef::as_ref).chain(["spec"]);
    let Some(spec) = steps().try_fold(object, |value, step| value.get(step)) else {
        return Ok(None);
    };
    let prefix: String = steps().flat_map(|step| ["/", step]).collect();
    let mut groups = Map::new();
    for group in ["containers", "initContainers", "ephemeralContainers"] {
        let containers = spec
            .get(group)
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        for (index, container) in containers.enumerate() {
            let text = |key| {
                container
                    .get(key)
                    .and_then(Value::as_str)
                    .unwrap_or_default()
            };
            let pointer = format!("{prefix}/{group}/{index}/image");
            add(&mut groups, group, text("name"), text("image"), pointer)?;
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
            let key = extractor
                .key_field
                .as_ref()
                .map(|field| holder.get(field).and_then(Value::as_str));
            let (Some(reference), Some(key)) = (reference.as_str(), key.unwrap_or(Some(&pointer)))
            else {
                return Err(EvalError::Other(format!(
                    "the image at {pointer}, or its key, is not a string"
                )));
            };
            add(
                &mut groups,
                &extractor.group,
                key,
                reference,
                pointer.clone(),
            )?;
        }
    }
    Ok((!groups.is_empty()).then_some(groups.into()))
}

/// The values that `path` leads to, each with its JSON pointer.
fn holders<'v>(object: &'v Value, path: &[String]) -> Vec<(String, &'v Value)> {
    let step = |found: Vec<(String, &'v Value)>, step: &String| {
        let mut next = Vec::new();
        for (pointer, value) in found {
            let mut push = |name: &dyn std::fmt::Display, child| {
                next.push((format!("{pointer}/{name}"), child))
            };
            match value {
                Value::Array(items) if step == "*" => {
                    items
                        .iter()
                        .enumerate()
                        .for_each(|(index, item)| push(&index, item));
                }
                Value::Object(fields) => (fields.iter())
                    .filter(|(key, _)| step == "*" || step == *key)
                    .for_each(|(key, field)| push(key, field)),
                _ => {}
            }
        }
        next
    };
    path.iter().fold(vec![(String::new(), object)], step)
}

fn add(
    groups: &mut Map<String, Value>,
    group: &str,
    key: &str,
    reference: &str,
    pointer: String,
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
        ("jsonPointer", pointer),
    ];
    let described = fields
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .collect();
    if let Value::Object(images) = groups.entry(group).or_insert_with(|| Map::new().into()) {
        images.insert(key.to_owned(), described);
    }
    Ok(())
}
