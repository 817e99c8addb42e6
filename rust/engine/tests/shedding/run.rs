//! One run of a world, event by event. The tracker has its defaults.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, VecDeque};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_engine::*;
use ratelimitly_host::{Host, Memory, Moment};
use ratelimitly_proto::{
    ApiKey, Auth, Guard, Id, Request, Response, Sample, Tracker, TrackerSettings,
};
use ratelimitly_store::tracker::{self, Observation};

use crate::world::{Clients, Kind, Tally, World};

const SETTINGS: TrackerSettings =
    TrackerSettings { ttl_ms: 30_000, max_samples: 128, buffer_size: None, min_samples: 8 };
const ROUND_TRIP: f64 = 0.0005;

struct Try {
    clients: usize,
    worker: usize,
    first_at: f64,
    began: f64,
    retries: u32,
    state: RequestState,
}

enum Event {
    Arrival(usize),
    Retry(Try),
    Reply(usize, usize, Response),
    End(Try, Timing),
}

struct Run<'a> {
    world: &'a World,
    random: StdRng,
    now: f64,
    events: BTreeMap<(u64, u64), Event>,
    issued: u64,
    workers: Vec<Engine>,
    waiting: HashMap<CheckId, Try>,
    tracker: Tracker,
    /// The server's, newest first.
    samples: VecDeque<Observation>,
    /// When each place in the pool is free, in microseconds.
    pool: BinaryHeap<Reverse<u64>>,
    tallies: Vec<Tally>,
}

impl World {
    pub fn run(&self) -> Vec<Tally> {
        let key = ApiKey::parse(ApiKey::spell_local(Auth::Aes, 1, &[1; 32]).as_bytes()).unwrap();
        let memories = (0..self.hosts.max(1)).map(|_| Memory::new(Memory::MIN_SIZE, 1).unwrap());
        let hosts = memories.flat_map(|memory| [Host::join(&memory), Host::join(&memory)]);
        let workers = hosts.map(|host| match self.hosts {
            0 => Engine::embedded(host.into()),
            _ => Engine::new(host.into(), Id([1; 16]), &key),
        });
        let mut run = Run {
            world: self,
            random: StdRng::seed_from_u64(self.seed),
            now: 0.0,
            events: BTreeMap::new(),
            issued: 0,
            workers: workers.collect(),
            waiting: HashMap::new(),
            tracker: Tracker::new(b"backend", SETTINGS),
            samples: VecDeque::new(),
            pool: (0..self.pool).map(|_| Reverse(0)).collect(),
            tallies: vec![Tally::default(); self.clients.len()],
        };
        (0..self.clients.len()).for_each(|clients| run.plan_arrival(clients));
        while let Some(((at_us, _), event)) = run.events.pop_first() {
            run.now = at_us as f64 / 1e6;
            run.handle(event);
        }
        run.tallies
    }
}

impl Run<'_> {
    fn handle(&mut self, event: Event) {
        let (now, moment) = (self.now, self.moment());
        match event {
            Event::Arrival(clients) => {
                self.plan_arrival(clients);
                self.tallies[clients].offered += usize::from(self.is_counted(now));
                let (state, retries) =
                    (RequestState::default(), self.world.clients[clients].retries);
                self.begin(Try { clients, worker: 0, first_at: now, began: now, retries, state });
            }
            Event::Retry(attempt) => self.begin(attempt),
            Event::Reply(worker, tag, response) => {
                self.workers[worker].handle_reply(tag, Ok(&response), moment);
                self.send_calls(worker);
                while let Some(check) = self.workers[worker].poll_ready() {
                    let attempt = self.waiting.remove(&check).unwrap();
                    self.finish(check, attempt);
                }
            }
            Event::End(attempt, timing) => self.end(attempt, timing),
        }
    }

    fn plan_arrival(&mut self, clients: usize) {
        let gap = -self.random.random::<f64>().ln() / (self.world.clients[clients].rate)(self.now);
        if self.now + gap < self.world.until {
            self.after(gap, Event::Arrival(clients));
        }
    }

    fn begin(&mut self, attempt: Try) {
        let (worker, moment) = (self.random.random_range(0..self.workers.len()), self.moment());
        let attempt = Try { worker, began: self.now, state: RequestState::default(), ..attempt };
        let Clients { threshold, tenant, .. } = self.world.clients[attempt.clients];
        let guard = Guard::new(self.tracker, (threshold * 1e3).round() as u32);
        let gradual = self.world.is_gradual.then(|| Gradual { tenant, ..Gradual::default() });
        let mut plan = Plan::default();
        plan.push(Rule { gradual, ..Rule::new(Name::Guard(0), Ask::Latency(guard)) });
        plan.reports_to.push(self.tracker.id);

        let options = ScopeOptions { enforce: true, ..ScopeOptions::default() };
        let check = self.workers[worker].begin(&mut plan, options, &attempt.state, moment);
        self.send_calls(worker);
        match self.workers[worker].is_ready(check) {
            true => self.finish(check, attempt),
            false => drop(self.waiting.insert(check, attempt)),
        }
    }

    fn send_calls(&mut self, worker: usize) {
        let mut request = Request::default();
        while let Some(call) = self.workers[worker].poll_call(&mut request) {
            let samples = self.samples.iter().copied();
            let latency_ms = tracker::latency_ms(SETTINGS, samples, self.moment().as_ms());
            let guards = request.blocks.guards.iter().map(|&guard| Guard { latency_ms, ..guard });
            let response = Response::new(guards.collect(), Vec::new());
            self.after(ROUND_TRIP, Event::Reply(worker, call.tag, response));
        }
    }

    fn finish(&mut self, check: CheckId, mut attempt: Try) {
        let moment = self.moment();
        let finished = self.workers[attempt.worker].finish(check, &mut attempt.state, moment);
        if finished.unwrap().decision.refusal.is_some() {
            return self.retry(attempt);
        }
        self.tallies[attempt.clients].admitted += usize::from(self.is_counted(attempt.first_at));
        let kind = self.world.clients[attempt.clients].kind;
        let latency = match kind {
            Kind::Aside(least, most) => self.random.random_range(least..=most),
            _ => self.serve(),
        };
        let patience = if let Kind::HangsUp(time) = kind { time } else { self.world.patience };
        let (waited, is_cut_short) = (latency.min(patience), latency > patience);
        if !is_cut_short && self.is_counted(attempt.first_at) {
            self.tallies[attempt.clients].latencies.push(latency);
        }
        let stays = waited + if let Kind::SlowReader(time) = kind { time } else { 0.0 };
        let age = Duration::from_secs_f64(self.now + stays - attempt.began);
        let backend = Some(Duration::from_secs_f64(waited));
        // As under `source=request`, where the servers hear of slow readers and not of those who left.
        let timing =
            Timing { age, backend, is_cut_short, reported: (!is_cut_short).then_some(age) };
        if kind != Kind::Unlogged {
            self.after(stays, Event::End(attempt, timing));
        }
    }

    /// Returns how long the reply takes.
    fn serve(&mut self) -> f64 {
        let taken = self.now.max(self.pool.pop().unwrap().0 as f64 / 1e6);
        let [radius, angle]: [f64; 2] = self.random.random();
        let normal = (-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * angle).cos();
        let sigma = self.world.spread;
        let done =
            taken + (self.world.service)(taken) * (sigma * normal - sigma * sigma / 2.0).exp();
        self.pool.push(Reverse((done * 1e6) as u64));
        done - self.now
    }

    fn end(&mut self, attempt: Try, timing: Timing) {
        let (engine, moment) = (&self.workers[attempt.worker], self.moment());
        engine.leave(attempt.state.visit(), SETTINGS, &timing, moment);
        if let Some(latency) = timing.reported {
            let sample =
                Sample { tracker: self.tracker, observed_ms: latency.as_millis().max(1) as u32 };
            if self.world.hosts == 0 {
                engine.record(&sample, moment);
            }
            self.samples.push_front(Observation::new(&sample, moment.as_ms()));
            self.samples.truncate(tracker::room(SETTINGS) as usize);
        }
        if timing.is_cut_short {
            self.retry(attempt);
        }
    }

    fn retry(&mut self, attempt: Try) {
        if let Some(retries) = attempt.retries.checked_sub(1) {
            let pause = self.world.clients[attempt.clients].threshold;
            self.after(pause, Event::Retry(Try { retries, ..attempt }));
        }
    }

    fn after(&mut self, seconds: f64, event: Event) {
        self.issued += 1;
        self.events.insert((((self.now + seconds) * 1e6).round() as u64, self.issued), event);
    }

    fn is_counted(&self, at: f64) -> bool {
        at >= self.world.from
    }

    fn moment(&self) -> Moment {
        Moment::BOOT + Duration::from_micros((self.now * 1e6).round() as u64)
    }
}
