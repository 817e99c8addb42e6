//! Final costs, and the token that a request with `cost=0` reserves until its final cost is known.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use ratelimitly_proto::{Id, Resource, Usage};

use super::account::Trigger;
use super::debt::MAX_PAYMENT;
use super::{Accounts, MAX_ACCOUNTS, RESERVED_ACCOUNTS};
use crate::item::{Item, Reservation};
use crate::plan::Plan;
use crate::rule::Mode;

const MAX_RESERVATIONS: usize = 65_536;
/// A request that has not taken up its decision by then was killed while it waited.
const UNCLAIMED: Duration = Duration::from_secs(1);
/// After this, or the bucket's window if that is longer, a reservation's request is taken to have ended unseen.
const UNCOMPLETED: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Reservations {
    /// Each with its bucket, and when it ends by itself. It does not while its plan is on the wire.
    running: HashMap<Reservation, (Id, Option<Instant>)>,
    issued: Reservation,
}

impl Accounts {
    /// Owes the resource's tokens to its bucket, unless that could never pay them.
    pub fn owe(&mut self, resource: Resource, mode: Mode, now: Instant) {
        if resource.tokens == 0 || resource.rate.limit == 0 || !self.can_pay(resource.rate) {
            return;
        }
        self.has_final_costs = true;
        let Some(index) = self.open_reserved(resource) else {
            let tokens = resource.tokens.min(resource.rate.limit).min(MAX_PAYMENT);
            return self.pay_once(Resource { tokens, ..resource }, now);
        };
        let account = &mut self.buckets[index];
        account.set_mode(Mode { has_final_cost: true, ..mode });
        account.owe(resource.tokens, self.conditions, now);
        if self.conditions.closing {
            self.pay_off(index, now);
        } else {
            self.pay(index, Trigger::Time, now);
        }
    }

    /// Keeps the reservations of a plan whose request has its decision, until they are released.
    pub fn keep_reservations(&mut self, plan: &Plan, now: Instant) {
        for item in &plan.items {
            if let Some((reservation, resource)) = item.reservation().zip(item.resource()) {
                let window = Duration::from_millis(resource.rate.window_ms.into());
                self.reservations.end_at(reservation, now + window.max(UNCOMPLETED));
            }
        }
    }

    /// Ends a reservation, unless it has ended.
    pub fn release(&mut self, reservation: Reservation) {
        if let Some((bucket, _)) = self.reservations.running.remove(&reservation) {
            self.buckets[&bucket].release();
        }
    }

    /// Adds what this worker owes to the usage of a plan that has only read its buckets.
    pub fn show_debts(&self, plan: &mut Plan) {
        for item in &mut plan.items {
            if let Some(usage) = item.usage()
                && let Some(account) = self.buckets.get(&usage.id)
            {
                item.set_usage(Usage { used: usage.used.saturating_add(account.owed()), ..usage });
            }
        }
    }

    /// Counts the item's request as a token of its bucket, which has an account. Returns whether
    /// there was room to.
    pub(super) fn reserve(&mut self, item: &mut Item, bucket: Id) -> bool {
        let has_room = self.reservations.running.len() < MAX_RESERVATIONS;
        if has_room {
            self.reservations.issued += 1;
            self.reservations.running.insert(self.reservations.issued, (bucket, None));
            self.buckets[&bucket].reserve();
            item.replace_reservation(Some(self.reservations.issued));
        }
        has_room
    }

    pub(super) fn sweep_reservations(&mut self, now: Instant) {
        let ended =
            self.reservations.running.extract_if(|_, (_, end)| end.is_some_and(|end| end <= now));
        ended.for_each(|(_, (bucket, _))| self.buckets[&bucket].release());
    }

    /// Denials that a flood has left in the table must not keep a debt or a reservation out of it.
    pub(super) fn open_reserved(&mut self, resource: Resource) -> Option<usize> {
        self.open_within(resource, MAX_ACCOUNTS + RESERVED_ACCOUNTS)
    }
}

impl Reservations {
    pub fn await_claim(&mut self, reservation: Reservation, now: Instant) {
        self.end_at(reservation, now + UNCLAIMED);
    }

    fn end_at(&mut self, reservation: Reservation, end: Instant) {
        self.running.entry(reservation).and_modify(|running| running.1 = Some(end));
    }
}
