//! A plan's way through the accounts, before and after the wire.

use std::time::Instant;

use ratelimitly_common::Cause;
use ratelimitly_decision::{Ask, By, Fail, Figures, Item, Part, Plan, RetryAfter, State};
use ratelimitly_proto::{Guard, Resource, Usage};

use crate::Accounts;
use crate::account::{Account, Prompt, need};
use crate::lease::Lot;

/// With this many payments on the wire there is no credit, so that requests cannot outrun them.
const MAX_PAYING: usize = 4096;

/// What a request has to do with the accounts while it waits. It is reused, for its memory.
#[derive(Default)]
pub struct Claims {
    /// Each with the index of its item.
    list: Vec<(usize, Claim)>,
    /// `None` if the accounts had no part in the request.
    reviewed: Option<Instant>,
}

#[derive(Clone, Copy)]
enum Claim {
    /// These tokens go back if the request is refused.
    Leased(Lot),
    /// It was granted on credit, or costs nothing and was granted on the strength of a lease.
    Trusted,
    /// The item is on the wire. If it has an account, that expects it to take these tokens.
    Asked { expected: Option<u32> },
}

impl Accounts {
    /// Decides what it can of the plan, and replaces the contents of `claims`.
    pub fn review(&mut self, plan: &mut Plan, claims: &mut Claims, now: impl FnOnce() -> Instant) {
        claims.list.clear();
        claims.reviewed = (self.has_billed || plan.has_modes()).then(now);
        let Some(now) = claims.reviewed else { return };
        if self.review_part(plan, Part::Enforced, claims, now) {
            return plan.close(State::Skipped);
        }
        for index in 0..plan.items.len() {
            if plan.items[index].trial {
                self.review_part(plan, Part::Trial(index), claims, now);
            }
        }
    }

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
        match plan.failure() {
            Some(cause) => self.conditions.silent |= !cause.blames_the_request(),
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
            if let Some(hold) = item.hold.take_if(|_| !goes_on && !item.trial) {
                item.state = uncharged;
                self.release(hold);
            } else if let Some(hold) = item.hold {
                self.holds.await_claim(hold, now);
            }
        }
    }

    /// Returns whether the part is refused.
    fn review_part(
        &mut self,
        plan: &mut Plan,
        part: Part,
        claims: &mut Claims,
        now: Instant,
    ) -> bool {
        let mut refused = false;
        for (_, item) in plan.open_mut(part) {
            refused |= self.refuse(item, now);
        }
        if refused {
            plan.open_mut(part).for_each(|(_, item)| self.show(item, now));
            return true;
        }

        let first = claims.list.len();
        for (index, item) in plan.open_mut(part) {
            claims.list.extend(self.grant(item, now).map(|claim| (index, claim)));
        }
        let waits = !self.give_credit(plan, part, claims, now);
        for (index, item) in plan.open_mut(part).filter(|(_, item)| !item.mode.is_off()) {
            claims.list.push((index, Claim::Asked { expected: self.note_asked(item, now) }));
        }

        for &(index, claim) in &claims.list[first..] {
            let item = &mut plan.items[index];
            if !waits {
                self.spend(item, claim, now);
            }
            if !matches!(claim, Claim::Asked { .. }) {
                self.show(item, now);
            }
            self.pay_for(item, now);
        }
        if !waits {
            claims.list.truncate(first);
        }
        false
    }

    /// Denies the item if a remembered answer says to, and returns whether it did.
    fn refuse(&mut self, item: &mut Item, now: Instant) -> bool {
        if let Some(answer) = self.recall(item, now) {
            if !answer.passes() {
                item.state = State::Denied { by: By::Cache, wait_s: 0 };
            }
            return !answer.passes();
        }
        let conditions = self.conditions;
        let Some(Resource { id, tokens, .. }) = item.resource() else { return false };
        let Some(account) = self.buckets.get_mut(&id) else { return false };
        let refused = if item.mode.is_off() {
            account.debt_refuses(tokens, conditions, now)
        } else {
            account.set_mode(item.mode);
            account.refuses(tokens, conditions, now)
        };
        if refused {
            deny(item, By::Cache, account.balance(now), account.repayment_lag());
            account.note_demand(tokens, false, conditions, now);
            self.pay_for(item, now);
        }
        refused
    }

    /// Gives a guard its remembered answer as its figures, and keeps that fresh.
    fn recall(&mut self, item: &mut Item, now: Instant) -> Option<Guard> {
        let Ask::Latency(guard) = item.ask else { return None };
        let answer = self.guards.recall(guard, item.mode.cache(), now)?;
        self.refresh(guard, item.mode.cache(), now);
        item.figures = Some(Figures::Tracker(answer));
        Some(answer)
    }

    /// Grants a guard that has been recalled, or a zone from its lease.
    fn grant(&mut self, item: &mut Item, now: Instant) -> Option<Claim> {
        if let Some(Figures::Tracker(_)) = item.figures {
            item.state = State::Granted(By::Cache);
            return None;
        }
        let (resource, account) = self.account_of(item)?;
        let claim = if item.is_look() {
            (account.is_leased(0, now) && self.hold(item, resource.id)).then_some(Claim::Trusted)?
        } else {
            Claim::Leased(account.take_leased(resource.tokens, now)?)
        };
        item.state = State::Granted(By::Lease);
        Some(claim)
    }

    /// Grants all that is open in the part on credit, or nothing: a request that waits anyway has
    /// no use for credit. Returns whether nothing is open now.
    fn give_credit(
        &mut self,
        plan: &mut Plan,
        part: Part,
        claims: &mut Claims,
        now: Instant,
    ) -> bool {
        let first = claims.list.len();
        if plan.open(part).any(|item| item.mode.credit == 0) {
            return false;
        }
        let all = plan.open_mut(part).all(|(index, item)| {
            let taken = self.take_credit(item, now);
            claims.list.extend(taken.then_some((index, Claim::Trusted)));
            taken
        });
        if all {
            plan.open_mut(part).for_each(|(_, item)| item.state = State::Granted(By::Credit));
            return true;
        }
        for (index, _) in claims.list.drain(first..) {
            if let Some(hold) = plan.items[index].hold.take() {
                self.release(hold);
            } else if let Some((resource, account)) = self.account_of(&plan.items[index]) {
                account.return_credit(resource.tokens);
            }
        }
        false
    }

    fn take_credit(&mut self, item: &mut Item, now: Instant) -> bool {
        let Some(resource) = item.resource() else { return false };
        let payable = self.conditions.allow_dealings()
            && self.paying < MAX_PAYING
            && self.can_pay(resource.rate);
        payable
            && self.open_for(item).is_some_and(|account| account.take_credit(resource.tokens, now))
            && (!item.is_look() || self.hold(item, resource.id))
    }

    fn note_asked(&mut self, item: &Item, now: Instant) -> Option<u32> {
        let conditions = self.conditions;
        let (resource, account) = self.account_of(item)?;
        Some(account.note_asked(resource.tokens, conditions, now))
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
        let must_hold = item.is_look() && item.state == State::Granted(By::Server);
        let index = if must_hold { self.open_reserved(resource) } else { self.open(resource) };
        let Some(index) = index else {
            if must_hold {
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
        if must_hold && balance < 1.0 {
            deny(item, By::Server, balance, account.repayment_lag());
        } else if usage.deficit > 0 && owed > 0 {
            let in_bucket = need(resource.tokens) - f64::from(usage.deficit);
            deny(item, By::Server, in_bucket - f64::from(owed), account.repayment_lag());
        } else {
            let used = usage.used.saturating_add(owed);
            item.figures = Some(Figures::Bucket(Usage { used, ..usage }));
            if must_hold && !self.hold(item, resource.id) {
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

    /// Notes that an item which an account has granted goes on.
    fn spend(&mut self, item: &Item, claim: Claim, now: Instant) {
        let conditions = self.conditions;
        if let Some((resource, account)) = self.account_of(item) {
            if let Claim::Leased(lot) = claim {
                account.spend_leased(lot, now);
            }
            account.note_demand(resource.tokens, true, conditions, now);
        }
    }

    /// Gives a zone the figures of its account.
    fn show(&mut self, item: &mut Item, now: Instant) {
        if let Some((resource, account)) = self.account_of(item) {
            // A request's own hold takes nothing from what its client has left.
            let balance = account.balance(now) + f64::from(item.hold.is_some());
            let used = (f64::from(resource.rate.limit) - balance.floor()) as u32;
            item.figures = Some(Figures::Bucket(resource.answer(used, 0)));
        }
    }

    fn pay_for(&mut self, item: &Item, now: Instant) {
        if let Ask::Tokens { resource, .. } = item.ask
            && let Some(index) = self.buckets.get_index_of(&resource.id)
        {
            self.pay(index, Prompt::Request { cost: resource.tokens }, now);
        }
    }

    /// A zone's account, set to the zone's mode.
    fn account_of(&mut self, item: &Item) -> Option<(Resource, &mut Account)> {
        let Ask::Tokens { resource, .. } = item.ask else { return None };
        if item.mode.is_off() {
            return None;
        }
        let account = self.buckets.get_mut(&resource.id)?;
        account.set_mode(item.mode);
        Some((resource, account))
    }

    fn open_for(&mut self, item: &Item) -> Option<&mut Account> {
        let Ask::Tokens { resource, .. } = item.ask else { return None };
        self.open(resource)?;
        self.account_of(item).map(|(_, account)| account)
    }
}

/// Denies a zone, with the figures of an account that has this balance. Its client must wait for
/// `lag` more tokens to refill than it lacks.
fn deny(item: &mut Item, by: By, balance: f64, lag: f64) {
    let Some(resource) = item.resource() else { return };
    let need = need(resource.tokens);
    let remaining = balance.floor().min(need - 1.0);
    let used = f64::from(resource.rate.limit) - remaining;
    item.figures = Some(Figures::Bucket(resource.answer(used as u32, (need - remaining) as u32)));
    item.deny(by, need - balance + if item.retry_after == RetryAfter::Refill { lag } else { 0.0 });
}
