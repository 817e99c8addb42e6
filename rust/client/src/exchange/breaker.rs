//! Stops requests from waiting on servers that have gone silent.

use std::time::{Duration, Instant};

const TIMEOUTS_TO_OPEN: u32 = 5;
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Breaker {
    timeouts: u32,
    /// While open: when the next request may go through.
    next_probe: Option<Instant>,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.next_probe.is_some()
    }

    pub fn admit(&mut self, now: Instant) -> bool {
        match &mut self.next_probe {
            Some(next) if now < *next => return false,
            Some(next) => *next = now + PROBE_INTERVAL,
            None => {}
        }
        true
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.timeouts = self.timeouts.saturating_add(1);
        if self.timeouts == TIMEOUTS_TO_OPEN {
            self.next_probe = Some(now + PROBE_INTERVAL);
        }
    }

    pub fn handle_reply(&mut self) {
        *self = Self::default();
    }
}
