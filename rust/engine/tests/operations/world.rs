//! Two hosts of two workers and the real server, on a fake clock, over a network that loses datagrams.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_common::Cause;
use ratelimitly_engine::*;
use ratelimitly_host::{Host, Memory, Moment};
use ratelimitly_proto::*;
use ratelimitly_server::{Arrival, Decider, Now};

pub const WORKERS: usize = 4;
/// A whole minute.
const START_MS: u64 = 1_800_000_000_000;
const HORIZON_MS: u64 = 60;

pub struct World {
    /// The share of datagrams that are lost in each direction.
    pub loss: f64,
    /// How far each host's clock is ahead.
    pub skew_ms: [i64; 2],
    pub fail: Fail,
    pub ms: u64,
    /// When each request was admitted, by whom, and what it really used.
    pub admitted: Vec<(u64, Option<By>, u32)>,
    memories: [Memory; 2],
    /// By their pids. Those in `places` take requests.
    workers: BTreeMap<usize, Worker>,
    places: [usize; WORKERS],
    events: BTreeMap<(u64, u32), Event>,
    server: Decider,
    key: ApiKey,
    rng: StdRng,
}

struct Worker {
    engine: Engine,
    /// Each with its final cost and the time that it takes.
    waiting: BTreeMap<CheckId, (u32, u64)>,
    running: usize,
}

enum Event {
    Arrives(Request, usize, usize, u64),
    Returns(Option<Response>, usize, usize),
    Ends(Box<RequestState>, u32, usize),
}

impl World {
    pub fn new(seed: u64) -> Self {
        let key = ApiKey::parse(ApiKey::spell_local(Auth::Cookie, 1, &[1; 32]).as_bytes()).unwrap();
        let mut world = Self {
            loss: 0.0,
            skew_ms: [0; 2],
            fail: Fail::Open,
            ms: 1,
            admitted: Vec::new(),
            memories: [2, 4].map(|seed| Memory::new(Memory::MIN_SIZE, seed).unwrap()),
            workers: BTreeMap::new(),
            places: [0; WORKERS],
            events: BTreeMap::new(),
            server: Decider::new(vec![key.clone()], None, 1),
            key,
            rng: StdRng::seed_from_u64(seed),
        };
        (0..WORKERS).for_each(|place| world.start(place));
        world
    }

    /// So many in each minute, as the host of this place renders it.
    pub fn quota(&self, place: usize, size: u32, tokens: u32) -> Resource {
        let now_s =
            ((START_MS + self.ms).saturating_add_signed(self.skew_ms[place % 2]) / 1000) as u32;
        let nearest_s = (now_s + 30) / 60 * 60;
        Resource::quota(
            b"plan",
            60,
            size,
            Periods::new([nearest_s - 60, nearest_s, nearest_s + 60], now_s),
            tokens,
        )
    }

    pub fn request(
        &mut self,
        place: usize,
        resource: Resource,
        mode: Mode,
        final_cost: u32,
        takes_ms: u64,
    ) {
        let (pid, now, mut plan) = (self.places[place], self.now(), Plan::default());
        plan.push(Rule { mode, ..Rule::zone(0, resource) });
        let options = ScopeOptions { enforce: true, fail: self.fail, ..ScopeOptions::default() };
        let worker = self.workers.get_mut(&pid).unwrap();
        let check = worker.engine.begin(&mut plan, options, &RequestState::default(), now);
        worker.waiting.insert(check, (final_cost, takes_ms));
        self.turn(pid);
    }

    pub fn pass(&mut self, ms: u64) {
        for _ in 0..ms {
            self.ms += 1;
            while let Some(entry) =
                self.events.first_entry().filter(|entry| entry.key().0 <= self.ms)
            {
                let event = entry.remove();
                self.handle(event);
            }
            if self.ms.is_multiple_of(250) {
                for pid in self.workers.keys().copied().collect::<Vec<_>>() {
                    let now = self.now();
                    self.workers.get_mut(&pid).unwrap().engine.maintain(now);
                    self.turn(pid);
                }
            }
        }
    }

    /// The old worker finishes its requests, and stays for the replies that it needs.
    pub fn reload(&mut self, place: usize) {
        let (pid, now) = (self.places[place], self.now());
        self.start(place);
        self.workers.get_mut(&pid).unwrap().engine.close(now);
        self.turn(pid);
    }

    pub fn kill(&mut self, place: usize) {
        let pid = self.places[place];
        self.start(place);
        self.workers.remove(&pid);
    }

    /// As the command does.
    pub fn operate(&mut self, action: Action, resource: Resource) -> Status {
        let operation = Some(Operation { id: Id(self.rng.random()), action });
        let response = self.ask(&Request { operation, ..Request::new(vec![], vec![resource]) });
        response.unwrap().usages[0].status.unwrap()
    }

    pub fn spent(&self) -> u32 {
        self.admitted.iter().map(|&(.., used)| used).sum()
    }

    fn now(&self) -> Moment {
        Moment::BOOT + Duration::from_millis(self.ms)
    }

    fn start(&mut self, place: usize) {
        let engine =
            Engine::new(Host::join(&self.memories[place % 2]).into(), Id([1; 16]), &self.key);
        self.places[place] = self.places.iter().max().unwrap() + 1;
        let worker =
            Worker { engine: engine.with_controls(), waiting: BTreeMap::new(), running: 0 };
        self.workers.insert(self.places[place], worker);
    }

    fn after(&mut self, ms: u64, event: Event) {
        self.events.insert((self.ms + ms, self.rng.random()), event);
    }

    fn handle(&mut self, event: Event) {
        let now = self.now();
        match event {
            Event::Arrives(request, pid, tag, sent_ms) => {
                let arrives = !self.rng.random_bool(self.loss);
                let response = arrives.then(|| self.ask(&request)).flatten();
                let response = response.filter(|_| !self.rng.random_bool(self.loss));
                let ms = if response.is_some() {
                    self.rng.random_range(1..4)
                } else {
                    sent_ms + HORIZON_MS - self.ms
                };
                self.after(ms, Event::Returns(response, pid, tag));
            }
            Event::Returns(response, pid, tag) => {
                let Some(worker) = self.workers.get_mut(&pid) else { return };
                worker.engine.handle_reply(tag, response.as_ref().ok_or(Cause::Timeout), now);
                self.turn(pid);
            }
            Event::Ends(mut state, final_cost, pid) => {
                let Some(worker) = self.workers.get_mut(&pid) else { return };
                worker.engine.complete(&mut state, 200, |_| Some(final_cost), now);
                worker.running -= 1;
                self.turn(pid);
            }
        }
    }

    fn turn(&mut self, pid: usize) {
        let (now, mut worker) = (self.now(), self.workers.remove(&pid).unwrap());
        let ready: Vec<_> =
            worker.waiting.keys().copied().filter(|&check| worker.engine.is_ready(check)).collect();
        for check in ready {
            let ((final_cost, takes_ms), mut state) =
                (worker.waiting.remove(&check).unwrap(), Box::default());
            let finished = worker.engine.finish(check, &mut state, now).unwrap();
            if finished.decision.refusal.is_none() {
                self.admitted.push((self.ms, finished.plan.decided_by(), final_cost));
            }
            worker.running += 1;
            self.after(takes_ms, Event::Ends(state, final_cost, pid));
        }
        let is_leaving =
            !self.places.contains(&pid) && worker.waiting.is_empty() && worker.running == 0;
        if is_leaving && !worker.engine.is_repaying() {
            worker.engine.pay_debts(now);
        }
        let mut request = Request::default();
        while let Some(call) = worker.engine.poll_call(&mut request) {
            let ms = self.rng.random_range(1..4);
            self.after(ms, Event::Arrives(request.clone(), pid, call.tag, self.ms));
        }
        if !is_leaving || worker.engine.is_repaying() {
            self.workers.insert(pid, worker);
        }
    }

    fn ask(&mut self, request: &Request) -> Option<Response> {
        let (envelope, now) =
            (Envelope::new(&self.key), Now { monotonic_ms: self.ms, unix_ms: START_MS + self.ms });
        let header = Header {
            sender: 1,
            request_id: RequestId(self.rng.random()),
            unix_ms: now.unix_ms,
            keep_port: false,
        };
        let (mut datagram, mut response) = (Vec::new(), Response::default());
        envelope.seal(&header, &[0; 12], &mut datagram, |out| {
            Pdu::write_request(request, HORIZON_MS as u32, out)
        });
        let mut reply = self.server.handle(
            &mut datagram,
            Arrival { from: Ipv4Addr::LOCALHOST.into(), waited_ms: 0 },
            now,
        )?;
        envelope.open(&mut reply).unwrap().1.read_response(Protocol::V2, &mut response).unwrap();
        response.judge(request).unwrap();
        Some(response)
    }
}
