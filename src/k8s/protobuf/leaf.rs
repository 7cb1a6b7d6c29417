//! Scalars, and the messages that JSON shows as something other than an object of their fields.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, civil};
use serde_json::{Number, Value};

use super::error::DecodeError;
use super::wire::Records;
use crate::k8s::built_in::Leaf;
use crate::k8s::duration;

impl Leaf {
    pub(super) fn may_be_packed(self) -> bool {
        matches!(self, Self::Bool | Self::Int32 | Self::Int64)
    }

    pub(super) fn decode(self, records: &Records) -> Result<Value, DecodeError> {
        Ok(match self {
            Self::Bool => (records.last_int64()? != 0).into(),
            Self::Int32 => records.last_int32()?.into(),
            Self::Int64 => records.last_int64()?.into(),
            Self::Double => double(records.last_double()?)?,
            Self::String => records.last_text()?.into(),
            Self::Bytes => BASE64_STANDARD.encode(records.last_bytes()?).into(),
            // Unlike other messages, times and durations do not merge: the last one wins.
            Self::Time | Self::MicroTime => time(records.last_bytes()?, self == Self::MicroTime)?,
            Self::Duration => {
                let [nanoseconds] = Records::split("Duration", &[records.last_bytes()?])?;
                duration::format(nanoseconds.last_int64()?).into()
            }
            Self::Quantity => match Records::split("Quantity", &records.parts()?)? {
                [text] if text.0.is_empty() => "0".into(),
                [text] => text.last_text()?.into(),
            },
            Self::IntOrString => {
                let [choice, number, text] = Records::split("IntOrString", &records.parts()?)?;
                match choice.last_int64()? {
                    0 => number.last_int32()?.into(),
                    1 => text.last_text()?.into(),
                    _ => return Err(DecodeError::Expected("an integer or a string")),
                }
            }
            Self::Json => {
                let [raw] = Records::split("embedded JSON", &records.parts()?)?;
                match raw.last_bytes()? {
                    [] => Value::Null,
                    raw => {
                        serde_json::from_slice(raw).map_err(|_| DecodeError::Expected("JSON"))?
                    }
                }
            }
            Self::Strings => {
                let [items] = Records::split("a list of strings", &records.parts()?)?;
                let texts = items.0.iter().map(|item| item.text());
                texts.collect::<Result<_, _>>()?
            }
        })
    }
}

/// Go writes a whole number without a fraction.
fn double(number: f64) -> Result<Value, DecodeError> {
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    if number.fract() == 0.0 && number.abs() <= EXACT {
        return Ok((number as i64).into());
    }
    let number = Number::from_f64(number).ok_or(DecodeError::Expected("a finite number"))?;
    Ok(number.into())
}

fn time(message: &[u8], with_microseconds: bool) -> Result<Value, DecodeError> {
    const UNIX_EPOCH: civil::DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);
    const UNSET: civil::DateTime = civil::datetime(1, 1, 1, 0, 0, 0, 0);
    if message.is_empty() {
        return Ok(Value::Null);
    }
    let [seconds, nanoseconds] = Records::split("Time", &[message])?;
    let seconds = SignedDuration::from_secs(seconds.last_int64()?);
    let microseconds = i64::from(nanoseconds.last_int32()? / 1000);
    let (fraction, layout) = match with_microseconds {
        true => (microseconds, "%Y-%m-%dT%H:%M:%S.%6fZ"),
        false => (0, "%Y-%m-%dT%H:%M:%SZ"),
    };
    let time = seconds
        .checked_add(SignedDuration::from_micros(fraction))
        .and_then(|elapsed| UNIX_EPOCH.checked_add(elapsed).ok())
        .filter(|time| time.year() >= 0)
        .ok_or(DecodeError::Expected("a time in the years 0 to 9999"))?;
    Ok(match time == UNSET {
        true => Value::Null,
        false => time.strftime(layout).to_string().into(),
    })
}
