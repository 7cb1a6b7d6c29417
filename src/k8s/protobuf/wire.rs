//! Protobuf's framing: numbered records, without their meaning.

use std::{array, iter};

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use super::error::DecodeError;

pub(super) struct WireRecord<'a> {
    pub(super) number: u32,
    pub(super) payload: WireValue<'a>,
    /// The whole record as it was sent.
    pub(super) encoded: &'a [u8],
}

#[derive(Clone, Copy)]
pub(super) enum WireValue<'a> {
    Varint(u64),
    Fixed64([u8; 8]),
    /// No Kubernetes field has this form.
    Fixed32,
    Bytes(&'a [u8]),
}

impl<'a> WireValue<'a> {
    pub(super) fn bytes(self) -> Result<&'a [u8], DecodeError> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            _ => Err(DecodeError::Expected("a string or a message")),
        }
    }

    /// Go takes any bytes for a string, but JSON cannot carry them.
    pub(super) fn text(self) -> Result<&'a str, DecodeError> {
        str::from_utf8(self.bytes()?).map_err(|_| DecodeError::Expected("UTF-8 text"))
    }

    fn integer(self) -> Result<i64, DecodeError> {
        match self {
            Self::Varint(bits) => Ok(bits.cast_signed()),
            _ => Err(DecodeError::Expected("an integer")),
        }
    }

    fn double(self) -> Result<f64, DecodeError> {
        match self {
            Self::Fixed64(bits) => Ok(f64::from_le_bytes(bits)),
            _ => Err(DecodeError::Expected("a floating-point number")),
        }
    }
}

/// Every occurrence of one field, in order. Of a scalar the last counts, and none means zero.
#[derive(Clone, Default)]
pub(super) struct Records<'a>(pub(super) Vec<WireValue<'a>>);

impl<'a> Records<'a> {
    /// Sorts out a message whose fields are numbered from 1 to `N`.
    pub(super) fn split<const N: usize>(
        message: &'static str,
        parts: &[&'a [u8]],
    ) -> Result<[Self; N], DecodeError> {
        let mut fields = array::from_fn(|_| Self::default());
        Self::sort(message, parts, &mut fields, |number| {
            usize::try_from(number).ok()?.checked_sub(1)
        })?;
        Ok(fields)
    }

    /// Files each record of `parts` under the entry of `fields` that `position` gives for it.
    pub(super) fn sort(
        message: &'static str,
        parts: &[&'a [u8]],
        fields: &mut [Self],
        position: impl Fn(u32) -> Option<usize>,
    ) -> Result<(), DecodeError> {
        for record in parts.iter().flat_map(|part| read(part)) {
            let WireRecord {
                number, payload, ..
            } = record?;
            let field = position(number).and_then(|index| fields.get_mut(index));
            let field = field.ok_or(DecodeError::UnknownField { message, number })?;
            field.0.push(payload);
        }
        Ok(())
    }

    /// The occurrences of a message, which merge.
    pub(super) fn parts(&self) -> Result<Vec<&'a [u8]>, DecodeError> {
        self.0.iter().map(|payload| payload.bytes()).collect()
    }

    pub(super) fn last_bytes(&self) -> Result<&'a [u8], DecodeError> {
        self.last(WireValue::bytes)
    }

    pub(super) fn last_text(&self) -> Result<&'a str, DecodeError> {
        self.last(WireValue::text)
    }

    pub(super) fn last_int64(&self) -> Result<i64, DecodeError> {
        self.last(WireValue::integer)
    }

    /// Protobuf keeps the low bits of a number that is too large.
    pub(super) fn last_int32(&self) -> Result<i32, DecodeError> {
        Ok(self.last_int64()? as i32)
    }

    pub(super) fn last_double(&self) -> Result<f64, DecodeError> {
        self.last(WireValue::double)
    }

    fn last<T: Default>(
        &self,
        read: fn(WireValue<'a>) -> Result<T, DecodeError>,
    ) -> Result<T, DecodeError> {
        self.0.iter().try_fold(T::default(), |_, next| read(*next))
    }
}

/// The records of one message. Ends after the first error.
pub(super) fn read(bytes: &[u8]) -> impl Iterator<Item = Result<WireRecord<'_>, DecodeError>> {
    until_empty(bytes, next_record)
}

/// The items of a packed list of integers or booleans.
pub(super) fn unpack(bytes: &[u8]) -> impl Iterator<Item = Result<WireValue<'_>, DecodeError>> {
    until_empty(bytes, |rest| {
        decode_varint(rest).ok().map(WireValue::Varint)
    })
}

pub(super) fn append(message: &mut Vec<u8>, number: u32, bytes: &[u8]) {
    encode_key(number, WireType::LengthDelimited, message);
    encode_varint(bytes.len() as u64, message);
    message.extend_from_slice(bytes);
}

fn until_empty<'a, T>(
    mut rest: &'a [u8],
    next: fn(&mut &'a [u8]) -> Option<T>,
) -> impl Iterator<Item = Result<T, DecodeError>> {
    iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let item = next(&mut rest);
        if item.is_none() {
            rest = &[];
        }
        Some(item.ok_or(DecodeError::Malformed))
    })
}

fn next_record<'a>(rest: &mut &'a [u8]) -> Option<WireRecord<'a>> {
    let start = *rest;
    let (number, wire_type) = decode_key(rest).ok()?;
    let payload = match wire_type {
        WireType::Varint => WireValue::Varint(decode_varint(rest).ok()?),
        WireType::SixtyFourBit => WireValue::Fixed64(rest.split_off(..8)?.try_into().ok()?),
        WireType::ThirtyTwoBit => rest.split_off(..4).map(|_| WireValue::Fixed32)?,
        WireType::LengthDelimited => {
            let length = usize::try_from(decode_varint(rest).ok()?).ok()?;
            WireValue::Bytes(rest.split_off(..length)?)
        }
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    let encoded = start.get(..start.len() - rest.len())?;
    Some(WireRecord {
        number,
        payload,
        encoded,
    })
}
