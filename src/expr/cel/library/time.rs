//! Timestamps and durations.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};

use super::{Arguments, Function, global, method, overflow};
use crate::expr::EvalError;
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{Val, ValResult, error};
use crate::expr::time::cron;
use crate::k8s::duration::SECOND;

/// The start of year 1, in nanoseconds: the earliest timestamp, and what Go truncates from.
const YEAR_ONE: i128 = -62_135_596_800 * SECOND as i128;
const UTC: &[T] = &[T::Timestamp];
const ZONED: &[T] = &[T::Timestamp, T::String];

/// One field's accessor, without and with a time zone.
macro_rules! fields {
    ($($name:literal => $read:expr,)* ; $($other:expr,)*) => {
        &[$(
            method($name, UTC, T::Int, |a| field(a, $read)).costing(4),
            method($name, ZONED, T::Int, |a| field(a, $read)).costing(40),
        )* $($other,)*]
    };
}

pub(super) const FUNCTIONS: &[Function] = fields![
    "getFullYear" => |time| time.year(),
    "getMonth" => |time| i16::from(time.month()) - 1,
    "getDayOfYear" => |time| time.day_of_year() - 1,
    "getDayOfMonth" => |time| i16::from(time.day()) - 1,
    "getDate" => |time| time.day().into(),
    "getDayOfWeek" => |time| time.weekday().to_sunday_zero_offset().into(),
    "getHours" => |time| time.hour().into(),
    "getMinutes" => |time| time.minute().into(),
    "getSeconds" => |time| time.second().into(),
    "getMilliseconds" => |time| time.millisecond(),
    ;
    method("getHours", &[T::Duration], T::Int, |a| units(a, 3600 * SECOND)),
    method("getMinutes", &[T::Duration], T::Int, |a| units(a, 60 * SECOND)),
    method("getSeconds", &[T::Duration], T::Int, |a| units(a, SECOND)),
    method("getMilliseconds", &[T::Duration], T::Int, |a| units(a, SECOND / 1000)),
];

#[rustfmt::skip]
pub(super) const KYVERNO: &[Function] = &[
    global("time.now", &[], T::Timestamp, |_| Ok(Val::Timestamp(Timestamp::now(), Offset::UTC))).costing(8),
    global("time.truncate", &[T::Timestamp, T::Duration], T::Timestamp, truncate),
    global("time.toCron", UTC, T::String, to_cron).costing(24),
];

fn parts(value: &Val<'_>) -> Result<(Timestamp, Offset), EvalError> {
    match value {
        Val::Timestamp(instant, offset) => Ok((*instant, *offset)),
        other => Err(other.is_not(T::Timestamp)),
    }
}

fn at<'a>(nanoseconds: i128, offset: Offset) -> ValResult<'a> {
    (YEAR_ONE..=Timestamp::MAX.as_nanosecond())
        .contains(&nanoseconds)
        .then(|| Timestamp::from_nanosecond(nanoseconds).ok())
        .flatten()
        .map(|instant| Val::Timestamp(instant, offset))
        .ok_or_else(|| error("timestamp overflow"))
}

pub(super) fn from_epoch<'a>(seconds: i64) -> ValResult<'a> {
    at(i128::from(seconds) * i128::from(SECOND), Offset::UTC)
}

/// RFC 3339 alone, of all the forms that the parser accepts.
pub(super) fn parse<'a>(text: &str) -> Option<Val<'a>> {
    let (start, zone) = text.split_at_checked(19)?;
    let fits = |text: &str, shape: &str| {
        let digits = text
            .bytes()
            .map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
        digits.eq(shape.bytes())
    };
    let zone = zone.trim_start_matches(|c: char| c == '.' || c.is_ascii_digit());
    let zones = ["Z", "+00:00", "-00:00"];
    if !fits(start, "0000-00-00T00:00:00") || !zones.iter().any(|shape| fits(zone, shape)) {
        return None;
    }
    let offset = Pieces::parse(text).ok()?.to_numeric_offset()?;
    at(text.parse::<Timestamp>().ok()?.as_nanosecond(), offset).ok()
}

pub(super) fn shifted<'a>(value: &Val<'a>, nanoseconds: i128) -> ValResult<'a> {
    let (instant, offset) = parts(value)?;
    at(instant.as_nanosecond() + nanoseconds, offset)
}

pub(super) fn between<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let length = parts(a.value(0))?.0.as_nanosecond() - parts(a.value(1))?.0.as_nanosecond();
    length.try_into().map(Val::Duration).map_err(|_| overflow())
}

fn units<'a>(a: &Arguments<'_, 'a>, unit: i64) -> ValResult<'a> {
    Ok(Val::Int(a.duration(0)? / unit))
}

fn field<'a>(a: &Arguments<'_, 'a>, read: fn(DateTime) -> i16) -> ValResult<'a> {
    let zone = match a.values.get(1) {
        Some(name) => zone(name.as_str()?).ok_or_else(|| error("unknown time zone"))?,
        None => TimeZone::UTC,
    };
    Ok(Val::Int(
        read(zone.to_datetime(parts(a.value(0))?.0)).into(),
    ))
}

/// An IANA name, or an offset such as `-05:30`.
fn zone(name: &str) -> Option<TimeZone> {
    let Some((hours, minutes)) = name.split_once(':') else {
        return TimeZone::get(if name.is_empty() { "UTC" } else { name }).ok();
    };
    let minutes =
        i32::from(hours.parse::<i8>().ok()?).abs() * 60 + i32::from(minutes.parse::<u8>().ok()?);
    let sign = if name.starts_with('-') { -1 } else { 1 };
    Offset::from_seconds(sign * minutes * 60)
        .ok()
        .map(TimeZone::fixed)
}

fn truncate<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let since_year_one = parts(a.value(0))?.0.as_nanosecond() - YEAR_ONE;
    shifted(
        a.value(0),
        -(since_year_one % i128::from(a.duration(1)?.max(1))),
    )
}

fn to_cron<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (instant, offset) = parts(a.value(0))?;
    Ok(Val::text(cron(offset.to_datetime(instant))))
}
