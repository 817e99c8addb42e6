//! What the accounts can decide of a plan before it goes on the wire.

use std::time::Instant;

use ratelimitly_proto::Resource;

use super::Accounts;
use super::account::Trigger;
use super::claims::{Claim, Claims, deny};
use crate::item::{By, Item, Latency, State};
use crate::plan::{Part, Plan};
use crate::rule::Ask;

/// With this many payments on the wire there is no credit, so that requests cannot outrun them.
const MAX_PAYING: usize = 4096;

impl Accounts {
    /// Decides what it can of the plan, and replaces the contents of `claims`.
    pub fn review(&mut self, plan: &mut Plan, claims: &mut Claims, now: Instant) {
        claims.list.clear();
        claims.reviewed = (self.has_final_costs || plan.has_modes()).then_some(now);
        if claims.reviewed.is_none() {
            return;
        }
        if self.review_part(plan, Part::Enforced, claims, now) {
            return plan.close(State::Skipped);
        }
        for index in 0..plan.items.len() {
            if plan.items[index].dry_run {
                self.review_part(plan, Part::DryRun(index), claims, now);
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
            return !answer.passes;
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
            deny(item, By::Cache, account.balance(now), account);
            account.note_demand(tokens, false, conditions, now);
            self.pay_for(item, now);
        }
        refused
    }

    /// Gives a guard its remembered answer, and refreshes that in time.
    fn recall(&mut self, item: &mut Item, now: Instant) -> Option<Latency> {
        let Ask::Latency(guard) = item.ask else { return None };
        let answer = self.guards.recall(guard, item.mode.cache(), now)?;
        self.refresh(guard, item.mode.cache(), now);
        item.set_latency(answer, By::Cache);
        Some(answer)
    }

    /// Grants a guard that has been recalled, or a zone from its lease.
    fn grant(&mut self, item: &mut Item, now: Instant) -> Option<Claim> {
        if item.latency().is_some() {
            item.set_state(State::Granted(By::Cache));
            return None;
        }
        let (resource, account) = self.account_of(item)?;
        let claim = if item.is_free() {
            (account.is_leased(0, now) && self.reserve(item, resource.id))
                .then_some(Claim::Trusted)?
        } else {
            Claim::Leased(account.take_leased(resource.tokens, now)?)
        };
        item.set_state(State::Granted(By::Lease));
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
            plan.open_mut(part).for_each(|(_, item)| item.set_state(State::Granted(By::Credit)));
            return true;
        }
        for (index, _) in claims.list.drain(first..) {
            if let Some(reservation) = plan.items[index].replace_reservation(None) {
                self.release(reservation);
            } else if let Some((resource, account)) = self.account_of(&plan.items[index]) {
                account.return_credit(resource.tokens);
            }
        }
        false
    }

    fn take_credit(&mut self, item: &mut Item, now: Instant) -> bool {
        let Some(resource) = item.resource() else { return false };
        let payable = self.conditions.may_lease_or_lend()
            && self.paying < MAX_PAYING
            && self.can_pay(resource.rate);
        payable
            && self.open(resource).is_some()
            && self
                .account_of(item)
                .is_some_and(|(_, account)| account.take_credit(resource.tokens, now))
            && (!item.is_free() || self.reserve(item, resource.id))
    }

    fn note_asked(&mut self, item: &Item, now: Instant) -> Option<u32> {
        let conditions = self.conditions;
        let (resource, account) = self.account_of(item)?;
        Some(account.note_asked(resource.tokens, conditions, now))
    }

    fn pay_for(&mut self, item: &Item, now: Instant) {
        if let Some(resource) = item.resource()
            && let Some(index) = self.buckets.get_index_of(&resource.id)
        {
            self.pay(index, Trigger::Request { cost: resource.tokens }, now);
        }
    }
}
