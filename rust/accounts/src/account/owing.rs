//! How an account comes to owe, on credit or for final costs, and what follows from that.

use std::time::{Duration, Instant};

use super::{Account, need};
use crate::conditions::Conditions;
use crate::debt::instalments;
use crate::lease::Demand;

/// A debt in default is paid at the next sweep, and a round trip later that is known.
const REPAYMENT_LAG: Duration = Duration::from_millis(500);

impl Account {
    /// Returns whether the cost is now owed.
    pub fn take_credit(&mut self, cost: u32, now: Instant) -> bool {
        let trusted = !self.debt.in_default && self.denial_age(cost, now).is_none();
        let used = self.debt.tokens as f64 + f64::from(self.deposits);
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
        self.debt.add_final_cost(tokens, self.rate, now);
        self.repay_from_lease(now);
        if !conditions.silent {
            self.check_solvency(now);
        }
    }

    pub fn owed(&self) -> u32 {
        self.debt.tokens.try_into().unwrap_or(u32::MAX)
    }

    /// Whether final costs stand in a request's way.
    pub fn debt_refuses(&self, cost: u32, conditions: Conditions, now: Instant) -> bool {
        // Figures are rounded down, so the bucket may hold nearly a token more than they say.
        let lacks = || self.available(now) + 1.0 <= need(cost);
        self.is_in_arrears()
            && match (self.debt.in_default, conditions.silent) {
                // Other workers may be counting on the same refill, so only a payment tells.
                (true, false) => true,
                (true, true) | (false, false) => lacks(),
                // Nothing has confirmed the debt, so the fail policy decides.
                (false, true) => false,
            }
    }

    /// What a client must wait for besides the tokens that it lacks. A debt is paid a little after
    /// it has become payable, and requests in progress may well end without taking anything.
    pub fn wait_beyond_balance(&self) -> f64 {
        let lag = if self.is_in_arrears() { self.refill(REPAYMENT_LAG) } else { 0.0 };
        lag - f64::from(self.deposits)
    }

    /// While the servers are silent, a final cost is forgiven by the refill that a full bucket
    /// loses. While they answer it is not: other workers may be taking that refill for their debts.
    pub fn lapse(&mut self, conditions: Conditions, now: Instant) {
        if self.mode.billed && self.debt.tokens > 0 {
            let spills = conditions.silent && self.in_bucket(now) >= self.rate.limit.into();
            let beyond_credit = self.debt.tokens.saturating_sub(self.mode.credit.into());
            let most = if spills { beyond_credit } else { 0 };
            self.debt.lapse(most, self.rate, now);
        }
    }

    /// Gives up the debt that is not on the wire yet. Returns the payments to make for it, now or never.
    pub fn write_off(&mut self) -> Vec<u32> {
        let is_plain = !self.debt.in_default && !self.is_in_arrears();
        let unsent = self.unsent_debt();
        self.debt.reduce(unsent);
        let tokens = unsent.min(self.rate.limit.into()) as u32;
        if is_plain && tokens > 0 { vec![tokens] } else { instalments(tokens).collect() }
    }

    /// Whether more is owed than credit alone can have run up.
    pub(super) fn is_in_arrears(&self) -> bool {
        self.mode.billed && self.debt.tokens > self.mode.credit.into()
    }

    pub(super) fn check_solvency(&mut self, now: Instant) {
        self.debt.in_default |=
            self.is_in_arrears() && self.in_bucket(now) < self.debt.tokens as f64;
    }

    pub(super) fn unsent_debt(&self) -> u64 {
        self.debt.tokens.saturating_sub(self.paying.map_or(0, |order| order.repay).into())
    }

    pub(super) fn repay_from_lease(&mut self, now: Instant) {
        let tokens = self.unsent_debt().min(self.held(now).into());
        if tokens > 0 && self.lease.take(tokens as u32, self.term, now).is_some() {
            self.debt.reduce(tokens);
            self.lease.ran_dry |= self.stock(now) == 0.0;
        }
    }
}
