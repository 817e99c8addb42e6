//! How many requests a guard lets be in progress.
//!
//! | While | When | The limit |
//! |---|---|---|
//! | There is none | Nearly all requests are slow, the servers refuse, or [`Ceiling`] finds a queue | Starts at the count for a latency on target |
//! | It holds | The typical latency is over the target | Falls towards that count |
//! | | It is under, or all requests are cheap, or the slow ones are so by nature | Rises, up to any ceiling |
//! | | It has refused nothing for a while | Ends |

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::Moment;
use ratelimitly_proto::TrackerSettings;

use super::ceiling::Ceiling;
use super::latencies::{Latencies, Sample};
use super::running::OLD;
use super::{chance, patience};

/// The latency to aim for, in thresholds.
const AIM: f32 = 0.8;
/// The most by which one sample raises the limit, and the lowest limit.
const GROWTH: f32 = 1.5;
const LEAST: f32 = 0.1;
/// The most of a stream's time that counts, in thresholds. The more counts, the slower the limit moves.
const LONGEST_REST: f32 = 8.0;
/// A quiet host has few samples, so a limit also needs so many to be found useless, or to end.
const SAMPLES_TO_DOUBT: f32 = 12.0;
const SAMPLES_TO_END: u16 = 48;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Limit {
    latencies: Latencies,
    ceiling: Ceiling,
    holds_until: Moment,
    /// Nothing is admitted before this.
    paused_until: Moment,
    /// When the latest request that was not cheap ended, and when the backend last answered any.
    sampled_at: Moment,
    answered_at: Moment,
    /// When the limit last let a request past for want of samples, and when it was last doubled.
    tried_at: Moment,
    doubled_at: Moment,
    /// When the latency last showed that the limit has an effect.
    useful_at: Moment,
    samples_since_useful: u16,
    samples_since_refusal: u16,
    /// The mean time for which a request counted, in thresholds.
    stay: f32,
    exact: f32,
    /// At random for each sample. Were it rounded for each arrival, a flood would always round it up.
    rounded: u32,
}

/// A request that has ended.
pub(super) struct Ended {
    pub latency: Duration,
    pub age: Duration,
    pub is_abandoned: bool,
    /// How many were in progress when it was admitted, unless it has turned old since.
    pub count: Option<u32>,
    /// How many are now.
    pub in_progress: u32,
}

impl Limit {
    pub fn get(&self, now: Moment) -> Option<u32> {
        self.holds(now).then_some(if now < self.paused_until { 0 } else { self.rounded })
    }

    /// If the refusal is the servers', a few slow samples start the limit: in a large fleet, they
    /// have enough to go by before any host has.
    pub fn note_refusal(&mut self, threshold: Duration, now: Moment) {
        let is_recent = now - self.sampled_at < patience(threshold);
        self.samples_since_refusal = 0;
        if self.holds(now) {
            self.hold(threshold, now);
        } else if is_recent && self.latencies.is_turning_slow() && !self.latencies.is_mixed() {
            self.start(self.latencies.typical(), threshold, now);
        }
    }

    /// Whether to let one request past the limit because no sample comes. The count may be all of
    /// requests whose end is never told, and then nothing else would ever raise the limit.
    pub fn take_trial(&mut self, threshold: Duration, now: Moment) -> bool {
        let latest = self.sampled_at.max(self.tried_at).max(self.paused_until);
        let is_due = now - latest > patience(threshold);
        if is_due {
            self.tried_at = now;
        }
        is_due
    }

    pub fn learn(
        &mut self,
        ended: Ended,
        threshold: Duration,
        settings: TrackerSettings,
        now: Moment,
    ) {
        let lifetime = Duration::from_millis(settings.ttl_ms.into()).max(4 * patience(threshold));
        if !self.holds(now) {
            self.ceiling.set(None);
            if now - self.sampled_at > lifetime {
                *self = Self { latencies: Latencies::new(), sampled_at: now, ..Self::zeroed() };
            }
        }
        // A stream tells of the time when it began, which others may have made old news.
        let answered_at = now - ended.age.saturating_sub(ended.latency);
        if self.answered_at - answered_at > patience(threshold) {
            return;
        }
        self.answered_at = self.answered_at.max(answered_at);

        let sample = self.sample(&ended, threshold, now);
        self.latencies.add(sample, (now - self.sampled_at).div_duration_f32(threshold));
        if !sample.is_cheap() {
            self.sampled_at = now;
        }
        let queued =
            self.ceiling.learn(sample, ended.is_abandoned, ended.in_progress, threshold, now);
        let is_overloaded =
            !sample.is_cheap() && self.latencies.is_overloaded(settings.min_samples);
        match queued.filter(|_| !is_overloaded) {
            Some(queued) => self.cut(queued, threshold, now),
            None if !self.holds(now) && is_overloaded => {
                self.start(self.latencies.typical(), threshold, now)
            }
            None if !self.holds(now) => {}
            None if sample.is_cheap() => {
                self.double_if_all_are_cheap(ended.in_progress, threshold, now)
            }
            None => self.adjust(self.latencies.is_slow(settings.min_samples), threshold, now),
        }
    }

    fn holds(&self, now: Moment) -> bool {
        now < self.holds_until
    }

    fn hold(&mut self, threshold: Duration, now: Moment) {
        self.holds_until = now + 2 * patience(threshold);
    }

    fn start(&mut self, typical: Sample, threshold: Duration, now: Moment) {
        self.aim(true, threshold, now);
        self.set(typical.count_at(AIM), typical.latency, threshold, now);
        self.hold(threshold, now);
    }

    /// For a queue that the typical latency does not show, and so would not keep short.
    fn cut(&mut self, queued: Sample, threshold: Duration, now: Moment) {
        let present = if self.holds(now) { self.exact } else { f32::INFINITY };
        self.ceiling.set(Some(queued.count_at(AIM).min(present).max(1.0)));
        self.start(
            Sample { count: queued.count.max(queued.latency / AIM), ..queued },
            threshold,
            now,
        );
    }

    fn double_if_all_are_cheap(&mut self, in_progress: u32, threshold: Duration, now: Moment) {
        if now - self.sampled_at.max(self.doubled_at) > threshold {
            self.doubled_at = now;
            self.set((2.0 * self.exact).max(in_progress as f32 + 1.0), 0.0, threshold, now);
        }
    }

    fn adjust(&mut self, is_slow: bool, threshold: Duration, now: Moment) {
        let (typical, before) = (self.latencies.typical(), self.exact);
        let aim = self.aim(is_slow || typical.latency < AIM, threshold, now);
        let aim = if typical.is_slow() { AIM } else { aim };
        let is_mixed = self.latencies.is_mixed();
        let limit = if typical.latency < aim {
            // Quick replies to a few requests say nothing against more. The little extra evens out
            // the shares of several hosts.
            let raised = typical.count_at(aim) + (before / 4.0).min(0.5);
            raised.clamp(before, GROWTH * before.max(typical.count))
        } else if is_mixed && self.ceiling.get().is_none() {
            // They are slow by nature, or else the ceiling will find their queue.
            (GROWTH * before).max(1.0)
        } else if !typical.is_slow() && before < 0.5 {
            GROWTH * before
        } else {
            // A few slow samples may be chance, so they take a threshold's time to have their effect.
            let weight = if is_slow { 1.0 } else { self.latencies.gap().min(1.0) };
            let lowered = before - weight * (before - typical.count_at(aim)).max(0.0);
            lowered.max(if is_mixed { self.ceiling.floor() } else { 0.0 })
        };
        if !is_slow {
            self.ceiling.keep_near(limit);
        }
        self.set(limit, typical.latency, threshold, now);

        self.samples_since_refusal = self.samples_since_refusal.saturating_add(1);
        if (is_slow && !is_mixed) || self.samples_since_refusal < SAMPLES_TO_END {
            self.hold(threshold, now);
        }
    }

    /// Below one, as when many hosts share a small pool, a limit is the share of the time with a request.
    fn set(&mut self, limit: f32, latency: f32, threshold: Duration, now: Moment) {
        self.exact = limit.clamp(LEAST, self.ceiling.get().unwrap_or(1e7));
        self.rounded = ((self.exact + chance(now)) as u32).max(1);
        let pause = latency * (self.exact.recip() - 1.0);
        self.paused_until = now + threshold.mul_f32(pause.clamp(0.0, LEAST.recip()));
    }

    /// A backend whose own time is just under the threshold gets no quicker, however much is shed. So
    /// the aim grows, up to double, while the latency stays between it and the threshold.
    fn aim(&mut self, is_useful: bool, threshold: Duration, now: Moment) -> f32 {
        self.samples_since_useful = self.samples_since_useful.saturating_add(1);
        if is_useful {
            (self.useful_at, self.samples_since_useful) = (now, 0);
        }
        let by_time = (now - self.useful_at).div_duration_f32(patience(threshold));
        AIM * by_time.min(f32::from(self.samples_since_useful) / SAMPLES_TO_DOUBT).clamp(1.0, 2.0)
    }

    fn sample(&mut self, ended: &Ended, threshold: Duration, now: Moment) -> Sample {
        let [latency, age] =
            [ended.latency, ended.age].map(|time| time.div_duration_f32(threshold));
        // A deep queue has no time for a limit that moves slowly.
        let rest =
            if latency < OLD as f32 { (age - latency).clamp(0.0, LONGEST_REST) } else { 0.0 };
        let sample = Sample { latency, rest, count: 1.0 };
        if sample.is_cheap() {
            return sample;
        }
        self.stay += (age.min(OLD as f32).max(latency) - self.stay) / 4.0;
        // Little's law gives a count that is lost.
        let count = ended.count.map_or(self.stay / self.latencies.gap(), |count| count as f32);
        // A count at the limit stands for the limit before it was rounded, or a small one would creep up.
        let is_at_limit = self.holds(now) && (count - self.exact).abs() < 1.0;
        Sample { count: if is_at_limit { self.exact } else { count.max(1.0) }, ..sample }
    }
}
