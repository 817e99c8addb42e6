//! What accounts ask the servers in the background, and how they are cleared away.

use std::time::{Duration, Instant};

use ratelimitly_proto::{Guard, Request, Resource, Response};

use super::account::Trigger;
use super::{Accounts, MAX_ACCOUNTS};

/// A full table is swept in four calls, none of which takes long.
const SWEPT_AT_ONCE: usize = MAX_ACCOUNTS / 4;
/// With this many payments on the wire, a sweep starts no more.
const BUSY: usize = 1024;

/// An ordinary request that no client waits for: a purchase, a repayment, a guard's refresh or a probe.
#[derive(Debug)]
pub(crate) struct Payment {
    subject: Subject,
    asked: Instant,
}

#[derive(Clone, Copy, Debug)]
enum Subject {
    Tokens(Resource),
    /// No account remembers them, so they are sent once.
    LastTokens(Resource),
    Guard(Guard),
    /// It charges nothing, and only shows that silent servers are back.
    Probe,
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
            Subject::Probe => request.blocks.resources.push(Resource::never_granted()),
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
                self.pay(index, Trigger::Reply, now);
                self.drop_if_needless(index, now);
            }
            Subject::LastTokens(_) | Subject::Probe => {}
            Subject::Guard(guard) => {
                self.guards.end_refresh(guard);
                if let Some(answer) = response.and_then(|response| response.guards.first()) {
                    self.guards.learn(guard, answer.into(), Duration::ZERO, payment.asked);
                }
            }
        }
    }

    /// Pays the debts that have come due, and forgets what need not be remembered.
    pub fn sweep(&mut self, now: Instant) {
        self.guards.sweep(now);
        self.sweep_reservations(now);
        for _ in 0..self.buckets.len().min(SWEPT_AT_ONCE) {
            if self.cursor >= self.buckets.len() {
                self.cursor = 0;
            }
            self.buckets[self.cursor].lapse(self.conditions, now);
            if !self.conditions.silent && self.paying < BUSY {
                self.pay(self.cursor, Trigger::Time, now);
            } else if self.paying == 0 && self.buckets[self.cursor].owed() > 0 {
                self.start(Subject::Probe, now);
            }
            if !self.drop_if_needless(self.cursor, now) {
                self.cursor += 1;
            }
        }
    }

    /// Pays what can be paid, and from now on buys nothing and gives no credit.
    pub fn close(&mut self, now: Instant) {
        self.conditions.closing = true;
        (0..self.buckets.len()).for_each(|index| self.pay_off(index, now));
    }

    /// Sends what an account owes, for a worker that will not see the replies.
    pub(super) fn pay_off(&mut self, index: usize, now: Instant) {
        let Some((&id, account)) = self.buckets.get_index_mut(index) else { return };
        let rate = account.rate();
        for tokens in account.write_off() {
            self.pay_once(Resource { id, rate, tokens }, now);
        }
    }

    pub(super) fn pay_once(&mut self, resource: Resource, now: Instant) {
        self.start(Subject::LastTokens(resource), now);
    }

    /// Starts the account's payment if one is due.
    pub(super) fn pay(&mut self, index: usize, trigger: Trigger, now: Instant) {
        if let Some((&id, account)) = self.buckets.get_index_mut(index)
            && let Some(tokens) = account.order(trigger, self.conditions, now)
        {
            let resource = Resource { id, rate: account.rate(), tokens };
            self.start(Subject::Tokens(resource), now);
        }
    }

    pub(super) fn refresh(&mut self, guard: Guard, cache: Duration, now: Instant) {
        if self.conditions.may_lease_or_lend()
            && self.guards.start_refresh(guard, cache, self.conditions, now)
        {
            self.start(Subject::Guard(guard), now);
        }
    }

    /// An idle account is kept for its estimate only while the table is under half full. Returns whether
    /// it was dropped.
    pub(super) fn drop_if_needless(&mut self, index: usize, now: Instant) -> bool {
        let account = &self.buckets[index];
        let has_room = self.buckets.len() <= MAX_ACCOUNTS / 2;
        let needless = account.is_idle(now) && !(has_room && account.has_useful_estimate(now));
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
