//! What the accounts learn from a plan that has been on the wire.

use ratelimitly_common::Cause;
use ratelimitly_host::Moment;
use ratelimitly_proto::{Resource, Restriction, Usage};

use super::Ledger;
use super::account::{Account, need};
use super::claims::{Claim, Claims, deny, show};
use crate::item::{By, Item, State};
use crate::options::Fail;
use crate::plan::Plan;
use crate::rule::Ask;

impl Ledger<'_> {
    /// Learns from a reviewed plan that has been on the wire, and takes back what was set aside
    /// for it unless it goes on. If it has only read the buckets of its free zones so far, the rest stays open.
    pub fn settle(&mut self, plan: &mut Plan, claims: &mut Claims, fail: Fail) {
        let Some(asked) = claims.reviewed.take() else { return };
        match plan.failure().filter(|cause| !cause.blames_the_request()) {
            Some(_) => self.accounts.conditions.silent = true,
            None if plan.decided_by() == Some(By::Server) => {
                self.accounts.conditions.handle_reply(asked, self.now)
            }
            None => {}
        }
        claims.list.retain(|&(index, claim)| match claim {
            Claim::Asked { expected } if plan.items[index].state() != State::Open => {
                self.learn(&mut plan.items[index], expected, asked);
                false
            }
            _ => true,
        });
        let goes_on = plan.goes_on(fail);
        // Under `fail local`, the host then counts the zone as it does the others.
        let uncharged = plan.failure().map_or(State::Skipped, State::Unanswered);
        if !goes_on {
            plan.close(uncharged);
        } else if plan.parts().next().is_some() {
            claims.reviewed = Some(self.now);
            return;
        }

        for &(index, claim) in &claims.list {
            let item = &mut plan.items[index];
            if let Claim::Asked { expected } = claim {
                self.learn(item, expected, asked);
                continue;
            }
            self.with_zone(item, |account, item, cost| match claim {
                Claim::Leased(lot) if !goes_on && !item.dry_run => {
                    item.set_state(uncharged);
                    account.return_leased(lot);
                    show(item, account);
                }
                _ => claim.spend(cost, account),
            });
        }
        for item in plan.items.iter_mut().filter(|item| !goes_on && !item.dry_run) {
            if self.reservations.take_back(&mut self.memory, item) {
                item.set_state(uncharged);
            }
        }
    }

    /// Adds what the host owes to the usage of a plan that has only read its buckets.
    pub fn show_debts(&mut self, plan: &mut Plan) {
        for item in &mut plan.items {
            let Some((resource, usage)) = item.resource().zip(item.usage()) else { continue };
            let owed = self.with_known(resource, |account| account.owed()).unwrap_or(0);
            item.set_usage(usage.with_owed(owed.saturating_add(self.untold(resource.id))));
        }
    }

    fn learn(&mut self, item: &mut Item, expected: Option<u32>, asked: Moment) {
        if let (&Ask::Latency(guard), Some(answer)) = (&item.ask, item.latency()) {
            return self.accounts.guards.learn(guard, answer, item.mode.cache(), asked);
        }
        let Some(resource) = item.resource() else { return };
        self.with(resource, |account| {
            account.set_mode(item.mode);
            expected.inspect(|&expected| account.note_ended(expected));
            item.usage().inspect(|&usage| learn_bucket(account, item, resource, usage, asked));
        });
        if is_granted_free(item) && !self.reserve(item, resource.id) {
            item.set_state(State::Unanswered(Cause::Overload));
        }
    }
}

/// The servers know nothing of the host's requests in progress, or of its debts.
fn learn_bucket(
    account: &mut Account,
    item: &mut Item,
    resource: Resource,
    usage: Usage,
    asked: Moment,
) {
    account.learn(resource.tokens.max(1), usage, item.state() == State::Skipped, asked);
    // What another item refused is no demand, or a client could have tokens bought to lapse.
    if item.state() != State::Skipped {
        account.note_demand(resource.tokens, usage.deficit == 0);
    }
    let (balance, owed) = (account.balance(), account.owed());
    let has_room = match usage.status {
        Some(status) if status.restriction == Restriction::Allowed => true,
        // An override or a top-up may have made the bucket larger than its account knows.
        Some(status) if status.remaining() > resource.rate.limit => {
            account.fits_in(status.remaining())
        }
        _ => balance >= 1.0,
    };
    if is_granted_free(item) && !has_room {
        deny(item, By::Server, balance, account);
    } else if usage.deficit > 0 && owed > 0 {
        let in_bucket = need(resource.tokens) - f64::from(usage.deficit);
        deny(item, By::Server, in_bucket - f64::from(owed), account);
    } else {
        item.set_usage(usage.with_owed(owed));
    }
}

fn is_granted_free(item: &Item) -> bool {
    item.is_free() && item.state() == State::Granted(By::Server)
}
