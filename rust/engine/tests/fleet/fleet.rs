//! Hosts of several workers and a server, joined by a simulated network.
//!
//! Every admission is checked against the promises as it happens.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_common::Cause;
use ratelimitly_engine::{
    Ask, By, CheckId, Engine, Fail, Outgoing, Plan, RequestState, Rule, ScopeOptions, State,
};
use ratelimitly_host::{Memory, Moment};
use ratelimitly_proto::{ApiKey, Auth, Id, Request, Response, Verdict};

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

/// It fails closed, so that all that it admits is the accounts' doing or the server's.
pub struct Fleet {
    pub server: Server,
    pub network: Network,
    pub hosts: Vec<Host>,
    /// For each place that requests come to, the pid of its present worker. Places go round the hosts.
    pub places: Vec<usize>,
    pub now_us: u64,
    pub datagrams: u64,
    /// Each request as it ended, and whether it had waited.
    pub ended: Vec<(Plan, bool)>,
    /// The tokens of the requests that went on.
    pub admitted: BTreeMap<Id, u64>,
    /// How long a request with a final cost is in progress, and what that cost is.
    pub response_us: Range<u64>,
    pub final_cost: Range<u32>,
    /// The sum of the final costs, those of requests in progress included, and of those that were cut off.
    pub spent: u64,
    pub cut_off: u64,
    /// The living, by their pids.
    workers: BTreeMap<usize, Worker>,
    /// The greatest of any zone so far, since zones may share a bucket.
    credit: u16,
    events: BTreeMap<(u64, usize), Event>,
    serial: usize,
    rng: StdRng,
}

pub struct Host {
    memory: Memory,
    /// The final costs of its requests in progress, and the most that they have been.
    in_progress: u64,
    pub most_in_progress: u64,
    /// For each bucket, the tokens admitted here less those granted in replies that came here.
    unconfirmed: BTreeMap<Id, i64>,
}

pub struct Worker {
    pub engine: Engine,
    pub memory: Rc<ratelimitly_host::Host>,
    host: usize,
    /// Its requests that wait or are in progress.
    requests: usize,
    stage: Stage,
    /// For each bucket, when the latest payment that was granted had been sent.
    paid_us: BTreeMap<Id, u64>,
}

#[derive(PartialEq)]
enum Stage {
    Serving,
    Draining,
    Exiting,
}

pub enum Event {
    Arrival(Arrival),
    Sweep,
    RestartServer,
    Reload { host: usize },
    Kill { place: usize },
    ResponseOver { pid: usize, host: usize, state: Box<RequestState>, final_cost: u32 },
    AtServer(Box<Trip>),
    AtWorker(Box<Trip>, Option<Response>),
}

pub struct Trip {
    pid: usize,
    sent_us: u64,
    request: Request,
    call: Outgoing,
}

impl Worker {
    pub fn begin(&mut self, rules: Vec<Rule>, now: Moment) -> CheckId {
        let (mut plan, options) =
            (Plan::default(), ScopeOptions { fail: Fail::Close, ..ScopeOptions::default() });
        rules.into_iter().for_each(|rule| plan.push(rule));
        self.engine.begin(&mut plan, options, &RequestState::default(), now)
    }
}

impl Fleet {
    /// Hosts of one worker each.
    pub fn new(hosts: usize, refill: Refill, network: Network, seed: u64) -> Self {
        Self::spread(hosts, hosts, refill, network, seed)
    }

    pub fn spread(
        workers: usize,
        hosts: usize,
        refill: Refill,
        network: Network,
        seed: u64,
    ) -> Self {
        let mut fleet = Self {
            server: Server::new(refill),
            network,
            hosts: Vec::new(),
            places: vec![0; workers],
            now_us: 0,
            datagrams: 0,
            ended: Vec::new(),
            admitted: BTreeMap::new(),
            response_us: 1000..1001,
            final_cost: 0..1,
            spent: 0,
            cut_off: 0,
            workers: BTreeMap::new(),
            credit: 0,
            events: BTreeMap::new(),
            serial: 0,
            rng: StdRng::seed_from_u64(seed),
        };
        fleet.start_hosts(hosts, Memory::MIN_SIZE);
        fleet.schedule(SWEEP_US, Event::Sweep);
        fleet
    }

    /// In place of those that it has.
    pub fn start_hosts(&mut self, count: usize, memory_size: usize) {
        let host = |_| {
            let (memory, unconfirmed) = (Memory::new(memory_size, 1).unwrap(), BTreeMap::new());
            Host { memory, in_progress: 0, most_in_progress: 0, unconfirmed }
        };
        (self.hosts, self.workers) = ((0..count).map(host).collect(), BTreeMap::new());
        (0..self.places.len()).for_each(|place| self.start_worker(place));
    }

    pub fn worker(&mut self, place: usize) -> &mut Worker {
        self.workers.get_mut(&self.places[place]).unwrap()
    }

    pub fn has_debts(&mut self) -> bool {
        let now = self.now();
        self.workers.values_mut().any(|worker| worker.engine.has_debts(now))
    }

    pub fn schedule(&mut self, at_us: u64, event: Event) {
        self.serial += 1;
        self.events.insert((at_us, self.serial), event);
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
                for place in 0..self.places.len() {
                    self.worker(place).memory.maintain();
                    self.worker(place).engine.maintain(now);
                    self.send_calls(self.places[place]);
                }
                self.schedule(self.now_us + SWEEP_US, Event::Sweep);
            }
            Event::RestartServer => self.server.restart(),
            Event::Reload { host } => {
                for place in (host..self.places.len()).step_by(self.hosts.len()) {
                    let (pid, old) = (self.places[place], self.worker(place));
                    old.stage = Stage::Draining;
                    old.engine.close(now);
                    self.start_worker(place);
                    self.exit_if_done(pid);
                }
            }
            Event::Kill { place } => {
                self.workers.remove(&self.places[place]);
                self.start_worker(place);
            }
            Event::ResponseOver { pid, host, mut state, final_cost } => {
                self.hosts[host].in_progress -= u64::from(final_cost);
                let Some(worker) = self.workers.get_mut(&pid) else {
                    return self.cut_off += u64::from(final_cost);
                };
                worker.requests -= 1;
                worker.engine.complete(&mut state, 200, |_| Some(final_cost), now);
                self.send_calls(pid);
                self.exit_if_done(pid);
            }
            Event::AtServer(trip) => {
                let response = self.server.decide(&trip.request, self.now_us);
                match self.cross().filter(|&at_us| at_us < trip.sent_us + self.network.horizon_us) {
                    Some(at_us) => self.schedule(at_us, Event::AtWorker(trip, Some(response))),
                    None => self.time_out(trip),
                }
            }
            Event::AtWorker(trip, response) => self.land(*trip, response),
        }
    }

    fn start_worker(&mut self, place: usize) {
        let key = ApiKey::parse(ApiKey::spell_local(Auth::Aes, 1, &[1; 32]).as_bytes()).unwrap();
        let host = place % self.hosts.len();
        let memory = Rc::new(ratelimitly_host::Host::join(&self.hosts[host].memory));
        let (engine, paid_us) = (Engine::new(memory.clone(), Id([1; 16]), &key), BTreeMap::new());
        self.serial += 1;
        self.places[place] = self.serial;
        let worker = Worker { engine, memory, host, requests: 0, stage: Stage::Serving, paid_us };
        self.workers.insert(self.serial, worker);
    }

    fn exit_if_done(&mut self, pid: usize) {
        let (now, worker) = (self.now(), self.workers.get_mut(&pid).unwrap());
        if worker.stage == Stage::Serving || worker.requests > 0 || worker.engine.is_repaying() {
            return;
        }
        if worker.stage == Stage::Draining {
            worker.stage = Stage::Exiting;
            worker.engine.pay_debts(now);
            self.send_calls(pid);
            self.exit_if_done(pid);
        } else {
            self.workers.remove(&pid);
        }
    }

    fn arrive(&mut self, place: usize, rules: Vec<Rule>) {
        let (now, pid) = (self.now(), self.places[place]);
        self.worker(place).requests += 1;
        let check = self.worker(place).begin(rules, now);
        self.send_calls(pid);
        if self.worker(place).engine.is_ready(check) {
            self.finish(pid, check, false);
        }
    }

    fn land(&mut self, trip: Trip, response: Option<Response>) {
        let now = self.now();
        let Some(worker) = self.workers.get_mut(&trip.pid) else { return };
        if response.as_ref().is_some_and(|response| response.verdict() == Verdict::Granted) {
            for resource in &trip.request.blocks.resources {
                let unconfirmed = self.hosts[worker.host].unconfirmed.entry(resource.id);
                *unconfirmed.or_default() -= i64::from(resource.tokens);
                if trip.call.incidental {
                    worker.paid_us.insert(resource.id, trip.sent_us);
                }
            }
        }
        worker.engine.handle_reply(trip.call.tag, response.as_ref().ok_or(Cause::Timeout), now);
        let ready: Vec<_> = std::iter::from_fn(|| worker.engine.poll_ready()).collect();
        self.send_calls(trip.pid);
        ready.into_iter().for_each(|check| self.finish(trip.pid, check, true));
        self.exit_if_done(trip.pid);
    }

    fn finish(&mut self, pid: usize, check: CheckId, waited: bool) {
        let (now, mut state) = (self.now(), RequestState::default());
        let (hosts, worker) = (self.hosts.len() as u64, self.workers.get_mut(&pid).unwrap());
        let finished = worker.engine.finish(check, &mut state, now).unwrap();
        let (plan, host) = (finished.plan.clone(), worker.host);
        assert_eq!(finished.decision.refusal.is_none(), goes_on(&plan));
        for item in
            plan.items().iter().filter(|item| !waited && item.state() == State::Granted(By::Lease))
        {
            let age_us = self.now_us - worker.paid_us[&item.resource().unwrap().id];
            assert!(age_us < u64::from(item.mode.lease_ms) * 1000, "a lease outlived its term");
        }
        for item in plan.items().iter().filter(|_| goes_on(&plan)) {
            let Ask::Tokens { resource, .. } = item.ask else { continue };
            self.credit = self.credit.max(item.mode.credit);
            let unconfirmed = self.hosts[host].unconfirmed.entry(resource.id).or_default();
            *unconfirmed += i64::from(resource.tokens);
            assert!(*unconfirmed <= self.credit.into(), "a host spent what it was not granted");

            let admitted = self.admitted.entry(resource.id).or_default();
            *admitted += u64::from(resource.tokens);
            let granted = self.server.granted.get(&resource.id).copied().unwrap_or(0);
            assert!(*admitted <= granted + hosts * u64::from(self.credit));
        }
        if goes_on(&plan) && state.zones_to_charge().is_some() {
            self.start_response(pid, host, state);
        } else {
            worker.requests -= 1;
        }
        self.ended.push((plan, waited));
    }

    fn start_response(&mut self, pid: usize, host: usize, state: RequestState) {
        let final_cost = self.rng.random_range(self.final_cost.clone());
        let over_us = self.now_us + self.rng.random_range(self.response_us.clone());
        let Host { in_progress, most_in_progress, .. } = &mut self.hosts[host];
        *in_progress += u64::from(final_cost);
        *most_in_progress = (*most_in_progress).max(*in_progress);
        self.spent += u64::from(final_cost);
        self.schedule(over_us, Event::ResponseOver { pid, host, state: state.into(), final_cost });
    }

    fn send_calls(&mut self, pid: usize) {
        let mut request = Request::default();
        while let Some(call) = self.workers.get_mut(&pid).unwrap().engine.poll_call(&mut request) {
            assert!(request.blocks.resources.iter().all(|resource| resource.tokens > 0));
            self.datagrams += 1;
            let trip = Box::new(Trip { pid, sent_us: self.now_us, request: request.clone(), call });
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

    pub fn now(&self) -> Moment {
        Moment::BOOT + Duration::from_micros(self.now_us)
    }
}

pub fn goes_on(plan: &Plan) -> bool {
    plan.items().iter().all(|item| matches!(item.state(), State::Granted(_)))
}
