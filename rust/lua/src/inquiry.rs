//! One request's plan while it is being decided.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use foldhash::HashMap;
use mlua::{AnyUserData, UserData, UserDataMethods};
use ratelimitly_accounts::Claims;
use ratelimitly_client::Call;
use ratelimitly_decision::{Part, Plan, Ticket, Visit};

use crate::client::Check;

#[derive(Default)]
pub struct Inquiry {
    pub ticket: Ticket,
    pub plan: Plan,
    pub visit: Visit,
    pub claims: Claims,
    pub purpose: Purpose,
    /// Present while the library is checking with it.
    pub check: Option<Check>,
    /// Its calls that have not come back.
    pub outstanding: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Decide,
    /// Only to read the buckets, so the accounts have no say.
    Peek,
}

impl Inquiry {
    pub fn take_answer(&mut self, part: Part, call: &Call) {
        match call.outcome {
            Ok(_) => self.plan.answer(part, &call.response),
            Err(cause) => self.plan.fail(part, cause),
        }
        self.outstanding -= 1;
    }
}

/// The desk holds on to one that is on the wire, so nginx may kill its request at any time.
pub type SharedInquiry = Rc<RefCell<Inquiry>>;

/// What a Lua waiter holds, so that its inquiry lives until the waiter is collected.
pub struct InquiryOwner(#[expect(dead_code, reason = "it is only kept")] SharedInquiry);

impl UserData for InquiryOwner {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        // Lua's collector does not see an inquiry's memory, and would let a flood's pile up.
        methods.add_function("free", |_, this: AnyUserData| this.destroy());
    }
}

#[derive(Default)]
pub struct Inquiries(HashMap<Ticket, Weak<RefCell<Inquiry>>>);

impl Inquiries {
    pub fn open(&mut self, ticket: Ticket) -> InquiryOwner {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, inquiry| inquiry.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        let inquiry = Rc::new(RefCell::new(Inquiry { ticket, ..Inquiry::default() }));
        self.0.insert(ticket, Rc::downgrade(&inquiry));
        InquiryOwner(inquiry)
    }

    pub fn get(&self, ticket: Ticket) -> mlua::Result<SharedInquiry> {
        let inquiry = self.0.get(&ticket).and_then(Weak::upgrade);
        inquiry.ok_or_else(|| mlua::Error::runtime("no such ticket"))
    }
}
