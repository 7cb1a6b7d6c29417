//! Writes the `Impersonate-*` headers for a user.

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode_byte};

use crate::k8s::attributes::UserInfo;

pub(crate) const USER: &str = "impersonate-user";
pub(crate) const UID: &str = "impersonate-uid";
pub(crate) const GROUP: &str = "impersonate-group";
pub(crate) const EXTRA: &str = "impersonate-extra-";

#[derive(Debug, thiserror::Error)]
#[error("the identity does not fit the header {0}")]
pub(crate) struct InvalidHeaderError(String);

pub(crate) fn append_user(
    headers: &mut HeaderMap,
    user: &UserInfo,
) -> Result<(), InvalidHeaderError> {
    append(headers, USER, &user.username)?;
    if !user.uid.is_empty() {
        append(headers, UID, &user.uid)?;
    }
    for group in &user.groups {
        append(headers, GROUP, group)?;
    }
    for (key, values) in &user.extra {
        values
            .iter()
            .try_for_each(|value| append_extra(headers, key, value))?;
    }
    Ok(())
}

pub(crate) fn append_extra(
    headers: &mut HeaderMap,
    key: &str,
    value: &str,
) -> Result<(), InvalidHeaderError> {
    append(headers, &format!("{EXTRA}{}", escape_key(key)), value)
}

/// Capitals too, since the server lower-cases the header's name before it decodes the key.
fn escape_key(key: &str) -> String {
    const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
    let escape = |byte: u8| match byte {
        b'A'..=b'Z' => percent_encode_byte(byte).to_owned(),
        _ => percent_encoding::percent_encode(&[byte], UNSAFE).to_string(),
    };
    key.bytes().map(escape).collect()
}

fn append(headers: &mut HeaderMap, name: &str, value: &str) -> Result<(), InvalidHeaderError> {
    let unfit = || InvalidHeaderError(name.to_owned());
    let value = HeaderValue::from_bytes(value.as_bytes()).map_err(|_| unfit())?;
    let name = HeaderName::try_from(name).map_err(|_| unfit())?;
    headers
        .try_append(name, value)
        .map(drop)
        .map_err(|_| unfit())
}
