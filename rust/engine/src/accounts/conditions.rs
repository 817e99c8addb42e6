//! What a worker knows about the servers.

use std::time::Duration;

use ratelimitly_host::Moment;

#[derive(Clone, Copy, Default)]
pub(super) struct Conditions {
    /// Smoothed, and zero until there has been a reply.
    pub round_trip: Duration,
    /// The latest request or payment to end got no decision.
    pub silent: bool,
    pub stage: Stage,
}

/// Of the worker's life.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Serving,
    /// It has been told to leave, and may not collect a reply for a long time. So it makes no payment.
    Draining,
    /// It pays debts once more, and waits for the replies.
    Exiting,
}

impl Conditions {
    pub fn handle_reply(&mut self, asked: Moment, now: Moment) {
        let sample = now - asked;
        self.round_trip =
            if self.round_trip.is_zero() { sample } else { (7 * self.round_trip + sample) / 8 };
        self.silent = false;
    }

    /// Whether to buy ahead, refresh ahead or give credit.
    pub fn may_lease_or_lend(self) -> bool {
        !self.silent && self.stage == Stage::Serving
    }

    /// Whether an answer that is good for `lifetime` must be asked for again by now, for the next
    /// one to be here in time.
    pub fn is_due(self, age: Duration, lifetime: Duration) -> bool {
        age + (lifetime / 4).max(2 * self.round_trip) >= lifetime
    }
}
