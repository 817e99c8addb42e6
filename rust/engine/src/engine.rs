//! Joins the steps from a plan to a decision, for all of one worker's requests to one store.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use ratelimitly_common::Cause;
use ratelimitly_host::{Host, Moment, ZoneName};
use ratelimitly_proto::{ApiKey, Id, Request, Resource, Response, Sample, TrackerSettings};
use ratelimitly_store::Bucket;

use crate::accounts::Accounts;
use crate::calls::{Calls, Outgoing, Purpose};
use crate::charge::Creditor;
use crate::count::Count;
use crate::decision::Decision;
use crate::delay::Delays;
use crate::item::{By, State};
use crate::keeper::{Keeper, PendingCheck};
use crate::options::{Fail, ScopeOptions};
use crate::plan::{Part, Plan};
use crate::request::{RequestState, Waiter};
use crate::rule::{Ask, Mode};
use crate::shedding::{Load, Timing, Visit};

/// Names a plan while it is being decided. It is unique in the process.
pub type CheckId = u64;

/// Spare checks beyond this are freed, so that a flood leaves little behind.
const MAX_SPARE: usize = 1024;
/// nginx may kill a request while it waits. So a check that is ready and has not been finished is
/// dropped after this many ticks. Unlike seconds, they do not pass while the process is stopped.
const TICKS_TO_FINISH: u8 = 8;
/// After a top-up, a debt takes a few payments to clear.
const MAX_REVIEWS: u8 = 4;
const TICK: Duration = Duration::from_millis(200);

/// Decides plans. The caller brings the clock, the network and the host's memory.
///
/// 1. [`Self::begin`] takes a plan. The request's earlier scopes and the host answer what they can,
///    which for [`Self::embedded`] is everything.
/// 2. After any method, send each call that [`Self::poll_call`] gives, and bring its reply or its
///    failure to [`Self::handle_reply`] exactly once.
/// 3. When the check [`Self::is_ready`], at once or after [`Self::poll_ready`] has named it,
///    [`Self::finish`] applies the fail policy and gives the decision.
/// 4. When the request has ended, [`Self::complete`] charges its final costs, and [`Self::leave`]
///    takes its latency.
/// 5. Call [`Self::maintain`] a few times a second. When the worker is told to leave, call
///    [`Self::close`], and at the very end [`Self::pay_debts`].
///
/// ```
/// use ratelimitly_engine::*;
/// use ratelimitly_host::{Host, Memory, Moment};
/// use ratelimitly_proto::{ApiKey, Auth, Id, Rate, Request, Resource, Response};
/// # let key = ApiKey::parse(ApiKey::spell_local(Auth::Aes, 1, &[1; 32]).as_bytes()).unwrap();
/// let host = Host::join(&Memory::new(Memory::MIN_SIZE, 1).unwrap());
/// let (mut engine, now) = (Engine::new(host.into(), Id([1; 16]), &key), Moment::now());
/// let (mut plan, mut state) = (Plan::default(), RequestState::default());
/// let resource = Resource::new(b"ip=192.0.2.1", Rate { limit: 5, window_ms: 60_000 }, 1);
/// plan.push(Rule::zone(0, resource));
///
/// let check = engine.begin(&mut plan, ScopeOptions::default(), &state, now);
/// let call = engine.poll_call(&mut Request::default()).unwrap();
/// // The server says that five tokens are used, and one is missing.
/// let response = Response::new(vec![], vec![resource.answer(5, 1)]);
/// engine.handle_reply(call.tag, Ok(&response), now);
/// assert_eq!(engine.poll_ready(), Some(check));
///
/// let decision = engine.finish(check, &mut state, now).unwrap().decision;
/// assert_eq!((decision.outcome, decision.retry_after_s), (Outcome::Limited, Some(12)));
/// ```
pub struct Engine {
    keeper: Keeper,
    delays: Delays,
    checks: HashMap<CheckId, Box<PendingCheck>>,
    #[allow(clippy::vec_box, reason = "a check moves in and out of the map")]
    spare: Vec<Box<PendingCheck>>,
    calls: Calls,
    ready: VecDeque<CheckId>,
    next_tick: Moment,
    /// The latest check under `fail local` was decided by the host's counts.
    has_fallen_back: bool,
    decided: [u64; By::ALL.len()],
    decision: Decision,
}

pub struct Finished<'a> {
    pub decision: &'a Decision,
    /// With the state and the usage of each item.
    pub plan: &'a Plan,
    /// How long a zone's `delay` asks the request to wait before it goes on.
    pub delay: Option<Duration>,
}

impl Engine {
    /// The engines of a host that have the same name for their `servers` share their accounts.
    pub fn new(host: Rc<Host>, Id([a, b, c, d, ..]): Id, key: &ApiKey) -> Self {
        let accounts = Accounts::new(&host, u32::from_le_bytes([a, b, c, d]), key.quotas);
        Self::of(host, Some(accounts), key.auth.max_pdu())
    }

    /// For servers that may be our own. It then sends operations for plain zones too, once a control has touched them.
    pub fn with_controls(mut self) -> Self {
        self.keeper.accounts.as_mut().map(Accounts::allow_controls);
        self
    }

    /// It decides everything in host memory, and makes no calls.
    pub fn embedded(host: Rc<Host>) -> Self {
        Self::of(host, None, 0)
    }

    /// Takes the contents of `plan`, and leaves it to be filled again.
    pub fn begin(
        &mut self,
        plan: &mut Plan,
        options: ScopeOptions,
        state: &RequestState,
        now: Moment,
    ) -> CheckId {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let mut check = self.spare.pop().unwrap_or_default();
        std::mem::swap(&mut check.plan, plan);
        plan.clear();
        (check.options, check.delay, check.reviews, check.ticks_ready) = (options, None, 0, 0);

        if !options.peek {
            state.recall(&mut check.plan, &options);
        }
        self.keeper.begin(&mut check, state, now);
        check.outstanding = queue_calls(&mut self.calls, &mut self.keeper, id, &check);
        self.checks.insert(id, check);
        id
    }

    /// Notes in `state` what the check has on the wire, for the request's other light threads,
    /// until [`RequestState::forget`].
    pub fn note_asked(&self, id: CheckId, waiter: Waiter, state: &mut RequestState) {
        self.checks.get(&id).inspect(|check| state.note_asked(&check.plan, waiter));
    }

    /// Counts a check that has just begun among the host's busiest buckets, under the names that
    /// `zones` has for its zones. `spell` writes how a zone's bucket is shown, if it is new there.
    // The benchmark finds its cost by its name.
    #[inline(never)]
    pub fn count_requests(
        &self,
        id: CheckId,
        zones: &[Option<ZoneName>],
        spell: impl FnMut(usize, &mut Vec<u8>),
        now: Moment,
    ) {
        let memory = self.keeper.host.memory();
        self.checks.get(&id).inspect(|check| check.plan.count_requests(memory, zones, spell, now));
    }

    /// The same for the denials of the check that was finished last. Those of a dry run count too.
    #[inline]
    pub fn count_refusals(&self, zones: &[Option<ZoneName>], now: Moment) {
        if let Some(check) = self.spare.last().filter(|_| !self.decision.denials.is_empty()) {
            check.plan.count_refusals(self.keeper.host.memory(), zones, now);
        }
    }

    pub fn has_calls(&self) -> bool {
        self.calls.has_unsent()
    }

    /// Replaces the contents of `request` with the next thing to ask the servers.
    pub fn poll_call(&mut self, request: &mut Request) -> Option<Outgoing> {
        self.calls
            .poll(request, &self.keeper.host, |id| self.checks.get(&id).map(|check| &check.plan))
    }

    /// A response has its blocks in the order of the request.
    pub fn handle_reply(&mut self, tag: usize, reply: Result<&Response, Cause>, now: Moment) {
        let is_awaited = |id| self.checks.contains_key(&id);
        let Some((purpose, charge)) = self.calls.end(tag, reply, is_awaited) else { return };
        let is_wanted =
            reply.is_ok() && !matches!(purpose, Purpose::Part(id, _) if !is_awaited(id));
        if let Some(charge) = charge.filter(|_| !is_wanted)
            && let Some(mut it) = self.keeper.ledger(now)
        {
            it.cancel(charge.operation, charge.resources)
        }
        let mut pay =
            |payment| self.keeper.ledger(now).map(|mut it| it.handle_payment(payment, reply.ok()));
        match purpose {
            Purpose::Payment(payment, _) => drop(pay(payment)),
            Purpose::Repayment(payment, id) => {
                pay(payment);
                self.handle_repayment(id, reply.ok(), now);
            }
            Purpose::Part(id, part) => self.handle_part(id, part, reply, now),
        }
        self.queue_payments();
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
        now: Moment,
    ) -> Option<Finished<'_>> {
        let mut check = self.checks.remove(&id)?;
        if check.outstanding > 0 {
            check.plan.close(State::Unanswered(Cause::Timeout));
            self.keeper.settle(&mut check, now);
        }
        let decided_by = check.plan.decided_by().filter(|_| !check.options.peek);
        let is_local = check.plan.has_failures() && self.keeper.fall_back(&mut check, now);
        let PendingCheck { plan, options, delay, .. } = &mut *check;
        if !is_local && decided_by.is_some() && self.keeper.accounts.is_some() {
            *delay = self.delays.of(plan, now);
        }
        state.conclude(plan, options, &mut self.decision);

        self.decision.answered = decided_by.is_some();
        if let Some(index) = decided_by.and_then(By::rank).filter(|_| options.is_counted) {
            self.decided[index] += 1;
        }
        if options.fail == Fail::Local {
            self.has_fallen_back =
                self.decision.failure.is_some_and(|cause| !cause.blames_the_request());
        }
        self.keeper.end(&mut check, state, now);
        self.queue_payments();
        self.spare.truncate(MAX_SPARE);
        self.spare.push(check);
        let check = self.spare.last()?;
        Some(Finished { decision: &self.decision, plan: &check.plan, delay: check.delay })
    }

    /// Charges the final costs of a request that has ended with this HTTP status. `final_cost` gives
    /// that of a zone, if it has one. That of a refused request is 0.
    pub fn complete(
        &mut self,
        state: &mut RequestState,
        status: u16,
        mut final_cost: impl FnMut(usize) -> Option<u32>,
        now: Moment,
    ) {
        let (charges, is_refused) = state.take_charges(status);
        for charge in charges {
            let final_cost = if is_refused { Some(0) } else { final_cost(charge.zone) };
            self.keeper.complete(&charge, final_cost.unwrap_or(charge.cost), now);
            // Only now, or another worker could take the same token.
            let Keeper { host, reservations, .. } = &mut self.keeper;
            charge
                .reservation
                .map(|reservation| reservations.release(&mut host.lock(now), reservation));
        }
        self.queue_payments();
    }

    /// For a request that has ended: releases what it still has reserved, and returns whether it had
    /// anything, which means that [`Self::complete`] was never called.
    pub fn abandon(&mut self, state: &RequestState, now: Moment) -> bool {
        let Keeper { host, reservations, .. } = &mut self.keeper;
        let held: Vec<_> =
            state.reservations().filter(|&each| reservations.is_running(each)).collect();
        held.iter().for_each(|&each| _ = reservations.release(&mut host.lock(now), each));
        !held.is_empty()
    }

    /// Owes the resource's tokens, whether or not its bucket has them. With no `creditor`, they go to
    /// the host only if its counts are deciding for now, and have admitted this bucket.
    pub fn charge(
        &mut self,
        resource: Resource,
        mode: Mode,
        creditor: Option<Creditor>,
        now: Moment,
    ) {
        if resource.tokens == 0 {
            return;
        }
        let Keeper { host, accounts, counts, reservations, .. } = &mut self.keeper;
        let guess = || self.has_fallen_back && counts.has(&host.lock(now), resource);
        let is_local = creditor.map_or_else(guess, |creditor| creditor == Creditor::Host);
        let (count, is_local) = (Count::of(resource, None), is_local || accounts.is_none());
        let tokens = match count.period {
            Some(_) => resource.tokens,
            None => Bucket::capped_final_cost(resource.rate, resource.tokens),
        };
        if is_local {
            counts.adjust(&mut host.lock(now), count, tokens.into());
        }
        match accounts.as_mut().map(|accounts| accounts.open(host, reservations, now)) {
            Some(mut ledger) if resource.terms.is_some() => ledger.adjust(count, tokens.into()),
            Some(mut ledger) if !is_local => ledger.owe(resource, mode),
            _ => {}
        }
        self.queue_payments();
    }

    /// Forgets the usage of the plan's buckets, and lifts their bans. It is only for our own stores.
    pub fn reset(&mut self, plan: &Plan, now: Moment) {
        for item in plan.items() {
            if let Ask::Tokens { resource, local_rate } = item.ask {
                self.keeper.reset(resource, local_rate, now);
            }
        }
        self.queue_payments();
    }

    /// Ends a request's visit to the tracker with these settings, whose gradual guards learn from it.
    pub fn leave(&self, visit: &Visit, settings: TrackerSettings, timing: &Timing, now: Moment) {
        self.keeper.shedder.leave(&self.keeper.host, visit, settings, timing, now);
    }

    /// Of the gradual guard with this [name](crate::Gradual::name), on the whole host.
    pub fn load(&self, name: u64, now: Moment) -> Load {
        self.keeper.shedder.load(&self.keeper.host, name, now)
    }

    /// Gives a sample to a tracker of `embedded`.
    pub fn record(&self, sample: &Sample, now: Moment) {
        self.keeper.host.lock(now).record(sample);
    }

    /// Pays the debts that have come due, and forgets what need not be remembered.
    pub fn maintain(&mut self, now: Moment) {
        let Keeper { host, accounts, reservations, .. } = &mut self.keeper;
        if let Some(accounts) = accounts {
            accounts.maintain(host, reservations, now);
        }
        if self.next_tick <= now {
            self.next_tick = now + TICK;
            let unclaimed = self.checks.extract_if(|_, check| {
                check.ticks_ready += u8::from(check.outstanding == 0);
                check.ticks_ready >= TICKS_TO_FINISH
            });
            unclaimed.for_each(|(_, check)| self.keeper.drop_unclaimed(check.plan, now));
        }
        self.queue_payments();
    }

    /// From now on it buys no lease, gives no credit, and leaves the host's debts to other workers.
    /// What it has leased from our own servers goes back.
    pub fn close(&mut self, now: Moment) {
        self.keeper.host.note_leaving();
        if let Keeper { host, accounts: Some(accounts), reservations, .. } = &mut self.keeper {
            accounts.close(host, reservations, now);
        }
        self.queue_payments();
    }

    /// Offers what the buckets can pay of the host's debts, in case no other worker is left to.
    pub fn pay_debts(&mut self, now: Moment) {
        if let Keeper { host, accounts: Some(accounts), reservations, .. } = &mut self.keeper {
            accounts.pay_at_exit(host, reservations, now);
        }
        self.queue_payments();
    }

    /// Whether it awaits a reply that it should stay for. Another worker would pay a debt again.
    pub fn is_repaying(&self) -> bool {
        self.keeper.accounts.as_ref().is_some_and(Accounts::is_repaying)
    }

    /// Whether the host may owe its servers anything, or has anything still to tell them.
    pub fn has_debts(&mut self, now: Moment) -> bool {
        self.keeper.ledger(now).is_some_and(|ledger| ledger.has_business())
    }

    /// Whether it has no check, no call and no reservation.
    pub fn is_idle(&self) -> bool {
        self.checks.is_empty() && self.calls.is_empty() && self.keeper.reservations.is_empty()
    }

    /// How many decisions each of [`By::ALL`] has made since the previous call.
    pub fn take_decided(&mut self) -> [u64; By::ALL.len()] {
        std::mem::take(&mut self.decided)
    }

    fn of(host: Rc<Host>, accounts: Option<Accounts>, max_pdu: usize) -> Self {
        let keeper = Keeper::new(host, accounts, max_pdu);
        let (delays, checks, spare, calls, ready, next_tick, decided, decision) =
            Default::default();
        Self {
            keeper,
            delays,
            checks,
            spare,
            calls,
            ready,
            next_tick,
            has_fallen_back: false,
            decided,
            decision,
        }
    }

    fn handle_part(
        &mut self,
        id: CheckId,
        part: Part,
        reply: Result<&Response, Cause>,
        now: Moment,
    ) {
        let Some(check) = self.checks.get_mut(&id) else { return };
        match reply {
            Ok(response) => check.plan.answer(part, response),
            Err(cause) => check.plan.fail(part, cause),
        }
        check.outstanding -= 1;
        if check.outstanding == 0 {
            self.keeper.handle_replies(check, now);
            // What waited for its zones with `cost=0` is asked for now, and so are a probe's zones.
            check.outstanding = self.calls.queue_parts(id, &check.plan);
            if check.outstanding == 0 {
                self.ready.push_back(id);
            }
        }
    }

    /// A status in the response shows a control, so the debt may be gone or about to be paid.
    fn handle_repayment(&mut self, id: CheckId, response: Option<&Response>, now: Moment) {
        let Some(check) = self.checks.get_mut(&id) else { return };
        check.outstanding -= 1;
        if response.is_some_and(|it| it.usages.iter().any(|usage| usage.status.is_some()))
            && check.outstanding == 0
        {
            self.keeper.review(check, now);
            check.outstanding = queue_calls(&mut self.calls, &mut self.keeper, id, check);
        }
        if check.outstanding == 0 {
            self.ready.push_back(id);
        }
    }

    fn queue_payments(&mut self) {
        if let Some(accounts) = &mut self.keeper.accounts {
            self.calls.queue_payments(accounts, None, false);
        }
    }
}

/// Returns how many of them the check waits for.
///
/// Only a reply can show that a control has lifted a debt. So a request that is refused for one
/// waits for any payment that it has set off.
fn queue_calls(calls: &mut Calls, keeper: &mut Keeper, id: CheckId, check: &PendingCheck) -> usize {
    let Some(accounts) = &mut keeper.accounts else { return 0 };
    let may_wait = accounts.has_controls()
        && check.reviews < MAX_REVIEWS
        && check.plan.is_refused_from_memory();
    calls.queue_payments(accounts, Some(id), may_wait) + calls.queue_parts(id, &check.plan)
}
