//! What a plan has taken from the accounts, and must confirm or give back after the wire.

use ratelimitly_host::Moment;

use super::account::{Account, need};
use super::lease::Lot;
use crate::item::{By, Item};
use crate::rule::RetryAfter;

/// It is reused from plan to plan, so that it allocates nothing.
#[derive(Default)]
pub(crate) struct Claims {
    /// Each with the index of its item.
    pub(super) list: Vec<(usize, Claim)>,
    /// `None` unless the accounts wait to learn from the request.
    pub(super) reviewed: Option<Moment>,
}

#[derive(Clone, Copy)]
pub(super) enum Claim {
    /// These tokens go back if the request is refused.
    Leased(Lot),
    /// It was granted on credit, or costs nothing and was granted on the strength of a lease.
    Trusted,
    /// The item is on the wire. If it has an account, that expects it to take these tokens.
    Asked { expected: Option<u32> },
}

impl Claims {
    pub fn are_open(&self) -> bool {
        self.reviewed.is_some()
    }
}

impl Claim {
    /// Notes that a request which the account has granted goes on.
    pub(super) fn spend(self, cost: u32, account: &mut Account) {
        if let Self::Leased(lot) = self {
            account.spend_leased(lot);
        }
        account.note_demand(cost, true);
    }
}

/// Gives a zone the usage that its account expects.
pub(super) fn show(item: &mut Item, account: &Account) {
    let Some(resource) = item.resource() else { return };
    // A request's own reservation takes nothing from what its client has left.
    let balance = account.balance() + f64::from(item.reservation().is_some());
    item.set_usage(account.usage(resource, balance.floor(), 0));
}

/// Denies a zone, with the usage of an account that has this balance.
pub(super) fn deny(item: &mut Item, by: By, balance: f64, account: &Account) {
    let Some(resource) = item.resource() else { return };
    let need = need(resource.tokens);
    let remaining = balance.floor().min(need - 1.0);
    item.set_usage(account.usage(resource, remaining, (need - remaining) as u32));
    let beyond = match item.retry_after {
        RetryAfter::Window if resource.periods().is_none() => 0.0,
        _ => account.wait_beyond_balance(),
    };
    item.deny(by, need - balance + beyond);
}
