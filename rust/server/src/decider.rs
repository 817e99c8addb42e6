//! The server without its socket: datagrams in, replies out.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_proto::{
    Action, ApiKey, Envelope, Header, KeyQuotas, Progress, Protocol, WireError,
};
use strum::VariantArray;

use crate::clock::Now;
use crate::lock;
use crate::memory::Memory;
use crate::protocols::{read_report, read_request};
use crate::stats::{Answer, Control, Dropped, Stats};
use crate::storage::{Bounds, Job, Outcome, Storage};

/// Our own bounds, which hold where a key's quotas are larger.
const MAX_BUCKETS: u32 = 1 << 20;
const MAX_TRACKERS: u32 = 1 << 12;
pub(crate) const MAX_SKEW_MS: u64 = 30_000;
/// The most controls that wait for the log.
const MAX_CONTROLS: usize = 1024;

/// How a datagram reached the server.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub from: IpAddr,
    /// The time since the kernel received it.
    pub waited_ms: u64,
}

/// It opens datagrams into a [`Batch`], has its [`Storage`] decide them together, and seals the replies.
pub struct Decider {
    /// `None` answers both.
    protocol: Option<Protocol>,
    server_id: u64,
    storage: Arc<dyn Storage>,
    /// Never held while the storage works, which may wait for a network.
    shared: Mutex<Shared>,
}

struct Shared {
    keys: Vec<Arc<(ApiKey, Envelope)>>,
    stats: Stats,
    controls: Vec<Control>,
}

/// `T` is the caller's note of where a reply goes. It is kept from batch to batch, for its memory.
pub struct Batch<T> {
    /// As many are in use as there are senders.
    jobs: Vec<Job>,
    senders: Vec<Sender<T>>,
    rng: StdRng,
}

struct Sender<T> {
    key: Arc<(ApiKey, Envelope)>,
    from: IpAddr,
    route: T,
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self { jobs: Vec::new(), senders: Vec::new(), rng: rand::make_rng() }
    }
}

impl Decider {
    /// It keeps its counts in memory alone.
    pub fn new(keys: Vec<ApiKey>, protocol: Option<Protocol>, server_id: u64) -> Self {
        Self::with_storage(Arc::new(Memory::default()), keys, protocol, server_id)
    }

    pub fn with_storage(
        storage: Arc<dyn Storage>,
        keys: Vec<ApiKey>,
        protocol: Option<Protocol>,
        server_id: u64,
    ) -> Self {
        let stats = Stats {
            decisions: Answer::VARIANTS.iter().map(|&answer| (answer, 0)).collect(),
            drops: Dropped::VARIANTS.iter().map(|&reason| (reason, 0)).collect(),
            ..Stats::default()
        };
        let shared = Mutex::new(Shared { keys: Vec::new(), stats, controls: Vec::new() });
        let decider = Self { protocol, server_id, storage, shared };
        decider.set_keys(keys);
        decider
    }

    pub fn storage(&self) -> &dyn Storage {
        &*self.storage
    }

    /// All the keys share the same state, within the largest of their quotas.
    pub fn set_keys(&self, keys: Vec<ApiKey>) {
        let largest = |quota: fn(KeyQuotas) -> u32| {
            keys.iter().map(|key| quota(key.quotas)).max().unwrap_or(0)
        };
        self.storage.set_bounds(Bounds {
            buckets: largest(|quotas| quotas.buckets).min(MAX_BUCKETS) as usize,
            trackers: largest(|quotas| quotas.services).min(MAX_TRACKERS) as usize,
            samples: largest(|quotas| quotas.buffer_size),
        });
        let shared = &mut *lock(&self.shared);
        let count = |key: &ApiKey| (key.id, shared.stats.by_key.get(&key.id).copied().unwrap_or(0));
        shared.stats.by_key = keys.iter().map(count).collect();
        shared.keys = keys.iter().map(|key| Arc::new((key.clone(), Envelope::new(key)))).collect();
    }

    /// Adds a datagram to the batch, unless it is dropped.
    pub fn receive<T>(
        &self,
        batch: &mut Batch<T>,
        datagram: &mut [u8],
        arrival: Arrival,
        route: T,
        now: Now,
    ) {
        let (shared, index) = (&mut *lock(&self.shared), batch.senders.len());
        batch.jobs.resize_with(batch.jobs.len().max(index + 1), Job::default);
        match shared.open(datagram, self.protocol, arrival.waited_ms, now, &mut batch.jobs[index]) {
            Ok(key) => batch.senders.push(Sender { key, from: arrival.from, route }),
            Err(reason) => shared.note_drop(reason, arrival.from),
        }
    }

    /// Empties the batch. `reply` gets each route, with a function that appends its datagram to a buffer.
    pub fn decide<T>(
        &self,
        batch: &mut Batch<T>,
        now: Now,
        mut reply: impl FnMut(T, &dyn Fn(&mut Vec<u8>)),
    ) {
        let Batch { jobs, senders, rng } = batch;
        let jobs = &mut jobs[..senders.len()];
        // It is answered even while the storage is away, to say why.
        let is_describe = |job: &Job| !job.is_report && job.action() == Some(&Action::Describe);
        for run in jobs.chunk_by_mut(|first, next| !is_describe(first) && !is_describe(next)) {
            match run {
                [job] if is_describe(job) => {
                    job.response.description = Some(self.storage.describe());
                    job.finish(Outcome::Operated { has_changed: false });
                }
                _ => self.storage.decide(run, now),
            }
        }
        let mut shared = lock(&self.shared);
        jobs.iter().zip(&*senders).for_each(|(job, sender)| shared.count(job, sender));
        drop(shared);
        for (job, Sender { key, route, .. }) in jobs.iter().zip(senders.drain(..)) {
            if matches!(job.outcome, Outcome::Answered(_) | Outcome::Operated { .. }) {
                let header = Header {
                    sender: self.server_id,
                    request_id: job.id,
                    unix_ms: now.unix_ms,
                    keep_port: true,
                };
                let nonce = rng.random();
                reply(route, &|out| {
                    key.1.seal(&header, &nonce, out, |out| out.extend_from_slice(&job.reply))
                });
            }
        }
    }

    /// Takes a batch of one datagram, and returns its reply.
    pub fn handle(&self, datagram: &mut [u8], arrival: Arrival, now: Now) -> Option<Vec<u8>> {
        let (mut batch, mut reply) = (Batch::default(), None);
        self.receive(&mut batch, datagram, arrival, (), now);
        self.decide(&mut batch, now, |(), write| write(reply.insert(Vec::new())));
        reply
    }

    pub fn stats(&self) -> Stats {
        let mut stats = lock(&self.shared).stats.clone();
        self.storage.add_stats(&mut stats);
        stats
    }

    /// Those since the last call.
    pub fn take_controls(&self) -> Vec<Control> {
        std::mem::take(&mut lock(&self.shared).controls)
    }
}

impl Shared {
    /// Fills in the job, and returns the datagram's key.
    fn open(
        &mut self,
        datagram: &mut [u8],
        protocol: Option<Protocol>,
        waited_ms: u64,
        now: Now,
        job: &mut Job,
    ) -> Result<Arc<(ApiKey, Envelope)>, Dropped> {
        for entry in &self.keys {
            let (key, envelope) = &**entry;
            // A datagram that does not authenticate is left as it was.
            let (header, pdu) = match envelope.open(datagram) {
                Ok((header, pdu)) if header.sender == key.id => (header, pdu),
                Ok(_) | Err(WireError::Unauthentic) => continue,
                Err(_) => return Err(Dropped::Malformed),
            };
            *self.stats.by_key.entry(key.id).or_default() += 1;
            if header.unix_ms.abs_diff(now.unix_ms.saturating_sub(waited_ms)) > MAX_SKEW_MS {
                return Err(Dropped::Clock);
            }
            (job.id, job.waited_ms, job.is_report) =
                (header.request_id, waited_ms, pdu.is_report());
            job.age_ms = now.unix_ms.saturating_sub(header.unix_ms);
            job.ttl_ms = pdu.dedup_ttl_ms.min(key.quotas.horizon_ms.unwrap_or(u32::MAX));
            job.outcome = Outcome::Dropped(Dropped::Store);
            job.response.clear();
            job.reply.clear();
            match job.is_report {
                true => read_report(pdu, protocol, &mut job.samples)?,
                false => read_request(pdu, protocol, &mut job.request)?,
            }
            return Ok(entry.clone());
        }
        Err(Dropped::Key)
    }

    fn count<T>(&mut self, job: &Job, &Sender { ref key, from, .. }: &Sender<T>) {
        let has_quota = || job.request.blocks.resources.iter().any(|it| it.periods().is_some());
        match job.outcome {
            Outcome::Dropped(reason) => self.note_drop(reason, from),
            Outcome::Recorded => {}
            Outcome::Answered(answer) => {
                *self.stats.decisions.entry(answer).or_default() += 1;
                self.stats.quotas_refused += u64::from(answer == Answer::Full && has_quota());
            }
            Outcome::Operated { has_changed } => {
                let is_full = job.response.progress == Progress::Full;
                self.stats.quotas_refused +=
                    u64::from(is_full && !matches!(job.action(), Some(Action::Override { .. })));
                let Some(action) = job.action().filter(|action| has_changed && action.is_control())
                else {
                    return;
                };
                let resource = job.request.blocks.resources[0];
                self.stats.controls += 1;
                match self.controls.len() < MAX_CONTROLS {
                    true => self.controls.push(Control {
                        action: action.clone(),
                        resource,
                        key_id: key.0.id,
                        from,
                    }),
                    false => self.stats.controls_unlogged += 1,
                }
            }
        }
    }

    fn note_drop(&mut self, reason: Dropped, from: IpAddr) {
        *self.stats.drops.entry(reason).or_default() += 1;
        self.stats.latest_dropped_from.insert(reason, from);
    }
}
