//! What a worker can decide without waiting. No sockets and no clock: the caller passes `now`.
//!
//! A worker keeps an account for a bucket while it has something to remember: a recent denial,
//! tokens bought ahead, or tokens owed. Two things hold whatever the servers and the network do:
//!
//! - A token is added to a lease only by a reply that grants it.
//! - Credit never takes a debt past the zone's `credit`, and only a grant reduces that much of it.
//!
//! Everything else, such as how much to buy, rests on estimates and decides only how often a
//! request waits or is refused.
//!
//! The calling contract of [`Accounts`]:
//!
//! 1. Give each plan to [`Accounts::review`]. Ask the servers for what it leaves open, and then
//!    give the plan to [`Accounts::settle`]. Repeat the last two while it has parts.
//! 2. When the request has its decision, call [`Accounts::keep_deposits`]. When it is over, call
//!    [`Accounts::owe`] and [`Accounts::release`] for its bills.
//! 3. Call [`Accounts::sweep`] a few times a second.
//! 4. After any call, send what [`Accounts::poll_payment`] gives, and bring each payment back to
//!    [`Accounts::handle_payment`] exactly once.

mod account;
mod bills;
mod claims;
mod conditions;
mod debt;
mod guards;
mod lease;
mod payments;
mod review;
mod settle;

use std::collections::VecDeque;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use ratelimitly_proto::{Id, Quotas, Rate, Resource};

use crate::account::Account;
use crate::bills::Deposits;
pub use crate::claims::Claims;
use crate::conditions::Conditions;
use crate::guards::Guards;
pub use crate::payments::Payment;

/// With this many accounts, further buckets ask and wait.
pub const MAX_ACCOUNTS: usize = 65_536;
/// There is room for this many more, for debts and deposits alone.
pub const RESERVED_ACCOUNTS: usize = 16_384;

/// The accounts of one worker under one key.
#[derive(Default)]
pub struct Accounts {
    buckets: IndexMap<Id, Account, RandomState>,
    guards: Guards,
    deposits: Deposits,
    /// There has been a final cost, so any bucket may be in debt, whatever its zone's mode.
    has_billed: bool,
    conditions: Conditions,
    /// The key's. A bucket with a longer window than they allow could never be paid for.
    quotas: Option<Quotas>,
    /// Payments that the caller has not taken yet.
    due: VecDeque<Payment>,
    /// Payments that have been made and have not come back.
    paying: usize,
    /// Where the next sweep starts.
    cursor: usize,
}

impl Accounts {
    pub fn new(quotas: Quotas) -> Self {
        Self { quotas: Some(quotas), ..Self::default() }
    }

    /// How many buckets have an account.
    pub fn count(&self) -> usize {
        self.buckets.len()
    }

    /// Finds or opens an account, and returns its index. `None` if the table is full.
    fn open(&mut self, resource: Resource) -> Option<usize> {
        self.open_within(resource, MAX_ACCOUNTS)
    }

    fn open_within(&mut self, resource: Resource, most: usize) -> Option<usize> {
        self.buckets.get_index_of(&resource.id).or_else(|| {
            let has_room = self.buckets.len() < most;
            has_room.then(|| self.buckets.insert_full(resource.id, Account::new(resource.rate)).0)
        })
    }

    fn can_pay(&self, rate: Rate) -> bool {
        self.quotas.is_none_or(|quotas| quotas.allows_window(rate.window_ms))
    }
}
