//! An account's one payment in flight.

use std::time::{Duration, Instant};

use ratelimitly_proto::Usage;

use super::{Account, COVER, LEAST_PAUSE};
use crate::conditions::Conditions;
use crate::debt::MAX_PAYMENT;
use crate::lease::Lot;

/// After a payment that got no decision.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// What leads an account to see whether a payment is due.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prompt {
    Request { cost: u32 },
    Reply,
    Time,
}

/// The tokens of one payment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    pub(super) repay: u32,
    pub(super) buy: u32,
    /// It repays all that was owed when it was made.
    in_full: bool,
}

impl Account {
    /// Starts the payment that is due, if any is. Only a request leads to a purchase, so a burst
    /// that has ended leaves no tokens to lapse.
    pub fn order(&mut self, prompt: Prompt, conditions: Conditions, now: Instant) -> Option<Order> {
        // A reply has just told what a bucket in default holds, and others may soon take that.
        let urgent = prompt == Prompt::Reply && self.debt.in_default;
        let paused = self.paused_until.is_some_and(|until| now < until) && !urgent;
        if let Prompt::Request { cost } = prompt {
            self.lease.wanted_for = Some(cost);
        }
        // An offer that silent servers leave unanswered may still be charged, each time.
        if self.paying.is_some() || paused || conditions.silent {
            return None;
        }
        let repay = self.repayment(prompt, now).min(self.owed()).min(MAX_PAYMENT);
        // Debts can keep a payment in flight all the time, so a purchase must be able to join one.
        let may_buy = repay > 0 || matches!(prompt, Prompt::Request { .. });
        let cost = self.lease.wanted_for.take().filter(|_| may_buy);
        let buy =
            cost.map_or(0, |cost| self.purchase(cost, conditions, now)).min(MAX_PAYMENT - repay);
        if repay == 0 && buy == 0 {
            return None;
        }
        if self.was_denied(now) || self.debt.in_default {
            self.paused_until = Some(now + LEAST_PAUSE);
        }
        self.lease.ran_dry &= buy == 0;
        self.paying = Some(Order { repay, buy, in_full: repay == self.owed() });
        self.paying
    }

    /// Ends the payment that was sent at `asked`. One with no answer may have been charged, but
    /// it buys and repays nothing.
    pub fn handle_payment(&mut self, answer: Option<Usage>, asked: Instant, now: Instant) {
        let Some(order) = self.paying.take() else { return };
        let Some(usage) = answer else {
            self.paused_until = Some(now + RETRY_PAUSE);
            return;
        };
        self.learn(order.tokens(), usage, asked);
        self.paid = Some(now);
        if usage.deficit == 0 {
            self.debt.reduce(self.debt.tokens.min(order.repay.into()));
            self.debt.in_default &= !order.in_full;
            self.add_leased(Lot { tokens: order.buy, bought: asked }, now);
        } else if usage.deficit >= order.tokens() || usage.deficit > order.buy {
            // More than a purchase was too large: the bucket is empty, or cannot meet the debt.
            self.debt.in_default = self.debt.tokens > 0;
            self.note_denied(order.tokens().saturating_sub(usage.deficit), asked);
        }
        self.check_solvency(now);
    }

    /// The most to offer. A server charges all or nothing, so a debt in default is repaid as the
    /// bucket refills.
    fn repayment(&self, prompt: Prompt, now: Instant) -> u32 {
        if !self.debt.in_default {
            return self.rate.limit;
        }
        let estimate = self.in_bucket(now) as u32;
        match prompt {
            // It tries once in each `cache`, because a server may refill all at once.
            Prompt::Request { .. } => estimate.max((!self.was_denied(now)).into()),
            Prompt::Time => estimate,
            // What refills during a round trip is not worth a datagram of its own.
            Prompt::Reply => {
                let known = self.level.map_or(0, |level| level.tokens);
                let worthwhile = f64::from(known) >= self.refill(COVER).min(self.owed().into());
                if worthwhile { known } else { 0 }
            }
        }
    }
}

impl Order {
    pub fn tokens(self) -> u32 {
        self.repay + self.buy
    }
}
