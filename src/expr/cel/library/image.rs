//! Kyverno's image references.

use super::{Arguments, Function, Opaque, global, method};
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{Val, ValResult, error};
use crate::k8s::image::Image;

const IMAGE: &[T] = &[T::Image];

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    global("image", &[T::String], T::Image, parse).costing(48),
    global("isImage", &[T::String], T::Bool, |a| Ok(Val::Bool(Image::parse(a.text(0)?).is_ok()))).costing(48),
    method("registry", IMAGE, T::String, |a| Ok(Val::text(a.image(0)?.registry.as_str()))),
    method("repository", IMAGE, T::String, |a| Ok(Val::text(a.image(0)?.path.as_str()))),
    method("tag", IMAGE, T::String, |a| Ok(Val::text(a.image(0)?.tag.as_str()))),
    method("digest", IMAGE, T::String, |a| Ok(Val::text(a.image(0)?.digest.as_str()))),
    method("containsDigest", IMAGE, T::Bool, |a| Ok(Val::Bool(!a.image(0)?.digest.is_empty()))),
    method("identifier", IMAGE, T::String, identifier),
];

fn parse<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let image = Image::parse(a.text(0)?).map_err(|cause| error(cause.to_string()))?;
    // Unlike the `images` variable of a ClusterPolicy.
    Ok(Val::opaque(Opaque::Image(image.canonical())))
}

fn identifier<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let Image { tag, digest, .. } = a.image(0)?;
    Ok(Val::text(
        if digest.is_empty() { tag } else { digest }.as_str(),
    ))
}
