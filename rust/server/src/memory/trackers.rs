//! The table of latency trackers.

use std::collections::VecDeque;

use ratelimitly_proto::{Sample, Tracker};
use ratelimitly_store::tracker::{self, Observation};

use crate::expiring::{Expires, ExpiringMap};

#[derive(Default)]
pub(crate) struct Trackers {
    pub quota: usize,
    /// The most samples that one tracker keeps.
    pub buffer_size: u32,
    histories: ExpiringMap<History>,
}

/// Newest first.
struct History(VecDeque<Observation>);

impl Trackers {
    pub fn len(&self) -> usize {
        self.histories.len()
    }

    /// Returns `false` if the tracker is new and there is no room for it.
    pub fn record(&mut self, sample: &Sample, now_ms: u64) -> bool {
        self.expire(now_ms, 2);
        let (Tracker { id, settings, .. }, has_room) = (sample.tracker, self.len() < self.quota);
        let observation = Observation::new(sample, now_ms);
        match self.histories.get_mut(id) {
            Some(History(history)) => {
                history.truncate(tracker::room(settings).min(self.buffer_size).max(1) as usize - 1);
                history.push_front(observation);
            }
            None if has_room => drop(self.histories.insert(id, History([observation].into()))),
            None => return false,
        }
        true
    }

    /// Looks at up to `share` trackers that may be idle. Returns whether more are due.
    pub fn expire(&mut self, now_ms: u64, share: usize) -> bool {
        self.histories.expire(now_ms, share, drop)
    }

    pub fn latency_ms(&self, tracker: &Tracker, now_ms: u64) -> u32 {
        self.histories.get(tracker.id).map_or(0, |History(history)| {
            tracker::latency_ms(tracker.settings, history.iter().copied(), now_ms)
        })
    }
}

impl Expires for History {
    fn expiry_ms(&self) -> u64 {
        self.0.front().map_or(0, |newest| newest.expiry_ms)
    }
}
