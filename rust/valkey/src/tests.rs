//! The script against the rules that it repeats: the same seeded jobs go through the server's own
//! memory and through a real store, and every reply must be equal.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use ratelimitly_proto::{
    Action, Effect, Guard, Id, Operation, Period, Periods, Rate, Request, RequestId, Resource,
    Sample, Terms, Tracker, TrackerSettings,
};
use ratelimitly_server::{Answer, Bounds, Job, Memory, Now, Outcome, Storage};
use ratelimitly_store::{Bucket, Marks, Override, Quota};
use redis::{Commands, Connection};
use tempfile::TempDir;

use crate::address::Settings;
use crate::answers;
use crate::batch::Batch;
use crate::record::Record;
use crate::script::Caller;

const BOUNDS: Bounds = Bounds { buckets: 1000, trackers: 10, samples: 4 };
const START_MS: u64 = 1_800_000_000_000;
const RATES: [(u32, u32); 5] =
    [(5, 1000), (7, 60_000), (100, 3_600_000), (3, 7), (4_000_000_000, 2_147_483_647)];

/// A real `redis-server`, or the program that `STORE_SERVER` names.
struct Store {
    process: Child,
    port: u16,
    _folder: TempDir,
}

impl Store {
    fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (program, folder) = (
            std::env::var("STORE_SERVER").unwrap_or("redis-server".into()),
            TempDir::new().unwrap(),
        );
        let process = Command::new(program)
            .args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()])
            .current_dir(&folder)
            .stdout(Stdio::null())
            .spawn()
            .expect("redis-server is needed");
        Self { process, port, _folder: folder }
    }

    fn connect(&self, prefix: String) -> (Caller, Connection) {
        let address = format!("redis://127.0.0.1:{}", self.port).parse().unwrap();
        let settings = Settings { address, prefix, password: None, authorities: None };
        let connect = |_| {
            settings
                .connect(&settings.address.nodes[0])
                .map_err(|_| sleep(Duration::from_millis(20)))
                .ok()
        };
        let connection = (0..500).find_map(connect).expect("the store starts");
        connection.set_read_timeout(None).unwrap();
        (Caller::new(&settings), connection)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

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
        let ((mut caller, mut connection), memory) =
            (store.connect(seed.to_string()), Memory::default());
        let mut maker =
            Maker { rng: StdRng::seed_from_u64(seed), now_ms: START_MS, recent: Vec::new() };
        memory.set_bounds(BOUNDS);
        for step in 0..1000 {
            maker.now_ms += maker.pick(&[0, 1, 13, 100, 100, 700, 2500]);
            let (now_ms, mut batch) = (maker.now_ms, Batch::default());
            let mut pairs: Vec<_> =
                (0..maker.pick(&[1, 2, 8])).flat_map(|_| maker.jobs()).collect();
            // The script's list leaves out what its own batch adds.
            pairs.sort_by_key(|(job, _)| !matches!(job.action(), Some(Action::List { .. })));
            let (mut ours, mut theirs): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
            for job in &mut ours {
                // The script forgets at once. The memory is told the time by a request, and needs turns.
                let now = Now { monotonic_ms: now_ms, unix_ms: now_ms };
                memory.decide(&mut [Job::default()], now);
                while memory.expire(now_ms) {}
                memory.decide(std::slice::from_mut(job), now);
            }
            theirs.iter().for_each(|job| batch.add(job, now_ms, BOUNDS));
            let answers = caller.call(&mut connection, &batch, Some(now_ms)).unwrap().answers;
            answers::finish(&mut Vec::from_iter(&mut theirs), &answers);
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

/// Stores that exist hold these bytes, so they must never change.
#[test]
fn a_record_of_version_1_opens_whole() {
    const SAMPLE: &str = "620a00000060ea0000000000000000004030750000000000c585317a42\
        7100d2496b80234b6b64000000000000205fa0f2410000000000001c4009000000\
        6d0080b5c685317a42001000c585317a42000000000000084004000000\
        6f0080b5c685317a420205000000282300000500636166c3a9\
        720500000028230000000000000000f03f01000000000000c585317a42";
    let (rate, other) = (Rate { limit: 10, window_ms: 60_000 }, Rate { limit: 5, window_ms: 9000 });
    let period = Period { start_s: 1_800_000_000, end_s: 1_800_086_400 };
    let (until_ms, bucket) = (START_MS + 7000, Bucket::new(other, 9001, START_MS));
    let record = Record {
        bucket: Bucket::new(rate, 150_000, START_MS),
        quota: Some(Quota { period, limit: 100, used: 5_000_000_000, top_up: 7, generation: 9 }),
        marks: Some(Marks {
            banned_until_ms: until_ms,
            kept_until_ms: START_MS + 1,
            reset_ms: 3,
            top_up: 4,
        }),
        overridden: Some(Override { until_ms, effect: Effect::Rate(other), bucket }),
        note: "café".into(),
    };
    let bytes = record.write();
    assert_eq!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), SAMPLE);
    assert_eq!(Record::read(&bytes).as_ref(), Some(&record));

    // The script changes the quota and the override's bucket, and writes the rest back as it was.
    let store = Store::start();
    let ((mut caller, mut connection), mut job, mut batch) =
        (store.connect("p".into()), Job::default(), Batch::default());
    let resource = Resource::quota(b"q", 60, 100, Periods::only(period), 0);
    let key = format!("{{p}}:b:{}", resource.id);
    let record = Record { marks: record.marks.map(|it| Marks { top_up: 0, ..it }), ..record };
    let () = connection.set(&key, record.write()).unwrap();
    let operation = Some(Operation { id: Id([1; 16]), action: Action::Spend });
    job.request =
        Request { operation, ..Request::new(vec![], vec![Resource { tokens: 1, ..resource }]) };
    batch.add(&job, START_MS, BOUNDS);
    caller.call(&mut connection, &batch, Some(START_MS)).unwrap();
    let quota = record.quota.map(|it| Quota { used: it.used + 1, ..it });
    let overridden =
        record.overridden.map(|it| Override { bucket: bucket.map(|it| it.spend(1)), ..it });
    let stored: Vec<u8> = connection.get(key).unwrap();
    assert_eq!(Record::read(&stored), Some(Record { quota, overridden, ..record }));
}
