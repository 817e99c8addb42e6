//! Joins the steps from a plan to a decision, for all of one worker's requests to one set of servers.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ratelimitly_common::Cause;
use ratelimitly_proto::{ApiKey, Quotas, Request, Resource, Response};
use slab::Slab;

use crate::accounts::{Accounts, Claims, Payment};
use crate::charge::Creditor;
use crate::decision::Decision;
use crate::delay::Delays;
use crate::host_counts::{HostCounts, fall_back};
use crate::item::{By, State};
use crate::options::{Fail, ScopeOptions};
use crate::plan::{Part, Plan};
use crate::request::{RequestState, Waiter};
use crate::rule::Mode;

/// Names a plan while it is being decided. It is unique in the process.
pub type CheckId = u64;

/// Spare checks beyond this are freed, so that a flood leaves little behind.
const MAX_SPARE: usize = 1024;
/// nginx may kill a request while it waits. So a check that is ready and has not been finished is
/// dropped after this many ticks. Unlike seconds, they do not pass while the process is stopped.
const TICKS_TO_FINISH: u8 = 8;
const TICK: Duration = Duration::from_millis(200);

/// Decides plans. The caller brings the clock, the network and the host's counts.
///
/// 1. [`Self::begin`] takes a plan. The request's earlier scopes and the worker's accounts answer
///    what they can.
/// 2. After any method, send each call that [`Self::poll_call`] gives, and bring its reply or its
///    failure to [`Self::handle_reply`] exactly once.
/// 3. When the check [`Self::is_ready`], at once or after [`Self::poll_ready`] has named it,
///    [`Self::finish`] applies the fail policy and gives the decision.
/// 4. When the request has ended, [`Self::complete`] charges its final costs.
/// 5. Call [`Self::maintain`] a few times a second, and [`Self::close`] before the end.
///
/// ```
/// use ratelimitly_engine::*;
/// use ratelimitly_proto::{ApiKey, Auth, Rate, Request, Resource, Response};
/// # struct NoCounts;
/// # impl HostCounts for NoCounts {
/// #     fn take(&mut self, _: &mut [LocalCharge]) {}
/// #     fn owe(&mut self, _: Resource, _: bool) {}
/// #     fn has(&mut self, _: Resource) -> bool { false }
/// # }
/// # let key = ApiKey::parse(ApiKey::spell_local(Auth::Aes, 1, &[1; 32]).as_bytes()).unwrap();
/// let (mut engine, now) = (Engine::new(&key), std::time::Instant::now());
/// let (mut plan, mut state) = (Plan::default(), RequestState::default());
/// let resource = Resource::new(b"ip=192.0.2.1", Rate { limit: 5, window_ms: 60_000 }, 1);
/// plan.push(Rule::zone(0, resource));
///
/// let check = engine.begin(&mut plan, ScopeOptions::default(), &state, now);
/// let call = engine.poll_call(&mut Request::default()).unwrap();
/// // The server says that five tokens are used, and one is missing.
/// let response = Response { usages: vec![resource.answer(5, 1)], guards: vec![] };
/// engine.handle_reply(call.tag, Ok(&response), now);
/// assert_eq!(engine.poll_ready(), Some(check));
///
/// let decision = engine.finish(check, &mut state, &mut NoCounts, now).unwrap().decision;
/// assert_eq!((decision.outcome, decision.retry_after_s), (Outcome::Limited, Some(12)));
/// ```
pub struct Engine {
    quotas: Quotas,
    max_pdu: usize,
    accounts: Accounts,
    delays: Delays,
    checks: HashMap<CheckId, Box<PendingCheck>>,
    #[allow(clippy::vec_box, reason = "a check moves in and out of the map")]
    spare: Vec<Box<PendingCheck>>,
    calls: Calls,
    ready: VecDeque<CheckId>,
    next_tick: Option<Instant>,
    /// The latest check under `fail local` was decided by the host's counts.
    has_fallen_back: bool,
    decided: [u64; By::ALL.len()],
    decision: Decision,
}

/// One request to the servers.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    pub tag: usize,
    /// No request's outcome depends on it.
    pub incidental: bool,
}

pub struct Finished<'a> {
    pub decision: &'a Decision,
    /// With the state and the usage of each item.
    pub plan: &'a Plan,
    /// How long a zone's `delay` asks the request to wait before it goes on.
    pub delay: Option<Duration>,
}

#[derive(Default)]
struct PendingCheck {
    plan: Plan,
    options: ScopeOptions,
    claims: Claims,
    /// Its calls that have not come back.
    outstanding: usize,
    ticks_ready: u8,
}

#[derive(Default)]
struct Calls {
    /// What each call is for, by its tag.
    purposes: Slab<Purpose>,
    unsent: VecDeque<usize>,
}

enum Purpose {
    Part(CheckId, Part),
    /// With the check that caused it, whose label it carries.
    Payment(Payment, Option<CheckId>),
}

impl Engine {
    pub fn new(key: &ApiKey) -> Self {
        Self {
            quotas: key.quotas,
            max_pdu: key.auth.max_pdu(),
            accounts: Accounts::new(key.quotas),
            delays: Delays::default(),
            checks: HashMap::default(),
            spare: Vec::new(),
            calls: Calls::default(),
            ready: VecDeque::new(),
            next_tick: None,
            has_fallen_back: false,
            decided: Default::default(),
            decision: Decision::default(),
        }
    }

    /// Takes the contents of `plan`, and leaves it to be filled again.
    pub fn begin(
        &mut self,
        plan: &mut Plan,
        options: ScopeOptions,
        state: &RequestState,
        now: Instant,
    ) -> CheckId {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let mut check = self.spare.pop().unwrap_or_default();
        std::mem::swap(&mut check.plan, plan);
        plan.clear();
        (check.options, check.outstanding, check.ticks_ready) = (options, 0, 0);

        if !options.peek {
            state.recall(&mut check.plan, &options);
        }
        if options.offline {
            check.plan.close(State::Unanswered(Cause::NotRunning));
        } else if !options.peek {
            if options.fail == Fail::Open {
                check.plan.leave_out_unsendable(&self.quotas, self.max_pdu);
            }
            self.accounts.review(&mut check.plan, &mut check.claims, now);
            self.queue_payments(Some(id));
        }
        if !check.ask(id, &mut self.calls) {
            check.settle(&mut self.accounts, now);
        }
        self.checks.insert(id, check);
        id
    }

    /// Notes in `state` what the check has on the wire, for the request's other light threads,
    /// until [`RequestState::forget`].
    pub fn note_asked(&self, id: CheckId, waiter: Waiter, state: &mut RequestState) {
        self.checks.get(&id).inspect(|check| state.note_asked(&check.plan, waiter));
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.unsent.is_empty()
    }

    /// Replaces the contents of `request` with the next thing to ask the servers.
    pub fn poll_call(&mut self, request: &mut Request) -> Option<Outgoing> {
        loop {
            let tag = self.calls.unsent.pop_front()?;
            match &self.calls.purposes[tag] {
                Purpose::Payment(payment, cause) => {
                    payment.fill(request);
                    let check = cause.and_then(|id| self.checks.get(&id));
                    request.label.extend(check.iter().flat_map(|check| &check.plan.label));
                    return Some(Outgoing { tag, incidental: true });
                }
                &Purpose::Part(id, part) => match self.checks.get(&id) {
                    Some(check) => {
                        check.plan.fill(part, request);
                        return Some(Outgoing { tag, incidental: matches!(part, Part::DryRun(_)) });
                    }
                    None => drop(self.calls.purposes.remove(tag)),
                },
            }
        }
    }

    /// A response has its blocks in the order of the request.
    pub fn handle_reply(&mut self, tag: usize, reply: Result<&Response, Cause>, now: Instant) {
        match self.calls.purposes.remove(tag) {
            Purpose::Payment(payment, _) => self.accounts.handle_payment(payment, reply.ok(), now),
            Purpose::Part(id, part) => {
                let Some(check) = self.checks.get_mut(&id) else { return };
                match reply {
                    Ok(response) => check.plan.answer(part, response),
                    Err(cause) => check.plan.fail(part, cause),
                }
                check.outstanding -= 1;
                if check.outstanding == 0 {
                    check.settle(&mut self.accounts, now);
                    // What waited for its zones with `cost=0` is asked for now.
                    if !check.ask(id, &mut self.calls) {
                        self.ready.push_back(id);
                    }
                }
            }
        }
        self.queue_payments(None);
    }

    /// Whether the check waits for no reply.
    pub fn is_ready(&self, id: CheckId) -> bool {
        self.checks.get(&id).is_none_or(|check| check.outstanding == 0)
    }

    /// The next check that has got its last reply. It may have been finished since.
    pub fn poll_ready(&mut self) -> Option<CheckId> {
        self.ready.pop_front()
    }

    /// Ends a check, as a timeout if it is not ready, and records it in `state`. `None` if there is
    /// no such check.
    pub fn finish(
        &mut self,
        id: CheckId,
        state: &mut RequestState,
        counts: &mut impl HostCounts,
        now: Instant,
    ) -> Option<Finished<'_>> {
        let mut check = self.checks.remove(&id)?;
        if check.outstanding > 0 {
            check.plan.close(State::Unanswered(Cause::Timeout));
            check.settle(&mut self.accounts, now);
        }
        let PendingCheck { plan, options, .. } = &mut *check;
        let decided_by = plan.decided_by().filter(|_| !options.peek);
        self.accounts.keep_reservations(plan, now);
        fall_back(plan, options.fail, counts);
        state.conclude(plan, options, &mut self.decision);

        self.decision.answered = decided_by.is_some();
        if let Some(index) = decided_by.and_then(By::rank).filter(|_| options.is_counted) {
            self.decided[index] += 1;
        }
        if options.fail == Fail::Local {
            self.has_fallen_back =
                self.decision.failure.is_some_and(|cause| !cause.blames_the_request());
        }
        let delay = decided_by.and_then(|_| self.delays.of(plan, now));
        self.spare.truncate(MAX_SPARE);
        self.spare.push(check);
        Some(Finished { decision: &self.decision, plan: &self.spare.last()?.plan, delay })
    }

    /// Charges the final costs of a request that has ended with this HTTP status. `final_cost` gives
    /// that of a zone. A refused request owes nothing, but still gives back what it reserved.
    pub fn complete(
        &mut self,
        state: &mut RequestState,
        status: u16,
        mut final_cost: impl FnMut(usize) -> u32,
        counts: &mut impl HostCounts,
        now: Instant,
    ) {
        let (charges, is_refused) = state.take_charges(status);
        for charge in charges {
            let excess = charge.excess(if is_refused { 0 } else { final_cost(charge.zone) });
            match charge.creditor {
                Creditor::Host => counts.owe(excess, charge.cost == 0),
                Creditor::Servers => {
                    self.charge(excess, charge.mode, Some(charge.creditor), counts, now)
                }
            }
            charge.reservation.inspect(|&reservation| self.accounts.release(reservation));
        }
    }

    /// Owes the resource's tokens, whether or not its bucket has them. With no `creditor`, they go to
    /// the host only if its counts are deciding for now, and have admitted this bucket.
    pub fn charge(
        &mut self,
        resource: Resource,
        mode: Mode,
        creditor: Option<Creditor>,
        counts: &mut impl HostCounts,
        now: Instant,
    ) {
        let mut guess = || self.has_fallen_back && counts.has(resource);
        if creditor.map_or_else(&mut guess, |creditor| creditor == Creditor::Host) {
            return counts.owe(resource, false);
        }
        self.accounts.owe(resource, mode, now);
        self.queue_payments(None);
    }

    /// Pays the debts that have come due, and forgets what need not be remembered.
    pub fn maintain(&mut self, now: Instant) {
        self.accounts.sweep(now);
        self.queue_payments(None);
        if self.next_tick.is_none_or(|tick| tick <= now) {
            self.next_tick = Some(now + TICK);
            self.checks.retain(|_, check| {
                check.ticks_ready += u8::from(check.outstanding == 0);
                check.ticks_ready < TICKS_TO_FINISH
            });
        }
    }

    /// Pays what can be paid, and from now on buys no lease and gives no credit.
    pub fn close(&mut self, now: Instant) {
        self.accounts.close(now);
        self.queue_payments(None);
    }

    /// Whether it has no check and no call.
    pub fn is_idle(&self) -> bool {
        self.checks.is_empty() && self.calls.purposes.is_empty()
    }

    /// How many buckets it remembers something about.
    pub fn account_count(&self) -> usize {
        self.accounts.count()
    }

    /// How many decisions each of [`By::ALL`] has made since the previous call.
    pub fn take_decided(&mut self) -> [u64; By::ALL.len()] {
        std::mem::take(&mut self.decided)
    }

    fn queue_payments(&mut self, cause: Option<CheckId>) {
        while let Some(payment) = self.accounts.poll_payment() {
            self.calls.queue(Purpose::Payment(payment, cause));
        }
    }
}

impl PendingCheck {
    /// Queues a call for each part that can be asked for now. Returns whether there is any.
    fn ask(&mut self, id: CheckId, calls: &mut Calls) -> bool {
        for part in self.plan.parts() {
            calls.queue(Purpose::Part(id, part));
            self.outstanding += 1;
        }
        self.outstanding > 0
    }

    /// Lets the accounts learn from it, once it has nothing on the wire.
    fn settle(&mut self, accounts: &mut Accounts, now: Instant) {
        match self.options.peek {
            true => accounts.show_debts(&mut self.plan),
            false => accounts.settle(&mut self.plan, &mut self.claims, self.options.fail, now),
        }
    }
}

impl Calls {
    fn queue(&mut self, purpose: Purpose) {
        self.unsent.push_back(self.purposes.insert(purpose));
    }
}
