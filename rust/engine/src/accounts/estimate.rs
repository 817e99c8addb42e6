//! What a bucket holds, as far as the latest replies and an even refill tell.

use std::time::{Duration, Instant};

use ratelimitly_proto::{Rate, Usage};

#[derive(Default)]
pub(super) struct Estimate {
    rate: Rate,
    latest: Option<Level>,
    /// The same for the latest request that was denied.
    denied: Option<Level>,
    /// When the latest payment was answered.
    paid: Option<Instant>,
}

/// What the bucket held for a request that was sent `at`.
#[derive(Clone, Copy)]
struct Level {
    tokens: u32,
    at: Instant,
}

impl Estimate {
    pub fn new(rate: Rate) -> Self {
        Self { rate, latest: None, denied: None, paid: None }
    }

    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// What the latest reply said, with no refill.
    pub fn known(&self) -> Option<u32> {
        self.latest.map(|level| level.tokens)
    }

    /// A bucket that no reply has spoken of is taken to be full.
    pub fn tokens(&self, now: Instant) -> f64 {
        let limit = f64::from(self.rate.limit);
        let refilled = |level: Level| f64::from(level.tokens) + self.refill(now - level.at);
        self.latest.map_or(limit, refilled).min(limit)
    }

    pub fn is_full(&self, now: Instant) -> bool {
        self.tokens(now) >= self.rate.limit.into()
    }

    pub fn refill(&self, time: Duration) -> f64 {
        time.as_secs_f64() * 1000.0 * f64::from(self.rate.limit) / f64::from(self.rate.window_ms)
    }

    /// `None` unless there is a denial younger than `cache`, at which the bucket lacked this cost too.
    pub fn denial_age(&self, cost: u32, cache: Duration, now: Instant) -> Option<Duration> {
        let denied = self.denied.filter(|denied| denied.tokens < cost.max(1))?;
        Some(now - denied.at).filter(|&age| age < cache)
    }

    /// Takes the answer to a request for `tokens` that was sent at `asked`.
    ///
    /// Datagrams that were out together may have been decided in either order. Where there are final
    /// costs, the higher level could leave out a payment that is no longer owed, so `keeps_lower`.
    pub fn learn(&mut self, tokens: u32, usage: Usage, asked: Instant, keeps_lower: bool) {
        let mut remaining = self.rate.limit.saturating_sub(usage.used);
        if usage.deficit > 0 {
            remaining = remaining.min(tokens.saturating_sub(usage.deficit));
        }
        match &mut self.latest {
            Some(level) if keeps_lower && (asked < level.at || Some(asked) < self.paid) => {
                level.tokens = level.tokens.min(remaining);
            }
            Some(level) if asked < level.at => {}
            level => *level = Some(Level { tokens: remaining, at: asked }),
        }
    }

    pub fn note_paid(&mut self, now: Instant) {
        self.paid = Some(now);
    }

    /// Remembers that the bucket held only so many tokens.
    pub fn note_denied(&mut self, tokens: u32, asked: Instant) {
        if self.denied.is_none_or(|denied| denied.at <= asked) {
            self.denied = Some(Level { tokens, at: asked });
        }
    }

    /// Forgets a denial of a request that was sent before `asked`.
    pub fn forget_denial(&mut self, asked: Instant) {
        self.denied.take_if(|denied| denied.at < asked);
    }
}
