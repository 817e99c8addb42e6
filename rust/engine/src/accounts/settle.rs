//! What the accounts learn from a plan that has been on the wire.

use std::time::Instant;

use ratelimitly_common::Cause;
use ratelimitly_proto::{Resource, Usage};

use super::Accounts;
use super::account::need;
use super::claims::{Claim, Claims, deny};
use super::lease::Lot;
use crate::item::{By, Item, State};
use crate::options::Fail;
use crate::plan::Plan;
use crate::rule::Ask;

impl Accounts {
    /// Learns from a reviewed plan that has been on the wire, and takes back what was set aside
    /// for it unless it goes on. If it has only read the buckets of its free zones so far, the rest stays open.
    pub fn settle(&mut self, plan: &mut Plan, claims: &mut Claims, fail: Fail, now: Instant) {
        let Some(asked) = claims.reviewed.take() else { return };
        match plan.failure().filter(|cause| !cause.blames_the_request()) {
            Some(_) => self.conditions.silent = true,
            None if plan.decided_by() == Some(By::Server) => {
                self.conditions.handle_reply(asked, now)
            }
            None => {}
        }
        claims.list.retain(|&(index, claim)| match claim {
            Claim::Asked { expected } if plan.items[index].state() != State::Open => {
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
                Claim::Leased(lot) if !goes_on && !item.dry_run => {
                    item.set_state(uncharged);
                    self.take_back(item, lot, now);
                }
                Claim::Leased(_) | Claim::Trusted => self.spend(item, claim, now),
            }
        }
        for item in &mut plan.items {
            let Some(reservation) = item.reservation() else { continue };
            if goes_on || item.dry_run {
                self.reservations.await_claim(reservation, now);
            } else {
                item.replace_reservation(None);
                item.set_state(uncharged);
                self.release(reservation);
            }
        }
    }

    fn learn(&mut self, item: &mut Item, expected: Option<u32>, asked: Instant, now: Instant) {
        if let Some(expected) = expected
            && let Some((_, account)) = self.account_of(item)
        {
            account.note_ended(expected);
        }
        if let (&Ask::Latency(guard), Some(answer)) = (&item.ask, item.latency()) {
            self.guards.learn(guard, answer, item.mode.cache(), asked);
        } else if let Some((resource, usage)) = item.resource().zip(item.usage()) {
            self.learn_bucket(item, resource, usage, asked, now);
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
        let must_reserve = item.is_free() && item.state() == State::Granted(By::Server);
        let index = if must_reserve { self.open_reserved(resource) } else { self.open(resource) };
        let Some(index) = index else {
            if must_reserve {
                item.set_state(State::Unanswered(Cause::Overload));
            }
            return;
        };
        let account = &mut self.buckets[index];
        account.set_mode(item.mode);
        account.learn(resource.tokens.max(1), usage, item.state() == State::Skipped, asked);
        // What another item refused is no demand, or a client could have tokens bought to lapse.
        if item.state() != State::Skipped {
            account.note_demand(resource.tokens, usage.deficit == 0, self.conditions, now);
        }

        let (balance, owed) = (account.balance(now), account.owed());
        if must_reserve && balance < 1.0 {
            deny(item, By::Server, balance, account);
        } else if usage.deficit > 0 && owed > 0 {
            let in_bucket = need(resource.tokens) - f64::from(usage.deficit);
            deny(item, By::Server, in_bucket - f64::from(owed), account);
        } else {
            let used = usage.used.saturating_add(owed);
            item.set_usage(Usage { used, ..usage });
            if must_reserve && !self.reserve(item, resource.id) {
                item.set_state(State::Unanswered(Cause::Overload));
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
