//! What a worker remembers about one bucket.

use std::time::{Duration, Instant};

use ratelimitly_decision::Mode;
use ratelimitly_proto::{Rate, Usage};

use crate::conditions::Conditions;
use crate::lease::{Lease, Lot};

/// A lease covers this much demand, or four round trips if that is longer.
const COVER: Duration = Duration::from_millis(100);
/// While a bucket is exhausted, its refill is bought no more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(20);
/// After a payment that got no decision.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Account {
    pub rate: Rate,
    /// Of the latest request. Zones that share a bucket may differ in it.
    pub mode: Mode,
    level: Option<Level>,
    /// When the latest request that was denied had been sent.
    denied: Option<Instant>,
    /// The requests on the wire, and the tokens that they are expected to take.
    requests: u32,
    asked: u32,
    /// A request is on the wire only to learn whether the denial still holds.
    probing: bool,
    lease: Lease,
    /// Admitted on credit and not confirmed, whether or not a payment is on its way.
    owed: u16,
    /// A payment was denied, and the debt has not been repaid since.
    in_default: bool,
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

/// The tokens of one payment. Their sum fits a resource.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    repay: u16,
    buy: u16,
}

impl Account {
    pub fn new(rate: Rate) -> Self {
        Self {
            rate,
            mode: Mode::default(),
            level: None,
            denied: None,
            requests: 0,
            asked: 0,
            probing: false,
            lease: Lease::default(),
            owed: 0,
            in_default: false,
            paying: None,
            paused_until: None,
        }
    }

    /// Whether a request is to be refused without asking.
    pub fn refuses(&self, cost: u16, conditions: Conditions, now: Instant) -> bool {
        if self.mode.cache_ms == 0 || self.held(now) >= cost.into() {
            return false;
        }
        if self.in_default && !conditions.silent {
            return self.available(now) < cost.into();
        }
        let Some(age) = self.denial_age(now) else { return false };
        // One request goes ahead of the expiry, or all of a flood would go at it.
        let may_probe = !self.probing && conditions.is_due(age, self.mode.cache());
        !may_probe && self.available(now) < f64::from(cost) + self.reserve(cost, conditions)
    }

    pub fn take_leased(&mut self, cost: u16, now: Instant) -> Option<Lot> {
        self.lease.take(cost.into(), self.mode.lease(), now)
    }

    pub fn add_leased(&mut self, lot: Lot, now: Instant) {
        let term = self.mode.lease();
        self.lease.add(lot, self.refill(term) as u32, term, now);
    }

    pub fn note_demand(&mut self, cost: u16, conditions: Conditions, now: Instant) {
        if self.mode.lease_ms > 0 {
            self.lease.note_demand(cost, self.cover(conditions), now);
        }
    }

    /// Returns whether the cost is now owed.
    pub fn take_credit(&mut self, cost: u16, now: Instant) -> bool {
        let trusted = !self.in_default && self.denial_age(now).is_none();
        let within = cost <= self.mode.credit.saturating_sub(self.owed);
        let allowed = trusted && within && self.available(now) >= cost.into();
        if allowed {
            self.owed += cost;
        }
        allowed
    }

    pub fn return_credit(&mut self, cost: u16) {
        self.owed -= cost;
    }

    /// Notes that a request goes on the wire. Returns the tokens to give to [`Self::note_ended`].
    pub fn note_asked(&mut self, cost: u16, conditions: Conditions, now: Instant) -> u16 {
        self.requests += 1;
        let is_probe = self.denial_age(now).is_some()
            && self.available(now) < f64::from(cost) + self.reserve(cost, conditions);
        self.probing |= is_probe;
        let expected = if is_probe { 0 } else { cost };
        self.asked += u32::from(expected);
        expected
    }

    pub fn note_ended(&mut self, expected: u16) {
        self.requests -= 1;
        self.asked -= u32::from(expected);
        self.probing = false;
    }

    /// Takes the figures for a request for `tokens` that was sent at `asked`.
    pub fn learn(&mut self, tokens: u16, usage: Usage, asked: Instant) {
        let mut remaining = self.rate.limit.saturating_sub(usage.used);
        if usage.deficit > 0 {
            remaining = remaining.min(tokens.saturating_sub(usage.deficit).into());
        }
        if self.level.is_none_or(|level| level.at <= asked) {
            self.level = Some(Level { tokens: remaining, at: asked });
        }
    }

    pub fn note_denied(&mut self, asked: Instant) {
        self.denied = self.denied.max(Some(asked));
    }

    /// What a client may count on: the bucket's tokens, and those that this worker has bought.
    pub fn remaining(&self, now: Instant) -> u32 {
        let buying = self.paying.map_or(0, |order| order.buy);
        let own = f64::from(self.held(now)) + f64::from(buying);
        ((self.available(now) + own) as u32).min(self.rate.limit)
    }

    /// Starts the payment that is due, if any is. Only a request, whose `cost` is given, leads to
    /// a purchase, so a burst that has ended leaves no tokens to lapse.
    pub fn order(
        &mut self,
        cost: Option<u16>,
        conditions: Conditions,
        now: Instant,
    ) -> Option<Order> {
        let paused = self.paused_until.is_some_and(|until| now < until) && !conditions.closing;
        if self.paying.is_some() || paused {
            return None;
        }
        let repay = self.repayment(cost.is_some(), now);
        let buy = cost.map_or(0, |cost| self.purchase(cost, conditions, now)).min(u16::MAX - repay);
        if repay == 0 && buy == 0 {
            return None;
        }
        if self.denial_age(now).is_some() {
            self.paused_until = Some(now + LEAST_PAUSE);
        }
        self.lease.ran_dry &= buy == 0;
        self.paying = Some(Order { repay, buy });
        self.paying
    }

    /// Ends the payment that was sent at `asked`. One with no answer may have been charged, but
    /// it buys and repays nothing.
    pub fn handle_payment(&mut self, answer: Option<Usage>, asked: Instant, now: Instant) {
        let Some(order) = self.paying.take() else { return };
        let Some(usage) = answer else {
            self.paused_until = Some(now + RETRY_PAUSE);
            return;
        };
        self.learn(order.tokens(), usage, asked);
        if usage.deficit == 0 {
            self.owed -= order.repay;
            self.in_default &= self.owed > 0;
            self.add_leased(Lot { tokens: order.buy.into(), bought: asked }, now);
        } else if usage.deficit >= order.tokens() || usage.deficit > order.buy {
            // More than a purchase was too large: the bucket is empty, or cannot meet the debt.
            self.in_default = self.owed > 0;
            self.note_denied(asked);
        }
    }

    /// Gives up the debt that waits behind a payment on the wire, for a worker that will not see
    /// the reply and must pay it now or never.
    pub fn write_off(&mut self) -> u16 {
        let Some(order) = self.paying.filter(|_| !self.in_default) else { return 0 };
        std::mem::replace(&mut self.owed, order.repay) - order.repay
    }

    /// Whether it holds nothing but figures.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.requests == 0
            && self.owed == 0
            && self.paying.is_none()
            && self.denial_age(now).is_none()
            && !self.lease.is_in_use(self.mode.lease(), now)
    }

    /// Whether the figures keep credit from a bucket that is running out, and its headers true.
    pub fn has_useful_figures(&self, now: Instant) -> bool {
        self.mode.credit > 0 && self.in_bucket(now) < self.rate.limit.into()
    }

    /// A server charges all or nothing, so a debt in default is repaid as the bucket refills. A
    /// request also tries once in each `cache`, because a server may refill all at once.
    fn repayment(&self, by_request: bool, now: Instant) -> u16 {
        if !self.in_default {
            return self.owed;
        }
        let least = u16::from(by_request && self.denial_age(now).is_none());
        (self.in_bucket(now) as u16).max(least).min(self.owed)
    }

    fn purchase(&self, cost: u16, conditions: Conditions, now: Instant) -> u16 {
        let (term, cost) = (self.mode.lease(), f64::from(cost));
        let in_time = 2 * conditions.round_trip < term;
        if !in_time || self.level.is_none() || self.in_default || !conditions.allow_dealings() {
            return 0;
        }
        // Requests that wait come more slowly, so a lease that ran dry has seen too little demand.
        let exhausted = self.denial_age(now).is_some();
        let growth = if self.lease.ran_dry && !exhausted { 3.0 } else { 1.0 };
        let demand = self.lease.demand(self.cover(conditions), now);
        let wanted = (growth * demand).min(self.refill(term));
        // Other workers need their part of the bucket. Once it is exhausted, what is bought is
        // sure to be spent, and a small part would leave the refill lying there.
        let parts = if exhausted { 2.0 } else { 8.0 };
        let target = wanted.min(self.available(now) / parts);
        let held = f64::from(self.held(now));
        if demand.min(wanted) < 2.0 * cost || target - held < cost || held > wanted / 2.0 {
            return 0;
        }
        (target - held) as u16
    }

    /// The refill of an exhausted bucket that is left for purchases, so that requests need not
    /// wait for it one by one. A bucket that is too slow to be bought in batches has none.
    fn reserve(&self, cost: u16, conditions: Conditions) -> f64 {
        let pause = conditions.round_trip.max(LEAST_PAUSE);
        let batch = self.refill(pause);
        let buys = 4 * pause <= self.mode.lease() && conditions.allow_dealings();
        if buys && batch >= 4.0 * f64::from(cost) { 3.0 * batch } else { 0.0 }
    }

    fn cover(&self, conditions: Conditions) -> Duration {
        COVER.max(4 * conditions.round_trip).min(self.mode.lease() / 2)
    }

    fn held(&self, now: Instant) -> u32 {
        self.lease.held(self.mode.lease(), now)
    }

    /// `None` unless a denial is still remembered.
    fn denial_age(&self, now: Instant) -> Option<Duration> {
        self.denied.map(|denied| now - denied).filter(|&age| age < self.mode.cache())
    }

    /// The most that the bucket can hold for a new request, if it refills evenly.
    fn available(&self, now: Instant) -> f64 {
        let buying = self.paying.map_or(0, |order| order.buy);
        self.in_bucket(now) - f64::from(self.asked) - f64::from(self.owed) - f64::from(buying)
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

impl Order {
    pub fn tokens(self) -> u16 {
        self.repay + self.buy
    }
}
