//! What all of a worker's accounts know about the servers.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Default)]
pub(super) struct Conditions {
    /// Smoothed, and zero until there has been a reply.
    pub round_trip: Duration,
    /// The latest request or payment to end got no decision.
    pub silent: bool,
    /// The worker is leaving, so it buys nothing and gives no credit.
    pub closing: bool,
}

impl Conditions {
    pub fn handle_reply(&mut self, asked: Instant, now: Instant) {
        let sample = now - asked;
        self.round_trip =
            if self.round_trip.is_zero() { sample } else { (7 * self.round_trip + sample) / 8 };
        self.silent = false;
    }

    /// Whether to buy ahead, refresh ahead or give credit.
    pub fn may_lease_or_lend(self) -> bool {
        !self.silent && !self.closing
    }

    /// Whether an answer that is good for `lifetime` must be asked for again by now, for the next
    /// one to be here in time.
    pub fn is_due(self, age: Duration, lifetime: Duration) -> bool {
        age + (lifetime / 4).max(2 * self.round_trip) >= lifetime
    }
}
