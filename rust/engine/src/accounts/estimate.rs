//! What a bucket holds, as far as the latest replies to any worker and an even refill tell.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::Moment;
use ratelimitly_proto::{Rate, Usage};

use crate::rule::Mode;

/// Each time is [`Moment::LONG_AGO`] until there has been such a reply.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Estimate {
    limit: u32,
    window_ms: u32,
    /// What the bucket held for the latest request that was answered, and when that was sent.
    latest_at: Moment,
    latest: u32,
    /// The same for the latest request that was denied.
    denied: u32,
    denied_at: Moment,
    /// When the latest payment was answered.
    paid_at: Moment,
    /// Those of the latest request. Zones that share a bucket may differ in them.
    cache_ms: u32,
    lease_ms: u32,
}

impl Estimate {
    pub fn new(Rate { limit, window_ms }: Rate) -> Self {
        Self { limit, window_ms, ..Self::zeroed() }
    }

    pub fn rate(&self) -> Rate {
        Rate { limit: self.limit, window_ms: self.window_ms }
    }

    pub fn set_mode(&mut self, mode: Mode) {
        (self.cache_ms, self.lease_ms) = (mode.cache_ms, mode.lease_ms);
    }

    pub fn cache(&self) -> Duration {
        Duration::from_millis(self.cache_ms.into())
    }

    /// What the latest reply said, with no refill.
    pub fn known(&self) -> Option<u32> {
        (self.latest_at != Moment::LONG_AGO).then_some(self.latest)
    }

    /// A bucket that no reply has spoken of is taken to be full.
    pub fn tokens(&self, now: Moment) -> f64 {
        (f64::from(self.latest) + self.refill(now - self.latest_at)).min(self.limit.into())
    }

    pub fn is_full(&self, now: Moment) -> bool {
        self.tokens(now) >= self.limit.into()
    }

    pub fn refill(&self, time: Duration) -> f64 {
        time.as_secs_f64() * 1000.0 * f64::from(self.limit) / f64::from(self.window_ms)
    }

    /// Whether a worker may be about to buy on the strength of it.
    pub fn serves_a_lease(&self, now: Moment) -> bool {
        now - self.latest_at < Duration::from_millis(self.lease_ms.into())
    }

    /// `None` unless there is a denial younger than the `cache`, at which the bucket lacked this cost too.
    pub fn denial_age(&self, cost: u32, now: Moment) -> Option<Duration> {
        Some(now - self.denied_at).filter(|&age| self.denied < cost.max(1) && age < self.cache())
    }

    pub fn was_denied(&self, now: Moment) -> bool {
        self.denial_age(u32::MAX, now).is_some()
    }

    pub fn paid_ago(&self, now: Moment) -> Duration {
        now - self.paid_at
    }

    /// Takes the answer to a request for `tokens` that was sent at `asked`.
    ///
    /// Datagrams that were out together may have been decided in either order. Where there are final
    /// costs, the higher level could leave out a payment that is no longer owed, so `keeps_lower`.
    pub fn learn(&mut self, tokens: u32, usage: Usage, asked: Moment, keeps_lower: bool) {
        let mut remaining = self.limit.saturating_sub(usage.used);
        if usage.deficit > 0 {
            remaining = remaining.min(tokens.saturating_sub(usage.deficit));
        }
        if keeps_lower && asked < self.latest_at.max(self.paid_at) {
            self.latest = self.latest.min(remaining);
        } else if asked >= self.latest_at {
            (self.latest, self.latest_at) = (remaining, asked);
        }
    }

    pub fn note_paid(&mut self, now: Moment) {
        self.paid_at = self.paid_at.max(now);
    }

    /// Remembers that the bucket held only so many tokens.
    pub fn note_denied(&mut self, tokens: u32, asked: Moment) {
        if self.denied_at <= asked {
            (self.denied, self.denied_at) = (tokens, asked);
        }
    }

    /// Forgets a denial of a request that was sent before `asked`.
    pub fn forget_denial(&mut self, asked: Moment) {
        if self.denied_at < asked {
            self.denied_at = Moment::LONG_AGO;
        }
    }
}
