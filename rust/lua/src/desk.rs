//! Takes a plan to the servers and brings back the answers, for scopes and the library alike.

use std::cell::RefCell;
use std::rc::Rc;

use ratelimitly_client::{Call, Hub, Link};
use ratelimitly_common::Cause;
use ratelimitly_decision::{Part, Plan, State, Ticket, Visit};
use slab::Slab;

#[derive(Default)]
pub struct Desk {
    pub hub: Hub,
    /// What each call in the hub is for.
    errands: Slab<Errand>,
    parts: Vec<Part>,
}

/// One request's plan while it is being decided. Lua keeps a pool of them.
///
/// The desk holds on to one that is on the wire, so nginx may kill its request at any time.
#[derive(Clone)]
pub struct Inquiry(pub Rc<RefCell<Case>>);

pub struct Case {
    pub ticket: Ticket,
    pub plan: Plan,
    pub visit: Visit,
    /// Its calls that have not come back.
    outstanding: usize,
}

struct Errand {
    inquiry: Inquiry,
    part: Part,
}

impl Inquiry {
    pub fn new(ticket: Ticket) -> Self {
        let case = Case { ticket, plan: Plan::default(), visit: Visit::default(), outstanding: 0 };
        Self(Rc::new(RefCell::new(case)))
    }
}

impl mlua::UserData for Inquiry {}

impl Desk {
    /// Queues whatever is open in the inquiry's plan. Returns whether the request must wait, in
    /// which case [`Self::turn`] will give its ticket. With no link, nothing can be asked.
    pub fn ask(&mut self, link: Option<&Link>, inquiry: &Inquiry) -> bool {
        let case = &mut *inquiry.0.borrow_mut();
        let Some(link) = link else {
            case.plan.close(State::Unanswered(Cause::NotRunning));
            return false;
        };
        self.parts.extend(case.plan.parts());
        for part in self.parts.drain(..) {
            let mut call = self.hub.new_call();
            case.plan.fill(part, &mut call.request);
            call.incidental = part != Part::Enforced;
            call.errand = self.errands.vacant_key();
            match self.hub.submit(link, call) {
                Ok(()) => {
                    self.errands.insert(Errand { inquiry: inquiry.clone(), part });
                    case.outstanding += 1;
                }
                Err(cause) => case.plan.fail(part, cause),
            }
        }
        case.outstanding > 0
    }

    /// Sends what is queued, and gives `wake` the ticket of each inquiry that has all its answers.
    /// Returns whether there are chores.
    pub fn turn(&mut self, mut wake: impl FnMut(Ticket)) -> bool {
        self.hub.flush();
        self.hub.collect(|call| self.errands.remove(call.errand).finish(call, &mut wake))
    }
}

impl Errand {
    fn finish(self, call: &Call, wake: impl FnOnce(Ticket)) {
        let case = &mut *self.inquiry.0.borrow_mut();
        match call.outcome {
            Ok(_) => case.plan.answer(self.part, &call.response),
            Err(cause) => case.plan.fail(self.part, cause),
        }
        case.outstanding -= 1;
        if case.outstanding == 0 {
            wake(case.ticket);
        }
    }
}
