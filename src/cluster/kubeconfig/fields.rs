//! Reads the fields of a cluster or a user. No error quotes a value, which may be a credential.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::general_purpose::{GeneralPurpose, PAD};
use serde::de::DeserializeOwned;
use serde_json::Value;

const BASE64: GeneralPurpose =
    GeneralPurpose::new(&STANDARD, PAD.with_decode_allow_trailing_bits(true));

pub(super) fn field<T: DeserializeOwned>(entry: &Value, name: &str) -> Result<Option<T>, String> {
    let value = entry.get(name).map(T::deserialize).transpose();
    value.map_err(|_| format!("{name} has the wrong type"))
}

/// The PEM in `NAME-data`, or else in the file that `NAME` names.
pub(super) fn pem(entry: &Value, name: &str) -> Result<Option<Vec<u8>>, String> {
    let text =
        |name: &str| Ok::<_, String>(field::<String>(entry, name)?.filter(|it| !it.is_empty()));
    if let Some(mut data) = text(&format!("{name}-data"))? {
        // `base64` wraps its output.
        data.retain(|c| !c.is_ascii_whitespace());
        let decoded = BASE64.decode(data).map(Some);
        return decoded.map_err(|_| format!("{name}-data is not base64"));
    }
    let read = |file: String| std::fs::read(&file).map_err(|e| format!("{name} {file}: {e}"));
    text(name)?.map(read).transpose()
}
