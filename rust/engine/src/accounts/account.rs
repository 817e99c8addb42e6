//! What a worker remembers about one bucket: when to refuse it, lend to it and pay for it.

use std::time::{Duration, Instant};

use ratelimitly_proto::{Rate, Usage};

use super::conditions::Conditions;
use super::debt::{Debt, MAX_PAYMENT, instalments};
use super::estimate::Estimate;
use super::lease::{Availability, Demand, Lease, Lot};
use crate::rule::Mode;

/// A lease covers this much demand, or four round trips if that is longer.
const COVER: Duration = Duration::from_millis(100);
/// While a bucket is exhausted, its refill is bought no more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(20);
/// Added to a debtor's wait: the next sweep pays the debt, and the reply takes a round trip.
const REPAYMENT_LAG: Duration = Duration::from_millis(500);
/// The pause after a payment that got no decision.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Account {
    estimate: Estimate,
    /// The requests in progress that cost nothing. Each counts as a token.
    reservations: u32,
    /// The mode of the latest request. Zones that share a bucket may differ in it.
    mode: Mode,
    /// That of the latest request with a lease.
    term: Duration,
    /// The requests on the wire, and the tokens that they are expected to take.
    requests: u32,
    asked: u64,
    /// A request is on the wire only to learn whether the denial still holds.
    probing: bool,
    lease: Lease,
    debt: Debt,
    paying: Option<Order>,
    /// No payment starts before this.
    paused_until: Option<Instant>,
}

/// Why an account is being asked whether a payment is due.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trigger {
    Request { cost: u32 },
    Reply,
    Time,
}

/// The tokens of one payment.
#[derive(Clone, Copy, Debug)]
struct Order {
    repay: u32,
    buy: u32,
    /// This payment covers the whole debt, as that stood when it was sent.
    in_full: bool,
}

impl Account {
    pub fn new(rate: Rate) -> Self {
        Self { estimate: Estimate::new(rate), ..Self::default() }
    }

    pub fn rate(&self) -> Rate {
        self.estimate.rate()
    }

    pub fn reserve(&mut self) {
        self.reservations += 1;
    }

    pub fn release(&mut self) {
        self.reservations -= 1;
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.mode =
            Mode { has_final_cost: mode.has_final_cost || self.mode.has_final_cost, ..mode };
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
        // Let one request refresh the cached denial early, to avoid a stampede.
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
        let expected = if is_probe || cost > self.rate().limit { 0 } else { cost };
        self.asked += u64::from(expected);
        expected
    }

    pub fn note_ended(&mut self, expected: u32) {
        self.requests -= 1;
        self.asked -= u64::from(expected);
        self.probing = false;
    }

    /// Takes the answer to a request for `tokens` that was sent at `asked`. `is_unspent` if the bucket
    /// had enough and something else refused the request, which shows that a denial no longer holds.
    pub fn learn(&mut self, tokens: u32, usage: Usage, is_unspent: bool, asked: Instant) {
        self.estimate.learn(tokens, usage, asked, self.mode.has_final_cost);
        if usage.deficit > 0 {
            self.estimate.note_denied(tokens.saturating_sub(usage.deficit), asked);
        } else if is_unspent {
            self.estimate.forget_denial(asked);
        }
    }

    /// What a client may count on: the bucket's tokens and those that this worker has bought, less
    /// what is spoken for. Debts can make it negative.
    pub fn balance(&self, now: Instant) -> f64 {
        let free = self.estimate.tokens(now) + f64::from(self.held(now)) - self.spoken_for();
        (free.max(0.0) - self.debt.tokens as f64).min(self.rate().limit.into())
    }

    /// Whether it holds nothing but its estimate.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.requests == 0
            && self.reservations == 0
            && self.debt.tokens == 0
            && self.paying.is_none()
            && !self.was_denied(now)
            && !self.lease.is_in_use(self.term, now)
    }

    /// Whether its estimate is worth keeping: it shows early that a debt cannot be met, and keeps
    /// quota headers true.
    pub fn has_useful_estimate(&self, now: Instant) -> bool {
        (self.mode.credit > 0 || self.mode.has_final_cost) && !self.estimate.is_full(now)
    }

    /// Whether the lease has what a request needs.
    pub fn is_leased(&self, cost: u32, now: Instant) -> bool {
        self.held(now) >= if cost == 0 { self.reservations + 1 } else { cost }
    }

    /// Sets tokens aside for a request, until [`Self::spend_leased`] or [`Self::return_leased`].
    pub fn take_leased(&mut self, cost: u32, now: Instant) -> Option<Lot> {
        let lot = self.lease.take(cost, self.mode.lease(), now)?;
        self.lease.set_aside += u64::from(cost);
        Some(lot)
    }

    pub fn spend_leased(&mut self, lot: Lot, now: Instant) {
        self.lease.set_aside -= u64::from(lot.tokens);
        self.lease.ran_dry |= self.lease.stock(self.mode.lease(), now) < lot.tokens.into();
    }

    pub fn return_leased(&mut self, lot: Lot, now: Instant) {
        self.lease.set_aside -= u64::from(lot.tokens);
        self.add_leased(lot, now);
    }

    /// Notes a request for which the bucket is wanted, and whether it has `spent` its cost.
    pub fn note_demand(&mut self, cost: u32, spent: bool, conditions: Conditions, now: Instant) {
        self.add_demand(Demand { requests: 1.0, tokens: cost.into() }, spent, conditions, now);
    }

    /// Returns whether the cost is now owed.
    pub fn take_credit(&mut self, cost: u32, now: Instant) -> bool {
        let trusted = !self.debt.in_default && self.denial_age(cost, now).is_none();
        let used = self.debt.tokens as f64 + f64::from(self.reservations);
        let within = used + need(cost) <= self.mode.credit.into();
        let allowed = trusted && within && self.available(now) >= need(cost);
        if allowed {
            self.debt.tokens += u64::from(cost);
        }
        allowed
    }

    pub fn return_credit(&mut self, cost: u32) {
        self.debt.reduce(cost.into());
    }

    /// Takes a final cost.
    pub fn owe(&mut self, tokens: u32, conditions: Conditions, now: Instant) {
        self.add_demand(Demand { requests: 0.0, tokens: tokens.into() }, true, conditions, now);
        self.debt.add_final_cost(tokens, self.rate(), now);
        self.repay_from_lease(now);
        if !conditions.silent {
            self.check_solvency(now);
        }
    }

    pub fn owed(&self) -> u32 {
        self.debt.tokens.try_into().unwrap_or(u32::MAX)
    }

    /// Whether unpaid final costs, or reservations, must refuse a request.
    pub fn debt_refuses(&self, cost: u32, conditions: Conditions, now: Instant) -> bool {
        // Replies round down, so the bucket may hold nearly a token more than the estimate.
        let lacks = || self.available(now) + 1.0 <= need(cost);
        self.is_in_arrears()
            && match (self.debt.in_default, conditions.silent) {
                // Other workers may spend the same refill, so only a granted payment shows that the debt is met.
                (true, false) => true,
                (true, true) | (false, false) => lacks(),
                // Nothing has confirmed the debt, so the fail policy decides.
                (false, true) => false,
            }
    }

    /// Corrects the tokens that a refused client is told to wait for: up, because a debt is paid a
    /// little late, and down by the reservations, which may well end without taking anything.
    pub fn wait_beyond_balance(&self) -> f64 {
        let lag = if self.is_in_arrears() { self.estimate.refill(REPAYMENT_LAG) } else { 0.0 };
        lag - f64::from(self.reservations)
    }

    /// While the servers are silent, a final cost is forgiven by the refill that a full bucket
    /// loses. While they answer it is not: other workers may be taking that refill for their debts.
    pub fn lapse(&mut self, conditions: Conditions, now: Instant) {
        if self.mode.has_final_cost && self.debt.tokens > 0 {
            let spills = conditions.silent && self.estimate.is_full(now);
            let beyond_credit = self.debt.tokens.saturating_sub(self.mode.credit.into());
            let most = if spills { beyond_credit } else { 0 };
            self.debt.lapse(most, self.rate(), now);
        }
    }

    /// Gives up the debt that is not on the wire yet. Returns the payments to make for it, now or never.
    pub fn write_off(&mut self) -> Vec<u32> {
        let is_plain = !self.debt.in_default && !self.is_in_arrears();
        let unsent = self.unsent_debt();
        self.debt.reduce(unsent);
        let tokens = unsent.min(self.rate().limit.into()) as u32;
        if is_plain && tokens > 0 { vec![tokens] } else { instalments(tokens).collect() }
    }

    /// Starts the payment that is due, if any is, and returns its tokens. Only a request leads to a
    /// purchase, so a burst that has ended leaves no tokens to lapse.
    pub fn order(&mut self, trigger: Trigger, conditions: Conditions, now: Instant) -> Option<u32> {
        // Pay at once what a reply has just shown to be there, before other workers take it.
        let urgent = trigger == Trigger::Reply && self.debt.in_default;
        let paused = self.paused_until.is_some_and(|until| now < until) && !urgent;
        if let Trigger::Request { cost } = trigger {
            self.lease.wanted_for = Some(cost);
        }
        // An unanswered payment may still have been charged, so repeating it could charge it twice.
        if self.paying.is_some() || paused || conditions.silent {
            return None;
        }
        let repay = self.repayment(trigger, now).min(self.owed()).min(MAX_PAYMENT);
        // Debts can keep a payment in flight all the time, so a purchase must be able to join one.
        let may_buy = repay > 0 || matches!(trigger, Trigger::Request { .. });
        let cost = self.lease.wanted_for.take().filter(|_| may_buy);
        let buy =
            cost.map_or(0, |cost| self.purchase(cost, conditions, now)).min(MAX_PAYMENT - repay);
        if repay == 0 && buy == 0 {
            return None;
        }
        if self.was_denied(now) || self.debt.in_default {
            self.paused_until = Some(now + LEAST_PAUSE);
        }
        self.lease.ran_dry &= buy == 0;
        self.paying = Some(Order { repay, buy, in_full: repay == self.owed() });
        Some(repay + buy)
    }

    /// Ends the payment that was sent at `asked`. One with no answer may have been charged, but
    /// it buys and repays nothing.
    pub fn handle_payment(&mut self, answer: Option<Usage>, asked: Instant, now: Instant) {
        let Some(order) = self.paying.take() else { return };
        let Some(usage) = answer else {
            self.paused_until = Some(now + RETRY_PAUSE);
            return;
        };
        let tokens = order.repay + order.buy;
        self.estimate.learn(tokens, usage, asked, self.mode.has_final_cost);
        self.estimate.note_paid(now);
        if usage.deficit == 0 {
            self.debt.reduce(self.debt.tokens.min(order.repay.into()));
            self.debt.in_default &= !order.in_full;
            self.add_leased(Lot { tokens: order.buy, bought: asked }, now);
        } else if usage.deficit >= tokens || usage.deficit > order.buy {
            // The denial is not just of an oversized purchase: the bucket is empty, or cannot meet the debt.
            self.debt.in_default = self.debt.tokens > 0;
            self.estimate.note_denied(tokens.saturating_sub(usage.deficit), asked);
        }
        self.check_solvency(now);
    }

    fn denial_age(&self, cost: u32, now: Instant) -> Option<Duration> {
        self.estimate.denial_age(cost, self.mode.cache(), now)
    }

    /// Whether enough can have refilled since a denial for a request to be worth asking for.
    fn has_refilled(&self, cost: u32, conditions: Conditions, now: Instant) -> bool {
        self.available(now) >= need(cost) + self.left_for_purchases(cost, conditions)
    }

    fn was_denied(&self, now: Instant) -> bool {
        self.denial_age(u32::MAX, now).is_some()
    }

    /// The most that the bucket can hold for a new request, if it refills evenly.
    fn available(&self, now: Instant) -> f64 {
        let buying = self.paying.map_or(0, |order| order.buy);
        self.estimate.tokens(now) - self.spoken_for() - self.debt.tokens as f64 - f64::from(buying)
    }

    fn spoken_for(&self) -> f64 {
        self.asked as f64 + f64::from(self.reservations)
    }

    fn add_demand(&mut self, demand: Demand, spent: bool, conditions: Conditions, now: Instant) {
        if self.mode.lease_ms > 0 {
            self.lease.note_demand(demand, self.cover(conditions), now);
            self.lease.note_spent(if spent { demand.tokens } else { 0.0 }, self.term, now);
        }
    }

    fn add_leased(&mut self, lot: Lot, now: Instant) {
        self.lease.add(lot, self.estimate.refill(self.term) as u32, self.term, now);
        self.repay_from_lease(now);
    }

    fn purchase(&self, cost: u32, conditions: Conditions, now: Instant) -> u32 {
        let term = self.mode.lease();
        let in_time = 2 * conditions.round_trip < term;
        if !in_time
            || self.estimate.known().is_none()
            || self.debt.in_default
            || !conditions.may_lease_or_lend()
        {
            return 0;
        }
        let bucket = Availability {
            available: self.available(now),
            limit: self.rate().limit.into(),
            in_a_term: self.estimate.refill(term),
            is_exhausted: self.denial_age(cost, now).is_some(),
        };
        self.lease.purchase(need(cost), bucket, term, self.cover(conditions), now)
    }

    /// The refill of an exhausted bucket that is left for purchases, so that requests need not
    /// wait for it one by one. A bucket that is too slow to be bought in batches has none.
    fn left_for_purchases(&self, cost: u32, conditions: Conditions) -> f64 {
        let pause = conditions.round_trip.max(LEAST_PAUSE);
        let batch = self.estimate.refill(pause);
        let buys = 4 * pause <= self.mode.lease() && conditions.may_lease_or_lend();
        if buys && batch >= 4.0 * need(cost) { 3.0 * batch } else { 0.0 }
    }

    fn cover(&self, conditions: Conditions) -> Duration {
        COVER.max(4 * conditions.round_trip).min(self.mode.lease() / 2)
    }

    fn held(&self, now: Instant) -> u32 {
        self.lease.held(self.mode.lease(), now)
    }

    /// Whether more is owed than credit alone can have run up.
    fn is_in_arrears(&self) -> bool {
        self.mode.has_final_cost && self.debt.tokens > self.mode.credit.into()
    }

    fn check_solvency(&mut self, now: Instant) {
        self.debt.in_default |=
            self.is_in_arrears() && self.estimate.tokens(now) < self.debt.tokens as f64;
    }

    fn unsent_debt(&self) -> u64 {
        self.debt.tokens.saturating_sub(self.paying.map_or(0, |order| order.repay).into())
    }

    fn repay_from_lease(&mut self, now: Instant) {
        let tokens = self.unsent_debt().min(self.held(now).into());
        if tokens > 0 && self.lease.take(tokens as u32, self.term, now).is_some() {
            self.debt.reduce(tokens);
            self.lease.ran_dry |= self.lease.stock(self.mode.lease(), now) == 0.0;
        }
    }

    /// The most to offer. A server charges all or nothing, so a debt in default is repaid as the
    /// bucket refills.
    fn repayment(&self, trigger: Trigger, now: Instant) -> u32 {
        if !self.debt.in_default {
            return self.rate().limit;
        }
        let estimate = self.estimate.tokens(now) as u32;
        match trigger {
            // Try the whole debt once in each `cache` period, because a server may refill all at once.
            Trigger::Request { .. } => estimate.max((!self.was_denied(now)).into()),
            Trigger::Time => estimate,
            // What refills during a round trip is not worth a datagram of its own.
            Trigger::Reply => {
                let known = self.estimate.known().unwrap_or(0);
                let worthwhile =
                    f64::from(known) >= self.estimate.refill(COVER).min(self.owed().into());
                if worthwhile { known } else { 0 }
            }
        }
    }
}

/// A request that costs nothing still needs the bucket to hold a token.
pub(super) fn need(cost: u32) -> f64 {
    cost.max(1).into()
}
