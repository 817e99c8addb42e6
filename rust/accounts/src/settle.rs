//! What the accounts learn from a plan that has been on the wire.

use std::time::Instant;

use ratelimitly_common::Cause;
use ratelimitly_decision::{Ask, By, Fail, Figures, Item, Plan, State};
use ratelimitly_proto::{Resource, Usage};

use crate::Accounts;
use crate::account::need;
use crate::claims::{Claim, Claims, deny};
use crate::lease::Lot;

impl Accounts {
    /// Learns from a reviewed plan that has been on the wire, and takes back what was set aside
    /// for it unless it goes on. If it has only looked at buckets so far, the rest stays open.
    pub fn settle(
        &mut self,
        plan: &mut Plan,
        claims: &mut Claims,
        fail: Fail,
        now: impl FnOnce() -> Instant,
    ) {
        let Some(asked) = claims.reviewed.take() else { return };
        let now = now();
        match plan.failure().filter(|cause| !cause.blames_the_request()) {
            Some(_) => self.conditions.silent = true,
            None if plan.decided_by() == Some(By::Server) => {
                self.conditions.handle_reply(asked, now)
            }
            None => {}
        }
        claims.list.retain(|&(index, claim)| match claim {
            Claim::Asked { expected } if plan.items[index].state != State::Open => {
                self.learn(&mut plan.items[index], expected, asked, now);
                false
            }
            _ => true,
        });
        let goes_on = plan.enforced().all(|item| item.outcome(fail).refusal().is_none());
        // Under `fail local`, the host then counts the zone as it does the others.
        let uncharged = plan.failure().map_or(State::Skipped, State::Unanswered);
        if !goes_on {
            plan.close(uncharged);
        } else if plan.parts().next().is_some() {
            claims.reviewed = Some(now);
            return;
        }

        for &(index, claim) in &claims.list {
            let item = &mut plan.items[index];
            match claim {
                Claim::Asked { expected } => self.learn(item, expected, asked, now),
                Claim::Leased(lot) if !goes_on && !item.trial => {
                    item.state = uncharged;
                    self.take_back(item, lot, now);
                }
                Claim::Leased(_) | Claim::Trusted => self.spend(item, claim, now),
            }
        }
        for item in &mut plan.items {
            if let Some(deposit) = item.deposit.take_if(|_| !goes_on && !item.trial) {
                item.state = uncharged;
                self.release(deposit);
            } else if let Some(deposit) = item.deposit {
                self.deposits.await_claim(deposit, now);
            }
        }
    }

    fn learn(&mut self, item: &mut Item, expected: Option<u32>, asked: Instant, now: Instant) {
        if let Some(expected) = expected
            && let Some((_, account)) = self.account_of(item)
        {
            account.note_ended(expected);
        }
        match (&item.ask, item.figures) {
            (&Ask::Latency(guard), Some(Figures::Tracker(answer))) => {
                self.guards.learn(guard, answer, item.mode.cache(), asked);
            }
            (&Ask::Tokens { resource, .. }, Some(Figures::Bucket(usage))) => {
                self.learn_bucket(item, resource, usage, asked, now);
            }
            _ => {}
        }
    }

    fn learn_bucket(
        &mut self,
        item: &mut Item,
        resource: Resource,
        usage: Usage,
        asked: Instant,
        now: Instant,
    ) {
        // The servers know nothing of this worker's requests in progress, or of its debts.
        let must_deposit = item.is_look() && item.state == State::Granted(By::Server);
        let index = if must_deposit { self.open_reserved(resource) } else { self.open(resource) };
        let Some(index) = index else {
            if must_deposit {
                item.state = State::Unanswered(Cause::Overload);
            }
            return;
        };
        let account = &mut self.buckets[index];
        account.set_mode(item.mode);
        account.learn(resource.tokens.max(1), usage, asked);
        if usage.deficit > 0 {
            account.note_denied(resource.tokens.max(1).saturating_sub(usage.deficit), asked);
        } else if item.state == State::Skipped {
            account.note_unspent(asked);
        }
        // What another item refused is no demand, or a client could have tokens bought to lapse.
        if item.state != State::Skipped {
            account.note_demand(resource.tokens, usage.deficit == 0, self.conditions, now);
        }

        let (balance, owed) = (account.balance(now), account.owed());
        if must_deposit && balance < 1.0 {
            deny(item, By::Server, balance, account);
        } else if usage.deficit > 0 && owed > 0 {
            let in_bucket = need(resource.tokens) - f64::from(usage.deficit);
            deny(item, By::Server, in_bucket - f64::from(owed), account);
        } else {
            let used = usage.used.saturating_add(owed);
            item.figures = Some(Figures::Bucket(Usage { used, ..usage }));
            if must_deposit && !self.deposit(item, resource.id) {
                item.state = State::Unanswered(Cause::Overload);
            }
        }
        self.drop_if_needless(index, now);
    }

    fn take_back(&mut self, item: &mut Item, lot: Lot, now: Instant) {
        if let Some((_, account)) = self.account_of(item) {
            account.return_leased(lot, now);
        }
        self.show(item, now);
    }
}
