//! Base64, JSON, YAML, gzip, digests and certificates.

use std::io::Read;

use base64::engine::general_purpose::PAD;
use base64::engine::{DecodePaddingMode, GeneralPurpose};
use base64::{Engine, alphabet};
use flate2::Compression;
use flate2::read::{GzEncoder, MultiGzDecoder};
use md5::Md5;
use serde_json::Value;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::{Arguments, Function, global};
use crate::expr::cel::json::to_json;
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{Val, ValResult, error};
use crate::expr::{Budget, EvalError, jmespath};

const TEXT: &[T] = &[T::String];
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    PAD.with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
/// Setting up a compressor takes as long as many nodes.
const GZIP_STEPS: u64 = 5_000;

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    global("base64.encode", &[T::Bytes], T::String, |a| Ok(Val::text(BASE64.encode(a.bytes(0)?)))).costing(4),
    global("base64.decode", TEXT, T::Bytes, base64_decode).costing(8),
];

#[rustfmt::skip]
pub(super) const KYVERNO: &[Function] = &[
    global("json.marshal", &[T::Dyn], T::String, marshal),
    global("json.unmarshal", TEXT, T::Dyn, |a| call_jmespath(a, "parse_json(@)", a.text(0)?)),
    global("yaml.parse", TEXT, T::Dyn, |a| call_jmespath(a, "parse_yaml(@)", a.text(0)?)).costing(100),
    global("x509.decode", TEXT, T::Dyn, |a| call_jmespath(a, "x509_decode(@)", a.text(0)?)),
    global("gzip.compress", TEXT, T::Bytes, compress).costing(64),
    global("gzip.decompress", &[T::Bytes], T::String, decompress).costing(64),
    global("md5", TEXT, T::String, digest::<Md5>).costing(12),
    global("sha1", TEXT, T::String, digest::<Sha1>).costing(12),
    global("sha256", TEXT, T::String, digest::<Sha256>).costing(12),
];

/// Kyverno gives both languages these functions, so CEL calls the JMESPath one.
pub(super) fn call_jmespath<'a>(a: &Arguments<'_, 'a>, call: &str, text: &str) -> ValResult<'a> {
    a.budget.spend(500)?;
    let call = jmespath::Expression::parse(call).map_err(|cause| error(cause.to_string()))?;
    a.adopt(call.search(&Value::from(text), a.budget)?.into_value())
}

fn base64_decode<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let bytes = BASE64.decode(a.text(0)?.replace(['\r', '\n'], ""));
    Ok(Val::Bytes(
        bytes.map_err(|_| error("the text is not base64"))?.into(),
    ))
}

fn marshal<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let value = to_json(a.value(0), a.budget)?;
    // An escape makes a character up to six times as long.
    (0..6).try_for_each(|_| a.budget.spend_copy(&value))?;
    Ok(Val::text(value.to_string()))
}

fn digest<'a, D: Digest>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    Ok(Val::text(hex::encode(D::digest(a.text(0)?))))
}

fn compress<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let encoder = GzEncoder::new(a.text(0)?.as_bytes(), Compression::default());
    Ok(Val::Bytes(read_all(encoder, a.budget)?.into()))
}

fn decompress<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let bytes = read_all(MultiGzDecoder::new(a.bytes(0)?), a.budget)?;
    Ok(Val::text(String::from_utf8_lossy(&bytes)))
}

/// Pays as it goes, since a few bytes of gzip can stand for gigabytes.
fn read_all(mut source: impl Read, budget: &Budget) -> Result<Vec<u8>, EvalError> {
    budget.spend(GZIP_STEPS)?;
    let mut bytes = Vec::new();
    loop {
        match source.by_ref().take(16 << 10).read_to_end(&mut bytes) {
            Ok(0) => return Ok(bytes),
            Ok(length) => budget.spend_bytes(8 * length)?,
            Err(_) => return Err(error("the bytes are not gzip")),
        }
    }
}
