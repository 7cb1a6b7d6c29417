//! Single values as the server writes them back.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::CannotForecast;
use crate::k8s::built_in::Leaf;
use crate::k8s::quantity::Quantity;

const SUFFIXES: [&str; 10] = ["", "m", "k", "M", "G", "T", "Ki", "Mi", "Gi", "Ti"];

/// Rewrites `value` into its canonical form, and says whether the result is certain.
pub(super) fn canonicalize(value: &mut Value, leaf: Leaf) -> Result<bool, CannotForecast> {
    let is_int32 = |value: &Value| value.as_i64().is_some_and(|n| i32::try_from(n).is_ok());
    let fits = match leaf {
        Leaf::Bool => value.is_boolean(),
        Leaf::Int32 => is_int32(value),
        Leaf::Int64 => value.is_i64(),
        Leaf::String => value.is_string(),
        Leaf::IntOrString => value.is_string() || is_int32(value),
        Leaf::Bytes => {
            let text = value.as_str().ok_or(CannotForecast)?;
            // The server takes spellings that it does not write, and may write no bytes as null.
            return Ok(!text.is_empty() && BASE64_STANDARD.decode(text).is_ok());
        }
        Leaf::Quantity => {
            let canonical = match &*value {
                Value::String(text) => quantity(text),
                // The server reads a number's own digits, of which a float has lost some.
                Value::Number(number) => number.as_i64().and_then(|n| quantity(&n.to_string())),
                _ => return Err(CannotForecast),
            };
            return Ok(canonical.map(|text| *value = text.into()).is_some());
        }
        Leaf::Double
        | Leaf::Time
        | Leaf::MicroTime
        | Leaf::Duration
        | Leaf::Json
        | Leaf::Strings => {
            return Ok(false);
        }
    };
    if fits { Ok(true) } else { Err(CannotForecast) }
}

/// Only for plain spellings: the server keeps some others as they came, and rounds the very small.
fn quantity(text: &str) -> Option<String> {
    let suffix = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = text.strip_suffix(suffix)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let is_plain = SUFFIXES.contains(&suffix)
        && (whole == "0" || !whole.is_empty() && !whole.starts_with('0'))
        && !number.ends_with('.')
        && whole.len() <= if suffix.is_empty() { 15 } else { 6 }
        && fraction.len() <= if suffix == "m" { 0 } else { 2 };
    let written = |text: &str| Quantity::parse(text).map(|quantity| quantity.to_string());
    // Storage writes it a second time, which turns `62.5Ki` from `64000` into `64k`.
    is_plain
        .then(|| written(text))?
        .filter(|once| once == text || written(once).as_ref() == Some(once))
}

/// How the server most likely writes a quantity whose spelling is not plain.
pub(super) fn guess_quantity(value: &mut Value) {
    let text = (value.as_str()).map_or_else(|| value.to_string(), str::to_owned);
    if let Some(quantity) = Quantity::parse(&text) {
        *value = quantity.to_string().into();
    }
}

/// The default `imagePullPolicy`. `None` where it depends on whether the server can parse an odd reference.
pub(super) fn pull_policy(image: &str) -> Option<&'static str> {
    let (named, digest) = image.split_once('@').unzip();
    let named = named.unwrap_or(image);
    let (name, tag) = match named.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
        _ => (named, None),
    };
    match (tag, digest) {
        (Some("latest") | None, None) => is_plain_name(name).then_some("Always"),
        (Some("latest"), Some(_)) => None,
        _ => Some("IfNotPresent"),
    }
}

fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(is_plain);
    let path = match name
        .split_once(':')
        .and_then(|(host, rest)| Some((host, rest.split_once('/')?)))
    {
        Some((host, (port, path)))
            if !host.contains('/') && port.parse::<u16>().is_ok() && is_word(port) =>
        {
            &format!("{host}/{path}")
        }
        _ => name,
    };
    // 64 hexadecimal digits are an image's id, which is no reference.
    name.len() < 200 && name.len() != 64 && path.split(['/', '.', '-']).all(is_word)
}
