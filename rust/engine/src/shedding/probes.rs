//! Which requests pass a guard that the servers say has failed. With none, no report could reopen it.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::Moment;

use super::patience;

/// For so long after the first failing answer, everything is refused.
const REST: Duration = Duration::from_secs(1);
/// A request that will not report waits this much longer for its turn, so that one that will gets it.
const HEAD_START: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Probes {
    /// When the next may go. It is the default while the guard passes.
    next: Moment,
    /// When the one that is in progress went.
    latest: Moment,
    /// Until then, this host's latest report is known to have been slow only because of its client.
    misled_until: Moment,
}

impl Probes {
    pub fn is_failing(&self) -> bool {
        self.next != Moment::LONG_AGO
    }

    pub fn note_pass(&mut self) {
        (self.next, self.latest) = Default::default();
    }

    pub fn note_failure(&mut self, now: Moment) {
        if !self.is_failing() {
            self.next = now + REST;
        }
    }

    pub fn is_due(&self, will_report: bool, now: Moment) -> bool {
        let wait = if will_report { Duration::ZERO } else { HEAD_START };
        now < self.misled_until || self.next + wait <= now
    }

    pub fn note_sent(&mut self, threshold: Duration, now: Moment) {
        (self.next, self.latest) = (now + patience(threshold), now);
    }

    /// A request that `came` about when the probe went is taken to be the probe.
    pub fn note_end(&mut self, came: Moment, threshold: Duration, now: Moment) {
        if self.latest != Moment::LONG_AGO && self.latest - came <= threshold / 4 {
            (self.next, self.latest) = (now, Moment::LONG_AGO);
        }
    }

    /// A tracker is read as its least sample, so the guard would pass if a report that is
    /// `misleading` had told the backend's own time.
    pub fn note_report(&mut self, is_misleading: bool, ttl: Duration, now: Moment) {
        self.misled_until = if is_misleading { now + ttl } else { Moment::LONG_AGO };
    }
}
