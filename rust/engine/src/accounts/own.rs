//! The part of an account that stays with a worker.

use std::time::Duration;

use ratelimitly_host::Moment;

use super::lease::Lease;
use crate::count::Count;

/// Only its lease is lost when the worker dies.
#[derive(Default)]
pub(super) struct Own {
    pub lease: Lease,
    /// That of the latest request with a lease.
    pub term: Duration,
    /// For a zone with terms: the count that the lease is from, which takes back what is not spent.
    pub count: Option<Count>,
    /// The requests on the wire, and the tokens that they are expected to take.
    pub requests: u32,
    pub asked: u64,
    /// A request is on the wire only to learn whether the denial still holds.
    pub probing: bool,
    pub paying: Option<Order>,
    /// No payment starts before this.
    pub paused_until: Moment,
}

/// The tokens of one payment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Order {
    pub repay: u32,
    pub buy: u32,
    /// This payment covers the whole debt, as that stood when it was sent.
    pub in_full: bool,
}

impl Own {
    /// Take what is unspent first.
    pub fn is_idle(&self, now: Moment) -> bool {
        self.requests == 0
            && self.paying.is_none()
            && self.paused_until <= now
            && !self.lease.is_in_use(self.term, now)
    }

    /// What is to go back: the tokens that have lapsed, or `all` of them.
    pub fn take_unspent(&mut self, all: bool, now: Moment) -> Option<(Count, u32)> {
        let count = self.count?;
        let tokens = self.lease.take_lapsed(if all { Duration::ZERO } else { self.term }, now);
        (tokens > 0).then_some((count, tokens))
    }
}
