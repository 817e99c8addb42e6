//! The part of an account that is in host memory.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::{Key, Moment, Record};
use ratelimitly_proto::Rate;

use super::debt::Debt;
use super::estimate::Estimate;

/// A debt in default is paid once this much has refilled, unless half a bucket or all of it comes sooner.
const WORTH_PAYING: Duration = Duration::from_secs(5);
/// No reply is later than this.
const STRAGGLERS: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Shared {
    key: Key,
    pub estimate: Estimate,
    pub debt: Debt,
}

impl Record for Shared {
    fn key(&self) -> Key {
        self.key
    }
}

impl Shared {
    pub fn new(key: Key, rate: Rate, servers: u32) -> Self {
        Self { key, estimate: Estimate::new(rate), debt: Debt::new(servers) }
    }

    /// Whether forgetting it would change nothing. With credit or final costs the estimate shows
    /// early that a debt cannot be met, and keeps quota headers true.
    pub fn is_idle(&self, now: Moment) -> bool {
        self.debt.tokens() == 0
            && !self.debt.is_being_paid()
            && !self.estimate.was_denied(now)
            && !self.estimate.serves_a_lease(now)
            && (!self.debt.may_arise() || self.estimate.is_full(now))
    }

    /// A full table forgets the account for which this is least. The servers know all but the debt,
    /// so one that has none comes first.
    pub fn worth(&self, now: Moment) -> f64 {
        let limit = f64::from(self.estimate.rate().limit.max(1));
        if self.debt.tokens() > 0 {
            return 3.0 + self.debt.tokens() as f64 / limit;
        } else if self.is_idle(now) {
            return 0.0;
        }
        // A reply that is still on its way may have left out that payment.
        let was_just_paid = self.debt.has_final_costs() && self.estimate.paid_ago(now) < STRAGGLERS;
        if was_just_paid { 3.0 } else { 2.0 - self.estimate.tokens(now) / limit }
    }

    /// The most to offer when only time has passed. A server charges all or nothing, so a debt in
    /// default is repaid as the bucket refills, and before it can overflow.
    pub fn worth_paying(&self, now: Moment) -> u32 {
        let limit = self.estimate.rate().limit;
        if !self.debt.is_in_default() {
            return limit;
        }
        let enough = self.estimate.refill(WORTH_PAYING).min(f64::from(limit) / 2.0);
        let tokens = self.estimate.tokens(now);
        if tokens >= enough.min(self.debt.tokens() as f64) { tokens as u32 } else { 0 }
    }
}
