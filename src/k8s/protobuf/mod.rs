//! Request bodies of type `application/vnd.kubernetes.protobuf`.
//!
//! Protobuf carries field numbers and no names, so [`decode`] needs `built_in/fields.txt`. For a new
//! Kubernetes release, run `e2e/tools/protobuf_fields.py` again with that release's kube-apiserver
//! added to the programs that its `--help` lists.
//!
//! A field that the table lacks is an error even when it is empty. A newer client does send its
//! new plain fields as zeros, but on the wire those look just like a deliberate `hostUsers: false`
//! or `emptyDir: {}`, and dropping such a field would store something the caller did not ask for.

mod decoder;
mod error;
mod leaf;
#[cfg(test)]
mod tests;
mod wire;

use serde_json::Value;

use error::DecodeError;
pub(crate) use error::ProtobufError;
use wire::Records;

const MAGIC: &[u8] = b"k8s\0";
const ENVELOPE_OBJECT: u32 = 2;
const OBJECT_METADATA: u32 = 1;
const METADATA_UID: u32 = 5;
const METADATA_RESOURCE_VERSION: u32 = 6;

/// The JSON that kube-apiserver decodes to the same object as `body`, written as the server would
/// write it before defaulting.
///
/// Embedded JSON, such as the data of a ControllerRevision, keeps its value but not its layout.
pub(crate) fn decode(body: &[u8]) -> Result<Value, ProtobufError> {
    // The server ignores the envelope's content encoding and content type, fields 3 and 4.
    let [types, objects, _, _] = Records::split("the envelope", &[envelope(body)?])?;
    let [api_version, kind] = Records::split("the envelope's type", &types.parts()?)?;
    let (api_version, kind) = (api_version.last_text()?, kind.last_text()?);
    if api_version.is_empty() || kind.is_empty() {
        return Err(DecodeError::NoType.into());
    }
    // Clients label DeleteOptions with the group of whatever they delete.
    let package = match kind {
        "DeleteOptions" => "meta.k8s.io/v1",
        _ => api_version,
    };
    let message =
        crate::k8s::built_in::kind(package, kind).ok_or_else(|| DecodeError::UnknownKind {
            api_version: error::excerpt(api_version),
            kind: error::excerpt(kind),
        })?;
    let mut object = decoder::decode(message, objects.last_bytes()?)?;
    object.insert("apiVersion".into(), api_version.into());
    object.insert("kind".into(), kind.into());
    Ok(object.into())
}

/// `body` with `metadata.resourceVersion`, and `metadata.uid` if given, overridden.
///
/// Works for kinds and fields that the table lacks: it appends a second `metadata`, which the
/// server merges over the first. Not for DeleteOptions, which has no metadata.
pub(crate) fn pin(
    body: &[u8],
    resource_version: &str,
    uid: Option<&str>,
) -> Result<Vec<u8>, ProtobufError> {
    let mut pinned = MAGIC.to_vec();
    let mut object: &[u8] = &[];
    for record in wire::read(envelope(body)?) {
        let record = record?;
        match record.number {
            ENVELOPE_OBJECT => object = record.payload.bytes()?,
            _ => pinned.extend_from_slice(record.encoded),
        }
    }
    // A truncated last field would swallow what is appended.
    wire::read(object).try_for_each(|record| record.map(drop))?;

    let mut metadata = Vec::new();
    if let Some(uid) = uid {
        wire::append(&mut metadata, METADATA_UID, uid.as_bytes());
    }
    let version = resource_version.as_bytes();
    wire::append(&mut metadata, METADATA_RESOURCE_VERSION, version);
    let mut object = object.to_vec();
    wire::append(&mut object, OBJECT_METADATA, &metadata);
    wire::append(&mut pinned, ENVELOPE_OBJECT, &object);
    Ok(pinned)
}

fn envelope(body: &[u8]) -> Result<&[u8], DecodeError> {
    body.strip_prefix(MAGIC).ok_or(DecodeError::NoMagic)
}
