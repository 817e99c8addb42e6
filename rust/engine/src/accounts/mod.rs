//! What a host can decide without waiting.
//!
//! The host keeps an account for a bucket while it has something to remember: a recent denial, or
//! tokens owed. A worker adds the tokens that it has bought ahead. Two things hold whatever the
//! servers, the network and the other workers do:
//!
//! - A token is added to a lease only by a reply that grants it.
//! - Credit never takes a debt past the zone's `credit`, and only a grant reduces that much of it.
//!
//! Everything else, such as how much to buy, rests on estimates and decides only how often a
//! request waits or is refused.
//!
//! A zone with terms has no debts. Our own servers take its final costs whole, as [`adjustments`].
//!
//! A plan goes through [`Ledger::review`] before the wire, and [`Ledger::settle`] after it.

mod account;
mod adjustments;
mod claims;
mod conditions;
mod debt;
mod estimate;
mod guards;
mod lease;
mod ledger;
mod operations;
mod own;
mod payments;
mod review;
mod settle;
mod shared;
mod sweep;

use std::collections::VecDeque;

use foldhash::HashMap;
use ratelimitly_host::{Host, Moment, Table};
use ratelimitly_proto::{Id, KeyQuotas, Resource};

use self::adjustments::Adjustment;
pub(crate) use self::claims::Claims;
use self::conditions::{Conditions, Stage};
use self::guards::Guards;
pub(crate) use self::ledger::Ledger;
use self::operations::Pending;
use self::own::Own;
pub(crate) use self::payments::Payment;
use self::shared::Shared;
use self::sweep::{Pass, Sweeps};
use crate::plan::Plan;
use crate::reservations::Reservations;

/// One worker's side of the host's accounts with one set of servers.
pub(crate) struct Accounts {
    /// Tells these servers' accounts from others in the same table.
    servers: u32,
    /// The key's. A bucket with a longer window than they allow could never be paid for.
    quotas: KeyQuotas,
    shared: Table<Shared>,
    sweeps: Table<Sweeps>,
    adjustments: Table<Adjustment>,
    /// The servers may be our own.
    has_controls: bool,
    /// Operations that are to be sent again.
    waiting: VecDeque<Box<Pending>>,
    own: HashMap<Id, Own>,
    guards: Guards,
    conditions: Conditions,
    /// Payments that the caller has not taken yet.
    due: VecDeque<Payment>,
    /// Payments that have been made and have not come back, and how many of them a worker must stay for.
    paying: usize,
    repaying: usize,
    /// Debts that a sweep has found worth paying.
    found: Vec<Resource>,
    pass: Option<Pass>,
}

impl Accounts {
    pub fn new(host: &Host, servers: u32, quotas: KeyQuotas) -> Self {
        let (shared, sweeps) = host.memory().account_tables();
        let (own, guards, conditions, due, paying, repaying, found, pass) = Default::default();
        Self {
            servers,
            quotas,
            shared,
            sweeps,
            adjustments: host.memory().adjustment_table(),
            has_controls: false,
            waiting: VecDeque::new(),
            own,
            guards,
            conditions,
            due,
            paying,
            repaying,
            found,
            pass,
        }
    }

    pub fn quotas(&self) -> &KeyQuotas {
        &self.quotas
    }

    pub fn allow_controls(&mut self) {
        self.has_controls = true;
    }

    pub fn has_controls(&self) -> bool {
        self.has_controls
    }

    /// Whether they may have a say in the plan. Any bucket may be in debt, whatever its zone's mode.
    pub fn concern(plan: &Plan, host: &Host) -> bool {
        plan.has_modes() || host.has_final_costs()
    }

    /// Takes the host's lock.
    pub fn open<'a>(
        &'a mut self,
        host: &'a Host,
        reservations: &'a mut Reservations,
        now: Moment,
    ) -> Ledger<'a> {
        Ledger { accounts: self, reservations, host, memory: host.lock(now), now }
    }

    pub fn poll_payment(&mut self) -> Option<Payment> {
        self.due.pop_front()
    }

    pub fn is_repaying(&self) -> bool {
        self.repaying > 0
    }

    /// From now on it buys nothing, gives no credit, and leaves the debts to other workers.
    pub fn close(&mut self, host: &Host, reservations: &mut Reservations, now: Moment) {
        self.conditions.stage = Stage::Draining;
        self.return_leases(host, reservations, now);
    }
}
