//! What a connection has done since it was last asked.

use std::time::Duration;

/// The upper bounds of the histogram of decision time, in microseconds.
pub const DURATION_BOUNDS_US: [u64; 13] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000,
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub replays: u64,
    /// Datagrams that were malformed or did not authenticate.
    pub dropped_invalid: u64,
    /// Authentic replies that were late, or from a server that was not asked.
    pub dropped_unexpected: u64,
    pub reports_sent: u64,
    pub reports_dropped: u64,
    /// Not cumulative. The last counts what is past every bound.
    pub durations: [u64; DURATION_BOUNDS_US.len() + 1],
    pub duration_sum_us: u64,
}

impl Stats {
    pub(crate) fn observe(&mut self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        self.durations[DURATION_BOUNDS_US.partition_point(|&bound| bound < micros)] += 1;
        self.duration_sum_us += micros;
    }
}
