//! Workers and a server, joined by a simulated network.
//!
//! Every admission is checked against the promises as it happens.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_accounts::{Accounts, Claims, Payment};
use ratelimitly_common::Cause;
use ratelimitly_decision::{Ask, By, Fail, Item, Part, Plan, State};
use ratelimitly_proto::{Id, Request, Resource, Response, Verdict};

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

#[derive(Default)]
pub struct Worker {
    pub accounts: Accounts,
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
    ResponseOver { worker: usize, life: u64, item: Item, final_cost: u32 },
    AtServer(Box<Trip>),
    AtWorker(Box<Trip>, Option<Response>),
}

pub struct Trip {
    worker: usize,
    life: u64,
    sent_us: u64,
    request: Request,
    errand: Errand,
}

enum Errand {
    Request(Plan, Claims, Part),
    Payment(Payment),
}

impl Fleet {
    pub fn new(workers: usize, refill: Refill, network: Network, seed: u64) -> Self {
        let mut fleet = Self {
            server: Server::new(refill),
            network,
            workers: (0..workers).map(|_| Worker::default()).collect(),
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
                    self.workers[worker].accounts.sweep(now);
                    self.pay(worker);
                }
                self.schedule(self.now_us + SWEEP_US, Event::Sweep);
            }
            Event::RestartServer => self.server.restart(),
            Event::RestartWorker { worker, gracefully } => {
                if gracefully {
                    self.workers[worker].accounts.close(now);
                    self.pay(worker);
                }
                self.lives += 1;
                self.workers[worker] = Worker { life: self.lives, ..Worker::default() };
            }
            Event::ResponseOver { worker, life, item, final_cost } => {
                if life == self.workers[worker].life {
                    self.settle_bill(worker, &item, final_cost);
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

    fn arrive(&mut self, worker: usize, items: Vec<Item>) {
        let (mut plan, mut claims, now) =
            (Plan { items, ..Plan::default() }, Claims::default(), self.now());
        self.workers[worker].accounts.review(&mut plan, &mut claims, || now);
        for item in plan.items.iter().filter(|item| item.state == State::Granted(By::Lease)) {
            let Ask::Tokens { resource, .. } = item.ask else { panic!("a guard was leased") };
            let age_us = self.now_us - self.workers[worker].paid_us[&resource.id];
            assert!(age_us < u64::from(item.mode.lease_ms) * 1000, "a lease outlived its term");
        }
        self.pay(worker);
        if plan.parts().next().is_none() {
            self.workers[worker].accounts.settle(&mut plan, &mut claims, Fail::Close, || now);
        }
        self.proceed(worker, plan, claims, false);
    }

    fn proceed(&mut self, worker: usize, plan: Plan, claims: Claims, waited: bool) {
        let Some(part) = plan.parts().next() else { return self.end(worker, plan, waited) };
        let mut request = Request::default();
        plan.fill(part, &mut request);
        self.send(worker, request, Errand::Request(plan, claims, part));
    }

    fn land(&mut self, trip: Trip, response: Option<Response>) {
        let now = self.now();
        let worker = &mut self.workers[trip.worker];
        if response.as_ref().is_some_and(|response| response.verdict() == Verdict::Granted) {
            for resource in &trip.request.blocks.resources {
                *worker.unconfirmed.entry(resource.id).or_default() -= i64::from(resource.tokens);
                if let Errand::Payment(_) = trip.errand {
                    worker.paid_us.insert(resource.id, trip.sent_us);
                }
            }
        }
        match trip.errand {
            Errand::Payment(payment) => {
                worker.accounts.handle_payment(payment, response.as_ref(), now);
                self.pay(trip.worker);
            }
            Errand::Request(mut plan, mut claims, part) => {
                match response {
                    Some(response) => plan.answer(part, &response),
                    None => plan.fail(part, Cause::Timeout),
                }
                worker.accounts.settle(&mut plan, &mut claims, Fail::Close, || now);
                self.proceed(trip.worker, plan, claims, true);
            }
        }
    }

    /// The fleet fails closed, so that all that it admits is the accounts' doing or the server's.
    fn end(&mut self, index: usize, plan: Plan, waited: bool) {
        let now = self.now();
        for item in plan.items.iter().filter(|item| item.mode.billed && goes_on(&plan)) {
            self.start_response(index, item.clone());
        }
        let worker = &mut self.workers[index];
        worker.accounts.keep_deposits(&plan, || now);
        for item in plan.items.iter().filter(|_| goes_on(&plan)) {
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

    fn start_response(&mut self, index: usize, item: Item) {
        let final_cost = self.rng.random_range(self.final_cost.clone());
        let over_us = self.now_us + self.rng.random_range(self.response_us.clone());
        let worker = &mut self.workers[index];
        worker.in_progress += u64::from(final_cost);
        worker.most_in_progress = worker.most_in_progress.max(worker.in_progress);
        self.spent += u64::from(final_cost);
        let life = worker.life;
        self.schedule(over_us, Event::ResponseOver { worker: index, life, item, final_cost });
    }

    fn settle_bill(&mut self, index: usize, item: &Item, final_cost: u32) {
        let (now, resource) = (self.now(), item.resource().unwrap());
        let worker = &mut self.workers[index];
        worker.in_progress -= u64::from(final_cost);
        let tokens = final_cost.saturating_sub(resource.tokens);
        worker.accounts.owe(Resource { tokens, ..resource }, item.mode, now);
        if let Some(deposit) = item.deposit {
            worker.accounts.release(deposit);
        }
        self.pay(index);
    }

    fn pay(&mut self, worker: usize) {
        while let Some(payment) = self.workers[worker].accounts.poll_payment() {
            let mut request = Request::default();
            payment.fill(&mut request);
            assert!(request.blocks.resources.iter().all(|resource| resource.tokens > 0));
            self.send(worker, request, Errand::Payment(payment));
        }
    }

    fn send(&mut self, worker: usize, request: Request, errand: Errand) {
        self.datagrams += 1;
        let life = self.workers[worker].life;
        let trip = Box::new(Trip { worker, life, sent_us: self.now_us, request, errand });
        match self.cross() {
            Some(at_us) => self.schedule(at_us, Event::AtServer(trip)),
            None => self.time_out(trip),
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
    plan.items.iter().all(|item| matches!(item.state, State::Granted(_)))
}
