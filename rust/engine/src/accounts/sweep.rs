//! Finding the debts that are worth paying. Whichever worker comes first does it for the host.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::{Host, Key, Moment, Record};
use ratelimitly_proto::{Id, Resource};

use super::conditions::Stage;
use super::debt::Debt;
use super::payments::Subject;
use super::{Accounts, Ledger};
use crate::reservations::Reservations;

const LEAST_INTERVAL: Duration = Duration::from_millis(200);
/// Servers for which no worker has swept in so long are in no configuration any more.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);
/// The accounts that are looked at under one hold of the lock.
const BATCH: usize = 256;
/// A table of the default size is swept at once, and a larger one in several calls.
const MAX_BATCHES: usize = 512;

/// The host's record for one set of servers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sweeps {
    key: Key,
    /// The latest turn of a worker to whom the servers answer, and of one to whom they are silent.
    /// They are apart because a key that has been revoked silences them for its own sessions alone.
    turns: [Moment; 2],
    /// When a worker last swept, or a debt arose.
    attended: Moment,
    /// How many debts have ever arisen, and how many had when a pass last found none left.
    debts: u64,
    paid: u64,
}

/// One worker's way through the table. It goes backwards, since a removal moves the last account forwards.
pub(super) struct Pass {
    left: usize,
    /// Those of [`Sweeps`] when it began.
    debts: u64,
    has_seen_debt: bool,
}

impl Record for Sweeps {
    fn key(&self) -> Key {
        self.key
    }
}

impl Accounts {
    /// Pays the debts that have come due, and forgets what need not be remembered.
    pub fn maintain(&mut self, host: &Host, reservations: &mut Reservations, now: Moment) {
        self.guards.sweep(now);
        self.return_leases(host, reservations, now);
        self.own.retain(|_, own| !own.is_idle(now));
        self.resend(host, reservations, now);
        let is_serving = self.conditions.stage == Stage::Serving;
        if is_serving && self.open(host, reservations, now).take_turn_to_sweep() {
            self.sweep(host, reservations, now);
        }
    }

    /// Sweeps whatever the other workers do, since there may be none.
    pub fn pay_at_exit(&mut self, host: &Host, reservations: &mut Reservations, now: Moment) {
        self.conditions.stage = Stage::Exiting;
        self.return_leases(host, reservations, now);
        self.resend(host, reservations, now);
        if self.open(host, reservations, now).has_debts() {
            self.sweep(host, reservations, now);
        }
    }

    /// Gives back the leased tokens that our own servers can take: those that have lapsed, or all once it is leaving.
    pub(super) fn return_leases(
        &mut self,
        host: &Host,
        reservations: &mut Reservations,
        now: Moment,
    ) {
        let is_leaving = self.conditions.stage != Stage::Serving;
        let unspent: Vec<_> =
            self.own.values_mut().filter_map(|own| own.take_unspent(is_leaving, now)).collect();
        for (count, tokens) in unspent {
            self.open(host, reservations, now).adjust(count, -i64::from(tokens));
        }
    }

    fn resend(&mut self, host: &Host, reservations: &mut Reservations, now: Moment) {
        self.resend_operations(now);
        let mut end = usize::MAX;
        while end > 0 {
            end = self.open(host, reservations, now).sweep_adjustments(end);
        }
    }

    fn sweep(&mut self, host: &Host, reservations: &mut Reservations, now: Moment) {
        for _ in 0..MAX_BATCHES {
            if !self.open(host, reservations, now).sweep_batch() {
                break;
            }
        }
        while self.open(host, reservations, now).pay_found() {}
    }
}

impl Ledger<'_> {
    /// Whether the host may owe these servers anything.
    fn has_debts(&self) -> bool {
        self.sweeps().debts > self.sweeps().paid
    }

    /// The same, or has anything still to tell them.
    pub fn has_business(&self) -> bool {
        self.has_debts() || !self.accounts.waiting.is_empty() || self.has_adjustments()
    }

    pub(super) fn note_new_debt(&mut self) {
        let sweeps = self.sweeps();
        self.set_sweeps(Sweeps { debts: sweeps.debts + 1, attended: self.now, ..sweeps });
    }

    /// Whether the debt is to other servers, which nobody is left to pay.
    pub(super) fn is_abandoned(&self, debt: &Debt) -> bool {
        let (table, key) = (&self.accounts.sweeps, u128::from(debt.servers()).to_le_bytes());
        let is_attended =
            |index| self.now - table.get(&self.memory, index).attended < ABANDONED_AFTER;
        debt.servers() != self.accounts.servers
            && !table.find(&self.memory, key).is_some_and(is_attended)
    }

    fn take_turn_to_sweep(&mut self) -> bool {
        let mut sweeps = self.sweeps();
        let turn = &mut sweeps.turns[usize::from(self.accounts.conditions.silent)];
        let is_due = sweeps.debts > sweeps.paid && self.now - *turn >= LEAST_INTERVAL;
        if is_due {
            (*turn, sweeps.attended) = (self.now, self.now);
            self.set_sweeps(sweeps);
        }
        is_due
    }

    /// Returns whether the pass has more to look at.
    fn sweep_batch(&mut self) -> bool {
        let (length, sweeps) = (self.accounts.shared.len(&self.memory), self.sweeps());
        let mut pass = self.accounts.pass.take().unwrap_or_else(|| {
            self.accounts.found.clear();
            Pass { left: length, debts: sweeps.debts, has_seen_debt: false }
        });
        let end = pass.left.min(length);
        pass.left = end.saturating_sub(BATCH);
        for index in pass.left..end {
            if self.accounts.shared.get(&self.memory, index).debt.is_owed_to(self.accounts.servers)
            {
                pass.has_seen_debt = true;
                self.visit(index);
            }
        }
        if pass.left > 0 {
            self.accounts.pass = Some(pass);
        } else if !pass.has_seen_debt {
            self.set_sweeps(Sweeps { paid: pass.debts.min(sweeps.debts), ..sweeps });
        }
        self.accounts.pass.is_some()
    }

    /// While the servers are silent, a final cost is forgiven by the refill that a full bucket
    /// loses. While they answer it is not: other hosts may be taking that refill for their debts.
    fn visit(&mut self, index: usize) {
        let (stored, now) = (*self.accounts.shared.get(&self.memory, index), self.now);
        let (silent, rate, mut debt) =
            (self.accounts.conditions.silent, stored.estimate.rate(), stored.debt);
        debt.lapse(silent && stored.estimate.is_full(now), rate, now);
        if debt != stored.debt {
            self.accounts.shared.get_mut(&mut self.memory, index).debt = debt;
        }
        if silent && self.accounts.paying == 0 {
            self.accounts.start(Subject::Probe, now);
        } else if !silent && stored.worth_paying(now) > 0 {
            let id = Id(self.key(Id(stored.key())));
            self.accounts.found.push(Resource::of(id, rate, 0));
        }
    }

    /// Where there is none, as when it was forgotten for room, there may be debts.
    fn sweeps(&self) -> Sweeps {
        let (table, key) = (&self.accounts.sweeps, self.key(Id([0; 16])));
        let stored = table.find(&self.memory, key).map(|index| *table.get(&self.memory, index));
        stored.unwrap_or(Sweeps { key, debts: 1, ..Sweeps::zeroed() })
    }

    fn set_sweeps(&mut self, sweeps: Sweeps) {
        self.accounts.sweeps.put(&mut self.memory, sweeps, |other| other.attended.as_ms() as f64);
    }
}
