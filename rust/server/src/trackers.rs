//! Latency trackers: recent samples, read as their minimum.

use std::collections::VecDeque;

use ratelimitly_proto::{Sample, Tracker};

use crate::expiring::{Expires, ExpiringMap};

pub(crate) struct Trackers {
    pub histories: ExpiringMap<History>,
    /// The most samples that one tracker keeps.
    pub buffer_size: u32,
}

/// Oldest first.
#[derive(Default)]
pub(crate) struct History(VecDeque<Observation>);

struct Observation {
    expiry_ms: u64,
    latency_ms: u32,
}

impl Trackers {
    /// A sample for a tracker that there is no room for is dropped.
    pub fn record(&mut self, sample: &Sample, now_ms: u64) {
        let settings = sample.tracker.settings;
        let room = settings.buffer_size.unwrap_or(u32::MAX).min(self.buffer_size).max(1) as usize;
        self.histories.expire(now_ms, 1);
        if let Some(History(history)) =
            self.histories.get_or_insert(sample.tracker.id, now_ms, History::default)
        {
            history.drain(..(history.len() + 1).saturating_sub(room));
            let expiry_ms = now_ms + u64::from(settings.ttl_ms);
            history.push_back(Observation { expiry_ms, latency_ms: sample.observed_ms });
        }
    }

    /// 0, which passes any guard, until the tracker has enough samples.
    pub fn latency_ms(&mut self, tracker: &Tracker, now_ms: u64) -> u32 {
        let Some(History(history)) = self.histories.get(tracker.id) else { return 0 };
        while history.front().is_some_and(|oldest| oldest.expiry_ms <= now_ms) {
            history.pop_front();
        }
        if history.len() < tracker.settings.min_samples as usize {
            return 0;
        }
        let latest = history.iter().rev().take(tracker.settings.max_samples as usize);
        latest.map(|observation| observation.latency_ms).min().unwrap_or(0)
    }
}

impl Expires for History {
    fn expiry_ms(&self) -> u64 {
        self.0.back().map_or(0, |newest| newest.expiry_ms)
    }
}
