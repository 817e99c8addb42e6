//! The steps of a check that host memory takes.

use std::rc::Rc;
use std::time::Duration;

use ratelimitly_common::Cause;
use ratelimitly_host::{Host, Moment};
use ratelimitly_proto::Resource;

use crate::accounts::{Accounts, Claims, Ledger};
use crate::charge::{Creditor, PendingCharge, Telling};
use crate::count::Count;
use crate::host_counts::HostCounts;
use crate::item::{By, Item, State};
use crate::options::{Fail, ScopeOptions};
use crate::plan::Plan;
use crate::request::RequestState;
use crate::reservations::Reservations;
use crate::rule::LocalRate;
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
    /// How often it has been decided anew, because the payment of a debt has met a control.
    pub reviews: u8,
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

    /// Decides anew a check that an account has refused.
    pub fn review(&mut self, check: &mut PendingCheck, now: Moment) {
        check.reviews += 1;
        check.plan.items.iter_mut().for_each(Item::reopen_after_the_accounts);
        self.decide(check, now);
        self.probe(check, now);
    }

    /// Applies the fail policy to what got no answer, and returns whether that was `fail local`.
    /// What then goes on is recorded for the servers, if its zone has terms.
    pub fn fall_back(&mut self, check: &mut PendingCheck, now: Moment) -> bool {
        let PendingCheck { plan, options, delay, .. } = check;
        let is_unrecorded = |item: &&mut Item| {
            item.has_terms() && item.is_fresh() && item.state().failure().is_some()
        };
        for item in plan.items.iter_mut().filter(is_unrecorded) {
            item.set_recorded(item.resource().map(|resource| Count::of(resource, None)));
        }
        let cause = plan.reopen_locally(options.fail);
        if let Some(cause) = cause {
            let memory = &mut self.host.lock(now);
            *delay = self.counts.decide(memory, &mut self.reservations, plan, By::Local(cause));
        }
        let goes_on = plan.goes_on(options.fail) && !options.dry_run && !options.peek;
        for item in plan.items.iter_mut().filter(is_unrecorded) {
            let count =
                item.recorded().filter(|_| goes_on && !item.dry_run && !item.was_charged_locally());
            item.set_recorded(count);
            let count = count.filter(|_| !item.is_recorded_at_its_end());
            if let (Some(count), Some(resource), Some(mut ledger)) =
                (count, item.resource(), self.ledger(now))
            {
                ledger.record_unanswered(count, resource.tokens);
            }
        }
        cause.is_some()
    }

    /// Charges a request's final cost, or gives back what that falls short by.
    pub fn complete(&mut self, charge: &PendingCharge, final_cost: u32, now: Moment) {
        let Self { host, accounts, counts, reservations, .. } = self;
        let change = charge.change(charge.count, final_cost);
        if change == 0 && !matches!(charge.telling, Telling::Whole(_)) {
            return;
        } else if accounts.is_none() || charge.creditor == Creditor::Host {
            counts.adjust(&mut host.lock(now), charge.count, change);
        }
        let Some(mut ledger) = accounts.as_mut().map(|it| it.open(host, reservations, now)) else {
            return;
        };
        let Count { bucket, rate, .. } = charge.count;
        match charge.telling {
            Telling::Debt => ledger.owe(Resource::of(bucket, rate, change as u32), charge.mode),
            Telling::Difference(count) => ledger.adjust(count, charge.change(count, final_cost)),
            Telling::Whole(count) => ledger.record_unanswered(count, final_cost),
            Telling::Never => {}
        }
    }

    /// Gives back what a check has taken whose request was killed while it waited.
    pub fn drop_unclaimed(&mut self, plan: Plan, now: Moment) {
        for mut item in plan.items {
            self.reservations.take_back(&mut self.host.lock(now), &mut item);
            let taken = item.recorded().filter(|_| matches!(item.state(), State::Granted(_)));
            if let (Some(count), Some(resource), Some(mut ledger)) =
                (taken, item.resource(), self.ledger(now))
            {
                ledger.adjust(count, -i64::from(resource.tokens));
            }
        }
    }

    /// Forgets a bucket's usage and lifts its ban: here, under `fail local`, and on the servers.
    pub fn reset(&mut self, resource: Resource, local_rate: Option<LocalRate>, now: Moment) {
        let rate =
            local_rate.filter(|_| self.accounts.is_some()).map_or(resource.rate, |it| it.bucket);
        self.counts.reset(&mut self.host.lock(now), Resource::of(resource.id, rate, 0));
        if let Some(mut ledger) = self.ledger(now) {
            ledger.reset(resource)
        }
    }

    fn decide(&mut self, check: &mut PendingCheck, now: Moment) {
        let PendingCheck { plan, options, claims, delay, .. } = check;
        let Self { host, accounts, counts, reservations, .. } = self;
        match accounts {
            None if options.peek => counts.peek(&mut host.lock(now), plan),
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
