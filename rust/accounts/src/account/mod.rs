//! What a worker remembers about one bucket: its figures, and when to refuse it without asking.

mod leasing;
mod owing;
mod paying;

use std::time::{Duration, Instant};

use ratelimitly_decision::Mode;
use ratelimitly_proto::{Rate, Usage};

use crate::conditions::Conditions;
use crate::debt::Debt;
use crate::lease::Lease;
use paying::Order;
pub(crate) use paying::Prompt;

/// A lease covers this much demand, or four round trips if that is longer.
const COVER: Duration = Duration::from_millis(100);
/// While a bucket is exhausted, its refill is bought no more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Account {
    pub rate: Rate,
    /// The requests in progress that cost nothing. Each counts as a token.
    pub deposits: u32,
    /// Of the latest request. Zones that share a bucket may differ in it.
    mode: Mode,
    /// That of the latest request with a lease.
    term: Duration,
    level: Option<Level>,
    /// The same for the latest request that was denied.
    denied: Option<Level>,
    /// The requests on the wire, and the tokens that they are expected to take.
    requests: u32,
    asked: u64,
    /// A request is on the wire only to learn whether the denial still holds.
    probing: bool,
    lease: Lease,
    debt: Debt,
    /// When the latest payment was answered.
    paid: Option<Instant>,
    paying: Option<Order>,
    /// No payment starts before this.
    paused_until: Option<Instant>,
}

/// What the bucket held for a request that was sent `at`.
#[derive(Clone, Copy)]
struct Level {
    tokens: u32,
    at: Instant,
}

impl Account {
    pub fn new(rate: Rate) -> Self {
        Self {
            rate,
            deposits: 0,
            mode: Mode::default(),
            term: Duration::ZERO,
            level: None,
            denied: None,
            requests: 0,
            asked: 0,
            probing: false,
            lease: Lease::default(),
            debt: Debt::default(),
            paid: None,
            paying: None,
            paused_until: None,
        }
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = Mode { billed: mode.billed || self.mode.billed, ..mode };
        if mode.lease_ms > 0 {
            self.term = mode.lease();
        }
    }

    /// Whether a request is to be refused without asking.
    pub fn refuses(&self, cost: u32, conditions: Conditions, now: Instant) -> bool {
        if self.is_leased(cost, now) {
            return false;
        } else if self.debt_refuses(cost, conditions, now) {
            return true;
        } else if self.mode.cache_ms == 0 {
            return false;
        } else if self.debt.in_default && !conditions.silent && !self.is_in_arrears() {
            return self.available(now) < need(cost);
        }
        let Some(age) = self.denial_age(cost, now) else { return false };
        // One request goes ahead of the expiry, or all of a flood would go at it.
        let may_probe = !self.probing && conditions.is_due(age, self.mode.cache());
        !may_probe && !self.has_refilled(cost, conditions, now)
    }

    /// Notes that a request goes on the wire. Returns the tokens to give to [`Self::note_ended`].
    pub fn note_asked(&mut self, cost: u32, conditions: Conditions, now: Instant) -> u32 {
        self.requests += 1;
        let is_probe =
            self.denial_age(cost, now).is_some() && !self.has_refilled(cost, conditions, now);
        self.probing |= is_probe;
        // More than the bucket can hold is sure to be denied.
        let expected = if is_probe || cost > self.rate.limit { 0 } else { cost };
        self.asked += u64::from(expected);
        expected
    }

    pub fn note_ended(&mut self, expected: u32) {
        self.requests -= 1;
        self.asked -= u64::from(expected);
        self.probing = false;
    }

    /// Takes the figures for a request for `tokens` that was sent at `asked`.
    pub fn learn(&mut self, tokens: u32, usage: Usage, asked: Instant) {
        let mut remaining = self.rate.limit.saturating_sub(usage.used);
        if usage.deficit > 0 {
            remaining = remaining.min(tokens.saturating_sub(usage.deficit));
        }
        match &mut self.level {
            // Datagrams that were out together may have been decided in either order. The higher
            // figure could leave out a payment that is no longer owed.
            Some(level) if self.mode.billed && (asked < level.at || Some(asked) < self.paid) => {
                level.tokens = level.tokens.min(remaining);
            }
            Some(level) if asked < level.at => {}
            level => *level = Some(Level { tokens: remaining, at: asked }),
        }
    }

    /// Remembers that the bucket held only so many tokens.
    pub fn note_denied(&mut self, tokens: u32, asked: Instant) {
        if self.denied.is_none_or(|denied| denied.at <= asked) {
            self.denied = Some(Level { tokens, at: asked });
        }
    }

    /// Takes the news that the bucket had enough for a request that something else refused. Such
    /// requests take nothing, so they must not be left to use up what may be asked for.
    pub fn note_unspent(&mut self, asked: Instant) {
        self.denied.take_if(|denied| denied.at < asked);
    }

    /// What a client may count on: the bucket's tokens and those that this worker has bought, less
    /// what is spoken for. Debts can make it negative.
    pub fn balance(&self, now: Instant) -> f64 {
        let free = self.in_bucket(now) + f64::from(self.held(now)) - self.spoken_for();
        (free.max(0.0) - self.debt.tokens as f64).min(self.rate.limit.into())
    }

    /// Whether it holds nothing but figures.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.requests == 0
            && self.deposits == 0
            && self.debt.tokens == 0
            && self.paying.is_none()
            && !self.was_denied(now)
            && !self.lease.is_in_use(self.term, now)
    }

    /// Whether the figures tell in time that a bucket cannot meet a debt, and keep its headers true.
    pub fn has_useful_figures(&self, now: Instant) -> bool {
        (self.mode.credit > 0 || self.mode.billed) && self.in_bucket(now) < self.rate.limit.into()
    }

    /// `None` unless a denial is still remembered, at which the bucket lacked this cost too.
    fn denial_age(&self, cost: u32, now: Instant) -> Option<Duration> {
        let denied = self.denied.filter(|denied| denied.tokens < cost.max(1))?;
        Some(now - denied.at).filter(|&age| age < self.mode.cache())
    }

    /// Whether enough can have refilled since a denial for a request to be worth asking for.
    fn has_refilled(&self, cost: u32, conditions: Conditions, now: Instant) -> bool {
        self.available(now) >= need(cost) + self.reserve(cost, conditions)
    }

    fn was_denied(&self, now: Instant) -> bool {
        self.denial_age(u32::MAX, now).is_some()
    }

    /// The most that the bucket can hold for a new request, if it refills evenly.
    fn available(&self, now: Instant) -> f64 {
        let buying = self.paying.map_or(0, |order| order.buy);
        self.in_bucket(now) - self.spoken_for() - self.debt.tokens as f64 - f64::from(buying)
    }

    fn spoken_for(&self) -> f64 {
        self.asked as f64 + f64::from(self.deposits)
    }

    fn in_bucket(&self, now: Instant) -> f64 {
        let limit = f64::from(self.rate.limit);
        let refilled = |level: Level| f64::from(level.tokens) + self.refill(now - level.at);
        self.level.map_or(limit, refilled).min(limit)
    }

    fn refill(&self, time: Duration) -> f64 {
        time.as_secs_f64() * 1000.0 * f64::from(self.rate.limit) / f64::from(self.rate.window_ms)
    }
}

/// A request that costs nothing still needs the bucket to hold a token.
pub(crate) fn need(cost: u32) -> f64 {
    cost.max(1).into()
}
