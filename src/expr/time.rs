//! Instants with an offset, read by Go's layouts (`2006-01-02 15:04`) and written as RFC 3339.

use std::fmt;

use jiff::SignedDuration;
use jiff::civil::DateTime;
use jiff::fmt::strtime::{BrokenDownTime, Meridiem};

use crate::k8s::duration::SECOND;

pub(crate) const RFC_3339: &str = "2006-01-02T15:04:05Z07:00";
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
const YEAR_ONE: DateTime = DateTime::constant(1, 1, 1, 0, 0, 0, 0);
/// The parts of a layout, each before any that it starts with.
const MARKS: [&str; 33] = [
    "January",
    "Jan",
    "Monday",
    "Mon",
    "MST",
    "002",
    "01",
    "02",
    "03",
    "04",
    "05",
    "06",
    "15",
    "1",
    "2006",
    "2",
    "__2",
    "_2",
    "3",
    "4",
    "5",
    "PM",
    "pm",
    "-07:00:00",
    "-070000",
    "-07:00",
    "-0700",
    "-07",
    "Z07:00:00",
    "Z070000",
    "Z07:00",
    "Z0700",
    "Z07",
];

/// A local time in a zone that is `offset` seconds ahead of UTC.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Time {
    clock: DateTime,
    offset: i32,
}

impl Time {
    /// In the machine's time zone.
    pub(crate) fn now() -> Self {
        let now = jiff::Zoned::now();
        Self {
            clock: now.datetime(),
            offset: now.offset().seconds(),
        }
    }

    pub(crate) fn from_epoch(seconds: i64) -> Option<Self> {
        let clock = EPOCH.checked_add(SignedDuration::from_secs(seconds)).ok()?;
        Some(Self { clock, offset: 0 })
    }

    pub(crate) fn parse(layout: &str, text: &str) -> Option<Self> {
        let mut parser = LayoutParser {
            rest: text,
            month: 1,
            day: 1,
            ..LayoutParser::default()
        };
        let mut layout = layout;
        while !layout.is_empty() {
            layout = parser.step(layout)?;
        }
        parser.finish()
    }

    pub(crate) fn clock(self) -> DateTime {
        self.clock
    }

    pub(crate) fn utc(self) -> Option<Self> {
        let shifted = self.checked_add(-i64::from(self.offset) * SECOND)?;
        Some(Self {
            offset: 0,
            ..shifted
        })
    }

    pub(crate) fn checked_add(self, nanoseconds: i64) -> Option<Self> {
        let clock = self
            .clock
            .checked_add(SignedDuration::from_nanos(nanoseconds))
            .ok()?;
        Some(Self { clock, ..self })
    }

    /// Nanoseconds from `earlier`, held to the range of a duration.
    pub(crate) fn since(self, earlier: Self) -> i64 {
        let difference = self.since_year_one() - earlier.since_year_one();
        difference.clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    /// Rounds down to a multiple of `step`, counted as Go does from the start of year 1.
    pub(crate) fn truncate(self, step: i64) -> Option<Self> {
        let excess = self.since_year_one().rem_euclid(step.max(1).into());
        self.checked_add(-(excess as i64))
    }

    fn since_year_one(self) -> i128 {
        let offset = SignedDuration::from_secs(self.offset.into());
        (self.clock.duration_since(YEAR_ONE) - offset).as_nanos()
    }
}

/// The cron schedule that fires at this minute of the year.
pub(crate) fn cron(at: DateTime) -> String {
    at.strftime("%-M %-H %-d %-m %w").to_string()
}

/// RFC 3339 in whole seconds.
impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:.0}", self.clock)?;
        let sign = if self.offset < 0 { '-' } else { '+' };
        let minutes = self.offset.abs() / 60;
        match self.offset {
            0 => out.write_str("Z"),
            _ => write!(out, "{sign}{:02}:{:02}", minutes / 60, minutes % 60),
        }
    }
}

#[derive(Default)]
struct LayoutParser<'t> {
    rest: &'t str,
    year: i32,
    month: i32,
    day: i32,
    day_of_year: Option<i32>,
    hour: i32,
    afternoon: Option<bool>,
    minute: i32,
    second: i32,
    nanosecond: i32,
    offset: i32,
}

fn is_digit(character: char) -> bool {
    character.is_ascii_digit()
}

impl LayoutParser<'_> {
    /// Reads what the start of `layout` describes, and returns the rest of the layout.
    fn step<'l>(&mut self, layout: &'l str) -> Option<&'l str> {
        if let Some((required, rest)) = fraction_mark(layout) {
            let digits = self.fraction();
            return (required == 0 || digits == required).then_some(rest);
        }
        let found = MARKS
            .iter()
            .find_map(|mark| Some((*mark, layout.strip_prefix(mark)?)));
        match found {
            // `Monitor` is a word, and `_2006` an underscore and a year.
            Some(("Jan" | "Mon", rest)) if rest.starts_with(char::is_lowercase) => {}
            Some(("_2", rest)) if rest.starts_with("006") => {}
            Some((mark, rest)) => {
                self.read(mark)?;
                if matches!(mark, "05" | "5") && fraction_mark(rest).is_none() {
                    self.fraction();
                }
                return Some(rest);
            }
            None => {}
        }
        let literal = layout.chars().next()?;
        self.rest = self.rest.strip_prefix(literal)?;
        if literal == ' ' {
            self.rest = self.rest.trim_start_matches(' ');
            return Some(layout.trim_start_matches(' '));
        }
        layout.strip_prefix(literal)
    }

    fn read(&mut self, mark: &str) -> Option<()> {
        let width = if mark.starts_with('0') { 2 } else { 1 };
        if mark.starts_with('_') {
            self.rest = self.rest.trim_start_matches(' ');
        }
        match mark {
            "January" => self.month = self.name("%B")?.month()?.into(),
            "Jan" => self.month = self.name("%b")?.month()?.into(),
            "Monday" => drop(self.name("%A")?),
            "Mon" => drop(self.name("%a")?),
            "2006" => self.year = self.digits(4, 4)?,
            "06" => self.year = 1969 + (self.digits(2, 2)? + 31) % 100,
            "01" | "1" => self.month = self.digits(width, 2)?,
            "02" | "2" | "_2" => self.day = self.digits(width, 2)?,
            "002" => self.day_of_year = Some(self.digits(3, 3)?),
            "__2" => self.day_of_year = Some(self.digits(1, 3)?),
            "15" => self.hour = self.digits(1, 2)?,
            "03" | "3" => self.hour = self.digits(width, 2).filter(|hour| *hour <= 12)?,
            "04" | "4" => self.minute = self.digits(width, 2)?,
            "05" | "5" => self.second = self.digits(width, 2)?,
            "PM" | "pm" => self.afternoon = Some(self.name("%p")?.meridiem()? == Meridiem::PM),
            "MST" => self.zone_name()?,
            _ => self.zone_offset(mark)?,
        }
        Some(())
    }

    fn digits(&mut self, least: usize, most: usize) -> Option<i32> {
        let count = self
            .rest
            .bytes()
            .take(most)
            .take_while(u8::is_ascii_digit)
            .count();
        let (digits, rest) = self.rest.split_at(count);
        self.rest = rest;
        digits.parse().ok().filter(|_| count >= least)
    }

    /// Reads the word that a `strptime` directive stands for, in any case.
    fn name(&mut self, directive: &str) -> Option<BrokenDownTime> {
        let (parsed, length) = BrokenDownTime::parse_prefix(directive, self.rest).ok()?;
        self.rest = self.rest.get(length..)?;
        Some(parsed)
    }

    /// Reads a fraction of a second if there is one, and returns the number of its digits.
    fn fraction(&mut self) -> usize {
        let Some(text) = self
            .rest
            .strip_prefix(['.', ','])
            .filter(|text| text.starts_with(is_digit))
        else {
            return 0;
        };
        let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        self.rest = rest;
        self.nanosecond = format!("{digits:0<9.9}").parse().unwrap_or(0);
        digits.len()
    }

    /// An abbreviation says nothing certain about the offset, so it leaves the time in UTC.
    fn zone_name(&mut self) -> Option<()> {
        let length = self.rest.bytes().take_while(u8::is_ascii_uppercase).count();
        self.rest = self.rest.get(length..)?;
        (3..=5).contains(&length).then_some(())
    }

    fn zone_offset(&mut self, mark: &str) -> Option<()> {
        if mark.starts_with('Z')
            && let Some(rest) = self.rest.strip_prefix('Z')
        {
            self.rest = rest;
            return Some(());
        }
        let sign = if self.rest.starts_with('-') { -1 } else { 1 };
        self.rest = self.rest.strip_prefix(['+', '-'])?;
        let parts = mark.matches(is_digit).count() / 2;
        for (unit, most) in [(3600, 24), (60, 60), (1, 60)].into_iter().take(parts) {
            if unit < 3600 && mark.contains(':') {
                self.rest = self.rest.strip_prefix(':')?;
            }
            self.offset = self
                .offset
                .checked_add(sign * unit * self.digits(2, 2).filter(|part| *part <= most)?)?;
        }
        Some(())
    }

    fn finish(self) -> Option<Time> {
        let hour = match self.afternoon {
            Some(true) if self.hour < 12 => self.hour + 12,
            Some(false) if self.hour == 12 => 0,
            _ => self.hour,
        };
        // No field has more than two digits but the year, which has four.
        let [month, day, hour, minute, second] =
            [self.month, self.day, hour, self.minute, self.second].map(|field| field as i8);
        let mut clock = DateTime::new(
            self.year as i16,
            month,
            day,
            hour,
            minute,
            second,
            self.nanosecond,
        )
        .ok()?;
        if let Some(day) = self.day_of_year {
            clock = clock.with().day_of_year(day as i16).build().ok()?;
        }
        self.rest.is_empty().then_some(Time {
            clock,
            offset: self.offset,
        })
    }
}

/// `.000` asks for exactly that many digits and `.999` (zero here) for any number.
fn fraction_mark(layout: &str) -> Option<(usize, &str)> {
    let digits = layout.strip_prefix(['.', ','])?;
    let digit = digits
        .chars()
        .next()
        .filter(|digit| matches!(digit, '0' | '9'))?;
    let rest = digits.trim_start_matches(digit);
    let required = if digit == '0' {
        digits.len() - rest.len()
    } else {
        0
    };
    (!rest.starts_with(is_digit)).then_some((required, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_gos_layouts() {
        for (layout, text, expected) in [
            (
                RFC_3339,
                "2024-02-29T23:59:59.987+05:30",
                "2024-02-29T23:59:59+05:30",
            ),
            (RFC_3339, "9999-12-31T23:59:59Z", "9999-12-31T23:59:59Z"),
            (
                "Mon Jan _2 15:04:05 MST 2006",
                "Tue mar  5 07:08:09 CET 2024",
                "2024-03-05T07:08:09Z",
            ),
            (
                "Monday, 2 January 06 3:04PM -0700",
                "Friday, 1 May 70 12:30AM -0800",
                "1970-05-01T00:30:00-08:00",
            ),
            (
                "January Monday 3pm",
                "SEPTEMBER tuesday 1pm",
                "0000-09-01T13:00:00Z",
            ),
            ("02.01.2006", "31.12.2023", "2023-12-31T00:00:00Z"),
            (
                "v_20060102150405.000Z07",
                "v_20240102030405.120+02",
                "2024-01-02T03:04:05+02:00",
            ),
            ("2006-002", "2024-060", "2024-02-29T00:00:00Z"),
            ("15:04", "7:30", "0000-01-01T07:30:00Z"),
        ] {
            let time = Time::parse(layout, text).map(|time| time.to_string());
            assert_eq!(time.as_deref(), Some(expected), "{layout}");
        }
    }

    #[test]
    fn refuses_what_does_not_fit() {
        for text in [
            "",
            "2023-02-29T00:00:00Z",
            "2024-01-01T24:00:00Z",
            "2024-01-01T00:00:00",
            "2024-1-01T00:00:00Z",
            "2024-01-01T00:00:00Zé",
        ] {
            assert!(Time::parse(RFC_3339, text).is_none(), "{text}");
        }
    }
}
