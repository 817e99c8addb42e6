//! The accounts while the host's lock is held: finding one, and keeping it or letting it go.

use ratelimitly_host::{Host, Key, Locked, Moment};
use ratelimitly_proto::{Id, Resource};

use super::Accounts;
use super::account::Account;
use super::own::Own;
use super::shared::Shared;
use crate::item::Item;
use crate::reservations::Reservations;

/// A worker that leases this many buckets leases no more.
const MAX_OWN: usize = 65_536;

pub(crate) struct Ledger<'a> {
    pub(super) accounts: &'a mut Accounts,
    pub(super) reservations: &'a mut Reservations,
    pub(super) host: &'a Host,
    pub(super) memory: Locked<'a>,
    pub(super) now: Moment,
}

impl Ledger<'_> {
    /// Lets `work` change a bucket's account, and starts any payment that it orders. Every bucket
    /// has one, but only those that remember something take room.
    pub(super) fn with<R>(
        &mut self,
        resource: Resource,
        work: impl FnOnce(&mut Account) -> R,
    ) -> R {
        let index = self.accounts.shared.find(&self.memory, self.key(resource.id));
        self.change(index, resource, work)
    }

    /// The same, if the account remembers anything.
    pub(super) fn with_known<R>(
        &mut self,
        resource: Resource,
        work: impl FnOnce(&mut Account) -> R,
    ) -> Option<R> {
        let index = self.accounts.shared.find(&self.memory, self.key(resource.id));
        let is_known = index.is_some() || self.accounts.own.contains_key(&resource.id);
        is_known.then(|| self.change(index, resource, work))
    }

    /// The same for a zone that has a mode, to which the account is set.
    pub(super) fn with_zone<R>(
        &mut self,
        item: &mut Item,
        work: impl FnOnce(&mut Account, &mut Item, u32) -> R,
    ) -> Option<R> {
        let resource = item.resource().filter(|_| !item.mode.is_off())?;
        self.with_known(resource, |account| {
            account.set_mode(item.mode);
            work(account, item, resource.tokens)
        })
    }

    /// Counts the item's request as a token of its bucket. Returns whether there was room to.
    pub(super) fn reserve(&mut self, item: &mut Item, bucket: Id) -> bool {
        let key = Id(self.key(bucket));
        self.reservations.reserve(&mut self.memory, item, key)
    }

    /// Whether the bucket's account can be kept without forgiving any debt.
    pub(super) fn has_room(&mut self, bucket: Id) -> bool {
        let key = self.key(bucket);
        self.accounts.shared.find(&self.memory, key).is_some() || self.make_room(key, false)
    }

    /// Turns a bucket's ID into its account's key, and back.
    pub(super) fn key(&self, bucket: Id) -> Key {
        (u128::from_le_bytes(bucket.0) ^ u128::from(self.accounts.servers)).to_le_bytes()
    }

    fn change<R>(
        &mut self,
        index: Option<usize>,
        resource: Resource,
        work: impl FnOnce(&mut Account) -> R,
    ) -> R {
        let (key, now) = (self.key(resource.id), self.now);
        let untold = resource.terms.map_or(0, |_| self.untold(resource.id));
        let Accounts { shared: table, own: owns, conditions, servers, .. } = &mut *self.accounts;
        let stored = index.map(|index| table.get(&self.memory, index));
        let mut shared =
            stored.copied().unwrap_or_else(|| Shared::new(key, resource.rate, *servers));
        let had_debt = shared.debt.tokens() > 0;
        shared.debt.forget_payer_unless(|payer| self.host.is_alive(payer));

        let mut fresh = None;
        let own = owns.get_mut(&resource.id).unwrap_or_else(|| fresh.insert(Own::default()));
        let reservations = self.memory.reserved(Id(key)).saturating_add(untold);
        let mut account = Account::new(&mut shared, own, reservations, *conditions, now);
        let result = work(&mut account);
        let order = account.into_order();
        if let Some(own) = fresh.filter(|own| !own.is_idle(now) && owns.len() < MAX_OWN) {
            owns.insert(resource.id, own);
        }

        if let Some(order) = order {
            shared.debt.begin_payment(order.repay, self.host.seat());
            self.accounts.start_order(resource, order, now);
        }
        if shared.debt.tokens() > 0 && !had_debt {
            self.note_new_debt();
        }
        self.store(index, shared);
        result
    }

    fn store(&mut self, index: Option<usize>, shared: Shared) {
        let (table, memory) = (&self.accounts.shared, &mut self.memory);
        match index {
            Some(index) if *table.get(memory, index) == shared => {}
            Some(index) if shared.is_idle(self.now) => table.remove(memory, index),
            Some(index) => *table.get_mut(memory, index) = shared,
            None if shared.is_idle(self.now) => {}
            None => {
                if self.make_room(ratelimitly_host::Record::key(&shared), shared.debt.tokens() > 0)
                {
                    self.accounts.shared.push(&mut self.memory, shared);
                }
            }
        }
    }

    /// Only a debt may take the place of a debt, so that no flood of denials forgives one.
    fn make_room(&mut self, key: Key, is_for_debt: bool) -> bool {
        let (table, now) = (&self.accounts.shared, self.now);
        let worth = |other: &Shared| {
            if other.debt.tokens() > 0 && self.is_abandoned(&other.debt) {
                0.0
            } else {
                other.worth(now)
            }
        };
        let Some((index, worth)) = table.least_used(&self.memory, key, worth) else { return true };
        let owes = worth > 0.0 && table.get(&self.memory, index).debt.tokens() > 0;
        if owes && !is_for_debt {
            return false;
        } else if owes {
            self.host.note_eviction();
        }
        table.remove(&mut self.memory, index);
        true
    }
}
