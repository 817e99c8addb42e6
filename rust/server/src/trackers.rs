//! Latency trackers: recent samples, read as their minimum.

use std::collections::VecDeque;

use ratelimitly_proto::{Sample, Tracker};

use crate::expiring::{Expires, ExpiringMap};

#[derive(Default)]
pub(crate) struct Trackers {
    pub quota: usize,
    /// The most samples that one tracker keeps.
    pub buffer_size: u32,
    histories: ExpiringMap<History>,
}

/// Oldest first.
struct History(VecDeque<Observation>);

struct Observation {
    expiry_ms: u64,
    latency_ms: u32,
}

impl Trackers {
    pub fn len(&self) -> usize {
        self.histories.len()
    }

    /// Returns `false` if the tracker is new and there is no room for it.
    pub fn record(&mut self, sample: &Sample, now_ms: u64) -> bool {
        self.expire(now_ms, 2);
        let Tracker { id, settings, .. } = sample.tracker;
        let expiry_ms = now_ms + u64::from(settings.ttl_ms);
        let observation = Observation { expiry_ms, latency_ms: sample.observed_ms };
        let Some(History(history)) = self.histories.get_mut(id) else {
            return self.len() < self.quota
                && self.histories.insert(id, History([observation].into()));
        };
        let room = settings.buffer_size.unwrap_or(u32::MAX).min(self.buffer_size).max(1) as usize;
        history.drain(..(history.len() + 1).saturating_sub(room));
        history.push_back(observation);
        true
    }

    /// Looks at up to `share` trackers that may be idle. Returns whether more are due.
    pub fn expire(&mut self, now_ms: u64, share: usize) -> bool {
        self.histories.expire(now_ms, share, |_, _| {})
    }

    /// 0, which passes any guard, until the tracker has enough samples.
    pub fn latency_ms(&mut self, tracker: &Tracker, now_ms: u64) -> u32 {
        let Some(History(history)) = self.histories.get_mut(tracker.id) else { return 0 };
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
