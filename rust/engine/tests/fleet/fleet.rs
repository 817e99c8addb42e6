//! Workers and a server, joined by a simulated network.
//!
//! Every admission is checked against the promises as it happens.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_common::Cause;
use ratelimitly_engine::{
    Ask, By, CheckId, Engine, Fail, HostCounts, LocalCharge, Outgoing, Plan, RequestState, Rule,
    ScopeOptions, State,
};
use ratelimitly_proto::{ApiKey, Auth, Id, Request, Resource, Response, Verdict};

use crate::server::{Refill, Server};
use crate::traffic::Arrival;

const SWEEP_US: u64 = 250_000;

#[derive(Clone, Debug)]
pub struct Network {
    pub one_way_us: Range<u64>,
    /// The chance of each direction.
    pub loss: f64,
    pub outage_us: Range<u64>,
    pub horizon_us: u64,
}

/// A round trip of 10 ms, and no faults.
pub const CLEAN: Network =
    Network { one_way_us: 4900..5100, loss: 0.0, outage_us: 0..0, horizon_us: 60_000 };

pub struct Fleet {
    pub server: Server,
    pub network: Network,
    pub workers: Vec<Worker>,
    pub now_us: u64,
    pub datagrams: u64,
    /// Each request as it ended, and whether it had waited.
    pub ended: Vec<(Plan, bool)>,
    /// The tokens of the requests that went on.
    pub admitted: BTreeMap<Id, u64>,
    /// How long a request with a final cost is in progress, and what that cost is.
    pub response_us: Range<u64>,
    pub final_cost: Range<u32>,
    /// The sum of the final costs, those of requests in progress included.
    pub spent: u64,
    /// The greatest of any zone so far, since zones may share a bucket.
    credit: u16,
    /// How many workers there have been, those that were replaced included.
    lives: u64,
    events: BTreeMap<(u64, u64), Event>,
    scheduled: u64,
    start: Instant,
    rng: StdRng,
}

pub struct Worker {
    pub engine: Engine,
    /// The final costs of its requests in progress, and the most that they have been.
    in_progress: u64,
    pub most_in_progress: u64,
    life: u64,
    /// For each bucket, the tokens admitted here less those granted in replies that came here.
    unconfirmed: BTreeMap<Id, i64>,
    /// For each bucket, when the latest payment that was granted had been sent.
    paid_us: BTreeMap<Id, u64>,
}

pub enum Event {
    Arrival(Arrival),
    Sweep,
    RestartServer,
    RestartWorker { worker: usize, gracefully: bool },
    ResponseOver { worker: usize, life: u64, state: RequestState, final_cost: u32 },
    AtServer(Box<Trip>),
    AtWorker(Box<Trip>, Option<Response>),
}

pub struct Trip {
    worker: usize,
    life: u64,
    sent_us: u64,
    request: Request,
    call: Outgoing,
}

/// The fleet fails closed, so that all that it admits is the accounts' doing or the server's.
pub struct NoCounts;

impl HostCounts for NoCounts {
    fn take(&mut self, _: &mut [LocalCharge]) {
        unreachable!()
    }

    fn owe(&mut self, _: Resource, _: bool) {
        unreachable!()
    }

    fn has(&mut self, _: Resource) -> bool {
        unreachable!()
    }
}

impl Worker {
    fn new(life: u64) -> Self {
        let key = ApiKey::parse(ApiKey::spell_local(Auth::Aes, 1, &[1; 32]).as_bytes()).unwrap();
        let (in_progress, most_in_progress, unconfirmed, paid_us) = Default::default();
        Self {
            engine: Engine::new(&key),
            life,
            in_progress,
            most_in_progress,
            unconfirmed,
            paid_us,
        }
    }

    pub fn begin(&mut self, rules: Vec<Rule>, now: Instant) -> CheckId {
        let (mut plan, options) =
            (Plan::default(), ScopeOptions { fail: Fail::Close, ..ScopeOptions::default() });
        rules.into_iter().for_each(|rule| plan.push(rule));
        self.engine.begin(&mut plan, options, &RequestState::default(), now)
    }
}

impl Fleet {
    pub fn new(workers: usize, refill: Refill, network: Network, seed: u64) -> Self {
        let mut fleet = Self {
            server: Server::new(refill),
            network,
            workers: (0..workers).map(|_| Worker::new(0)).collect(),
            now_us: 0,
            datagrams: 0,
            ended: Vec::new(),
            admitted: BTreeMap::new(),
            response_us: 1000..1001,
            final_cost: 0..1,
            spent: 0,
            credit: 0,
            lives: workers as u64,
            events: BTreeMap::new(),
            scheduled: 0,
            start: Instant::now(),
            rng: StdRng::seed_from_u64(seed),
        };
        fleet.schedule(SWEEP_US, Event::Sweep);
        fleet
    }

    pub fn schedule(&mut self, at_us: u64, event: Event) {
        self.scheduled += 1;
        self.events.insert((at_us, self.scheduled), event);
    }

    /// Runs until the last of the requests has ended.
    pub fn serve(&mut self, arrivals: Vec<Arrival>) {
        for arrival in arrivals {
            self.run_until(arrival.at_us);
            self.handle(Event::Arrival(arrival));
        }
        self.run_until(self.now_us + self.network.horizon_us);
    }

    pub fn run_until(&mut self, end_us: u64) {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end_us) {
            let ((at_us, _), event) = next.remove_entry();
            self.now_us = at_us;
            self.handle(event);
        }
        self.now_us = end_us;
    }

    pub fn handle(&mut self, event: Event) {
        let now = self.now();
        match event {
            Event::Arrival(Arrival { worker, items, .. }) => self.arrive(worker, items),
            Event::Sweep => {
                for worker in 0..self.workers.len() {
                    self.workers[worker].engine.maintain(now);
                    self.send_calls(worker);
                }
                self.schedule(self.now_us + SWEEP_US, Event::Sweep);
            }
            Event::RestartServer => self.server.restart(),
            Event::RestartWorker { worker, gracefully } => {
                if gracefully {
                    self.workers[worker].engine.close(now);
                    self.send_calls(worker);
                }
                self.lives += 1;
                self.workers[worker] = Worker::new(self.lives);
            }
            Event::ResponseOver { worker, life, mut state, final_cost } => {
                if life == self.workers[worker].life {
                    self.workers[worker].in_progress -= u64::from(final_cost);
                    self.workers[worker].engine.complete(
                        &mut state,
                        200,
                        |_| final_cost,
                        &mut NoCounts,
                        now,
                    );
                    self.send_calls(worker);
                }
            }
            Event::AtServer(trip) => {
                let response = self.server.decide(&trip.request, self.now_us);
                match self.cross().filter(|&at_us| at_us < trip.sent_us + self.network.horizon_us) {
                    Some(at_us) => self.schedule(at_us, Event::AtWorker(trip, Some(response))),
                    None => self.time_out(trip),
                }
            }
            Event::AtWorker(trip, response) if trip.life == self.workers[trip.worker].life => {
                self.land(*trip, response);
            }
            Event::AtWorker(..) => {}
        }
    }

    fn arrive(&mut self, worker: usize, rules: Vec<Rule>) {
        let now = self.now();
        let check = self.workers[worker].begin(rules, now);
        self.send_calls(worker);
        if self.workers[worker].engine.is_ready(check) {
            self.finish(worker, check, false);
        }
    }

    fn land(&mut self, trip: Trip, response: Option<Response>) {
        let now = self.now();
        let worker = &mut self.workers[trip.worker];
        if response.as_ref().is_some_and(|response| response.verdict() == Verdict::Granted) {
            for resource in &trip.request.blocks.resources {
                *worker.unconfirmed.entry(resource.id).or_default() -= i64::from(resource.tokens);
                if trip.call.incidental {
                    worker.paid_us.insert(resource.id, trip.sent_us);
                }
            }
        }
        worker.engine.handle_reply(trip.call.tag, response.as_ref().ok_or(Cause::Timeout), now);
        self.send_calls(trip.worker);
        while let Some(check) = self.workers[trip.worker].engine.poll_ready() {
            self.finish(trip.worker, check, true);
        }
    }

    fn finish(&mut self, index: usize, check: CheckId, waited: bool) {
        let (now, mut state) = (self.now(), RequestState::default());
        let finished =
            self.workers[index].engine.finish(check, &mut state, &mut NoCounts, now).unwrap();
        let plan = finished.plan.clone();
        assert_eq!(finished.decision.refusal.is_none(), goes_on(&plan));
        if goes_on(&plan) && state.zones_to_charge().is_some() {
            self.start_response(index, state);
        }
        let worker = &mut self.workers[index];
        for item in
            plan.items().iter().filter(|item| !waited && item.state() == State::Granted(By::Lease))
        {
            let age_us = self.now_us - worker.paid_us[&item.resource().unwrap().id];
            assert!(age_us < u64::from(item.mode.lease_ms) * 1000, "a lease outlived its term");
        }
        for item in plan.items().iter().filter(|_| goes_on(&plan)) {
            let Ask::Tokens { resource, .. } = item.ask else { continue };
            self.credit = self.credit.max(item.mode.credit);
            let unconfirmed = worker.unconfirmed.entry(resource.id).or_default();
            *unconfirmed += i64::from(resource.tokens);
            assert!(*unconfirmed <= self.credit.into(), "a worker spent what it was not granted");

            let admitted = self.admitted.entry(resource.id).or_default();
            *admitted += u64::from(resource.tokens);
            let granted = self.server.granted.get(&resource.id).copied().unwrap_or(0);
            assert!(*admitted <= granted + self.lives * u64::from(self.credit));
        }
        self.ended.push((plan, waited));
    }

    fn start_response(&mut self, index: usize, state: RequestState) {
        let final_cost = self.rng.random_range(self.final_cost.clone());
        let over_us = self.now_us + self.rng.random_range(self.response_us.clone());
        let worker = &mut self.workers[index];
        worker.in_progress += u64::from(final_cost);
        worker.most_in_progress = worker.most_in_progress.max(worker.in_progress);
        self.spent += u64::from(final_cost);
        let life = worker.life;
        self.schedule(over_us, Event::ResponseOver { worker: index, life, state, final_cost });
    }

    fn send_calls(&mut self, worker: usize) {
        let mut request = Request::default();
        while let Some(call) = self.workers[worker].engine.poll_call(&mut request) {
            assert!(request.blocks.resources.iter().all(|resource| resource.tokens > 0));
            self.datagrams += 1;
            let (life, request) = (self.workers[worker].life, request.clone());
            let trip = Box::new(Trip { worker, life, sent_us: self.now_us, request, call });
            match self.cross() {
                Some(at_us) => self.schedule(at_us, Event::AtServer(trip)),
                None => self.time_out(trip),
            }
        }
    }

    /// When a datagram that is sent now arrives, if it does.
    fn cross(&mut self) -> Option<u64> {
        let lost = self.network.outage_us.contains(&self.now_us)
            || self.rng.random_bool(self.network.loss);
        (!lost).then(|| self.now_us + self.rng.random_range(self.network.one_way_us.clone()))
    }

    fn time_out(&mut self, trip: Box<Trip>) {
        let at_us = self.now_us.max(trip.sent_us + self.network.horizon_us);
        self.schedule(at_us, Event::AtWorker(trip, None));
    }

    pub fn now(&self) -> Instant {
        self.start + Duration::from_micros(self.now_us)
    }
}

pub fn goes_on(plan: &Plan) -> bool {
    plan.items().iter().all(|item| matches!(item.state(), State::Granted(_)))
}
