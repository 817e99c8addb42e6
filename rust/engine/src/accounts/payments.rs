//! What accounts ask the servers in the background.

use std::time::Duration;

use ratelimitly_host::Moment;
use ratelimitly_proto::{Guard, Request, Resource, Response};

use super::account::{Order, Trigger};
use super::{Accounts, Ledger};
use crate::rule::Mode;

/// With this many payments on the wire, the debts that a sweep has found wait their turn.
const BUSY: usize = 1024;

/// An ordinary request that no client waits for: a purchase, a repayment, a guard's refresh or a probe.
#[derive(Debug)]
pub(crate) struct Payment {
    subject: Subject,
    asked: Moment,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Subject {
    Tokens(Resource, Order),
    Guard(Guard),
    /// It charges nothing, and only shows that silent servers are back.
    Probe,
}

impl Payment {
    /// Replaces the contents of `request`.
    pub fn fill(&self, request: &mut Request) {
        request.clear();
        match self.subject {
            Subject::Tokens(resource, _) => request.blocks.resources.push(resource),
            Subject::Guard(guard) => request.blocks.guards.push(guard),
            Subject::Probe => request.blocks.resources.push(Resource::never_granted()),
        }
    }
}

impl Ledger<'_> {
    /// Owes the resource's tokens to its bucket as a final cost, unless that could never pay them.
    pub fn owe(&mut self, resource: Resource, mode: Mode) {
        let can_pay = self.accounts.quotas.allows_window(resource.rate.window_ms);
        if resource.tokens > 0 && resource.rate.limit > 0 && can_pay {
            self.host.note_final_cost();
            self.with(resource, |account| {
                account.set_mode(Mode { has_final_cost: true, ..mode });
                account.owe(resource.tokens);
                account.pay(Trigger::Time);
            });
        }
    }

    /// Ends a payment, with no response if it got no decision.
    pub fn handle_payment(
        &mut self,
        Payment { subject, asked }: Payment,
        response: Option<&Response>,
    ) {
        let Accounts { paying, repaying, conditions, guards, .. } = &mut *self.accounts;
        *paying -= 1;
        match response {
            Some(_) => conditions.handle_reply(asked, self.now),
            None => conditions.silent = true,
        }
        match subject {
            Subject::Tokens(resource, order) => {
                *repaying -= usize::from(order.repay > 0);
                let usage = response.and_then(|response| response.usages.first().copied());
                self.with(resource, |account| {
                    account.handle_payment(order, usage, asked);
                    account.pay(Trigger::Reply);
                });
            }
            Subject::Probe => {}
            Subject::Guard(guard) => {
                guards.end_refresh(guard);
                if let Some(answer) = response.and_then(|response| response.guards.first()) {
                    guards.learn(guard, answer.into(), Duration::ZERO, asked);
                }
            }
        }
        self.pay_found();
    }

    /// Pays a few of the debts that a sweep has found. Returns whether it could go on.
    pub(super) fn pay_found(&mut self) -> bool {
        (0..16).all(|_| {
            let has_room = self.accounts.paying < BUSY;
            let found = self.accounts.found.pop_if(|_| has_room);
            found
                .map(|resource| self.with_known(resource, |account| account.pay(Trigger::Time)))
                .is_some()
        })
    }
}

impl Accounts {
    pub(super) fn start_order(&mut self, bucket: Resource, order: Order, now: Moment) {
        self.repaying += usize::from(order.repay > 0);
        self.start(
            Subject::Tokens(Resource { tokens: order.repay + order.buy, ..bucket }, order),
            now,
        );
    }

    pub(super) fn refresh(&mut self, guard: Guard, cache: Duration, now: Moment) {
        if self.conditions.may_lease_or_lend()
            && self.guards.start_refresh(guard, cache, self.conditions, now)
        {
            self.start(Subject::Guard(guard), now);
        }
    }

    pub(super) fn start(&mut self, subject: Subject, now: Moment) {
        self.paying += 1;
        self.due.push_back(Payment { subject, asked: now });
    }
}
