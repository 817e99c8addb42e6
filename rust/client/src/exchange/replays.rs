//! Which replays are worth their load.
//!
//! A request was lost if a later one has been answered, and is replayed as soon as the send window has
//! room. Without that evidence the server may only be slow, and a small budget pays for replays,
//! or for the probes that stand in for them.

use std::collections::VecDeque;
use std::time::Instant;

use ratelimitly_proto::{RequestId, ServerSet};

const MAX_BUDGET: f64 = 16.0;
const EARNED_BY_A_REQUEST: f64 = 0.125;
const EARNED_IN_A_SECOND: f64 = 10.0;
/// Kept for the newest request, because a reply to that one shows which of the others were lost.
const RESERVE: f64 = 4.0;

pub(super) struct Replays {
    budget: f64,
    counted: Option<Instant>,
    /// One more than the highest number that has been answered.
    answered: u64,
    /// These wait until a later request is answered, which proves them lost.
    pub withheld: VecDeque<Replay>,
    /// These wait for room on the wire.
    pub lost: VecDeque<Replay>,
}

#[derive(Clone, Copy)]
pub(super) struct Replay {
    pub id: RequestId,
    pub servers: ServerSet,
    /// The number of the first request that was sent after this one's latest transmission.
    pub follower: u64,
}

impl Default for Replays {
    fn default() -> Self {
        Self {
            budget: MAX_BUDGET,
            counted: None,
            answered: 0,
            withheld: VecDeque::new(),
            lost: VecDeque::new(),
        }
    }
}

impl Replays {
    pub fn handle_send(&mut self) {
        self.earn(EARNED_BY_A_REQUEST);
    }

    pub fn handle_reply(&mut self, number: u64) {
        self.answered = self.answered.max(number + 1);
    }

    /// Pays for a replay if the budget allows it.
    pub fn afford(&mut self, newest: bool, now: Instant) -> bool {
        let since = self.counted.replace(now).unwrap_or(now);
        self.earn(now.saturating_duration_since(since).as_secs_f64() * EARNED_IN_A_SECOND);
        let allowed = self.budget >= if newest { 1.0 } else { 1.0 + RESERVE };
        if allowed {
            self.budget -= 1.0;
        }
        allowed
    }

    /// The next withheld replay that has been overtaken, or whose request `has_ended`.
    pub fn release(&mut self, has_ended: impl Fn(RequestId) -> bool) -> Option<Replay> {
        let oldest = *self.withheld.front()?;
        if self.is_overtaken(oldest.follower) || has_ended(oldest.id) {
            self.withheld.pop_front()
        } else {
            None
        }
    }

    /// Whether the request of this number, or a later one, has been answered.
    pub fn is_overtaken(&self, follower: u64) -> bool {
        self.answered > follower
    }

    fn earn(&mut self, replays: f64) {
        self.budget = MAX_BUDGET.min(self.budget + replays);
    }
}
