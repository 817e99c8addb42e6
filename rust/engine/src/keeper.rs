//! The steps of a check that host memory takes.

use std::rc::Rc;
use std::time::Duration;

use ratelimitly_common::Cause;
use ratelimitly_host::{Host, Moment};

use crate::accounts::{Accounts, Claims, Ledger};
use crate::host_counts::HostCounts;
use crate::item::{By, State};
use crate::options::{Fail, ScopeOptions};
use crate::plan::Plan;
use crate::request::RequestState;
use crate::reservations::Reservations;
use crate::shedding::{Admission, Shedder};

/// What the engine has in host memory.
pub(crate) struct Keeper {
    pub host: Rc<Host>,
    /// `None` for `embedded`, which owes no server anything.
    pub accounts: Option<Accounts>,
    pub counts: HostCounts,
    pub reservations: Reservations,
    pub shedder: Shedder,
    max_pdu: usize,
}

#[derive(Default)]
pub(crate) struct PendingCheck {
    pub plan: Plan,
    pub options: ScopeOptions,
    /// What the host's counts have asked for.
    pub delay: Option<Duration>,
    /// Its calls that have not come back.
    pub outstanding: usize,
    pub ticks_ready: u8,
    began: Moment,
    claims: Claims,
    admission: Admission,
}

impl Keeper {
    pub fn new(host: Rc<Host>, accounts: Option<Accounts>, max_pdu: usize) -> Self {
        let (counts, shedder) = (HostCounts::new(accounts.is_none()), Shedder::new(&host));
        Self { host, accounts, counts, reservations: Reservations::default(), shedder, max_pdu }
    }

    pub fn ledger(&mut self, now: Moment) -> Option<Ledger<'_>> {
        Some(self.accounts.as_mut()?.open(&self.host, &mut self.reservations, now))
    }

    /// Decides what it can of a new check. What stays open is for the servers.
    pub fn begin(&mut self, check: &mut PendingCheck, state: &RequestState, now: Moment) {
        check.began = now;
        check.admission = match Shedder::concerns(&check.plan) {
            true => self.shedder.admit(
                &self.host,
                &mut check.plan,
                &state.visit,
                !check.options.dry_run,
                now,
            ),
            false => Admission::default(),
        };
        self.decide(check, now);
        self.probe(check, now);
    }

    /// Learns from a check that has nothing on the wire. That may leave more of it to be asked.
    pub fn handle_replies(&mut self, check: &mut PendingCheck, now: Moment) {
        self.settle(check, now);
        self.probe(check, now);
    }

    /// Lets the accounts learn from a check that has nothing on the wire.
    pub fn settle(&mut self, check: &mut PendingCheck, now: Moment) {
        let PendingCheck { plan, options, claims, .. } = check;
        match (options.peek || claims.are_open()).then(|| self.ledger(now)).flatten() {
            Some(mut ledger) if options.peek => ledger.show_debts(plan),
            Some(mut ledger) => ledger.settle(plan, claims, options.fail),
            None => {}
        }
    }

    /// Leaves the request counted as in progress only if it goes on, by the `state` that has concluded it.
    pub fn end(&mut self, check: &mut PendingCheck, state: &mut RequestState, now: Moment) {
        let PendingCheck { plan, admission, delay, options, began, .. } = check;
        if state.is_refused() {
            admission.visit.join(std::mem::take(&mut state.visit));
            return self.shedder.withdraw(&self.host, plan, admission, now);
        }
        state.visit.join(std::mem::take(&mut admission.visit));
        if !state.visit.is_empty() {
            let delay = delay.filter(|_| !options.dry_run).unwrap_or_default();
            state.visit.note_wait(now - *began + delay);
        }
    }

    fn decide(&mut self, check: &mut PendingCheck, now: Moment) {
        let PendingCheck { plan, options, claims, delay, .. } = check;
        let Self { host, accounts, counts, reservations, .. } = self;
        match accounts {
            None if options.peek => counts.peek(&host.lock(now), plan),
            None => *delay = counts.decide(&mut host.lock(now), reservations, plan, By::Server),
            Some(_) if options.offline => plan.close(State::Unanswered(Cause::NotRunning)),
            Some(_) if options.peek => {}
            Some(accounts) => {
                if options.fail == Fail::Open {
                    plan.leave_out_unsendable(accounts.quotas(), self.max_pdu);
                }
                if Accounts::concern(plan, host) {
                    accounts.open(host, reservations, now).review(plan, claims);
                }
            }
        }
    }

    fn probe(&mut self, check: &mut PendingCheck, now: Moment) {
        if self.shedder.probe(&self.host, &mut check.plan, &mut check.admission, now) {
            self.decide(check, now);
        }
    }
}
