//! The server without its socket: datagrams in, replies out.

use std::net::IpAddr;

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_proto::{
    ApiKey, Envelope, Guard, Header, Id, Pdu, Protocol, Quotas, Request, RequestId, Response,
    Sample, Usage, WireError,
};
use ratelimitly_store::{self as store, Bucket};
use strum::VariantArray;

use crate::buckets::Buckets;
use crate::clock::Now;
use crate::dedup::{Dedup, MAX_RESPONSES};
use crate::protocols::{read_report, read_request};
use crate::state::{Changes, Saved};
use crate::stats::{Answer, Dropped, Held, Stats};
use crate::trackers::Trackers;

/// Our own bounds, which hold where a key's quotas are larger.
const MAX_BUCKETS: u32 = 1 << 20;
const MAX_TRACKERS: u32 = 1 << 12;
const MAX_SKEW_MS: u64 = 30_000;

/// How a datagram reached the server.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub from: IpAddr,
    /// The time since the kernel received it.
    pub waited_ms: u64,
}

pub struct Decider {
    keys: Vec<(ApiKey, Envelope)>,
    /// `None` answers both.
    protocol: Option<Protocol>,
    server_id: u64,
    rng: StdRng,
    buckets: Buckets,
    trackers: Trackers,
    dedup: Dedup,
    stats: Stats,
    // Scratch space.
    request: Request,
    samples: Vec<Sample>,
    charged: Vec<store::Answer>,
    answer: Response,
    response: Vec<u8>,
}

impl Decider {
    pub fn new(keys: Vec<ApiKey>, protocol: Option<Protocol>, server_id: u64) -> Self {
        let mut decider = Self {
            keys: Vec::new(),
            protocol,
            server_id,
            rng: rand::make_rng(),
            buckets: Buckets::new(rand::make_rng()),
            trackers: Trackers::default(),
            dedup: Dedup::default(),
            stats: Stats {
                decisions: Answer::VARIANTS.iter().map(|&answer| (answer, 0)).collect(),
                drops: Dropped::VARIANTS.iter().map(|&reason| (reason, 0)).collect(),
                ..Stats::default()
            },
            request: Request::default(),
            samples: Vec::new(),
            charged: Vec::new(),
            answer: Response::default(),
            response: Vec::new(),
        };
        decider.set_keys(keys);
        decider
    }

    /// All the keys share the same state, within the largest of their quotas.
    pub fn set_keys(&mut self, keys: Vec<ApiKey>) {
        let largest =
            |quota: fn(Quotas) -> u32| keys.iter().map(|key| quota(key.quotas)).max().unwrap_or(0);
        self.buckets.quota = largest(|quotas| quotas.buckets).min(MAX_BUCKETS) as usize;
        self.trackers.quota = largest(|quotas| quotas.services).min(MAX_TRACKERS) as usize;
        self.trackers.buffer_size = largest(|quotas| quotas.buffer_size);

        let count = |key: &ApiKey| (key.id, self.stats.by_key.get(&key.id).copied().unwrap_or(0));
        self.stats.by_key = keys.iter().map(count).collect();
        self.keys = keys.iter().map(|key| (key.clone(), Envelope::new(key))).collect();
    }

    /// Takes one datagram. If it earns a reply, returns a function that appends it to a buffer.
    pub fn handle(
        &mut self,
        datagram: &mut [u8],
        Arrival { from, waited_ms }: Arrival,
        now: Now,
    ) -> Option<impl FnOnce(&mut Vec<u8>) + use<'_>> {
        let (key, header) = self.receive(datagram, waited_ms, now).unwrap_or_else(|reason| {
            *self.stats.drops.entry(reason).or_default() += 1;
            self.stats.latest_dropped_from.insert(reason, from);
            None
        })?;
        let header =
            Header { sender: self.server_id, unix_ms: now.unix_ms, keep_port: true, ..header };
        let nonce = self.rng.random();
        Some(move |out: &mut Vec<u8>| {
            let (_, envelope) = &self.keys[key];
            envelope.seal(&header, &nonce, out, |out| out.extend_from_slice(&self.response));
        })
    }

    /// Forgets a bounded share of what is idle. Returns whether there is more to forget.
    pub fn expire(&mut self, monotonic_ms: u64) -> bool {
        const SHARE: usize = 128;
        self.buckets.expire(monotonic_ms, SHARE)
            | self.trackers.expire(monotonic_ms, SHARE)
            | self.dedup.expire(monotonic_ms, SHARE)
    }

    pub fn stats(&self) -> Stats {
        Stats {
            evictions: self.buckets.evictions,
            buckets: Held { count: self.buckets.len(), bound: self.buckets.quota },
            trackers: Held { count: self.trackers.len(), bound: self.trackers.quota },
            replies: Held { count: self.dedup.len(), bound: MAX_RESPONSES },
            ..self.stats.clone()
        }
    }

    /// Takes the buckets of a state file, and from now on gathers changes for it.
    pub fn restore(&mut self, saved: Saved) {
        self.buckets.restore(saved);
    }

    /// What has changed since the last call. Runs in constant time, however many buckets changed.
    pub fn take_changes(&mut self) -> Changes {
        self.buckets.take_changes()
    }

    pub(crate) fn buckets(&self) -> impl Iterator<Item = (&Id, &Bucket)> {
        self.buckets.iter()
    }

    /// For a request: the index of its key and its header, with the response in `self.response`.
    fn receive(
        &mut self,
        datagram: &mut [u8],
        waited_ms: u64,
        now: Now,
    ) -> Result<Option<(usize, Header)>, Dropped> {
        let arrived = now.before(waited_ms);
        for (index, (key, envelope)) in self.keys.iter().enumerate() {
            // A datagram that does not authenticate is left as it was.
            let (header, pdu) = match envelope.open(datagram) {
                Ok((header, pdu)) if header.sender == key.id => (header, pdu),
                Ok(_) | Err(WireError::Unauthentic) => continue,
                Err(_) => return Err(Dropped::Malformed),
            };
            *self.stats.by_key.entry(key.id).or_default() += 1;
            if header.unix_ms.abs_diff(arrived.unix_ms) > MAX_SKEW_MS {
                return Err(Dropped::Clock);
            }
            if pdu.is_report() {
                read_report(pdu, self.protocol, &mut self.samples)?;
                self.record(arrived.monotonic_ms);
                return Ok(None);
            }
            read_request(pdu, self.protocol, &mut self.request)?;
            let ttl_ms = pdu.dedup_ttl_ms.min(key.quotas.horizon_ms.unwrap_or(u32::MAX));
            let outcome =
                self.respond(header.request_id, ttl_ms, arrived.monotonic_ms, now.monotonic_ms)?;
            *self.stats.decisions.entry(outcome).or_default() += 1;
            return Ok(Some((index, header)));
        }
        Err(Dropped::Key)
    }

    fn record(&mut self, arrived_ms: u64) {
        for sample in &self.samples {
            self.stats.samples_dropped += u64::from(!self.trackers.record(sample, arrived_ms));
        }
    }

    fn respond(
        &mut self,
        id: RequestId,
        ttl_ms: u32,
        arrived_ms: u64,
        now_ms: u64,
    ) -> Result<Answer, Dropped> {
        self.response.clear();
        if let Some(earlier) = self.dedup.recall(id, arrived_ms) {
            self.response.extend_from_slice(earlier.ok_or(Dropped::Late)?);
            return Ok(Answer::Replayed);
        }
        self.dedup.expire(now_ms, 2);
        let asked = &self.request.blocks;
        self.answer.clear();
        for guard in &asked.guards {
            let latency_ms = self.trackers.latency_ms(&guard.tracker, now_ms);
            self.answer.guards.push(Guard { latency_ms, ..*guard });
        }
        let admissible = self.answer.guards.iter().all(Guard::passes);
        // Past the TTL its sender has probably given up, and a charge would buy nothing. A crowd
        // waits longer, though. A denial is free, and shows it that this server is alive.
        let is_late = ttl_ms > 0 && now_ms - arrived_ms >= u64::from(ttl_ms);
        let has_room = asked.resources.len() <= self.buckets.quota;
        let may_grant = admissible && has_room && !is_late;
        let fits = self.buckets.charge(&asked.resources, may_grant, now_ms, &mut self.charged);
        let usages = self.charged.iter().map(|answer| answer.usage);
        let least_deficit = u32::from(!has_room);
        self.answer.usages.extend(
            usages.map(|usage| Usage { deficit: usage.deficit.max(least_deficit), ..usage }),
        );
        let outcome = match (has_room, fits, admissible) {
            (false, ..) => Answer::Full,
            (_, false, _) => Answer::Limited,
            (.., false) => Answer::Shed,
            _ => Answer::Granted,
        };
        if is_late && outcome == Answer::Granted {
            // Its replays are dropped too. A copy that is sent after the TTL shows a sender that waits.
            self.dedup.remember(id, None, ttl_ms, arrived_ms);
            return Err(Dropped::Late);
        }
        Pdu::write_response(&self.answer, &mut self.response);
        self.dedup.remember(id, Some(&self.response), ttl_ms, now_ms);
        Ok(outcome)
    }
}
