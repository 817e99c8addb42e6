//! The script against the rules that it repeats: the same seeded jobs go through the server's own
//! memory and through a real store, and every reply must be equal.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use ratelimitly_proto::{
    Action, Effect, Guard, Id, Operation, Periods, Rate, Request, RequestId, Resource, Sample,
    Terms, Tracker, TrackerSettings,
};
use ratelimitly_server::{Answer, Job, Memory, Now, Outcome, Storage};

use super::{BOUNDS, START_MS, Store};

const RATES: [(u32, u32); 5] =
    [(5, 1000), (7, 60_000), (100, 3_600_000), (3, 7), (4_000_000_000, 2_147_483_647)];

struct Maker {
    rng: StdRng,
    now_ms: u64,
    /// Those of the last few seconds, to replay, to send again and to cancel.
    recent: Vec<(u64, RequestId, Request)>,
}

impl Maker {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.rng).unwrap().clone()
    }

    fn rate(&mut self) -> Rate {
        let (limit, window_ms) = self.pick(&RATES);
        Rate { limit, window_ms }
    }

    fn resource(&mut self) -> Resource {
        let (tokens, ban_ms) =
            (self.pick(&[1, 1, 1, 2, 5, 90, 60_000]), self.pick(&[0, 0, 0, 0, 0, 3000]));
        if self.rng.random_bool(0.7) {
            let terms = (ban_ms > 0).then_some(Terms { ban_ms, periods: None });
            return Resource { terms, ..Resource::new(b"rate", self.rate(), tokens) };
        }
        // Hosts differ in their clocks, and now and then on when periods start.
        let (host_s, shift_s) = (
            (self.now_ms / 1000) as u32 + self.pick(&[0, 0, 5]),
            self.pick(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 20]),
        );
        let middle_s = (host_s + 30) / 60 * 60 + shift_s;
        let periods = Periods::new([middle_s - 60, middle_s, middle_s + 60], host_s);
        let quota = Resource::quota(
            self.pick(&[b"a", b"b"]),
            60,
            self.pick(&[0, 10, 100]),
            periods,
            tokens,
        );
        Resource { terms: Some(Terms { ban_ms, periods: Some(periods) }), ..quota }
    }

    fn tracker(&mut self) -> Tracker {
        let (max_samples, min_samples) = self.pick(&[(2, 0), (8, 3)]);
        Tracker::new(
            b"t",
            TrackerSettings { ttl_ms: 4000, max_samples, buffer_size: None, min_samples },
        )
    }

    fn action(&mut self) -> Action {
        let effect =
            [Effect::Block, Effect::Allow, Effect::Rate(self.rate()), Effect::Rate(self.rate())];
        let generation =
            self.pick(&[None, None, Some(0), Some((self.now_ms / 60_000 * 60) as u32)]);
        let (effect, for_ms) = (self.pick(&effect), self.pick(&[500, 8000]));
        let (note, after) =
            ("é".repeat(self.pick(&[0, 100])), self.pick(&[None, Some(Id([0x80; 16]))]));
        let (refund, list) = (Action::Refund { generation }, Action::List { after });
        let overriding = Action::Override { effect, for_ms, note };
        self.pick(&[
            Action::Spend,
            refund,
            Action::Read,
            Action::Reset,
            Action::Grant,
            overriding,
            Action::ClearOverride,
            list,
        ])
    }

    fn request(&mut self) -> Request {
        let id = Id(self.rng.random());
        if self.rng.random_bool(0.35) {
            let (action, resource) = (self.action(), self.resource());
            let resource =
                self.pick(&[resource, resource, Resource::by_id(resource.id, resource.tokens)]);
            let resources =
                if matches!(action, Action::List { .. }) { vec![] } else { vec![resource] };
            return Request {
                operation: Some(Operation { id, action }),
                ..Request::new(vec![], resources)
            };
        }
        let guards = (0..self.pick(&[0, 0, 1])).map(|_| Guard::new(self.tracker(), 50)).collect();
        let mut resources: Vec<_> =
            (0..self.pick(&[1, 1, 2, 3])).map(|_| self.resource()).collect();
        // A gateway gives one bucket the same terms throughout a request.
        for index in 0..resources.len() {
            let first = *resources.iter().find(|it| it.id == resources[index].id).unwrap();
            resources[index] = Resource { tokens: resources[index].tokens, ..first };
        }
        let request = Request::new(guards, resources);
        Request {
            operation: request.has_terms().then_some(Operation { id, action: Action::Charge }),
            ..request
        }
    }

    /// Pairs of the same. There are several where one client sends a few requests at once.
    fn jobs(&mut self) -> Vec<(Job, Job)> {
        let (mut id, mut request, kind) =
            (RequestId(self.rng.random()), self.request(), self.rng.random_range(0..20));
        self.recent.retain(|(at_ms, ..)| self.now_ms - at_ms < 5000);
        let mut waited_ms = self.pick(&[0, 0, 0, 0, 0, 0, 0, 0, 10, 400]);
        if let Some((at_ms, earlier_id, earlier)) =
            self.recent.choose(&mut self.rng).filter(|_| kind < 4)
        {
            request = earlier.clone();
            match &mut request.operation {
                Some(it) if kind == 0 && it.action == Action::Charge => it.action = Action::Cancel,
                _ if kind == 1 && self.now_ms - at_ms < 200 => (id, waited_ms) = (*earlier_id, 0),
                _ => {}
            }
        }
        let sample = Sample { tracker: self.tracker(), observed_ms: self.pick(&[10, 60, 70, 80]) };
        let is_report = kind >= 18;
        if !is_report {
            self.recent.push((self.now_ms, id, request.clone()));
        }
        let mut ids = vec![id];
        while !is_report && request.operation.is_none() && self.rng.random_bool(0.4) {
            let new = RequestId(self.rng.random());
            ids.push(self.pick(&[new, new, new, new, id]));
            self.recent.push((self.now_ms, ids[ids.len() - 1], request.clone()));
        }
        let job = |id| {
            let mut job = Job::default();
            (job.id, job.waited_ms, job.ttl_ms) = (id, waited_ms, 300);
            (job.request, job.samples, job.is_report) = (request.clone(), vec![sample], is_report);
            job
        };
        ids.into_iter().map(|id| (job(id), job(id))).collect()
    }
}

#[test]
fn the_script_and_the_memory_give_equal_replies() {
    let (store, mut seen) = (Store::start(), Vec::new());
    for seed in 0..8 {
        let (mut client, memory) = (store.connect(seed.to_string()), Memory::default());
        let mut maker =
            Maker { rng: StdRng::seed_from_u64(seed), now_ms: START_MS, recent: Vec::new() };
        memory.set_bounds(BOUNDS);
        for step in 0..1000 {
            maker.now_ms += maker.pick(&[0, 1, 13, 100, 100, 700, 2500]);
            let now_ms = maker.now_ms;
            let mut pairs: Vec<_> =
                (0..maker.pick(&[1, 2, 8])).flat_map(|_| maker.jobs()).collect();
            // The script's list sees no change that its own batch makes.
            pairs.sort_by_key(|(job, _)| !matches!(job.action(), Some(Action::List { .. })));
            let (mut ours, mut theirs): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
            for job in &mut ours {
                // The script forgets at once. The memory is told the time by a request, and needs turns.
                let now = Now { monotonic_ms: now_ms, unix_ms: now_ms };
                memory.decide(&mut [Job::default()], now);
                while memory.expire(now_ms) {}
                memory.decide(std::slice::from_mut(job), now);
            }
            client.decide(&mut theirs, now_ms);
            for (ours, theirs) in ours.into_iter().zip(theirs) {
                let is_equal = (ours.outcome, &ours.reply) == (theirs.outcome, &theirs.reply);
                assert!(
                    is_equal,
                    "seed {seed}, step {step}, at {now_ms}\n{ours:?}\n{:?}\n{:?}",
                    theirs.outcome, theirs.response
                );
                seen.push(ours.outcome);
            }
        }
    }
    for answer in [Answer::Granted, Answer::Limited, Answer::Shed, Answer::Replayed] {
        assert!(
            seen.iter().filter(|&&it| it == Outcome::Answered(answer)).count() > 100,
            "{answer:?}"
        );
    }
}
