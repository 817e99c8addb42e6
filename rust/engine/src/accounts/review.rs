//! What the accounts can decide of a plan before it goes on the wire.

use super::Ledger;
use super::account::Trigger;
use super::claims::{Claim, Claims, deny, show};
use crate::item::{By, Item, Latency, State};
use crate::plan::{Part, Plan};
use crate::rule::Ask;

/// With this many payments on the wire there is no credit, so that requests cannot outrun them.
const MAX_PAYING: usize = 4096;

impl Ledger<'_> {
    /// Decides what it can of the plan, and replaces the contents of `claims`.
    pub fn review(&mut self, plan: &mut Plan, claims: &mut Claims) {
        claims.list.clear();
        if self.review_part(plan, Part::Enforced, claims) {
            return plan.close(State::Skipped);
        }
        for index in 0..plan.items.len() {
            if plan.items[index].dry_run {
                self.review_part(plan, Part::DryRun(index), claims);
            }
        }
        claims.reviewed = plan.parts().next().map(|_| self.now);
    }

    /// Returns whether the part is refused.
    fn review_part(&mut self, plan: &mut Plan, part: Part, claims: &mut Claims) -> bool {
        let mut refused = false;
        for (_, item) in plan.open_mut(part) {
            refused |= self.refuse(item);
        }
        if refused {
            for (_, item) in plan.open_mut(part) {
                self.with_zone(item, |account, item, _| show(item, account));
            }
            return true;
        }

        let first = claims.list.len();
        for (index, item) in plan.open_mut(part) {
            claims.list.extend(self.grant(item).map(|claim| (index, claim)));
        }
        let waits = !self.give_credit(plan, part, claims);
        for &(index, claim) in &claims.list[first..] {
            self.with_zone(&mut plan.items[index], |account, item, cost| {
                if !waits {
                    claim.spend(cost, account);
                }
                show(item, account);
                account.pay(Trigger::Request { cost });
            });
        }
        if !waits {
            claims.list.truncate(first);
        }
        for (index, item) in plan.open_mut(part).filter(|(_, item)| !item.mode.is_off()) {
            let expected = self.with_zone(item, |account, _, cost| {
                let expected = account.note_asked(cost);
                account.pay(Trigger::Request { cost });
                expected
            });
            claims.list.push((index, Claim::Asked { expected }));
        }
        false
    }

    /// Denies the item if a remembered answer says to, and returns whether it did.
    fn refuse(&mut self, item: &mut Item) -> bool {
        let Some(resource) = item.resource() else {
            return self.recall(item).is_some_and(|answer| !answer.passes);
        };
        let (cost, has_mode) = (resource.tokens, !item.mode.is_off());
        let refused = self.with_known(resource, |account| {
            if has_mode {
                account.set_mode(item.mode);
            }
            let refused = if has_mode { account.refuses(cost) } else { account.debt_refuses(cost) };
            if refused {
                deny(item, By::Cache, account.balance(), account);
                account.note_demand(cost, false);
                account.pay(Trigger::Request { cost });
            }
            refused
        });
        refused == Some(true)
    }

    /// Gives a guard its remembered answer, and refreshes that in time.
    fn recall(&mut self, item: &mut Item) -> Option<Latency> {
        let Ask::Latency(guard) = item.ask else { return None };
        let answer = self.accounts.guards.recall(guard, item.mode.cache(), self.now)?;
        self.accounts.refresh(guard, item.mode.cache(), self.now);
        item.set_latency(answer, By::Cache);
        Some(answer)
    }

    /// Grants a guard that has been recalled, or a zone from its lease.
    fn grant(&mut self, item: &mut Item) -> Option<Claim> {
        if item.latency().is_some() {
            item.set_state(State::Granted(By::Cache));
            return None;
        }
        let bucket = item.resource().filter(|_| item.mode.lease_ms > 0)?.id;
        let claim = self.with_zone(item, |account, item, cost| {
            let claim = match cost {
                0 => account.is_leased(0).then_some(Claim::Trusted),
                _ => account.take_leased(cost).map(Claim::Leased),
            };
            item.set_recorded(claim.and(account.leased_count()));
            claim
        })??;
        if item.is_free() && !self.reserve(item, bucket) {
            return None;
        }
        item.set_state(State::Granted(By::Lease));
        Some(claim)
    }

    /// Grants all that is open in the part on credit, or nothing: a request that waits anyway has
    /// no use for credit. Returns whether nothing is open now.
    fn give_credit(&mut self, plan: &mut Plan, part: Part, claims: &mut Claims) -> bool {
        let first = claims.list.len();
        if plan.open(part).any(|item| item.mode.credit == 0) {
            return false;
        }
        let all = plan.open_mut(part).all(|(index, item)| {
            let taken = self.take_credit(item);
            claims.list.extend(taken.then_some((index, Claim::Trusted)));
            taken
        });
        if all {
            plan.open_mut(part).for_each(|(_, item)| item.set_state(State::Granted(By::Credit)));
            return true;
        }
        for (index, _) in claims.list.drain(first..) {
            self.reservations.take_back(&mut self.memory, &mut plan.items[index]);
            self.with_zone(&mut plan.items[index], |account, _, cost| account.return_credit(cost));
        }
        false
    }

    fn take_credit(&mut self, item: &mut Item) -> bool {
        let Some(resource) = item.resource() else { return false };
        self.accounts.conditions.may_lease_or_lend()
            && self.accounts.paying < MAX_PAYING
            && self.accounts.quotas.allows(&resource)
            && self.has_room(resource.id)
            && self.with(resource, |account| {
                account.set_mode(item.mode);
                account.take_credit(resource.tokens)
            })
            && (!item.is_free() || self.reserve(item, resource.id))
    }
}
