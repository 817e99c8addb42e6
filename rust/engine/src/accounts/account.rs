//! One bucket's account at one moment: when to refuse it, lend to it and pay for it.

use std::time::Duration;

use ratelimitly_host::Moment;
use ratelimitly_proto::{Resource, Restriction, Usage};
use ratelimitly_store::Bucket;

use super::conditions::{Conditions, Stage};
use super::debt::{Debt, MAX_PAYMENT};
use super::estimate::Estimate;
use super::lease::{Availability, Demand, Lot};
use super::own::{Order, Own};
use super::shared::Shared;
use crate::count::Count;
use crate::rule::Mode;

/// A lease covers this much demand, or four round trips if that is longer.
const COVER: Duration = Duration::from_millis(100);
/// While a bucket is exhausted, its refill is bought no more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(20);
/// Added to a debtor's wait: the next sweep pays the debt, and the reply takes a round trip.
const REPAYMENT_LAG: Duration = Duration::from_millis(500);
/// The pause after a payment that got no decision.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A worker leases at most this share of what a quota has left, so the last of it is asked for.
const SHARE_OF_A_QUOTA: f64 = 1.0 / 128.0;

pub(super) struct Account<'a> {
    shared: &'a mut Shared,
    own: &'a mut Own,
    /// A token for each of the host's requests in progress that cost nothing, and those of its
    /// adjustments that are on their way.
    reservations: u32,
    conditions: Conditions,
    now: Moment,
    /// The `lease` of the request in hand.
    lease: Duration,
    order: Option<Order>,
}

/// Why an account is being asked whether a payment is due.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trigger {
    Request { cost: u32 },
    Reply,
    Time,
}

impl<'a> Account<'a> {
    pub fn new(
        shared: &'a mut Shared,
        own: &'a mut Own,
        reservations: u32,
        conditions: Conditions,
        now: Moment,
    ) -> Self {
        Self { lease: own.term, shared, own, reservations, conditions, now, order: None }
    }

    /// The payment that [`Self::pay`] has started.
    pub fn into_order(self) -> Option<Order> {
        self.order
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.shared.estimate.set_mode(mode);
        self.shared.debt.set_mode(mode);
        self.lease = mode.lease();
        if mode.lease_ms > 0 {
            self.own.term = self.lease;
        }
    }

    /// Whether a request is to be refused without asking.
    pub fn refuses(&self, cost: u32) -> bool {
        let (cache, debt) = (self.estimate().cache(), self.debt());
        if self.is_leased(cost) && !debt.is_in_arrears() {
            return false;
        } else if self.debt_refuses(cost) {
            return true;
        } else if cache.is_zero() || self.is_leased(cost) {
            return false;
        } else if debt.is_in_default() && !self.conditions.silent && !debt.is_in_arrears() {
            return self.available() < need(cost);
        }
        let Some(age) = self.denial_age(cost) else { return false };
        // Let one request refresh the cached denial early, to avoid a stampede.
        let may_probe = !self.own.probing && self.conditions.is_due(age, cache);
        !may_probe && !self.has_refilled(cost)
    }

    /// Notes that a request goes on the wire. Returns the tokens to give to [`Self::note_ended`].
    pub fn note_asked(&mut self, cost: u32) -> u32 {
        let is_probe = self.denial_age(cost).is_some() && !self.has_refilled(cost);
        // More than the bucket can hold is sure to be denied.
        let expected = if is_probe || cost > self.estimate().rate().limit { 0 } else { cost };
        self.own.requests += 1;
        self.own.probing |= is_probe;
        self.own.asked += u64::from(expected);
        expected
    }

    /// The worker may have had no room to remember the request.
    pub fn note_ended(&mut self, expected: u32) {
        self.own.requests = self.own.requests.saturating_sub(1);
        self.own.asked = self.own.asked.saturating_sub(expected.into());
        self.own.probing = false;
    }

    /// Takes the answer to a request for `tokens` that was sent at `asked`. `is_unspent` if the bucket
    /// had enough and something else refused the request, which shows that a denial no longer holds.
    pub fn learn(&mut self, tokens: u32, usage: Usage, is_unspent: bool, asked: Moment) {
        self.heed_controls(usage, asked);
        let Shared { estimate, debt, .. } = &mut *self.shared;
        estimate.learn(tokens, usage, asked, debt.has_final_costs());
        if usage.deficit > 0 {
            estimate.note_denied(tokens.saturating_sub(usage.deficit), asked);
        } else if is_unspent {
            estimate.forget_denial(asked);
        }
    }

    /// Takes the answer to an adjustment. A read that was decided before it may still be on its way.
    pub fn note_adjusted(&mut self, usage: Usage, asked: Moment) {
        let Shared { estimate, debt, .. } = &mut *self.shared;
        debt.note_final_cost();
        if usage.status.is_some_and(|status| status.restriction != Restriction::Blocked) {
            estimate.learn(0, usage, asked, true);
            estimate.note_paid(self.now);
        }
    }

    /// For a bucket that this host is resetting.
    pub fn note_reset(&mut self) {
        self.shared.estimate.forget();
        self.shared.debt.forgive_from_before(self.now);
    }

    /// What a server would say of the bucket if it had so many tokens `remaining`.
    pub fn usage(&self, asked: Resource, remaining: f64, deficit: u32) -> Usage {
        self.estimate().usage(asked, remaining, deficit, self.now)
    }

    /// For a zone with terms: the count that leased tokens are from.
    pub fn leased_count(&self) -> Option<Count> {
        self.own.count
    }

    /// What a client may count on: the bucket's tokens and those that this worker has bought, less
    /// what is spoken for. Debts can make it negative.
    pub fn balance(&self) -> f64 {
        let free = self.estimate().tokens(self.now) + f64::from(self.held()) - self.spoken_for();
        (free.max(0.0) - self.debt().tokens() as f64).min(self.estimate().rate().limit.into())
    }

    /// Whether so many tokens leave one over what is spoken for and owed.
    pub fn fits_in(&self, tokens: u32) -> bool {
        self.spoken_for() + f64::from(self.owed()) + 1.0 <= tokens.into()
    }

    /// Whether the lease has what a request needs.
    pub fn is_leased(&self, cost: u32) -> bool {
        self.held() >= if cost == 0 { self.reservations.saturating_add(1) } else { cost }
    }

    /// Sets tokens aside for a request, until [`Self::spend_leased`] or [`Self::return_leased`].
    pub fn take_leased(&mut self, cost: u32) -> Option<Lot> {
        let lot = self.own.lease.take(cost, self.lease, self.now)?;
        self.own.lease.set_aside += u64::from(cost);
        Some(lot)
    }

    pub fn spend_leased(&mut self, lot: Lot) {
        let lease = &mut self.own.lease;
        lease.set_aside -= u64::from(lot.tokens);
        lease.ran_dry |= lease.stock(self.lease, self.now) < lot.tokens.into();
    }

    pub fn return_leased(&mut self, lot: Lot) {
        self.own.lease.set_aside -= u64::from(lot.tokens);
        self.add_leased(lot);
    }

    /// Notes a request for which the bucket is wanted, and whether it has `spent` its cost.
    pub fn note_demand(&mut self, cost: u32, spent: bool) {
        self.add_demand(Demand { requests: 1.0, tokens: cost.into() }, spent);
    }

    /// Returns whether the cost is now owed.
    pub fn take_credit(&mut self, cost: u32) -> bool {
        let trusted = !self.debt().is_in_default() && self.denial_age(cost).is_none();
        let used = self.debt().tokens() as f64 + f64::from(self.reservations);
        let within = used + need(cost) <= self.debt().credit().into();
        let allowed = trusted && within && self.available() >= need(cost);
        if allowed {
            self.shared.debt.add(cost, self.now);
        }
        allowed
    }

    pub fn return_credit(&mut self, cost: u32) {
        self.shared.debt.reduce(cost.into());
    }

    /// Takes a final cost.
    pub fn owe(&mut self, tokens: u32) {
        self.add_demand(Demand { requests: 0.0, tokens: tokens.into() }, true);
        self.shared.debt.add(Bucket::capped_final_cost(self.estimate().rate(), tokens), self.now);
        self.repay_from_lease();
        if !self.conditions.silent {
            self.check_solvency();
        }
    }

    pub fn owed(&self) -> u32 {
        self.debt().tokens().try_into().unwrap_or(u32::MAX)
    }

    /// Whether unpaid final costs, or reservations, must refuse a request.
    pub fn debt_refuses(&self, cost: u32) -> bool {
        // Replies round down, so the bucket may hold nearly a token more than the estimate.
        let lacks = || self.available() + 1.0 <= need(cost);
        self.debt().is_in_arrears()
            && match (self.debt().is_in_default(), self.conditions.silent) {
                // Other hosts may spend the same refill, so only a granted payment shows that the debt is met.
                (true, false) => true,
                (true, true) | (false, false) => lacks(),
                // Nothing has confirmed the debt, so the fail policy decides.
                (false, true) => false,
            }
    }

    /// Corrects the tokens that a refused client is told to wait for: up, because a debt is paid a
    /// little late, and down by the reservations, which may well end without taking anything.
    pub fn wait_beyond_balance(&self) -> f64 {
        let is_late = self.debt().is_in_arrears();
        let lag = if is_late { self.estimate().refill(REPAYMENT_LAG) } else { 0.0 };
        lag - f64::from(self.reservations)
    }

    /// Starts the payment that is due, if any is. Only a request leads to a purchase, so a burst that
    /// has ended leaves no tokens to lapse.
    pub fn pay(&mut self, trigger: Trigger) {
        // Pay at once what a reply has just shown to be there, before other hosts take it.
        let urgent = trigger == Trigger::Reply && self.debt().is_in_default();
        let paused = self.now < self.own.paused_until && !urgent;
        let has_left = match self.conditions.stage {
            Stage::Serving => false,
            Stage::Draining => true,
            // Other workers' credit would keep it paying until it was cut off.
            Stage::Exiting => trigger == Trigger::Reply && !urgent,
        };
        if let Trigger::Request { cost } = trigger {
            self.own.lease.wanted_for = Some(cost);
        }
        // An unanswered payment may still have been charged, so repeating it could charge it twice.
        if self.own.paying.is_some() || paused || has_left || self.conditions.silent {
            return;
        }
        let repay = self.repayment(trigger).min(self.owed()).min(MAX_PAYMENT);
        // Debts can keep a payment in flight all the time, so a purchase must be able to join one.
        let may_buy = repay > 0 || matches!(trigger, Trigger::Request { .. });
        let cost = self.own.lease.wanted_for.take().filter(|_| may_buy);
        let buy = cost.map_or(0, |cost| self.purchase(cost)).min(MAX_PAYMENT - repay);
        if repay == 0 && buy == 0 {
            return;
        }
        if self.estimate().was_denied(self.now) || self.debt().is_in_default() {
            self.own.paused_until = self.now + LEAST_PAUSE;
        }
        self.own.lease.ran_dry &= buy == 0;
        self.order = Some(Order { repay, buy, in_full: repay == self.owed() });
        self.own.paying = self.order;
    }

    /// Ends the payment that was sent at `asked`. One with no answer may have been charged, but
    /// it buys and repays nothing. A zone with terms has a `count`.
    ///
    /// Returns what it has paid of a debt that turns out to have been reset.
    pub fn handle_payment(
        &mut self,
        order: Order,
        answer: Option<Usage>,
        count: Option<Count>,
        asked: Moment,
    ) -> u32 {
        let was_reset = answer.is_some_and(|usage| self.heed_controls(usage, asked));
        let Shared { estimate, debt, .. } = &mut *self.shared;
        self.own.paying = None;
        if order.repay > 0 {
            debt.end_payment();
        }
        let Some(usage) = answer else {
            self.own.paused_until = self.now + RETRY_PAUSE;
            return 0;
        };
        let tokens = order.repay + order.buy;
        estimate.learn(tokens, usage, asked, debt.has_final_costs());
        estimate.note_paid(self.now);
        if usage.deficit == 0 {
            debt.reduce(order.repay.into());
            debt.set_in_default(debt.is_in_default() && !order.in_full);
            let generation = count.and_then(|count| count.generation).unwrap_or(0);
            let quota = usage.status.filter(|status| status.is_quota());
            let ends = quota.map(|quota| asked + Duration::from_millis(quota.left_ms));
            self.own.count = count;
            self.own.lease.move_to(generation, ends);
            self.add_leased(Lot { tokens: order.buy, bought: asked, generation });
        } else if count.is_some() {
            // Only the refusal of a client's own request is exact enough to remember.
            self.own.paused_until = self.now + LEAST_PAUSE;
        } else if usage.deficit >= tokens || usage.deficit > order.buy {
            // The denial is not just of an oversized purchase: the bucket is empty, or cannot meet the debt.
            debt.set_in_default(true);
            estimate.note_denied(tokens.saturating_sub(usage.deficit), asked);
        }
        self.check_solvency();
        if was_reset && usage.deficit == 0 { order.repay } else { 0 }
    }

    /// Drops a debt that a control has lifted, and returns whether that was a reset.
    fn heed_controls(&mut self, usage: Usage, asked: Moment) -> bool {
        let Some(status) = usage.status else { return false };
        if status.restriction == Restriction::Allowed {
            self.shared.debt.forgive_from_before(self.now);
        }
        let reset = status.reset_ago_ms.map(|ago_ms| asked - Duration::from_millis(ago_ms.into()));
        reset.is_some_and(|reset| self.shared.debt.forgive_from_before(reset))
    }

    fn estimate(&self) -> &Estimate {
        &self.shared.estimate
    }

    fn debt(&self) -> &Debt {
        &self.shared.debt
    }

    fn denial_age(&self, cost: u32) -> Option<Duration> {
        self.estimate().denial_age(cost, self.now)
    }

    /// Whether enough can have refilled since a denial for a request to be worth asking for.
    fn has_refilled(&self, cost: u32) -> bool {
        self.available() >= need(cost) + self.left_for_purchases(cost)
    }

    /// The most that the bucket can hold for a new request, if it refills evenly.
    fn available(&self) -> f64 {
        let buying = self.own.paying.map_or(0, |order| order.buy);
        let taken = self.spoken_for() + self.debt().tokens() as f64 + f64::from(buying);
        self.estimate().tokens(self.now) - taken
    }

    fn spoken_for(&self) -> f64 {
        self.own.asked as f64 + f64::from(self.reservations)
    }

    fn add_demand(&mut self, demand: Demand, spent: bool) {
        if !self.lease.is_zero() {
            let (cover, spent) = (self.cover(), if spent { demand.tokens } else { 0.0 });
            self.own.lease.note_demand(demand, cover, self.now);
            self.own.lease.note_spent(spent, self.own.term, self.now);
        }
    }

    fn add_leased(&mut self, lot: Lot) {
        let is_quota = self.estimate().is_quota();
        let most = if is_quota { u32::MAX } else { self.estimate().refill(self.own.term) as u32 };
        self.own.lease.add(lot, most, self.own.term, self.now);
        self.repay_from_lease();
    }

    fn purchase(&self, cost: u32) -> u32 {
        let in_time = 2 * self.conditions.round_trip < self.lease;
        if !in_time
            || self.estimate().known().is_none()
            || self.debt().is_in_default()
            || !self.conditions.may_lease_or_lend()
        {
            return 0;
        }
        let bucket = Availability {
            available: self.available(),
            limit: self.estimate().rate().limit.into(),
            in_a_term: match self.estimate().is_quota() {
                true => SHARE_OF_A_QUOTA * self.available(),
                false => self.estimate().refill(self.lease),
            },
            is_exhausted: self.denial_age(cost).is_some(),
        };
        self.own.lease.purchase(need(cost), bucket, self.lease, self.cover(), self.now)
    }

    /// The refill of an exhausted bucket that is left for purchases, so that requests need not
    /// wait for it one by one. A bucket that is too slow to be bought in batches has none.
    fn left_for_purchases(&self, cost: u32) -> f64 {
        let pause = self.conditions.round_trip.max(LEAST_PAUSE);
        let batch = self.estimate().refill(pause);
        let buys = 4 * pause <= self.lease && self.conditions.may_lease_or_lend();
        if buys && batch >= 4.0 * need(cost) { 3.0 * batch } else { 0.0 }
    }

    fn cover(&self) -> Duration {
        COVER.max(4 * self.conditions.round_trip).min(self.lease / 2)
    }

    fn held(&self) -> u32 {
        self.own.lease.held(self.lease, self.now)
    }

    fn check_solvency(&mut self) {
        let Shared { estimate, debt, .. } = &mut *self.shared;
        if debt.is_in_arrears() && estimate.tokens(self.now) < debt.tokens() as f64 {
            debt.set_in_default(true);
        }
    }

    fn repay_from_lease(&mut self) {
        let tokens = self.debt().unsent().min(self.held().into());
        let lease = &mut self.own.lease;
        if tokens > 0 && lease.take(tokens as u32, self.own.term, self.now).is_some() {
            self.shared.debt.reduce(tokens);
            lease.ran_dry |= lease.stock(self.lease, self.now) == 0.0;
        }
    }

    /// The most to offer for the debt.
    fn repayment(&self, trigger: Trigger) -> u32 {
        if self.debt().tokens() == 0 || self.debt().is_being_paid() {
            return 0;
        }
        let estimate = self.estimate();
        match trigger {
            // Ask once in each `cache` period whatever the estimate, because a server may refill all at once.
            Trigger::Request { .. } if self.debt().is_in_default() => {
                (estimate.tokens(self.now) as u32).max((!estimate.was_denied(self.now)).into())
            }
            // What refills during a round trip is not worth a datagram of its own.
            Trigger::Reply if self.debt().is_in_default() => {
                let known = estimate.known().unwrap_or(0);
                let worthwhile = f64::from(known) >= estimate.refill(COVER).min(self.owed().into());
                if worthwhile { known } else { 0 }
            }
            _ => self.shared.worth_paying(self.now),
        }
    }
}

/// A request that costs nothing still needs the bucket to hold a token.
pub(super) fn need(cost: u32) -> f64 {
    cost.max(1).into()
}
