//! Takes a plan to the accounts and the servers and brings back the answers, for scopes and the
//! library alike.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Instant;

use ratelimitly_accounts::{Accounts, Payment};
use ratelimitly_client::{Call, Hub, Link, ServerList};
use ratelimitly_common::{Cause, Connection};
use ratelimitly_decision::{By, Part, State, Ticket};
use slab::Slab;

use crate::inquiry::{Inquiry, SharedInquiry};

#[derive(Default)]
pub struct Desk {
    pub hub: Hub,
    /// What each call in the hub is for.
    errands: Slab<(Rc<Channel>, Errand)>,
    /// Those whose accounts are in use.
    channels: Vec<Weak<Channel>>,
    /// The worker is exiting.
    closing: bool,
    parts: Vec<Part>,
    /// The channels whose payments have come back in this turn, and may have led to more.
    paid: Vec<Rc<Channel>>,
}

/// A link, and the accounts that it pays for.
pub struct Channel {
    pub link: Link,
    accounts: RefCell<Accounts>,
    /// The desk has it in its list.
    listed: Cell<bool>,
    /// How many decisions each of [`By::ALL`] has made since Lua last took the counts.
    pub decisions: Cell<[u64; By::ALL.len()]>,
}

/// What a request is to do once it has asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    Conclude,
    /// It has its answers, and a payment has been queued.
    FlushAndConclude,
    /// [`Desk::turn`] will give its ticket.
    Wait,
}

enum Errand {
    Part(SharedInquiry, Part),
    Payment(Payment),
}

impl Desk {
    /// Has the accounts answer what they can of the inquiry's plan, and queues the rest. With no
    /// channel, nothing can be answered.
    pub fn ask(&mut self, channel: Option<&Rc<Channel>>, shared: &SharedInquiry) -> Next {
        let inquiry = &mut *shared.borrow_mut();
        let Some(channel) = channel else {
            inquiry.plan.close(State::Unanswered(Cause::NotRunning));
            return Next::Conclude;
        };
        if !channel.listed.get() && inquiry.plan.has_modes() {
            self.list(channel);
        }
        channel.accounts.borrow_mut().review(&mut inquiry.plan, &mut inquiry.claims, Instant::now);
        let pays = self.pay(channel, &inquiry.plan.label);

        let mut parts = std::mem::take(&mut self.parts);
        parts.extend(inquiry.plan.parts());
        for part in parts.drain(..) {
            let mut call = self.hub.new_call();
            inquiry.plan.fill(part, &mut call.request);
            call.incidental = part != Part::Enforced;
            match self.submit(channel, call) {
                Ok(()) => {
                    self.errands.insert((channel.clone(), Errand::Part(shared.clone(), part)));
                    inquiry.outstanding += 1;
                }
                Err(cause) => inquiry.plan.fail(part, cause),
            }
        }
        self.parts = parts;

        if inquiry.outstanding > 0 {
            return Next::Wait;
        }
        channel.settle(inquiry);
        if pays { Next::FlushAndConclude } else { Next::Conclude }
    }

    /// Sends what is queued, and gives `wake` the ticket of each inquiry that has all its answers.
    /// Returns whether there are chores.
    pub fn turn(&mut self, mut wake: impl FnMut(Ticket)) -> bool {
        loop {
            self.hub.flush();
            let chores = self.hub.collect(|call| match self.errands.remove(call.errand) {
                (channel, Errand::Part(inquiry, part)) => {
                    channel.take_answer(&mut inquiry.borrow_mut(), part, call, &mut wake);
                }
                (channel, Errand::Payment(payment)) => {
                    let response = call.outcome.is_ok().then_some(&call.response);
                    channel.accounts.borrow_mut().handle_payment(payment, response, Instant::now());
                    self.paid.push(channel);
                }
            });
            let mut pays = false;
            while let Some(channel) = self.paid.pop() {
                pays |= self.pay(&channel, &[]);
            }
            if !pays {
                return chores;
            }
        }
    }

    /// Queues the payments that have come due, and forgets what need not be remembered.
    pub fn sweep(&mut self) {
        for channel in self.live_channels() {
            channel.accounts.borrow_mut().sweep(Instant::now());
            self.pay(&channel, &[]);
        }
    }

    /// Queues what a channel can still pay, and ends its leases and credit.
    pub fn close(&mut self, channel: &Rc<Channel>) {
        channel.accounts.borrow_mut().close(Instant::now());
        self.pay(channel, &[]);
    }

    pub fn close_all(&mut self) {
        self.closing = true;
        self.live_channels().iter().for_each(|channel| self.close(channel));
    }

    fn list(&mut self, channel: &Rc<Channel>) {
        channel.listed.set(true);
        self.channels.push(Rc::downgrade(channel));
        if self.closing {
            self.close(channel);
        }
    }

    fn live_channels(&mut self) -> Vec<Rc<Channel>> {
        self.channels.retain(|channel| channel.strong_count() > 0);
        self.channels.iter().filter_map(Weak::upgrade).collect()
    }

    /// Queues the channel's payments. Returns whether it had any.
    fn pay(&mut self, channel: &Rc<Channel>, label: &[u8]) -> bool {
        let accounts = &mut *channel.accounts.borrow_mut();
        let mut pays = false;
        while let Some(payment) = accounts.poll_payment() {
            let mut call = self.hub.new_call();
            payment.fill(&mut call.request);
            call.request.label.extend_from_slice(label);
            call.incidental = true;
            if self.submit(channel, call).is_ok() {
                self.errands.insert((channel.clone(), Errand::Payment(payment)));
                pays = true;
            } else {
                accounts.handle_payment(payment, None, Instant::now());
            }
        }
        pays
    }

    /// If it succeeds, the caller must insert the call's errand next.
    fn submit(&mut self, channel: &Channel, mut call: Box<Call>) -> Result<(), Cause> {
        call.errand = self.errands.vacant_key();
        self.hub.submit(&channel.link, call)
    }
}

impl Channel {
    pub fn new(connection: &Arc<Connection>, known: ServerList) -> Rc<Self> {
        Rc::new(Self {
            link: Link::new(connection.clone(), known),
            accounts: RefCell::new(Accounts::new(connection.key.quotas.window_ms)),
            listed: Cell::new(false),
            decisions: Cell::default(),
        })
    }

    fn take_answer(
        &self,
        inquiry: &mut Inquiry,
        part: Part,
        call: &Call,
        wake: impl FnOnce(Ticket),
    ) {
        match call.outcome {
            Ok(_) => inquiry.plan.answer(part, &call.response),
            Err(cause) => inquiry.plan.fail(part, cause),
        }
        inquiry.outstanding -= 1;
        if inquiry.outstanding == 0 {
            self.settle(inquiry);
            wake(inquiry.ticket);
        }
    }

    fn settle(&self, inquiry: &mut Inquiry) {
        let Inquiry { plan, claims, visit, .. } = inquiry;
        self.accounts.borrow_mut().settle(plan, claims, visit.fail, Instant::now);
        let decided_by = plan.decided_by();
        if let Some(index) = By::ALL.iter().position(|&by| Some(by) == decided_by) {
            let mut decisions = self.decisions.get();
            decisions[index] += 1;
            self.decisions.set(decisions);
        }
    }
}
