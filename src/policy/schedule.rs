//! The cron schedule of a cleanup or deleting policy, in UTC.

use cronexpr::{Crontab, FallbackTimezoneOption, ParseOptions};
use jiff::Timestamp;

const NICKNAMES: [(&str, &str); 7] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
];
const MAX_BYTES: usize = 512;

#[derive(Debug, thiserror::Error)]
#[error(
    "the schedule is not in proper cron format: {0}; write minute, hour, day, month and weekday, as in `0 3 * * *`"
)]
pub(crate) struct ScheduleError(String);

pub(crate) struct Schedule(Crontab);

impl std::str::FromStr for Schedule {
    type Err = ScheduleError;

    fn from_str(text: &str) -> Result<Self, ScheduleError> {
        let nickname = NICKNAMES.iter().find(|(name, _)| *name == text.trim());
        let text = nickname.map_or(text, |(_, fields)| fields);
        if text.len() > MAX_BYTES || !text.is_ascii() {
            let cause = format!("it must be plain ASCII, within {MAX_BYTES} bytes");
            return Err(ScheduleError(cause));
        }
        // The parser would take a sixth field for a time zone, where its author may mean seconds.
        if text.split_whitespace().count() != 5 {
            return Err(ScheduleError("it needs five fields".to_owned()));
        }
        let mut options = ParseOptions::default();
        options.fallback_timezone_option = FallbackTimezoneOption::UTC;
        let text = text.to_uppercase().replace('?', "*");
        let parsed = cronexpr::parse_crontab_with(&text, options).map_err(|error| {
            // Its last line points at the fault, and names it.
            let error = error.to_string();
            let cause = error.rsplit('^').next().unwrap_or_default();
            ScheduleError(cause.trim().to_owned())
        });
        parsed.map(Self)
    }
}

impl Schedule {
    /// The first tick after `time`. `None` if there is none for years, as on 30 February.
    pub(crate) fn after(&self, time: Timestamp) -> Option<Timestamp> {
        Some(self.0.find_next(time).ok()?.timestamp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_is_five_fields_or_a_nickname() {
        // A Thursday.
        let now = "2030-01-31T10:00:00Z".parse().unwrap();
        for (text, next) in [
            ("* * * * *", "2030-01-31T10:01:00Z"),
            ("*/20  * * * *", "2030-01-31T10:20:00Z"),
            ("5/20 8-11 ? * *", "2030-01-31T10:05:00Z"),
            ("0 0 * * sun", "2030-02-03T00:00:00Z"),
            ("0 0 15 * 6", "2030-02-02T00:00:00Z"),
            ("0 0 29 feb *", "2032-02-29T00:00:00Z"),
            ("@weekly", "2030-02-03T00:00:00Z"),
            ("0 0 30 2 *", ""),
        ] {
            let found = text.parse::<Schedule>().unwrap().after(now);
            assert_eq!(found.map(|it| it.to_string()).unwrap_or_default(), next);
        }
        let every_second = "* * * * * *";
        for text in [
            "daily",
            "* * * *",
            every_second,
            "60 * * * *",
            "*/0 * * * *",
            "é * * * *",
        ] {
            assert!(text.parse::<Schedule>().is_err(), "{text}");
        }
    }
}
