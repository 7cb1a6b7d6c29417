//! Base64, digests, and parsing embedded JSON and YAML.

use base64::engine::GeneralPurpose;
use base64::engine::general_purpose::PAD;
use base64::{Engine, alphabet};
use md5::Md5;
use serde_json::Value;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::{Arguments, CallResult, Function, refusal};
use crate::k8s::yaml;

/// Go's decoder ignores the unused bits of the last character.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    PAD.with_decode_allow_trailing_bits(true),
);

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new("base64_decode", 1, base64_decode),
    Function::new("base64_encode", 1, |call| {
        call.output(BASE64.encode(call.string(0)?))
    }),
    Function::new("md5", 1, digest::<Md5>),
    Function::new("parse_json", 1, |call| parse(call, str::parse)),
    Function::new("parse_yaml", 1, |call| parse(call, yaml::parse)),
    Function::new("sha1", 1, digest::<Sha1>),
    Function::new("sha256", 1, digest::<Sha256>),
];

fn base64_decode<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let bytes = BASE64.decode(call.string(0)?.replace(['\r', '\n'], ""));
    call.output(String::from_utf8_lossy(
        &bytes.map_err(|_| refusal("the string is not base64"))?,
    ))
}

fn digest<'a, D: Digest>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    call.output(hex::encode(D::digest(call.string(0)?)))
}

fn parse<'a, E: ToString>(
    call: &Arguments<'_, 'a>,
    parser: fn(&str) -> Result<Value, E>,
) -> CallResult<'a> {
    let text = call.string(0)?;
    call.budget.spend_items(text.len() / 2)?;
    let value = parser(text).map_err(|error| refusal(error.to_string()))?;
    call.budget.spend_copy(&value)?;
    Ok(value.into())
}
