//! Go's duration notation, such as `1h30m`, in nanoseconds.

pub(crate) const SECOND: i64 = 1_000_000_000;

/// `None` when `text` is not a duration or does not fit in 64 bits.
pub(crate) fn parse(text: &str) -> Option<i64> {
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let numeric = |character: char| character.is_ascii_digit() || character == '.';
    if !rest.starts_with(numeric) {
        return None;
    }
    let mut total: i128 = 0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|character| !numeric(character))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        total = total.checked_add(term(number, unit)?)?;
        if tail.is_empty() {
            return i64::try_from(if text.starts_with('-') { -total } else { total }).ok();
        }
        rest = tail;
    }
}

fn term(number: &str, unit: &str) -> Option<i128> {
    let unit = i128::from(match unit {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
        "ms" => 1_000_000,
        "s" => SECOND,
        "m" => 60 * SECOND,
        "h" => 3600 * SECOND,
        _ => return None,
    });
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
        return None;
    }
    let whole: i128 = if whole.is_empty() {
        0
    } else {
        whole.parse().ok()?
    };
    let fraction = fraction
        .bytes()
        .rev()
        .fold(0, |sum, digit| (sum + i128::from(digit - b'0') * unit) / 10);
    whole.checked_mul(unit)?.checked_add(fraction)
}

/// The form that Go prints: `1h0m0s`, `1.5s`, `250ms`.
pub(crate) fn format(nanoseconds: i64) -> String {
    let sign = if nanoseconds < 0 { "-" } else { "" };
    let length = nanoseconds.unsigned_abs();
    match length {
        0 => "0s".to_owned(),
        1..1_000 => format!("{sign}{length}ns"),
        1_000..1_000_000 => format!("{sign}{}\u{b5}s", decimal(length, 3)),
        1_000_000..1_000_000_000 => format!("{sign}{}ms", decimal(length, 6)),
        _ => {
            const MINUTE: u64 = 60_000_000_000;
            let seconds = decimal(length % MINUTE, 9);
            match (length / MINUTE / 60, length / MINUTE % 60) {
                (0, 0) => format!("{sign}{seconds}s"),
                (0, minutes) => format!("{sign}{minutes}m{seconds}s"),
                (hours, minutes) => format!("{sign}{hours}h{minutes}m{seconds}s"),
            }
        }
    }
}

/// `value` with the point moved left by `places`, without trailing zeros.
fn decimal(value: u64, places: u32) -> String {
    let (unit, width) = (10_u64.pow(places), places as usize);
    let text = format!("{}.{:0width$}", value / unit, value % unit);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_prints_as_go_does() {
        for (text, printed) in [
            ("0", "0s"),
            ("1h", "1h0m0s"),
            ("-1.5h", "-1h30m0s"),
            ("+.5s", "500ms"),
            ("5.s", "5s"),
            ("90s10ms", "1m30.01s"),
            ("1500ns", "1.5\u{b5}s"),
            ("10us", "10\u{b5}s"),
            ("-9223372036854775808ns", "-2562047h47m16.854775808s"),
        ] {
            assert_eq!(parse(text).map(format).as_deref(), Some(printed), "{text}");
            assert_eq!(parse(printed), parse(text));
        }
    }

    #[test]
    fn refuses_other_text_and_overflow() {
        let huge = "9".repeat(60) + "h";
        for text in [
            "", "-", "5", "s", ".s", "1d", "1h5", "1 h", "1.2.3s", "2562048h", &huge,
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
