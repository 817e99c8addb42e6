//! Final costs, and the tokens that requests which cost nothing stand for until theirs is known.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use ratelimitly_decision::{Deposit, Figures, Item, Mode, Plan};
use ratelimitly_proto::{Id, Resource};

use crate::account::Prompt;
use crate::debt::MAX_PAYMENT;
use crate::{Accounts, MAX_ACCOUNTS, RESERVED_ACCOUNTS};

const MAX_DEPOSITS: usize = 65_536;
/// A request that has not taken up its decision by then was killed while it waited.
const UNCLAIMED: Duration = Duration::from_secs(1);
/// After this, or the bucket's window if that is longer, a deposit's bill is taken to be lost.
const UNBILLED: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Deposits {
    /// Each with its bucket, and when it ends by itself. It does not while its plan is on the wire.
    running: HashMap<Deposit, (Id, Option<Instant>)>,
    issued: Deposit,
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

    /// Keeps the deposits of a plan whose request has its decision, until they are released.
    pub fn keep_deposits(&mut self, plan: &Plan, now: impl Fn() -> Instant) {
        for item in &plan.items {
            if let Some((deposit, resource)) = item.deposit.zip(item.resource()) {
                let window = Duration::from_millis(resource.rate.window_ms.into());
                self.deposits.end_at(deposit, now() + window.max(UNBILLED));
            }
        }
    }

    /// Ends a deposit, unless it has ended.
    pub fn release(&mut self, deposit: Deposit) {
        if let Some((bucket, _)) = self.deposits.running.remove(&deposit) {
            self.buckets[&bucket].deposits -= 1;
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
    pub(crate) fn deposit(&mut self, item: &mut Item, bucket: Id) -> bool {
        let has_room = self.deposits.running.len() < MAX_DEPOSITS;
        if has_room {
            self.deposits.issued += 1;
            self.deposits.running.insert(self.deposits.issued, (bucket, None));
            self.buckets[&bucket].deposits += 1;
            item.deposit = Some(self.deposits.issued);
        }
        has_room
    }

    pub(crate) fn sweep_deposits(&mut self, now: Instant) {
        let ended =
            self.deposits.running.extract_if(|_, (_, end)| end.is_some_and(|end| end <= now));
        ended.for_each(|(_, (bucket, _))| self.buckets[&bucket].deposits -= 1);
    }

    /// Denials that a flood has left in the table must not keep a debt or a deposit out of it.
    pub(crate) fn open_reserved(&mut self, resource: Resource) -> Option<usize> {
        self.open_within(resource, MAX_ACCOUNTS + RESERVED_ACCOUNTS)
    }
}

impl Deposits {
    pub fn await_claim(&mut self, deposit: Deposit, now: Instant) {
        self.end_at(deposit, now + UNCLAIMED);
    }

    fn end_at(&mut self, deposit: Deposit, end: Instant) {
        self.running.entry(deposit).and_modify(|running| running.1 = Some(end));
    }
}
