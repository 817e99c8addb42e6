//! Final costs, and the tokens that requests which cost nothing stand for until theirs is known.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use ratelimitly_decision::{Figures, Hold, Item, Mode, Plan};
use ratelimitly_proto::{Id, Resource};

use crate::account::Prompt;
use crate::debt::MAX_PAYMENT;
use crate::{Accounts, MAX_ACCOUNTS, RESERVED_ACCOUNTS};

const MAX_HOLDS: usize = 65_536;
/// A request that has not taken up its decision by then was killed while it waited.
const UNCLAIMED: Duration = Duration::from_secs(1);
/// After this, or the bucket's window if that is longer, a hold's bill is taken to be lost.
const UNBILLED: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Holds {
    /// Each with its bucket, and when it ends by itself. It does not while its plan is on the wire.
    running: HashMap<Hold, (Id, Option<Instant>)>,
    issued: Hold,
}

impl Accounts {
    /// Owes the resource's tokens to its bucket, unless its window is over the key's quota.
    pub fn owe(&mut self, resource: Resource, mode: Mode, now: Instant) {
        if resource.tokens == 0 || !self.can_pay(resource.rate) {
            return;
        }
        self.has_billed = true;
        let Some(index) = self.open_reserved(resource) else {
            let tokens = resource.tokens.min(resource.rate.limit).min(MAX_PAYMENT);
            return self.pay_once(Resource { tokens, ..resource }, now);
        };
        let account = &mut self.buckets[index];
        account.set_mode(Mode { billed: true, ..mode });
        account.owe(resource.tokens, self.conditions, now);
        if self.conditions.closing {
            self.pay_off(index, now);
        } else {
            self.pay(index, Prompt::Time, now);
        }
    }

    /// Keeps the holds of a plan whose request has its decision, until they are released.
    pub fn keep_holds(&mut self, plan: &Plan, now: impl Fn() -> Instant) {
        for item in &plan.items {
            if let Some((hold, resource)) = item.hold.zip(item.resource()) {
                let window = Duration::from_millis(resource.rate.window_ms.into());
                self.holds.end_at(hold, now() + window.max(UNBILLED));
            }
        }
    }

    /// Ends a hold, unless it has ended.
    pub fn release(&mut self, hold: Hold) {
        if let Some((bucket, _)) = self.holds.running.remove(&hold) {
            self.buckets[&bucket].holds -= 1;
        }
    }

    /// Adds what this worker owes to the figures of a plan that has only read its buckets.
    pub fn show_debts(&self, plan: &mut Plan) {
        for item in &mut plan.items {
            if let Some(Figures::Bucket(usage)) = &mut item.figures
                && let Some(account) = self.buckets.get(&usage.id)
            {
                usage.used = usage.used.saturating_add(account.owed());
            }
        }
    }

    /// Counts the item's request as a token of its bucket, which has an account. Returns whether
    /// there was room to.
    pub(crate) fn hold(&mut self, item: &mut Item, bucket: Id) -> bool {
        let has_room = self.holds.running.len() < MAX_HOLDS;
        if has_room {
            self.holds.issued += 1;
            self.holds.running.insert(self.holds.issued, (bucket, None));
            self.buckets[&bucket].holds += 1;
            item.hold = Some(self.holds.issued);
        }
        has_room
    }

    pub(crate) fn sweep_holds(&mut self, now: Instant) {
        let ended = self.holds.running.extract_if(|_, (_, end)| end.is_some_and(|end| end <= now));
        ended.for_each(|(_, (bucket, _))| self.buckets[&bucket].holds -= 1);
    }

    /// Denials that a flood has left in the table must not keep a debt or a hold out of it.
    pub(crate) fn open_reserved(&mut self, resource: Resource) -> Option<usize> {
        self.open_within(resource, MAX_ACCOUNTS + RESERVED_ACCOUNTS)
    }
}

impl Holds {
    pub fn await_claim(&mut self, hold: Hold, now: Instant) {
        self.end_at(hold, now + UNCLAIMED);
    }

    fn end_at(&mut self, hold: Hold, end: Instant) {
        self.running.entry(hold).and_modify(|running| running.1 = Some(end));
    }
}
