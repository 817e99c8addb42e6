//! One request's plan while it is being decided.

use std::cell::RefCell;
use std::rc::Rc;

use ratelimitly_accounts::Claims;
use ratelimitly_decision::{Plan, Ticket, Visit};

/// Lua keeps a pool of them. The desk holds on to one that is on the wire, so nginx may kill its
/// request at any time.
#[derive(Clone)]
pub struct Inquiry(pub Rc<RefCell<InquiryState>>);

#[derive(Default)]
pub struct InquiryState {
    pub ticket: Ticket,
    pub plan: Plan,
    pub visit: Visit,
    pub claims: Claims,
    /// Its calls that have not come back.
    pub outstanding: usize,
}

impl Inquiry {
    pub fn new(ticket: Ticket) -> Self {
        Self(Rc::new(RefCell::new(InquiryState { ticket, ..InquiryState::default() })))
    }
}

impl mlua::UserData for Inquiry {}
