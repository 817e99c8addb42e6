//! Finds a queue that quick requests hide, and keeps the limit from growing back into it.
//!
//! Slow requests among many quick ones may be slow by nature, like reports or long polls. They stand
//! in a queue only if even the quickest of them keep turning slower while more are in progress.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::Moment;

use super::latencies::Sample;
use super::patience;

/// A round has so many slow samples, and lasts at least a threshold.
const ROUND: u32 = 8;
/// A climb has so many rounds, in none of which the latency or the count falls below this share of its peak.
const CLIMB: u32 = 4;
const DIP: f32 = 0.85;
/// By this factor both must have grown, or by the second once a queue has been found.
const GROWTH: [f32; 2] = [2.0, 1.5];
/// A backend for which this share of all clients gives up is overloaded, whatever the cause.
const MOST_ABANDONED: f32 = 0.3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Ceiling {
    /// 0 while there is none.
    height: f32,
    /// A moving mean.
    abandoned_share: f32,
    raised_at: Moment,
    slow_at: Moment,
    round_began: Moment,
    round_length: u32,
    /// The round's quickest sample.
    quickest: Sample,
    rounds: u32,
    /// Of the climb: each is a latency, and the requests then in progress.
    foot: [f32; 2],
    peak: [f32; 2],
    padding: u32,
}

impl Ceiling {
    pub fn get(&self) -> Option<f32> {
        (self.height > 0.0).then_some(self.height)
    }

    pub fn set(&mut self, height: Option<f32>) {
        self.height = height.unwrap_or(0.0);
    }

    /// It rises with the ceiling, so requests that are slow by nature cannot keep the limit down.
    pub fn floor(&self) -> f32 {
        (self.height / 4.0).max(1.0)
    }

    /// For a limit that is having its effect, and so is not to be lifted by the floor.
    pub fn keep_near(&mut self, limit: f32) {
        self.height = self.height.min(3.0 * limit.max(1.0));
    }

    /// Takes any sample, and returns one of a queue if it has just found one.
    pub fn learn(
        &mut self,
        sample: Sample,
        is_abandoned: bool,
        in_progress: u32,
        threshold: Duration,
        now: Moment,
    ) -> Option<Sample> {
        self.abandoned_share += (f32::from(is_abandoned) - self.abandoned_share) / 32.0;
        self.raise(threshold, now);
        if !sample.is_slow() {
            return None;
        }
        if now - std::mem::replace(&mut self.slow_at, now) > patience(threshold) {
            (self.rounds, self.round_length) = (0, 0);
        }
        if self.round_length == 0 {
            (self.round_began, self.quickest) = (now, sample);
        } else if sample.latency < self.quickest.latency {
            self.quickest = sample;
        }
        self.round_length += 1;
        if self.round_length < ROUND || now - self.round_began < threshold {
            return None;
        }
        self.round_length = 0;
        let has_climbed = self.end_round(in_progress as f32);
        (has_climbed || self.abandoned_share >= MOST_ABANDONED).then_some(self.quickest)
    }

    /// Returns whether that ends a climb.
    fn end_round(&mut self, count: f32) -> bool {
        let reached = [self.quickest.latency, count];
        if self.rounds == 0 || (0..2).any(|which| reached[which] < DIP * self.peak[which]) {
            (self.rounds, self.foot, self.peak) = (0, reached, reached);
        }
        self.rounds += 1;
        self.peak = [0, 1].map(|which| self.peak[which].max(reached[which]));

        let growth = GROWTH[usize::from(self.get().is_some())];
        // A small count often doubles by chance, but seldom grows by three standard deviations.
        let is_more_than_chance = count - self.foot[1] >= 3.0 * (self.foot[1] + 1.0).sqrt();
        let has_climbed = self.rounds >= CLIMB
            && (0..2).all(|which| reached[which] >= growth * self.foot[which])
            && (is_more_than_chance || self.get().is_some());
        if has_climbed {
            self.rounds = 0;
        }
        has_climbed
    }

    /// It doubles in about a second while no request is slow, and in four times that while some are.
    fn raise(&mut self, threshold: Duration, now: Moment) {
        let passed = now - std::mem::replace(&mut self.raised_at, now);
        if self.get().is_some() {
            let slowness = if now - self.slow_at < 2 * threshold { 4 } else { 1 };
            let doublings = passed.div_duration_f32(slowness * patience(threshold));
            self.height = (self.height * doublings.min(1.0).exp2()).min(1e7);
        }
    }
}
