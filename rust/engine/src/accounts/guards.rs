//! The latest answers to guards.

use std::time::Duration;

use ratelimitly_host::Moment;

use foldhash::HashMap;
use ratelimitly_proto::{Guard, Id};

use super::conditions::Conditions;
use crate::item::Latency;

/// With this many, further guards ask and wait.
const MAX_GUARDS: usize = 4096;

/// By tracker and threshold.
#[derive(Default)]
pub(super) struct Guards(HashMap<(Id, u32), Answer>);

struct Answer {
    latency: Latency,
    asked: Moment,
    /// The longest `cache` of the guards that share it.
    lifetime: Duration,
    refreshing: bool,
}

impl Guards {
    /// The answer, if it is younger than `cache`.
    pub fn recall(&self, guard: Guard, cache: Duration, now: Moment) -> Option<Latency> {
        self.0
            .get(&key(guard))
            .filter(|answer| now < answer.asked + cache)
            .map(|answer| answer.latency)
    }

    /// Returns whether the caller is to ask for the guard in the background.
    pub fn start_refresh(
        &mut self,
        guard: Guard,
        cache: Duration,
        conditions: Conditions,
        now: Moment,
    ) -> bool {
        let Some(answer) = self.0.get_mut(&key(guard)) else { return false };
        let due = !answer.refreshing && conditions.is_due(now - answer.asked, cache);
        answer.refreshing |= due;
        due
    }

    pub fn end_refresh(&mut self, guard: Guard) {
        self.0.entry(key(guard)).and_modify(|answer| answer.refreshing = false);
    }

    /// Takes the `answer` to `guard`, which was sent at `asked`.
    pub fn learn(&mut self, guard: Guard, answer: Latency, cache: Duration, asked: Moment) {
        if let Some(known) = self.0.get_mut(&key(guard)) {
            known.lifetime = known.lifetime.max(cache);
            if known.asked <= asked {
                known.latency = answer;
                known.asked = asked;
            }
        } else if self.0.len() < MAX_GUARDS {
            let answer = Answer { latency: answer, asked, lifetime: cache, refreshing: false };
            self.0.insert(key(guard), answer);
        }
    }

    pub fn sweep(&mut self, now: Moment) {
        self.0.retain(|_, answer| answer.refreshing || now < answer.asked + answer.lifetime);
    }
}

fn key(guard: Guard) -> (Id, u32) {
    (guard.tracker.id, guard.threshold_ms)
}
