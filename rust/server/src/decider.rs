//! The server without its socket: datagrams in, replies out.

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_proto::{
    ApiKey, Envelope, Guard, Header, Pdu, Protocol, Request, Response, Sample,
};

use crate::buckets::Buckets;
use crate::dedup::Dedup;
use crate::expiring::ExpiringMap;
use crate::trackers::Trackers;

/// Our own bounds, which hold where a key's quotas are larger.
const MAX_BUCKETS: u32 = 1 << 20;
const MAX_TRACKERS: u32 = 1 << 12;
const MAX_SAMPLES: u32 = 1 << 10;
const MAX_SKEW_MS: u64 = 30_000;

pub struct Decider {
    key: ApiKey,
    envelope: Envelope,
    protocol: Protocol,
    server_id: u64,
    rng: StdRng,
    buckets: Buckets,
    trackers: Trackers,
    dedup: Dedup,
    // Scratch space.
    request: Request,
    samples: Vec<Sample>,
    answer: Response,
    response: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// From a clock that never steps back. All state ages by it.
    pub monotonic_ms: u64,
    /// Only to judge and write timestamps.
    pub unix_ms: u64,
}

impl Decider {
    pub fn new(key: ApiKey, protocol: Protocol, server_id: u64) -> Self {
        Self {
            envelope: Envelope::new(&key),
            protocol,
            server_id,
            rng: rand::make_rng(),
            buckets: Buckets(ExpiringMap::new(key.quotas.buckets.min(MAX_BUCKETS) as usize)),
            trackers: Trackers {
                histories: ExpiringMap::new(key.quotas.services.min(MAX_TRACKERS) as usize),
                buffer_size: key.quotas.buffer_size.min(MAX_SAMPLES),
            },
            dedup: Dedup::default(),
            request: Request::default(),
            samples: Vec::new(),
            answer: Response::default(),
            response: Vec::new(),
            key,
        }
    }

    /// Takes one datagram. If it earns a reply, returns a function that appends it to a buffer.
    pub fn handle(
        &mut self,
        datagram: &mut [u8],
        now: Now,
    ) -> Option<impl FnOnce(&mut Vec<u8>) + use<'_>> {
        let (header, pdu) = self.envelope.open(datagram).ok()?;
        if header.sender != self.key.id || header.unix_ms.abs_diff(now.unix_ms) > MAX_SKEW_MS {
            return None;
        }
        if pdu.is_report() {
            pdu.read_report(self.protocol, &mut self.samples).ok()?;
            self.samples.iter().for_each(|sample| self.trackers.record(sample, now.monotonic_ms));
            return None;
        }
        pdu.read_request(self.protocol, &mut self.request).ok()?;

        self.response.clear();
        if !self.dedup.recall(header.request_id, now.monotonic_ms, &mut self.response) {
            self.decide(now.monotonic_ms);
            let ttl_ms = pdu.dedup_ttl_ms.min(self.key.quotas.horizon_ms.unwrap_or(u32::MAX));
            self.dedup.remember(
                header.request_id,
                &self.response,
                now.monotonic_ms + u64::from(ttl_ms),
            );
        }
        let header =
            Header { sender: self.server_id, unix_ms: now.unix_ms, keep_port: true, ..header };
        let nonce = self.rng.random();
        Some(move |out: &mut Vec<u8>| {
            self.envelope.seal(&header, &nonce, out, |out| out.extend_from_slice(&self.response));
        })
    }

    /// Forgets idle state, and says when there will be more to forget.
    pub fn expire(&mut self, monotonic_ms: u64) -> Option<u64> {
        let (buckets, trackers) = (&mut self.buckets.0, &mut self.trackers.histories);
        buckets.expire(monotonic_ms, 0);
        trackers.expire(monotonic_ms, 0);
        self.dedup.expire(monotonic_ms);
        [buckets.next_review_ms(), trackers.next_review_ms(), self.dedup.next_expiry_ms()]
            .into_iter()
            .flatten()
            .min()
    }

    /// How many buckets, trackers and responses are held.
    pub fn held(&self) -> [usize; 3] {
        [self.buckets.0.len(), self.trackers.histories.len(), self.dedup.len()]
    }

    fn decide(&mut self, now_ms: u64) {
        let asked = &self.request.blocks;
        self.answer.clear();
        for guard in &asked.guards {
            let latency_ms = self.trackers.latency_ms(&guard.tracker, now_ms);
            self.answer.guards.push(Guard { latency_ms, ..*guard });
        }
        let admissible = self.answer.guards.iter().all(Guard::passes);
        self.buckets.charge(&asked.resources, admissible, now_ms, &mut self.answer.usages);
        Pdu::write_response(&self.answer, &mut self.response);
    }
}
