//! How many requests may be on the wire, so that no socket's buffer overflows, and no server's
//! queue grows so long that other hosts take it for silent.
//!
//! Requests are numbered as they are sent. A reply to one shows that all before it have left
//! the buffers, answered or lost, so the window is on the distance between the two numbers.

use std::time::{Duration, Instant};

use super::queue::GRACE;

/// Linux's stock buffer holds over 300 of our datagrams. This is the usual window, the largest
/// burst, and the most that the window may be for each millisecond of the round trip.
const BURST: u32 = 128;
const GAP: Duration = Duration::from_nanos(1_000_000 / BURST as u64);
const NOISE: Duration = Duration::from_millis(2);
const FIRST_WINDOW: u64 = 16;
const SMALLEST_WINDOW: u64 = 8;
/// After this long with nothing sent, others may have begun to keep the servers busy.
const IDLE: Duration = Duration::from_secs(1);

pub(super) struct SendWindow {
    horizon: Duration,
    /// The number of the next request.
    next: u64,
    /// Every request below this number has left the wire.
    cleared: u64,
    size: u64,
    /// No request from this number on was sent with more than a burst on the wire.
    widened: u64,
    trips: Option<RoundTrips>,
    /// When all that has been sent would have left, at one datagram for each [`GAP`].
    drained: Option<Instant>,
}

struct RoundTrips {
    least: Duration,
    /// The average with no more than a burst on the wire.
    unloaded: Duration,
    recent: Duration,
}

impl SendWindow {
    pub fn new(horizon: Duration) -> Self {
        let size = FIRST_WINDOW;
        Self { horizon, next: 0, cleared: 0, size, widened: 0, trips: None, drained: None }
    }

    pub fn admits(&self, now: Instant) -> bool {
        self.on_wire() < self.size
            && (self.on_wire() < BURST.into() || self.backlog(now) < BURST * GAP)
    }

    /// When more may be sent although no reply has come.
    pub fn reopens(&self) -> Option<Instant> {
        self.drained.filter(|_| self.on_wire() < self.size).map(|drained| drained - GAP * BURST / 2)
    }

    pub fn next_number(&self) -> u64 {
        self.next
    }

    /// Returns the request's number.
    pub fn handle_send(&mut self, now: Instant) -> u64 {
        if self.drained.is_some_and(|drained| now > drained + IDLE) {
            self.size = self.size.min(FIRST_WINDOW);
        }
        self.drained = Some(now + (self.backlog(now) + GAP).min(BURST * GAP));
        self.next += 1;
        if self.on_wire() > BURST.into() {
            self.widened = self.next;
        }
        self.next - 1
    }

    /// The window grows while it is in use and replies are prompt, and shrinks once they queue. A queue
    /// that was there before the first reply looks like a long round trip, but only up to a point.
    pub fn handle_reply(&mut self, number: u64, round_trip: Duration) {
        let trips = self.trips.get_or_insert(RoundTrips::new(round_trip));
        trips.add(round_trip, number >= self.widened);
        let (queueing, least) = (trips.show_a_queue(), trips.least);

        let usual = u64::from(BURST);
        if round_trip > (least + self.horizon / 2).min(self.horizon + GRACE / 2) {
            self.size = (self.size - 1).max(SMALLEST_WINDOW);
        } else if 2 * self.on_wire() >= self.size && (self.size < usual || !queueing) {
            self.size += 1;
        } else if queueing && self.size > usual {
            self.size -= 1;
        }
        self.size = self.size.min(usual.max(least.div_duration_f64(GAP) as u64));
        self.handle_end(number);
    }

    /// Occasional loss is outweighed by the replies. Much of it means that others fill the buffer.
    pub fn handle_loss(&mut self) {
        self.size = self.size.saturating_sub(4).max(SMALLEST_WINDOW);
    }

    pub fn handle_end(&mut self, number: u64) {
        self.cleared = self.cleared.max(number + 1);
    }

    fn on_wire(&self) -> u64 {
        self.next - self.cleared
    }

    fn backlog(&self, now: Instant) -> Duration {
        self.drained.map_or(Duration::ZERO, |drained| drained.saturating_duration_since(now))
    }
}

impl RoundTrips {
    fn new(first: Duration) -> Self {
        Self { least: first, unloaded: first, recent: first }
    }

    fn add(&mut self, sample: Duration, unloaded: bool) {
        self.recent = (31 * self.recent + sample) / 32;
        if unloaded {
            self.unloaded = (31 * self.unloaded + sample) / 32;
        }
        self.least = self.least.min(sample);
        if !self.show_a_queue() && sample > 2 * self.least + NOISE {
            // With so little on the wire the delay is no queue of ours, so the round trip has grown.
            self.least += (sample - self.least) / 1024;
        }
    }

    fn show_a_queue(&self) -> bool {
        self.recent > self.unloaded * 3 / 2 + NOISE
    }
}
