//! The server's own time, which never steps back and runs on across restarts.

use std::time::{Instant, SystemTime};

/// A server that has run for this long takes the wall clock as it is. Otherwise one run under a
/// fast clock would keep all later downtime from refilling buckets.
const BELIEVED_AFTER_MS: u64 = 3_600_000;

#[derive(Clone, Copy)]
pub struct Clock {
    started: Instant,
    start: Stamp,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// All state but the quotas ages by this.
    pub monotonic_ms: u64,
    /// For timestamps, and to tell a quota's period.
    pub unix_ms: u64,
}

/// A moment of the server's time, with the latest that the wall clock can have been by then.
/// So a wall clock that goes back and then forward again has measured no time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub monotonic_ms: u64,
    pub latest_unix_ms: u64,
}

impl Clock {
    /// Goes on from the last save of an earlier run, or from the default stamp.
    pub fn resume(saved: Stamp) -> Self {
        Self { started: Instant::now(), start: saved.after_downtime(unix_ms()) }
    }

    pub fn now(&self) -> Now {
        let running_ms = self.started.elapsed().as_millis() as u64;
        Now { monotonic_ms: self.start.monotonic_ms + running_ms, unix_ms: unix_ms() }
    }

    pub fn stamp(&self) -> Stamp {
        self.start.running_until(self.now())
    }
}

impl Stamp {
    /// Only the wall clock can tell how long the server was down.
    fn after_downtime(self, unix_ms: u64) -> Self {
        let down_ms = unix_ms.saturating_sub(self.latest_unix_ms);
        Self {
            monotonic_ms: self.monotonic_ms + down_ms,
            latest_unix_ms: self.latest_unix_ms + down_ms,
        }
    }

    fn running_until(self, now: Now) -> Self {
        let running_ms = now.monotonic_ms - self.monotonic_ms;
        let latest_unix_ms = if running_ms < BELIEVED_AFTER_MS {
            now.unix_ms.max(self.latest_unix_ms + running_ms)
        } else {
            now.unix_ms
        };
        Self { monotonic_ms: now.monotonic_ms, latest_unix_ms }
    }
}

pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: Stamp = Stamp { monotonic_ms: 50, latest_unix_ms: 9000 };

    #[test]
    fn downtime_counts_unless_the_wall_clock_went_back() {
        assert_eq!(SAVED.after_downtime(9700).monotonic_ms, 750);
        assert_eq!(SAVED.after_downtime(2000).monotonic_ms, 50);
    }

    #[test]
    fn a_wall_clock_that_is_put_right_again_grants_nothing() {
        let behind = SAVED.after_downtime(2000);
        let saved = behind.running_until(Now { monotonic_ms: 150, unix_ms: 2100 });
        assert_eq!(saved.after_downtime(9100).monotonic_ms, 150);
    }

    #[test]
    fn downtime_counts_again_an_hour_after_a_run_under_a_fast_clock() {
        let fast = Stamp { monotonic_ms: 0, latest_unix_ms: u64::MAX / 2 };
        let saved = fast.running_until(Now { monotonic_ms: 3_600_000, unix_ms: 9000 });
        assert_eq!(saved.after_downtime(9700).monotonic_ms, 3_600_700);
    }

    #[test]
    fn a_step_forward_while_running_is_not_taken_for_downtime() {
        let saved = SAVED.running_until(Now { monotonic_ms: 150, unix_ms: 500_000 });
        assert_eq!(saved.after_downtime(500_010).monotonic_ms, 160);
    }
}
