//! What a host knows for one gradual guard on one tracker.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::{Key, Moment, Record};
use ratelimitly_proto::{Guard, TrackerSettings};

use super::limit::{Ended, Limit};
use super::probes::Probes;
use super::running::{Running, Time};
use super::tenants::Busiest;
use super::visit::Timing;

/// A tracker's guards share a key. Each counts all of the tracker's requests and sees all of its
/// latencies, by the measure of its own threshold.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Gate {
    tracker: Key,
    pub name: u64,
    threshold_ms: u32,
    has_reports: u32,
    pub used_at: Moment,
    pub busiest: Busiest,
    pub running: Running,
    pub limit: Limit,
    pub probes: Probes,
}

impl Record for Gate {
    fn key(&self) -> Key {
        self.tracker
    }
}

impl Gate {
    pub fn new(guard: &Guard, name: u64, now: Moment) -> Self {
        let (tracker, threshold_ms) = (guard.tracker.id.0, guard.threshold_ms);
        let gate = Self { tracker, name, threshold_ms, used_at: now, ..Self::zeroed() };
        Self { running: Running::new(gate.threshold()), ..gate }
    }

    pub fn is_for(&self, guard: &Guard, name: u64) -> bool {
        (self.threshold_ms, self.name) == (guard.threshold_ms, name)
    }

    pub fn threshold(&self) -> Duration {
        Duration::from_millis(self.threshold_ms.into())
    }

    /// Whether this host has ever reported to the tracker.
    pub fn has_reports(&self) -> bool {
        self.has_reports != 0
    }

    /// For a request that was refused after all.
    pub fn withdraw(&mut self, time: Time) {
        self.running.leave(time.now, time);
    }

    pub fn leave(&mut self, timing: &Timing, settings: TrackerSettings, time: Time) {
        let (threshold, now) = (self.threshold(), time.now);
        let count = self.running.leave(now - timing.age, time);
        self.probes.note_end(now - timing.age, threshold, now);
        self.has_reports = 1;
        if timing.is_cut_short {
            // The backend may well go on with it, and a client must not free its place by hanging up.
            self.running.linger(time);
        }

        if let Some(reported) = timing.reported {
            // The report fails the guard for what the client alone has added.
            let is_misleading = timing.backend.is_some_and(|time| {
                reported >= threshold && (time < threshold || reported >= time + threshold)
            });
            let ttl = Duration::from_millis(settings.ttl_ms.into());
            self.probes.note_report(is_misleading, ttl, now);
        }
        // A wait that was cut short shows only that the backend is at least that slow.
        if let Some(latency) =
            timing.backend.filter(|&time| time >= threshold || !timing.is_cut_short)
        {
            let (age, is_abandoned) = (timing.age, timing.is_cut_short);
            let ended =
                Ended { latency, age, is_abandoned, count, in_progress: self.running.count(time) };
            self.limit.learn(ended, threshold, settings, now);
        }
    }
}
