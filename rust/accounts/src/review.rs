//! A plan's way through the accounts, before and after the wire.

use std::time::Instant;

use ratelimitly_decision::{Ask, By, Fail, Figures, Item, Part, Plan, State};
use ratelimitly_proto::{Guard, Resource};

use crate::Accounts;
use crate::account::Account;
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
    Credit,
    /// The item is on the wire. If it has an account, that expects it to take these tokens.
    Asked {
        expected: Option<u16>,
    },
}

impl Accounts {
    /// Decides what it can of the plan, and replaces the contents of `claims`.
    pub fn review(&mut self, plan: &mut Plan, claims: &mut Claims, now: impl FnOnce() -> Instant) {
        claims.list.clear();
        claims.reviewed = plan.has_modes().then(now);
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
    /// for it unless it goes on.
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
        let goes_on = plan.enforced().all(|item| item.outcome(fail).refusal().is_none());
        // Under `fail local`, the host then counts the zone as it does the others.
        let uncharged = plan.failure().map_or(State::Skipped, State::Unanswered);

        for &(index, claim) in &claims.list {
            let item = &mut plan.items[index];
            match claim {
                Claim::Asked { expected } => self.learn(item, expected, asked, now),
                Claim::Leased(lot) if !goes_on && !item.trial => {
                    item.state = uncharged;
                    self.take_back(item, lot, now);
                }
                Claim::Leased(_) => self.note_demand(item, now),
                Claim::Credit => {}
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
            claims.list.extend(self.grant(item, now).map(|lot| (index, Claim::Leased(lot))));
        }
        let waits = !self.give_credit(plan, part, claims, now);
        for (index, item) in plan.open_mut(part).filter(|(_, item)| !item.mode.is_off()) {
            claims.list.push((index, Claim::Asked { expected: self.note_asked(item, now) }));
        }

        for &(index, claim) in &claims.list[first..] {
            let item = &mut plan.items[index];
            if !waits {
                self.note_demand(item, now);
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
        let Some((resource, account)) = self.account_of(item) else { return false };
        if !account.refuses(resource.tokens, conditions, now) {
            return false;
        }
        let Resource { rate, tokens, .. } = resource;
        let remaining = account.remaining(now).min(u32::from(tokens) - 1);
        let usage = resource.answer(rate.limit - remaining, tokens - remaining as u16);
        item.figures = Some(Figures::Bucket(usage));
        item.state = State::denied_for_a_window(By::Cache, rate);
        account.note_demand(tokens, conditions, now);
        self.pay_for(item, now);
        true
    }

    /// Gives a guard its remembered answer as its figures, and keeps that fresh.
    fn recall(&mut self, item: &mut Item, now: Instant) -> Option<Guard> {
        let Ask::Latency(guard) = item.ask else { return None };
        let answer = self.guards.recall(guard, item.mode.cache(), now)?;
        self.refresh(guard, item.mode.cache(), now);
        item.figures = Some(Figures::Tracker(answer));
        Some(answer)
    }

    /// Grants a guard that has been recalled, or a zone from its lease, whose tokens it returns.
    fn grant(&mut self, item: &mut Item, now: Instant) -> Option<Lot> {
        if let Some(Figures::Tracker(_)) = item.figures {
            item.state = State::Granted(By::Cache);
            return None;
        }
        let (resource, account) = self.account_of(item)?;
        let lot = account.take_leased(resource.tokens, now)?;
        item.state = State::Granted(By::Lease);
        Some(lot)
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
            claims.list.extend(taken.then_some((index, Claim::Credit)));
            taken
        });
        if all {
            plan.open_mut(part).for_each(|(_, item)| item.state = State::Granted(By::Credit));
            return true;
        }
        for (index, _) in claims.list.drain(first..) {
            if let Some((resource, account)) = self.account_of(&plan.items[index]) {
                account.return_credit(resource.tokens);
            }
        }
        false
    }

    fn take_credit(&mut self, item: &Item, now: Instant) -> bool {
        let Ask::Tokens { resource, .. } = item.ask else { return false };
        let payable = self.conditions.allow_dealings()
            && self.paying < MAX_PAYING
            && self
                .longest_window_ms
                .is_none_or(|longest| longest >= resource.rate.window_ms.into());
        payable
            && self.open_for(item).is_some_and(|account| account.take_credit(resource.tokens, now))
    }

    fn note_asked(&mut self, item: &Item, now: Instant) -> Option<u16> {
        let conditions = self.conditions;
        let (resource, account) = self.account_of(item)?;
        Some(account.note_asked(resource.tokens, conditions, now))
    }

    fn learn(&mut self, item: &Item, expected: Option<u16>, asked: Instant, now: Instant) {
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
                let Some(index) = self.open(resource) else { return };
                let account = &mut self.buckets[index];
                account.mode = item.mode;
                account.learn(resource.tokens, usage, asked);
                if usage.deficit > 0 {
                    account.note_denied(asked);
                }
                // What another item refused is no demand, or a client could have tokens bought to lapse.
                if item.state != State::Skipped {
                    account.note_demand(resource.tokens, self.conditions, now);
                }
                self.drop_if_needless(index, now);
            }
            _ => {}
        }
    }

    fn take_back(&mut self, item: &mut Item, lot: Lot, now: Instant) {
        if let Some(account) = self.open_for(item) {
            account.add_leased(lot, now);
        }
        self.show(item, now);
    }

    fn note_demand(&mut self, item: &Item, now: Instant) {
        let conditions = self.conditions;
        if let Some((resource, account)) = self.account_of(item) {
            account.note_demand(resource.tokens, conditions, now);
        }
    }

    /// Gives a zone the figures of its account.
    fn show(&mut self, item: &mut Item, now: Instant) {
        if let Some((resource, account)) = self.account_of(item) {
            let used = resource.rate.limit - account.remaining(now);
            item.figures = Some(Figures::Bucket(resource.answer(used, 0)));
        }
    }

    fn pay_for(&mut self, item: &Item, now: Instant) {
        if let Ask::Tokens { resource, .. } = item.ask
            && let Some(index) = self.buckets.get_index_of(&resource.id)
        {
            self.pay(index, Some(resource.tokens), now);
        }
    }

    /// A zone's account, set to the zone's mode.
    fn account_of(&mut self, item: &Item) -> Option<(Resource, &mut Account)> {
        let Ask::Tokens { resource, .. } = item.ask else { return None };
        if item.mode.is_off() {
            return None;
        }
        let account = self.buckets.get_mut(&resource.id)?;
        account.mode = item.mode;
        Some((resource, account))
    }

    fn open_for(&mut self, item: &Item) -> Option<&mut Account> {
        let Ask::Tokens { resource, .. } = item.ask else { return None };
        self.open(resource)?;
        self.account_of(item).map(|(_, account)| account)
    }
}
