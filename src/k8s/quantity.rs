//! Kubernetes quantities such as `500m` and `2Gi`, in exact decimal arithmetic.

use std::{cmp::Ordering, fmt};

/// Nothing is finer than a billionth; Kubernetes rounds away from zero to that.
const FINEST_EXPONENT: i32 = -9;
/// Digits past the 37th are rounded away from zero too.
const MANTISSA_LIMIT: i128 = 10_i128.pow(36);
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// In steps of a thousand, from [`FINEST_EXPONENT`].
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Notation {
    Binary,
    Decimal,
    Exponent,
}

/// `mantissa × 10^exponent`. The exponent is the one written, since division rounds at it.
/// Arithmetic keeps the left operand's notation, and is `None` where it has no exact place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quantity {
    mantissa: i128,
    exponent: i32,
    notation: Notation,
}

impl Quantity {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let end = unsigned.find(|character: char| !character.is_ascii_digit() && character != '.');
        let (number, suffix) = unsigned.split_at(end.unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
            return None;
        }
        let (mut mantissa, mut dropped, mut inexact) = (0_i128, 0_i32, false);
        for digit in whole.bytes().chain(fraction.bytes()) {
            if mantissa < MANTISSA_LIMIT {
                mantissa = mantissa * 10 + i128::from(digit - b'0');
            } else {
                dropped = dropped.checked_add(1)?;
                inexact |= digit != b'0';
            }
        }
        let mut quantity = Self {
            mantissa: mantissa + i128::from(inexact),
            exponent: dropped.checked_sub(fraction.len().try_into().ok()?)?,
            notation: Notation::Decimal,
        }
        .with_suffix(suffix)?
        .rounded();
        if text.starts_with('-') {
            quantity.mantissa = -quantity.mantissa;
        }
        Some(quantity)
    }

    /// The shortest decimal that reads back as `number`.
    pub(crate) fn from_f64(number: f64) -> Option<Self> {
        Self::parse(&number.to_string())
    }

    fn with_suffix(mut self, suffix: &str) -> Option<Self> {
        let position = |suffixes: &[&str]| {
            (0..)
                .zip(suffixes)
                .find(|(_, known)| **known == suffix)
                .map(|(at, _)| at)
        };
        let shift = if let Some(position) = position(&DECIMAL_SUFFIXES) {
            FINEST_EXPONENT + 3 * position
        } else if let Some(position) = position(&BINARY_SUFFIXES) {
            return Some(self.times_power_of_two(10 * position));
        } else {
            self.notation = Notation::Exponent;
            suffix.strip_prefix(['e', 'E'])?.parse().ok()?
        };
        self.exponent = self.exponent.checked_add(shift)?;
        Some(self)
    }

    /// Kubernetes caps binary quantities at 64 bits, and holds fractional ones in billionths.
    fn times_power_of_two(mut self, power: i32) -> Self {
        let fractional = self.exponent < 0;
        for _ in 0..power {
            if self.mantissa >= MANTISSA_LIMIT {
                self.mantissa = (self.mantissa + 9) / 10;
                self.exponent = self.exponent.saturating_add(1);
            }
            self.mantissa *= 2;
        }
        self = self.min(Self::from(i64::MAX));
        if fractional && let Some(mantissa) = self.mantissa_at(FINEST_EXPONENT) {
            (self.mantissa, self.exponent) = (mantissa, FINEST_EXPONENT);
        }
        if self.mantissa == 0 || self >= Self::from(1) {
            self.notation = Notation::Binary;
        }
        self
    }

    fn rounded(self) -> Self {
        if self.exponent >= FINEST_EXPONENT {
            return self;
        }
        let (kept, lost) = match 10_i128.checked_pow(FINEST_EXPONENT.abs_diff(self.exponent)) {
            Some(unit) => (self.mantissa / unit, self.mantissa % unit),
            None => (0, self.mantissa),
        };
        self.with(kept + lost.signum(), FINEST_EXPONENT)
    }

    fn with(self, mantissa: i128, exponent: i32) -> Self {
        Self {
            mantissa,
            exponent,
            ..self
        }
    }

    /// The mantissa that gives this value at `exponent`, if there is an exact one.
    fn mantissa_at(self, exponent: i32) -> Option<i128> {
        if self.mantissa == 0 {
            return Some(0);
        }
        let unit = 10_i128.checked_pow(self.exponent.abs_diff(exponent))?;
        if exponent <= self.exponent {
            self.mantissa.checked_mul(unit)
        } else {
            (self.mantissa % unit == 0).then(|| self.mantissa / unit)
        }
    }

    pub(crate) fn is_zero(self) -> bool {
        self.mantissa == 0
    }

    /// The value, if it is whole and fits.
    pub(crate) fn as_i64(self) -> Option<i64> {
        self.mantissa_at(0)?.try_into().ok()
    }

    pub(crate) fn as_f64(self) -> f64 {
        match self.exponent {
            _ if self.is_zero() => 0.0,
            ..0 => self.mantissa as f64 / 10_f64.powi(-self.exponent),
            _ => self.mantissa as f64 * 10_f64.powi(self.exponent),
        }
    }

    pub(crate) fn checked_add(self, other: Self) -> Option<Self> {
        let exponent = self.exponent.min(other.exponent);
        let sum = (self.mantissa_at(exponent)?).checked_add(other.mantissa_at(exponent)?)?;
        Some(if self.is_zero() { other } else { self }.with(sum, exponent))
    }

    pub(crate) fn checked_sub(self, other: Self) -> Option<Self> {
        self.checked_add(other.with(other.mantissa.checked_neg()?, other.exponent))
    }

    pub(crate) fn checked_mul(self, other: Self) -> Option<Self> {
        let mantissa = self.mantissa.checked_mul(other.mantissa)?;
        let exponent = self.exponent.checked_add(other.exponent)?;
        Some(self.with(mantissa, exponent).rounded())
    }

    /// Rounds toward zero at the finer operand's scale.
    pub(crate) fn checked_div(self, other: Self) -> Option<Self> {
        let exponent = self.exponent.min(other.exponent);
        let dividend =
            self.mantissa_at(exponent.checked_add(other.exponent)?.min(self.exponent))?;
        let divisor =
            other.mantissa_at(self.exponent.checked_sub(exponent)?.min(other.exponent))?;
        Some(self.with(dividend.checked_div(divisor)?, exponent))
    }

    /// The remainder of two whole quantities.
    pub(crate) fn checked_rem(self, other: Self) -> Option<Self> {
        let remainder = self.as_i64()?.checked_rem(other.as_i64()?)?;
        Some(self.with(remainder.into(), 0))
    }
}

impl From<i64> for Quantity {
    fn from(number: i64) -> Self {
        Self {
            mantissa: number.into(),
            exponent: 0,
            notation: Notation::Decimal,
        }
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        let exponent = self.exponent.min(other.exponent);
        // Only the coarser side is scaled, and if it overflows it is the larger in size.
        match (self.mantissa_at(exponent), other.mantissa_at(exponent)) {
            (Some(left), Some(right)) => left.cmp(&right),
            (None, _) => self.mantissa.cmp(&0),
            (_, None) => 0.cmp(&other.mantissa),
        }
    }
}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Quantity {}

/// The canonical form: a whole number with the largest suffix that loses nothing.
impl fmt::Display for Quantity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_zero() {
            return out.write_str("0");
        }
        if self.notation == Notation::Binary
            && let Some(whole) = self.mantissa_at(0)
            && whole.unsigned_abs() >= 1024
        {
            let power = (whole.trailing_zeros() as usize / 10).min(BINARY_SUFFIXES.len() - 1);
            let suffix = BINARY_SUFFIXES.get(power).unwrap_or(&"");
            return write!(out, "{}{suffix}", whole >> (10 * power));
        }
        let (mut mantissa, mut exponent) = (self.mantissa, i64::from(self.exponent));
        while mantissa % 10 == 0 {
            (mantissa, exponent) = (mantissa / 10, exponent + 1);
        }
        let zeros = exponent.rem_euclid(3);
        write!(out, "{mantissa}{}", "0".repeat(zeros as usize))?;
        exponent -= zeros;
        let position = (exponent - i64::from(FINEST_EXPONENT)) / 3;
        match DECIMAL_SUFFIXES.get(position as usize) {
            Some(suffix) if self.notation != Notation::Exponent || exponent == 0 => {
                out.write_str(suffix)
            }
            _ => write!(out, "e{exponent}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quantity(text: &str) -> Quantity {
        Quantity::parse(text).unwrap()
    }

    #[test]
    fn prints_the_canonical_form() {
        for (text, canonical) in [
            ("1000m", "1"),
            ("0.5", "500m"),
            ("1.5Gi", "1536Mi"),
            ("1024Mi", "1Gi"),
            ("-2048Ki", "-2Mi"),
            ("0.5Ki", "512"),
            ("1.1Ki", "1126400m"),
            ("12000", "12k"),
            ("12e4", "120e3"),
            ("1E", "1E"),
            ("+.1e-20", "1e-9"),
            ("0Gi", "0"),
            ("100Ei", "9223372036854775807"),
            (
                "1.000000000000000000000000000000000000000000001",
                "1000000001n",
            ),
        ] {
            assert_eq!(quantity(text).to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn refuses_other_text() {
        for text in [
            "",
            ".",
            "Gi",
            "1K",
            "1gi",
            " 1",
            "1 ",
            "1.2.3",
            "1e",
            "1e1.5",
            "1h",
            "1e99999999999",
        ] {
            assert_eq!(Quantity::parse(text), None, "{text}");
        }
    }

    #[test]
    fn orders_values_of_any_size() {
        let ascending = [
            "-1e100",
            "-1",
            "0e999",
            "1n",
            "999m",
            "1",
            "1G",
            "1Gi",
            "8Ei",
            "1e100",
            "2e100",
            "1e2147483647",
        ];
        for (i, left) in ascending.iter().enumerate() {
            for (j, right) in ascending.iter().enumerate() {
                assert_eq!(
                    quantity(left).cmp(&quantity(right)),
                    i.cmp(&j),
                    "{left} {right}"
                );
            }
        }
        assert_eq!(quantity("1.10"), quantity("1100m"));
    }

    #[test]
    fn calculates_exactly() {
        type Operation = fn(Quantity, Quantity) -> Option<Quantity>;
        let cases: [(&str, Operation, &str, Option<&str>); 11] = [
            ("1Gi", Quantity::checked_add, "512Mi", Some("1536Mi")),
            ("0", Quantity::checked_add, "1Ki", Some("1Ki")),
            ("1", Quantity::checked_sub, "100m", Some("900m")),
            ("100Mi", Quantity::checked_mul, "1.5", Some("150Mi")),
            ("1000m", Quantity::checked_div, "3", Some("333m")),
            ("1", Quantity::checked_div, "0.3", Some("3300m")),
            ("2k", Quantity::checked_div, "3", Some("666")),
            ("9M", Quantity::checked_div, "2k", Some("4k")),
            ("1", Quantity::checked_div, "0", None),
            ("5Ki", Quantity::checked_rem, "2Ki", Some("1Ki")),
            ("1e100", Quantity::checked_add, "1", None),
        ];
        for (left, operation, right, expected) in cases {
            let result =
                operation(quantity(left), quantity(right)).map(|result| result.to_string());
            assert_eq!(result.as_deref(), expected, "{left} {right}");
        }
    }
}
