//! What ties a request's items to their accounts, before and after the wire.

use std::time::Instant;

use ratelimitly_decision::{By, Figures, Item, RetryAfter};
use ratelimitly_proto::Resource;

use crate::Accounts;
use crate::account::{Account, need};
use crate::lease::Lot;

/// What a request has to do with the accounts while it waits. It is reused, for its memory.
#[derive(Default)]
pub struct Claims {
    /// Each with the index of its item.
    pub(crate) list: Vec<(usize, Claim)>,
    /// `None` if the accounts had no part in the request.
    pub(crate) reviewed: Option<Instant>,
}

#[derive(Clone, Copy)]
pub(crate) enum Claim {
    /// These tokens go back if the request is refused.
    Leased(Lot),
    /// It was granted on credit, or costs nothing and was granted on the strength of a lease.
    Trusted,
    /// The item is on the wire. If it has an account, that expects it to take these tokens.
    Asked { expected: Option<u32> },
}

impl Accounts {
    /// Notes that an item which an account has granted goes on.
    pub(crate) fn spend(&mut self, item: &Item, claim: Claim, now: Instant) {
        let conditions = self.conditions;
        if let Some((resource, account)) = self.account_of(item) {
            if let Claim::Leased(lot) = claim {
                account.spend_leased(lot, now);
            }
            account.note_demand(resource.tokens, true, conditions, now);
        }
    }

    /// Gives a zone the figures of its account.
    pub(crate) fn show(&mut self, item: &mut Item, now: Instant) {
        if let Some((resource, account)) = self.account_of(item) {
            // A request's own deposit takes nothing from what its client has left.
            let balance = account.balance(now) + f64::from(item.deposit.is_some());
            let used = (f64::from(resource.rate.limit) - balance.floor()) as u32;
            item.figures = Some(Figures::Bucket(resource.answer(used, 0)));
        }
    }

    /// A zone's account, set to the zone's mode.
    pub(crate) fn account_of(&mut self, item: &Item) -> Option<(Resource, &mut Account)> {
        let resource = item.resource().filter(|_| !item.mode.is_off())?;
        let account = self.buckets.get_mut(&resource.id)?;
        account.set_mode(item.mode);
        Some((resource, account))
    }
}

/// Denies a zone, with the figures of an account that has this balance.
pub(crate) fn deny(item: &mut Item, by: By, balance: f64, account: &Account) {
    let Some(resource) = item.resource() else { return };
    let need = need(resource.tokens);
    let remaining = balance.floor().min(need - 1.0);
    let used = f64::from(resource.rate.limit) - remaining;
    item.figures = Some(Figures::Bucket(resource.answer(used as u32, (need - remaining) as u32)));
    let beyond = match item.retry_after {
        RetryAfter::Window => 0.0,
        RetryAfter::Refill => account.wait_beyond_balance(),
    };
    item.deny(by, need - balance + beyond);
}
