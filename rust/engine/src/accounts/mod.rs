//! What a worker can decide without waiting.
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
//! A plan goes through [`Accounts::review`] before the wire, and [`Accounts::settle`] after it.

mod account;
mod claims;
mod conditions;
mod debt;
mod estimate;
mod final_costs;
mod guards;
mod lease;
mod payments;
mod review;
mod settle;

use std::collections::VecDeque;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use ratelimitly_proto::{Id, Quotas, Rate, Resource};

use self::account::Account;
pub(crate) use self::claims::Claims;
use self::conditions::Conditions;
use self::final_costs::Reservations;
use self::guards::Guards;
pub(crate) use self::payments::Payment;

/// With this many accounts, further buckets ask and wait.
pub const MAX_ACCOUNTS: usize = 65_536;
/// There is room for this many more, for debts and reservations alone.
pub const RESERVED_ACCOUNTS: usize = 16_384;

/// The accounts of one worker under one key.
#[derive(Default)]
pub(crate) struct Accounts {
    buckets: IndexMap<Id, Account, RandomState>,
    guards: Guards,
    reservations: Reservations,
    /// There has been a final cost, so any bucket may be in debt, whatever its zone's mode.
    has_final_costs: bool,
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
