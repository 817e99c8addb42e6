//! What a bucket holds, as far as the latest replies to any worker and an even refill tell.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::Moment;
use ratelimitly_proto::{Rate, Resource, Restriction, Status, Usage};

use crate::rule::Mode;

/// Nothing tells when a block is lifted or what other hosts take of a quota, so a reply about either
/// is believed for only this long.
const BELIEVED: Duration = Duration::from_secs(10);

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
    /// From `latest_at`, by our own servers' word: how long a denial holds whatever the rate says,
    /// and how long a quota's period has left. The latter is 0 for a rate.
    blocked_ms: u64,
    left_ms: u64,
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
        ms(self.cache_ms)
    }

    /// What the latest reply said, with no refill.
    pub fn known(&self) -> Option<u32> {
        (self.latest_at != Moment::LONG_AGO).then_some(self.latest)
    }

    /// A bucket that no reply has spoken of is taken to be full.
    pub fn tokens(&self, now: Moment) -> f64 {
        let age = now - self.latest_at;
        if age < ms(self.blocked_ms).min(BELIEVED.max(self.cache()))
            || age < ms(self.left_ms).min(BELIEVED)
        {
            return self.latest.into();
        }
        let refilled = if self.is_quota() { f64::INFINITY } else { self.refill(age) };
        (f64::from(self.latest) + refilled).min(self.limit.into())
    }

    pub fn is_quota(&self) -> bool {
        self.left_ms > 0
    }

    /// What a server would say of the bucket if it had so many tokens `remaining`, which debts can make negative.
    pub fn usage(&self, asked: Resource, remaining: f64, deficit: u32, now: Moment) -> Usage {
        let from_now =
            |span_ms: u64| ms(span_ms).saturating_sub(now - self.latest_at).as_millis() as u64;
        let (wait_ms, rate) = (from_now(self.blocked_ms), self.rate());
        let used_of = |limit| (f64::from(limit) - remaining) as u32;
        let status = Status { rate, used: used_of(rate.limit), wait_ms, ..Status::default() };
        let status = match self.is_quota() {
            true => Some(Status { left_ms: from_now(self.left_ms).max(1), ..status }),
            false => {
                (wait_ms > 0).then_some(Status { restriction: Restriction::Blocked, ..status })
            }
        };
        Usage { status, ..asked.answer(used_of(asked.rate.limit), deficit) }
    }

    pub fn is_full(&self, now: Moment) -> bool {
        self.tokens(now) >= self.limit.into()
    }

    pub fn refill(&self, time: Duration) -> f64 {
        let limit = if self.is_quota() { 0 } else { self.limit };
        time.as_secs_f64() * 1000.0 * f64::from(limit) / f64::from(self.window_ms)
    }

    /// Whether a worker may be about to buy on the strength of it.
    pub fn serves_a_lease(&self, now: Moment) -> bool {
        now - self.latest_at < ms(self.lease_ms)
    }

    /// `None` unless there is a denial younger than the `cache`, at which the bucket lacked this cost too.
    pub fn denial_age(&self, cost: u32, now: Moment) -> Option<Duration> {
        let has_ended = |span_ms: u64| span_ms > 0 && now - self.latest_at >= ms(span_ms);
        let holds =
            self.denied < cost.max(1) && !has_ended(self.blocked_ms) && !has_ended(self.left_ms);
        Some(now - self.denied_at).filter(|&age| holds && age < self.cache())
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
        let status = usage.status.filter(|status| status.overrules_the_rate()).unwrap_or_default();
        if status.is_quota() {
            (self.limit, self.window_ms) = (status.rate.limit, status.rate.window_ms);
        }
        let mut remaining = usage.remaining(self.limit);
        if usage.deficit > 0 {
            remaining = remaining.min(tokens.saturating_sub(usage.deficit));
        }
        if keeps_lower && asked < self.latest_at.max(self.paid_at) {
            self.latest = self.latest.min(remaining);
        } else if asked >= self.latest_at {
            (self.latest, self.latest_at) = (remaining, asked);
        }
        if asked >= self.latest_at {
            let since_ms = (asked - self.latest_at).as_millis() as u64;
            let from_latest =
                |span_ms: u64| if span_ms > 0 { span_ms.saturating_add(since_ms) } else { 0 };
            (self.blocked_ms, self.left_ms) =
                (from_latest(status.wait_ms), from_latest(status.left_ms));
        }
    }

    /// For a bucket that this host has reset.
    pub fn forget(&mut self) {
        *self = Self { cache_ms: self.cache_ms, lease_ms: self.lease_ms, ..Self::new(self.rate()) };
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

fn ms(milliseconds: impl Into<u64>) -> Duration {
    Duration::from_millis(milliseconds.into())
}
