//! The trackers of `embedded`. Each is a ring of samples, kept in as many chunks as it has filled.

use bytemuck::{Pod, Zeroable};
use ratelimitly_proto::{Id, Sample, Tracker};
use ratelimitly_store::tracker::{self, Observation};

use crate::host::Locked;
use crate::table::{Key, Record};

const SAMPLES_IN_A_CHUNK: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Chunk {
    key: Key,
    /// When the tracker's newest sample expired, as of the latest change here.
    expiry_ms: u64,
    /// In a tracker's first chunk: how many samples it has ever had.
    count: u64,
    expiries_ms: [u64; SAMPLES_IN_A_CHUNK],
    latencies_ms: [u32; SAMPLES_IN_A_CHUNK],
}

impl Record for Chunk {
    fn key(&self) -> Key {
        self.key
    }
}

impl Locked<'_> {
    pub fn record(&mut self, sample: &Sample) {
        let Tracker { id, settings, .. } = sample.tracker;
        let Observation { expiry_ms, latency_ms } = Observation::new(sample, self.now_ms);
        let count = self.chunk(id, 0).map_or(0, |first| first.count);
        let place = (count % u64::from(tracker::room(settings))) as usize;
        self.change_chunk(id, place / SAMPLES_IN_A_CHUNK, expiry_ms, |chunk| {
            chunk.expiries_ms[place % SAMPLES_IN_A_CHUNK] = expiry_ms;
            chunk.latencies_ms[place % SAMPLES_IN_A_CHUNK] = latency_ms;
        });
        self.change_chunk(id, 0, expiry_ms, |first| first.count = count + 1);
    }

    /// A chunk that was forgotten for room reads as samples that have expired.
    pub fn latency_ms(&self, &Tracker { id, settings, .. }: &Tracker) -> u32 {
        let room = tracker::room(settings) as usize;
        let count = self.chunk(id, 0).map_or(0, |first| first.count);
        let next = (count % room as u64) as usize;
        let places =
            (0..next).rev().chain((next..room).rev()).take(count.min(room as u64) as usize);
        let mut current = (usize::MAX, None);
        let newest_first = places.map_while(|place| {
            let (number, slot) = (place / SAMPLES_IN_A_CHUNK, place % SAMPLES_IN_A_CHUNK);
            if current.0 != number {
                current = (number, self.chunk(id, number));
            }
            let chunk = current.1?;
            Some(Observation {
                expiry_ms: chunk.expiries_ms[slot],
                latency_ms: chunk.latencies_ms[slot],
            })
        });
        tracker::latency_ms(settings, newest_first, self.now_ms)
    }

    fn chunk(&self, tracker: Id, number: usize) -> Option<&Chunk> {
        let table = &self.host.trackers;
        Some(table.get(self, table.find(self, key_of(tracker, number))?))
    }

    /// A full table forgets the chunk that is nearest to its expiry.
    fn change_chunk(
        &mut self,
        tracker: Id,
        number: usize,
        expiry_ms: u64,
        change: impl FnOnce(&mut Chunk),
    ) {
        let empty = || Chunk { key: key_of(tracker, number), ..Chunk::zeroed() };
        let mut chunk =
            Chunk { expiry_ms, ..self.chunk(tracker, number).copied().unwrap_or_else(empty) };
        change(&mut chunk);
        let (host, now_ms) = (self.host, self.now_ms);
        let left_ms = |other: &Chunk| other.expiry_ms.saturating_sub(now_ms) as f64;
        if host.trackers.put(self, chunk, left_ms).is_some_and(|left_ms| left_ms > 0.0) {
            host.note_eviction();
        }
    }
}

fn key_of(tracker: Id, number: usize) -> Key {
    (u128::from_le_bytes(tracker.0) ^ number as u128).to_le_bytes()
}
