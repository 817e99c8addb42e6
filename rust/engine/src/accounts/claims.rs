//! What a plan has taken from the accounts, and must confirm or give back after the wire.

use std::time::Instant;

use ratelimitly_proto::Resource;

use super::Accounts;
use super::account::{Account, need};
use super::lease::Lot;
use crate::item::{By, Item};
use crate::rule::RetryAfter;

/// It is reused from plan to plan, so that it allocates nothing.
#[derive(Default)]
pub(crate) struct Claims {
    /// Each with the index of its item.
    pub(super) list: Vec<(usize, Claim)>,
    /// `None` if the accounts had no part in the request.
    pub(super) reviewed: Option<Instant>,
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

impl Accounts {
    /// Notes that an item which an account has granted goes on.
    pub(super) fn spend(&mut self, item: &Item, claim: Claim, now: Instant) {
        let conditions = self.conditions;
        if let Some((resource, account)) = self.account_of(item) {
            if let Claim::Leased(lot) = claim {
                account.spend_leased(lot, now);
            }
            account.note_demand(resource.tokens, true, conditions, now);
        }
    }

    /// Gives a zone the usage that its account expects.
    pub(super) fn show(&mut self, item: &mut Item, now: Instant) {
        if let Some((resource, account)) = self.account_of(item) {
            // A request's own reservation takes nothing from what its client has left.
            let balance = account.balance(now) + f64::from(item.reservation().is_some());
            let used = (f64::from(resource.rate.limit) - balance.floor()) as u32;
            item.set_usage(resource.answer(used, 0));
        }
    }

    /// A zone's account, set to the zone's mode.
    pub(super) fn account_of(&mut self, item: &Item) -> Option<(Resource, &mut Account)> {
        let resource = item.resource().filter(|_| !item.mode.is_off())?;
        let account = self.buckets.get_mut(&resource.id)?;
        account.set_mode(item.mode);
        Some((resource, account))
    }
}

/// Denies a zone, with the usage of an account that has this balance.
pub(super) fn deny(item: &mut Item, by: By, balance: f64, account: &Account) {
    let Some(resource) = item.resource() else { return };
    let need = need(resource.tokens);
    let remaining = balance.floor().min(need - 1.0);
    let used = f64::from(resource.rate.limit) - remaining;
    item.set_usage(resource.answer(used as u32, (need - remaining) as u32));
    let beyond = match item.retry_after {
        RetryAfter::Window => 0.0,
        RetryAfter::Refill => account.wait_beyond_balance(),
    };
    item.deny(by, need - balance + beyond);
}
