//! The storage in this process's memory, which a state file may keep.

pub(crate) mod counts;
mod dedup;
mod operations;
mod trackers;

use std::sync::{Mutex, MutexGuard};

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_proto::{Action, Description, Id, Progress};

use crate::clock::Now;
use crate::lock;
use crate::records::Records;
use crate::state::{Changes, Saved};
use crate::stats::{Answer, Dropped, Held, Stats};
use crate::storage::{Bounds, Job, Outcome, Storage};
use counts::Counts;
use dedup::{Dedup, MAX_RESPONSES};
use operations::MAX_OPERATIONS;
pub use operations::RECEIPT_KEPT_MS;
use trackers::Trackers;

pub struct Memory(Mutex<Contents>);

pub(crate) struct Contents {
    id: Id,
    counts: Counts,
    trackers: Trackers,
    dedup: Dedup,
    samples_dropped: u64,
    started_ms: Option<u64>,
    /// With a state file: all that was done before this is in it.
    saved_ms: Option<u64>,
    /// The last save has begun, so nothing more is decided.
    is_closed: bool,
}

impl Default for Memory {
    fn default() -> Self {
        let mut rng: StdRng = rand::make_rng();
        let (trackers, dedup, samples_dropped, started_ms, saved_ms, is_closed) =
            Default::default();
        let (id, counts) = (Id(rng.random()), Counts::new(rng));
        Self(Mutex::new(Contents {
            id,
            counts,
            trackers,
            dedup,
            samples_dropped,
            started_ms,
            saved_ms,
            is_closed,
        }))
    }
}

impl Memory {
    /// With all that a state file holds, whatever the bounds. It gathers changes for that file.
    pub fn restored(Saved { stamp, mut records, sweeps }: Saved, now: Now) -> Self {
        records
            .tables_mut()
            .into_iter()
            .zip(sweeps)
            .for_each(|(table, at)| table.continue_from(at));
        records.renew_receipts(now.monotonic_ms);
        let memory = Self::default();
        let mut contents = memory.lock();
        (contents.counts.records, contents.saved_ms) = (records, Some(stamp.monotonic_ms + 1));
        drop(contents);
        memory
    }

    /// Requests wait for as long as this is held.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Contents> {
        lock(&self.0)
    }
}

impl Storage for Memory {
    fn decide(&self, jobs: &mut [Job], now: Now) {
        let mut contents = self.lock();
        if !contents.is_closed {
            jobs.iter_mut().for_each(|job| contents.decide(job, now));
        }
    }

    fn batch_size(&self) -> usize {
        64
    }

    fn set_bounds(&self, Bounds { buckets, trackers, samples }: Bounds) {
        let contents = &mut *self.lock();
        (contents.counts.bound, contents.trackers.quota, contents.trackers.buffer_size) =
            (buckets, trackers, samples);
    }

    fn describe(&self) -> Description {
        let contents = self.lock();
        let warning = "there is no state file, so quotas, bans and overrides are kept only in memory, and a restart resets them";
        let warnings = contents.saved_ms.map_or_else(|| vec![warning.into()], |_| Vec::new());
        Description { counts: Some(contents.id), warnings, ..Description::default() }
    }

    fn expire(&self, monotonic_ms: u64) -> bool {
        const SHARE: usize = 128;
        let Contents { counts, trackers, dedup, started_ms, .. } = &mut *self.lock();
        started_ms.get_or_insert(monotonic_ms);
        counts.expire(monotonic_ms, SHARE)
            | trackers.expire(monotonic_ms, SHARE)
            | dedup.expire(monotonic_ms, SHARE)
    }

    fn add_stats(&self, stats: &mut Stats) {
        let Contents { counts, trackers, dedup, samples_dropped, .. } = &*self.lock();
        let Counts { ref records, bound, evictions, .. } = *counts;
        (stats.evictions, stats.samples_dropped) = (evictions, *samples_dropped);
        let tables = [
            ("buckets", records.buckets.len(), bound),
            ("quotas", records.quotas.len(), bound),
            ("bans", records.marks.len(), bound),
            ("overrides", records.overrides.len(), counts.bound_of_overrides()),
            ("trackers", trackers.len(), trackers.quota),
            ("replies", dedup.len(), MAX_RESPONSES),
            ("operations", records.operations.len(), MAX_OPERATIONS),
        ];
        stats.held.extend(tables.map(|(kind, count, bound)| (kind, Held { count, bound })));
    }
}

impl Contents {
    /// What has changed since the last call. Runs in constant time, however many records changed.
    pub fn take_changes(&mut self) -> Changes {
        Changes(self.counts.records.tables_mut().map(|table| table.take_changes()))
    }

    /// Notes that all which was done before this time is in the state file.
    pub fn note_saved(&mut self, monotonic_ms: u64) {
        self.saved_ms = Some(monotonic_ms);
    }

    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn records(&self) -> &Records {
        &self.counts.records
    }

    fn decide(&mut self, job: &mut Job, now: Now) {
        let arrived_ms = now.monotonic_ms.saturating_sub(job.waited_ms);
        let running_ms = now.monotonic_ms - *self.started_ms.get_or_insert(now.monotonic_ms);
        if job.is_report {
            let dropped =
                job.samples.iter().filter(|sample| !self.trackers.record(sample, arrived_ms));
            self.samples_dropped += dropped.count() as u64;
            return job.outcome = Outcome::Recorded;
        }
        self.counts.now = now;
        self.counts.expire(now.monotonic_ms, 2 * job.request.blocks.resources.len());
        if job.is_charge() {
            job.outcome =
                self.respond(job, arrived_ms).map_or_else(Outcome::Dropped, Outcome::Answered);
            return;
        }
        let has_changed = self.counts.operate(job, job.age_ms > running_ms);
        let receipt =
            job.request.operation.as_ref().and_then(|it| self.counts.records.operations.get(it.id));
        let is_unsaved =
            receipt.zip(self.saved_ms).is_some_and(|(it, saved_ms)| saved_ms <= it.made_ms);
        if is_unsaved && job.action().is_some_and(Action::has_effect) {
            job.response.progress = Progress::Unsaved;
        }
        job.finish(Outcome::Operated { has_changed });
    }

    fn respond(&mut self, job: &mut Job, arrived_ms: u64) -> Result<Answer, Dropped> {
        if let Some(earlier) = self.dedup.recall(job.id, arrived_ms) {
            job.reply.extend_from_slice(earlier.ok_or(Dropped::Late)?);
            return Ok(Answer::Replayed);
        }
        let operation = job.request.operation.as_ref().map(|operation| operation.id);
        if let Some(&receipt) = operation.and_then(|id| self.counts.records.charges.get(id)) {
            if receipt.is_cancelled {
                return Err(Dropped::Late);
            }
            let unix_ms = std::mem::replace(&mut self.counts.now.unix_ms, receipt.unix_ms);
            job.repeat_charge(&mut self.counts);
            self.counts.now.unix_ms = unix_ms;
            job.finish(Outcome::Answered(Answer::Replayed));
            return Ok(Answer::Replayed);
        }
        let (now_ms, most) = (self.counts.now.monotonic_ms, self.counts.bound);
        self.dedup.expire(now_ms, 2);
        // Past the TTL its sender has probably given up, and a charge would buy nothing. A crowd
        // waits longer, though. A denial is free, and shows it that this server is alive.
        let is_late = job.ttl_ms > 0 && now_ms - arrived_ms >= u64::from(job.ttl_ms);
        let answer = job.charge(
            &mut self.counts,
            |tracker| self.trackers.latency_ms(tracker, now_ms),
            !is_late,
            most,
        );
        if is_late && answer == Answer::Granted {
            // Its replays are dropped too. A copy that is sent after the TTL shows a sender that waits.
            self.dedup.remember(job.id, None, job.ttl_ms, arrived_ms);
            return Err(Dropped::Late);
        }
        if let Some(operation) = operation.filter(|_| answer == Answer::Granted) {
            self.counts.note_charge(operation, false);
        }
        job.finish(Outcome::Answered(answer));
        self.dedup.remember(job.id, Some(&job.reply), job.ttl_ms, now_ms);
        Ok(answer)
    }
}
