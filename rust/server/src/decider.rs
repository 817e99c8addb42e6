//! The server without its socket: datagrams in, replies out.

use std::net::IpAddr;

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_proto::{
    Action, ApiKey, Envelope, Guard, Header, KeyQuotas, Pdu, Progress, Protocol, Request,
    RequestId, Response, Sample, Usage, WireError,
};
use ratelimitly_store::{self as store, Charged};
use strum::VariantArray;

use crate::clock::Now;
use crate::counts::Counts;
use crate::dedup::{Dedup, MAX_RESPONSES};
use crate::operations::{Done, MAX_OPERATIONS};
use crate::protocols::{read_report, read_request};
use crate::records::Records;
use crate::state::{Changes, Saved};
use crate::stats::{Answer, Control, Dropped, Held, Stats};
use crate::trackers::Trackers;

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

pub struct Decider {
    keys: Vec<(ApiKey, Envelope)>,
    /// `None` answers both.
    protocol: Option<Protocol>,
    server_id: u64,
    rng: StdRng,
    counts: Counts,
    trackers: Trackers,
    dedup: Dedup,
    stats: Stats,
    controls: Vec<Control>,
    started_ms: Option<u64>,
    /// With a state file: all that was done before this is in it.
    saved_ms: Option<u64>,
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
            counts: Counts::new(rand::make_rng()),
            trackers: Trackers::default(),
            dedup: Dedup::default(),
            stats: Stats {
                decisions: Answer::VARIANTS.iter().map(|&answer| (answer, 0)).collect(),
                drops: Dropped::VARIANTS.iter().map(|&reason| (reason, 0)).collect(),
                ..Stats::default()
            },
            controls: Vec::new(),
            started_ms: None,
            saved_ms: None,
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
        let largest = |quota: fn(KeyQuotas) -> u32| {
            keys.iter().map(|key| quota(key.quotas)).max().unwrap_or(0)
        };
        self.counts.bound = largest(|quotas| quotas.buckets).min(MAX_BUCKETS) as usize;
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
        arrival: Arrival,
        now: Now,
    ) -> Option<impl FnOnce(&mut Vec<u8>) + use<'_>> {
        let (key, header) = self.receive(datagram, arrival, now).unwrap_or_else(|reason| {
            *self.stats.drops.entry(reason).or_default() += 1;
            self.stats.latest_dropped_from.insert(reason, arrival.from);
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
        self.started_ms.get_or_insert(monotonic_ms);
        self.counts.expire(monotonic_ms, SHARE)
            | self.trackers.expire(monotonic_ms, SHARE)
            | self.dedup.expire(monotonic_ms, SHARE)
    }

    pub fn stats(&self) -> Stats {
        let Counts { ref records, bound, evictions, .. } = self.counts;
        Stats {
            evictions,
            buckets: Held { count: records.buckets.len(), bound },
            quotas: Held { count: records.quotas.len(), bound },
            bans: Held { count: records.marks.len(), bound },
            overrides: Held {
                count: records.overrides.len(),
                bound: self.counts.bound_of_overrides(),
            },
            operations: Held { count: records.operations.len(), bound: MAX_OPERATIONS },
            trackers: Held { count: self.trackers.len(), bound: self.trackers.quota },
            replies: Held { count: self.dedup.len(), bound: MAX_RESPONSES },
            ..self.stats.clone()
        }
    }

    /// Those since the last call.
    pub fn take_controls(&mut self) -> Vec<Control> {
        std::mem::take(&mut self.controls)
    }

    /// Takes all that a state file holds, whatever the bounds, and from now on gathers changes for it.
    pub fn restore(&mut self, Saved { stamp, mut records, sweeps }: Saved, now: Now) {
        records
            .tables_mut()
            .into_iter()
            .zip(sweeps)
            .for_each(|(table, at)| table.continue_from(at));
        records.renew_receipts(now.monotonic_ms);
        (self.counts.records, self.saved_ms) = (records, Some(stamp.monotonic_ms + 1));
    }

    /// What has changed since the last call. Runs in constant time, however many records changed.
    pub fn take_changes(&mut self) -> Changes {
        Changes(self.counts.records.tables_mut().map(|table| table.take_changes()))
    }

    /// Notes that all which was done before this time is in the state file.
    pub(crate) fn note_saved(&mut self, monotonic_ms: u64) {
        self.saved_ms = Some(monotonic_ms);
    }

    pub(crate) fn records(&self) -> &Records {
        &self.counts.records
    }

    /// For a request: the index of its key and its header, with the response in `self.response`.
    fn receive(
        &mut self,
        datagram: &mut [u8],
        Arrival { from, waited_ms }: Arrival,
        now: Now,
    ) -> Result<Option<(usize, Header)>, Dropped> {
        let arrived = now.before(waited_ms);
        let running_ms = now.monotonic_ms - *self.started_ms.get_or_insert(now.monotonic_ms);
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
            let (ttl_ms, key_id) =
                (pdu.dedup_ttl_ms.min(key.quotas.horizon_ms.unwrap_or(u32::MAX)), key.id);
            self.counts.now = now;
            self.counts.expire(now.monotonic_ms, 2 * self.request.blocks.resources.len());
            self.answer.clear();
            self.response.clear();
            if self.request.operation.as_ref().is_none_or(|it| it.action == Action::Charge) {
                let outcome = self.respond(header.request_id, ttl_ms, arrived.monotonic_ms)?;
                *self.stats.decisions.entry(outcome).or_default() += 1;
            } else {
                self.operate(now.unix_ms.saturating_sub(header.unix_ms) > running_ms, key_id, from);
            }
            return Ok(Some((index, header)));
        }
        Err(Dropped::Key)
    }

    fn record(&mut self, arrived_ms: u64) {
        for sample in &self.samples {
            self.stats.samples_dropped += u64::from(!self.trackers.record(sample, arrived_ms));
        }
    }

    fn operate(&mut self, predates_the_start: bool, key_id: u64, from: IpAddr) {
        let Request { operation: Some(operation), blocks, .. } = &self.request else { return };
        let (action, answer) = (&operation.action, &mut self.answer);
        let done = self.counts.operate(operation, &blocks.resources, predates_the_start, answer);
        answer.guards.extend(&blocks.guards);
        let is_refused =
            answer.progress == Progress::Full && !matches!(action, Action::Override { .. });
        self.stats.quotas_refused += u64::from(is_refused);
        let receipt = self.counts.records.operations.get(operation.id);
        if receipt.zip(self.saved_ms).is_some_and(|(receipt, saved_ms)| saved_ms <= receipt.made_ms)
        {
            answer.progress = Progress::Unsaved;
        }
        if done == Done::Changed && action.is_control() {
            self.stats.controls += 1;
            let control =
                Control { action: action.clone(), resource: blocks.resources[0], key_id, from };
            match self.controls.len() < MAX_CONTROLS {
                true => self.controls.push(control),
                false => self.stats.controls_unlogged += 1,
            }
        }
        Pdu::write_response(answer, &mut self.response);
    }

    fn respond(&mut self, id: RequestId, ttl_ms: u32, arrived_ms: u64) -> Result<Answer, Dropped> {
        if let Some(earlier) = self.dedup.recall(id, arrived_ms) {
            self.response.extend_from_slice(earlier.ok_or(Dropped::Late)?);
            return Ok(Answer::Replayed);
        }
        let (now_ms, asked) = (self.counts.now.monotonic_ms, &self.request.blocks);
        let operation = self.request.operation.as_ref().map(|operation| operation.id);
        if let Some(&receipt) = operation.and_then(|id| self.counts.records.charges.get(id)) {
            if receipt.is_cancelled {
                return Err(Dropped::Late);
            }
            self.answer.guards.extend(&asked.guards);
            self.counts.repeat_charge(receipt, &asked.resources, &mut self.answer);
            Pdu::write_response(&self.answer, &mut self.response);
            return Ok(Answer::Replayed);
        }
        self.dedup.expire(now_ms, 2);
        // Past the TTL its sender has probably given up, and a charge would buy nothing. A crowd
        // waits longer, though. A denial is free, and shows it that this server is alive.
        let is_late = ttl_ms > 0 && now_ms - arrived_ms >= u64::from(ttl_ms);
        let outcome = self.decide(!is_late);
        if is_late && outcome == Answer::Granted {
            // Its replays are dropped too. A copy that is sent after the TTL shows a sender that waits.
            self.dedup.remember(id, None, ttl_ms, arrived_ms);
            return Err(Dropped::Late);
        }
        if let Some(operation) = operation.filter(|_| outcome == Answer::Granted) {
            self.counts.note_charge(operation, false);
        }
        Pdu::write_response(&self.answer, &mut self.response);
        self.dedup.remember(id, Some(&self.response), ttl_ms, now_ms);
        Ok(outcome)
    }

    fn decide(&mut self, may_grant: bool) -> Answer {
        let (now_ms, asked) = (self.counts.now.monotonic_ms, &self.request.blocks);
        for guard in &asked.guards {
            let latency_ms = self.trackers.latency_ms(&guard.tracker, now_ms);
            self.answer.guards.push(Guard { latency_ms, ..*guard });
        }
        let admissible = self.answer.guards.iter().all(Guard::passes);
        let has_room = asked.resources.len() <= self.counts.bound;
        let may_grant = may_grant && admissible && has_room;
        let charged =
            store::charge(&mut self.counts, &asked.resources, may_grant, &mut self.charged);
        let usages = self.charged.iter().map(|answer| answer.usage);
        let least_deficit = u32::from(!has_room);
        self.answer.usages.extend(
            usages.map(|usage| Usage { deficit: usage.deficit.max(least_deficit), ..usage }),
        );
        self.stats.quotas_refused += u64::from(charged == Charged::Full);
        match (has_room, charged, admissible) {
            (false, ..) | (_, Charged::Full, _) => Answer::Full,
            (_, Charged::Lacks, _) => Answer::Limited,
            (.., false) => Answer::Shed,
            _ => Answer::Granted,
        }
    }
}
