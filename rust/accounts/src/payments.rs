//! What accounts ask the servers in the background, and how they are cleared away.

use std::time::{Duration, Instant};

use ratelimitly_proto::{Guard, Request, Resource, Response};

use crate::{Accounts, MAX_ACCOUNTS};

/// A full table is swept in four calls, none of which takes long.
const SWEPT_AT_ONCE: usize = MAX_ACCOUNTS / 4;
/// With this many payments on the wire, a sweep starts no more.
const BUSY: usize = 1024;

/// An ordinary request that no client waits for: a purchase, a repayment, or a guard's refresh.
#[derive(Debug)]
pub struct Payment {
    subject: Subject,
    asked: Instant,
}

#[derive(Clone, Copy, Debug)]
enum Subject {
    Tokens(Resource),
    /// Of an exiting worker, whose account has forgotten them.
    LastTokens(Resource),
    Guard(Guard),
}

impl Payment {
    /// Replaces the contents of `request`.
    pub fn fill(&self, request: &mut Request) {
        request.clear();
        match self.subject {
            Subject::Tokens(resource) | Subject::LastTokens(resource) => {
                request.blocks.resources.push(resource)
            }
            Subject::Guard(guard) => request.blocks.guards.push(guard),
        }
    }
}

impl Accounts {
    pub fn poll_payment(&mut self) -> Option<Payment> {
        self.due.pop_front()
    }

    /// Ends a payment, with no response if it got no decision.
    pub fn handle_payment(&mut self, payment: Payment, response: Option<&Response>, now: Instant) {
        self.paying -= 1;
        match response {
            Some(_) => self.conditions.handle_reply(payment.asked, now),
            None => self.conditions.silent = true,
        }
        match payment.subject {
            Subject::Tokens(resource) => {
                let Some(index) = self.buckets.get_index_of(&resource.id) else { return };
                let usage = response.and_then(|response| response.usages.first().copied());
                self.buckets[index].handle_payment(usage, payment.asked, now);
                if usage.is_some() {
                    self.pay(index, None, now);
                }
                self.drop_if_needless(index, now);
            }
            Subject::LastTokens(_) => {}
            Subject::Guard(guard) => {
                self.guards.end_refresh(guard);
                if let Some(&answer) = response.and_then(|response| response.guards.first()) {
                    self.guards.learn(guard, answer, Duration::ZERO, payment.asked);
                }
            }
        }
    }

    /// Pays the debts that have come due, and forgets what need not be remembered.
    pub fn sweep(&mut self, now: Instant) {
        self.guards.sweep(now);
        for _ in 0..self.buckets.len().min(SWEPT_AT_ONCE) {
            if self.cursor >= self.buckets.len() {
                self.cursor = 0;
            }
            // One payment is enough to learn that silent servers are back.
            if self.paying < if self.conditions.silent { 1 } else { BUSY } {
                self.pay(self.cursor, None, now);
            }
            if !self.drop_if_needless(self.cursor, now) {
                self.cursor += 1;
            }
        }
    }

    /// Pays what can be paid, and from now on buys nothing and gives no credit.
    pub fn close(&mut self, now: Instant) {
        self.conditions.closing = true;
        for index in 0..self.buckets.len() {
            self.pay(index, None, now);
            if let Some((&id, account)) = self.buckets.get_index_mut(index)
                && let tokens @ 1.. = account.write_off()
            {
                let resource = Resource { id, rate: account.rate, tokens };
                self.start(Subject::LastTokens(resource), now);
            }
        }
    }

    /// Starts the account's payment if one is due. `cost` is that of a request that has used it.
    pub(crate) fn pay(&mut self, index: usize, cost: Option<u16>, now: Instant) {
        if let Some((&id, account)) = self.buckets.get_index_mut(index)
            && let Some(order) = account.order(cost, self.conditions, now)
        {
            let resource = Resource { id, rate: account.rate, tokens: order.tokens() };
            self.start(Subject::Tokens(resource), now);
        }
    }

    pub(crate) fn refresh(&mut self, guard: Guard, cache: Duration, now: Instant) {
        if self.conditions.allow_dealings()
            && self.guards.start_refresh(guard, cache, self.conditions, now)
        {
            self.start(Subject::Guard(guard), now);
        }
    }

    /// Figures alone are kept only in the first half of the table. Returns whether it was dropped.
    pub(crate) fn drop_if_needless(&mut self, index: usize, now: Instant) -> bool {
        let account = &self.buckets[index];
        let has_room = self.buckets.len() <= MAX_ACCOUNTS / 2;
        let needless = account.is_idle(now) && !(has_room && account.has_useful_figures(now));
        if needless {
            self.buckets.swap_remove_index(index);
        }
        needless
    }

    fn start(&mut self, subject: Subject, now: Instant) {
        self.paying += 1;
        self.due.push_back(Payment { subject, asked: now });
    }
}
