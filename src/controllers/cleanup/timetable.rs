//! When a policy is due.

use jiff::{SignedDuration, Timestamp};

use crate::policy::Schedule;

/// The waits after a run that met a passing fault. After the last, the next tick is awaited.
const RETRIES: [i64; 4] = [2, 10, 30, 120];

/// What this leader remembers of one policy's runs.
pub(super) struct Timetable {
    /// The start of the last run, or when the policy was first seen.
    last: Timestamp,
    /// The first resourceVersion of the policy whose status is as good as `last`.
    recorded_in: u64,
    /// When an unfinished run is tried again, and how often it has been.
    retry: Option<(Timestamp, usize)>,
}

impl Timetable {
    pub(super) fn new(now: Timestamp) -> Self {
        Self {
            last: now,
            recorded_in: 0,
            retry: None,
        }
    }

    /// `stored` is the time from which the cluster's policy counts, with its resourceVersion. A
    /// policy from a file has none. Ticks that were missed since then make one run.
    pub(super) fn due(
        &self,
        schedule: &Schedule,
        stored: Option<(Timestamp, u64)>,
    ) -> Option<Timestamp> {
        let stored = stored.filter(|(_, version)| *version >= self.recorded_in);
        let tick = || schedule.after(stored.map_or(self.last, |(time, _)| time));
        self.retry.map(|(time, _)| time).or_else(tick)
    }

    /// Whether a run that fails now is tried again before the next tick.
    pub(super) fn has_retries(&self) -> bool {
        self.retries() < RETRIES.len()
    }

    fn retries(&self) -> usize {
        self.retry.map_or(0, |(_, count)| count)
    }

    pub(super) fn retry(&mut self, now: Timestamp) {
        let wait = RETRIES.get(self.retries()).or(RETRIES.last());
        let time = wait.and_then(|wait| now.checked_add(SignedDuration::from_secs(*wait)).ok());
        self.retry = Some((time.unwrap_or(now), self.retries() + 1));
    }

    /// `recorded_in` is `None` if the status could not be written.
    pub(super) fn ran(&mut self, started: Timestamp, recorded_in: Option<u64>) {
        (self.last, self.retry) = (started, None);
        self.recorded_in = recorded_in.unwrap_or(u64::MAX);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{Instant, sleep};

    use super::*;

    fn at(time: &str) -> Timestamp {
        format!("2030-01-31T{time}Z").parse().unwrap()
    }

    /// The times of the first runs of an hourly policy from 10:20, if the first `faults` runs fail.
    async fn runs(mut stored: Option<(Timestamp, u64)>, records: bool, faults: usize) -> String {
        let (schedule, start) = ("0 * * * *".parse().unwrap(), Instant::now());
        let now = || at("10:20:00") + start.elapsed();
        let (mut timetable, mut times) = (Timetable::new(now()), Vec::new());
        while times.len() < faults + 2 {
            let wait = now().duration_until(timetable.due(&schedule, stored).unwrap());
            sleep(Duration::try_from(wait).unwrap_or_default()).await;
            times.push(now().strftime("%T").to_string());
            if times.len() <= faults && timetable.has_retries() {
                timetable.retry(now());
            } else {
                stored = stored.map(|old| if records { (now(), old.1 + 1) } else { old });
                timetable.ran(now(), stored.filter(|_| records).map(|it| it.1));
            }
        }
        times.join(" ")
    }

    #[tokio::test(start_paused = true)]
    async fn missed_ticks_make_one_run_and_errors_never_end_the_schedule() {
        let (recent, old) = (Some((at("10:00:00"), 1)), Some((at("01:00:00"), 1)));
        assert_eq!(runs(recent, true, 0).await, "11:00:00 12:00:00");
        assert_eq!(runs(None, false, 0).await, "11:00:00 12:00:00");
        assert_eq!(runs(old, true, 0).await, "10:20:00 11:00:00");
        assert_eq!(runs(old, false, 0).await, "10:20:00 11:00:00");
        assert_eq!(
            runs(old, true, 6).await,
            "10:20:00 10:20:02 10:20:12 10:20:42 10:22:42 11:00:00 11:00:02 12:00:00"
        );
    }

    #[test]
    fn a_status_counts_only_once_the_watch_has_brought_our_own_write() {
        let (schedule, mut timetable) =
            ("0 * * * *".parse().unwrap(), Timetable::new(at("09:00:00")));
        timetable.ran(at("10:00:00"), Some(7));
        let due = |version| timetable.due(&schedule, Some((at("01:00:00"), version)));
        assert_eq!(
            [due(6), due(8)],
            [Some(at("11:00:00")), Some(at("02:00:00"))]
        );
    }
}
