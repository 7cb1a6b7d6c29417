//! An image's manifest and configuration, as a context entry and as CEL show them.

use serde_json::{Value, json};

use super::{Refusal, Registry};
use crate::k8s::image::Image;

/// The fields that both have, the image as it is written, and its digest's contents by name.
fn read(registry: &Registry, written: &str, names: [&str; 2]) -> Result<(Value, Image), Refusal> {
    let failure = |refusal: Refusal| refusal.after(format_args!("failed to fetch image {written}"));
    let parsed = Image::parse(written).map_err(|error| Refusal::Failed(error.to_string()))?;
    let resolved = registry.resolve(&parsed).map_err(failure)?;
    let contents = registry.contents(&resolved).map_err(failure)?;
    (registry.run).explain(|steps| steps.image(written, &resolved.digest));
    let [config, index] = names;
    let value = json!({
        "image": written,
        "resolvedImage": resolved.reference(),
        "registry": resolved.registry,
        "repository": resolved.path,
        "identifier": if parsed.digest.is_empty() { &parsed.tag } else { &parsed.digest },
        "manifest": contents.manifest,
        config: contents.config,
        index: contents.index,
    });
    let tag = parsed.tag;
    Ok((value, Image { tag, ..resolved }))
}

pub(in crate::engine) fn for_context(registry: &Registry, image: &str) -> Result<Value, Refusal> {
    Ok(read(registry, image, ["configData", "manifestList"])?.0)
}

/// What is empty is absent.
pub(in crate::engine) fn for_cel(registry: &Registry, image: &str) -> Result<Value, Refusal> {
    let (mut value, image) = read(registry, image, ["config", "imageIndex"])?;
    if let Some(fields) = value.as_object_mut() {
        if !image.tag.is_empty() {
            let pinned = format!("{}@{}", image.reference_with_tag(), image.digest);
            fields.insert("resolvedImage".to_owned(), pinned.into());
            fields.insert("tag".to_owned(), image.tag.into());
        }
        fields.insert("digest".to_owned(), image.digest.into());
        fields.retain(|_, field| !field.is_null());
    }
    Ok(value)
}
