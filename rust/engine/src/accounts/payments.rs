//! What accounts ask the servers in the background.

use std::time::Duration;

use ratelimitly_host::Moment;
use ratelimitly_proto::{Guard, Request, Resource, Response};

use super::account::Trigger;
use super::adjustments::Sent;
use super::conditions::Stage;
use super::operations::Pending;
use super::own::Order;
use super::{Accounts, Ledger};
use crate::count::Count;
use crate::rule::Mode;

/// With this many payments on the wire, the debts that a sweep has found wait their turn.
const BUSY: usize = 1024;

/// A call that no client waits for.
#[derive(Debug)]
pub(crate) struct Payment {
    subject: Subject,
    asked: Moment,
}

#[derive(Debug)]
pub(super) enum Subject {
    /// A purchase, a repayment or both.
    Tokens(Resource, Order),
    /// A refresh.
    Guard(Guard),
    /// It charges nothing, and only shows that silent servers are back.
    Probe,
    Adjustment(Sent),
    Operation(Box<Pending>),
}

impl Payment {
    /// Replaces the contents of `request`.
    pub fn fill(&self, request: &mut Request) {
        request.clear();
        let resources = &mut request.blocks.resources;
        match &self.subject {
            Subject::Tokens(resource, _) => resources.push(*resource),
            Subject::Guard(guard) => request.blocks.guards.push(*guard),
            Subject::Probe => resources.push(Resource::never_granted()),
            Subject::Adjustment(sent) => {
                let (operation, tokens) = sent.operation();
                resources.push(sent.count.resource(tokens));
                request.operation = Some(operation);
            }
            Subject::Operation(pending) => {
                resources.extend(&pending.resources);
                request.operation = Some(pending.operation.clone());
            }
        }
    }

    pub fn repays_a_debt(&self) -> bool {
        matches!(self.subject, Subject::Tokens(_, order) if order.repay > 0)
    }
}

impl Subject {
    /// Whether something would be lost, or paid twice, if the worker left its reply unread.
    fn needs_its_reply(&self) -> bool {
        match self {
            Self::Tokens(resource, order) => order.repay > 0 || resource.terms.is_some(),
            Self::Guard(_) | Self::Probe => false,
            Self::Adjustment(_) | Self::Operation(_) => true,
        }
    }
}

impl Ledger<'_> {
    /// Owes the resource's tokens to its bucket as a final cost, unless that could never pay them.
    pub fn owe(&mut self, resource: Resource, mode: Mode) {
        let can_pay = self.accounts.quotas.allows(&resource);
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
        *repaying -= usize::from(subject.needs_its_reply());
        match response {
            Some(_) => conditions.handle_reply(asked, self.now),
            None => conditions.silent = true,
        }
        match subject {
            Subject::Tokens(resource, order) => {
                let usage = response.and_then(|response| response.usages.first().copied());
                let count = Count::of(resource, usage.and_then(|usage| usage.status));
                let overpaid = self.with(resource, |account| {
                    let overpaid =
                        account.handle_payment(order, usage, resource.terms.map(|_| count), asked);
                    account.pay(Trigger::Reply);
                    overpaid
                });
                if self.accounts.has_controls {
                    self.adjust(count, -i64::from(overpaid));
                }
            }
            Subject::Adjustment(sent) => self.handle_adjustment(sent, response, asked),
            Subject::Operation(pending) => self.accounts.handle_operation(pending, response),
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

    /// Whether an operation that is `due` is to be sent now. Silent servers get one at a time.
    pub(super) fn may_resend(&self, due: Moment, now: Moment) -> bool {
        match (self.conditions.silent, self.conditions.stage) {
            (true, Stage::Exiting) => false,
            (true, _) => due <= now && self.paying == 0,
            (false, _) => due <= now && self.paying < BUSY,
        }
    }

    pub(super) fn start(&mut self, subject: Subject, now: Moment) {
        self.repaying += usize::from(subject.needs_its_reply());
        self.paying += 1;
        self.due.push_back(Payment { subject, asked: now });
    }
}
