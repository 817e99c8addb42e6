//! How an account spends its lease, and how much it buys.

use std::time::{Duration, Instant};

use super::{Account, COVER, LEAST_PAUSE, need};
use crate::conditions::Conditions;
use crate::lease::{Demand, Lot};

/// The share of its limit above which a bucket can spare tokens that may lapse.
const NEARLY_FULL: f64 = 0.9;

impl Account {
    /// Whether the lease has what a request needs.
    pub fn is_leased(&self, cost: u32, now: Instant) -> bool {
        self.held(now) >= if cost == 0 { self.deposits + 1 } else { cost }
    }

    /// Sets tokens aside for a request, until [`Self::spend_leased`] or [`Self::return_leased`].
    pub fn take_leased(&mut self, cost: u32, now: Instant) -> Option<Lot> {
        let lot = self.lease.take(cost, self.mode.lease(), now)?;
        self.lease.set_aside += u64::from(cost);
        Some(lot)
    }

    pub fn spend_leased(&mut self, lot: Lot, now: Instant) {
        self.lease.set_aside -= u64::from(lot.tokens);
        self.lease.ran_dry |= self.stock(now) < lot.tokens.into();
    }

    pub fn return_leased(&mut self, lot: Lot, now: Instant) {
        self.lease.set_aside -= u64::from(lot.tokens);
        self.add_leased(lot, now);
    }

    /// Notes a request for which the bucket is wanted, and whether it has `spent` its cost.
    pub fn note_demand(&mut self, cost: u32, spent: bool, conditions: Conditions, now: Instant) {
        self.add_demand(Demand { requests: 1.0, tokens: cost.into() }, spent, conditions, now);
    }

    pub(super) fn add_demand(
        &mut self,
        demand: Demand,
        spent: bool,
        conditions: Conditions,
        now: Instant,
    ) {
        if self.mode.lease_ms > 0 {
            self.lease.note_demand(demand, self.cover(conditions), now);
            self.lease.note_spent(if spent { demand.tokens } else { 0.0 }, self.term, now);
        }
    }

    pub(super) fn add_leased(&mut self, lot: Lot, now: Instant) {
        self.lease.add(lot, self.refill(self.term) as u32, self.term, now);
        self.repay_from_lease(now);
    }

    pub(super) fn purchase(&self, cost: u32, conditions: Conditions, now: Instant) -> u32 {
        let exhausted = self.denial_age(cost, now).is_some();
        let (term, cost) = (self.mode.lease(), need(cost));
        let in_time = 2 * conditions.round_trip < term;
        if !in_time || self.level.is_none() || self.debt.in_default || !conditions.allow_dealings()
        {
            return 0;
        }
        // Requests that wait come more slowly, so a lease that ran dry has seen too little demand.
        let growth = if self.lease.ran_dry && !exhausted { 3.0 } else { 1.0 };
        let demand = self.lease.demand(self.cover(conditions), now);
        let wanted = (growth * demand.tokens).min(self.refill(term));
        // Other workers need their part of the bucket. Once it is exhausted, what is bought is
        // sure to be spent, and a small part would leave the refill lying there.
        let parts = if exhausted { 2.0 } else { 8.0 };
        // Tokens that lapse are lost. That does no harm to a bucket that is nearly full, and any
        // other risks only a part of what has really been spent.
        let surplus = (self.available(now) - NEARLY_FULL * f64::from(self.rate.limit)) / 4.0;
        let target = wanted.min(self.available(now) / parts).min(surplus.max(self.lease.stake));
        let held = self.stock(now);
        let is_hot = demand.requests >= 2.0 && wanted.min(demand.tokens) >= 2.0 * cost;
        if !is_hot || target - held < cost || held > wanted / 2.0 {
            return 0;
        }
        (target - held) as u32
    }

    /// The refill of an exhausted bucket that is left for purchases, so that requests need not
    /// wait for it one by one. A bucket that is too slow to be bought in batches has none.
    pub(super) fn reserve(&self, cost: u32, conditions: Conditions) -> f64 {
        let pause = conditions.round_trip.max(LEAST_PAUSE);
        let batch = self.refill(pause);
        let buys = 4 * pause <= self.mode.lease() && conditions.allow_dealings();
        if buys && batch >= 4.0 * need(cost) { 3.0 * batch } else { 0.0 }
    }

    fn cover(&self, conditions: Conditions) -> Duration {
        COVER.max(4 * conditions.round_trip).min(self.mode.lease() / 2)
    }

    /// The leased tokens, with those that are set aside and may come back.
    pub(super) fn stock(&self, now: Instant) -> f64 {
        f64::from(self.held(now)) + self.lease.set_aside as f64
    }

    pub(super) fn held(&self, now: Instant) -> u32 {
        self.lease.held(self.mode.lease(), now)
    }
}
