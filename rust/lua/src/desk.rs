//! Takes a plan to the accounts and the servers and brings back the answers, for scopes and the
//! library alike.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Instant;

use ratelimitly_accounts::{Accounts, Payment};
use ratelimitly_client::{Call, Hub, Link, ServerList};
use ratelimitly_common::{Cause, Connection};
use ratelimitly_decision::{By, Fail, Mode, Part, State, Ticket};
use ratelimitly_proto::Resource;
use slab::Slab;

use crate::inquiry::{Inquiry, Purpose, SharedInquiry};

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
    /// The inquiries that have looked at buckets in this turn, and have more to ask.
    halfway: Vec<(Rc<Channel>, SharedInquiry)>,
}

/// A link, and the accounts that it pays for.
pub struct Channel {
    pub link: Link,
    connection: Arc<Connection>,
    pub accounts: RefCell<Accounts>,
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
    pub fn ask(
        &mut self,
        channel: Option<&Rc<Channel>>,
        shared: &SharedInquiry,
        purpose: Purpose,
    ) -> Next {
        let inquiry = &mut *shared.borrow_mut();
        inquiry.purpose = purpose;
        let Some(channel) = channel else {
            inquiry.plan.close(State::Unanswered(Cause::NotRunning));
            return Next::Conclude;
        };
        if inquiry.plan.has_modes() {
            self.list(channel);
        }
        if purpose == Purpose::Decide {
            let Inquiry { plan, claims, visit, .. } = inquiry;
            if visit.fail == Fail::Open {
                plan.leave_out_unsendable(&channel.connection.key);
            }
            channel.accounts.borrow_mut().review(plan, claims, Instant::now);
        }
        let pays = self.pay(channel, &inquiry.plan.label);
        if self.proceed(channel, shared, inquiry) {
            Next::Wait
        } else if pays {
            Next::FlushAndConclude
        } else {
            Next::Conclude
        }
    }

    /// Owes the resource's tokens to its bucket, and queues what can be paid now.
    pub fn owe(&mut self, channel: &Rc<Channel>, resource: Resource, mode: Mode) {
        self.list(channel);
        channel.accounts.borrow_mut().owe(resource, mode, Instant::now());
        self.pay(channel, &[]);
    }

    /// Sends what is queued, and gives `wake` the ticket of each inquiry that has all its answers.
    /// Returns whether there are chores.
    pub fn turn(&mut self, mut wake: impl FnMut(Ticket)) -> bool {
        loop {
            self.hub.flush();
            let chores = self.hub.collect(|call| match self.errands.remove(call.errand) {
                (channel, Errand::Part(shared, part)) => {
                    let inquiry = &mut *shared.borrow_mut();
                    inquiry.take_answer(part, call);
                    if inquiry.outstanding > 0 {
                        return;
                    }
                    if channel.settle(inquiry) {
                        wake(inquiry.ticket);
                    } else {
                        self.halfway.push((channel, shared.clone()));
                    }
                }
                (channel, Errand::Payment(payment)) => {
                    let response = call.outcome.is_ok().then_some(&call.response);
                    channel.accounts.borrow_mut().handle_payment(payment, response, Instant::now());
                    self.paid.push(channel);
                }
            });
            let mut has_queued = !self.halfway.is_empty();
            while let Some(channel) = self.paid.pop() {
                has_queued |= self.pay(&channel, &[]);
            }
            for (channel, shared) in std::mem::take(&mut self.halfway) {
                let inquiry = &mut *shared.borrow_mut();
                if !self.proceed(&channel, &shared, inquiry) {
                    wake(inquiry.ticket);
                }
            }
            if !has_queued {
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

    /// Queues the parts that the inquiry can ask for. Returns whether it must wait for any.
    fn proceed(
        &mut self,
        channel: &Rc<Channel>,
        shared: &SharedInquiry,
        inquiry: &mut Inquiry,
    ) -> bool {
        let mut parts = std::mem::take(&mut self.parts);
        parts.extend(inquiry.plan.parts());
        for part in parts.drain(..) {
            let mut call = self.hub.new_call();
            inquiry.plan.fill(part, &mut call.request);
            call.incidental = matches!(part, Part::Trial(_));
            match self.submit(channel, call) {
                Ok(()) => {
                    self.errands.insert((channel.clone(), Errand::Part(shared.clone(), part)));
                    inquiry.outstanding += 1;
                }
                Err(cause) => inquiry.plan.fail(part, cause),
            }
        }
        self.parts = parts;
        if inquiry.outstanding == 0 {
            channel.settle(inquiry);
        }
        inquiry.outstanding > 0
    }

    fn list(&mut self, channel: &Rc<Channel>) {
        if channel.listed.replace(true) {
            return;
        }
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
            connection: connection.clone(),
            accounts: RefCell::new(Accounts::new(connection.key.quotas)),
            listed: Cell::new(false),
            decisions: Cell::default(),
        })
    }

    /// Takes an inquiry with nothing on the wire. Returns whether it has nothing more to ask.
    fn settle(&self, inquiry: &mut Inquiry) -> bool {
        let Inquiry { plan, claims, visit, purpose, .. } = inquiry;
        if *purpose == Purpose::Peek {
            self.accounts.borrow().show_debts(plan);
            return true;
        }
        self.accounts.borrow_mut().settle(plan, claims, visit.fail, Instant::now);
        if plan.parts().next().is_some() {
            return false;
        }
        let decided_by = plan.decided_by();
        if let Some(index) = By::ALL.iter().position(|&by| Some(by) == decided_by) {
            let mut decisions = self.decisions.get();
            decisions[index] += 1;
            self.decisions.set(decisions);
        }
        true
    }
}
