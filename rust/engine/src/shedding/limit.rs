//! How many requests a guard lets be in progress.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::Moment;
use ratelimitly_proto::TrackerSettings;

use super::latencies::{CHEAP, Latencies, Sample};
use super::running::OLD;
use super::{chance, patience};

/// The latency to aim for, in thresholds.
const AIM: f32 = 0.8;
/// The most by which one sample raises the limit, and the lowest limit.
const GROWTH: f32 = 1.5;
const LEAST: f32 = 0.1;
/// So many requests are enough to judge by.
const ENOUGH: u8 = 12;

/// There is no limit until the backend is overloaded. From then on it follows the latencies, for as
/// long as it refuses anything.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Limit {
    latencies: Latencies,
    holds_until: Moment,
    /// Nothing is admitted before this.
    paused_until: Moment,
    /// When the latest request that was not cheap ended.
    sampled_at: Moment,
    tried_at: Moment,
    /// When the limit was last seen to be of use.
    useful_at: Moment,
    /// The mean time for which a request was in progress, in thresholds.
    stay: f64,
    cheap_since_sampled: u8,
    samples_since_useful: u8,
    samples_since_refusal: u16,
    /// The mean time between samples, in thresholds.
    gap: f32,
    exact: f32,
    /// At random for each sample. Were it rounded for each arrival, a flood would always round it up.
    rounded: u32,
}

/// A request that has ended.
pub(super) struct Ended {
    pub latency: Duration,
    pub age: Duration,
    /// How many were in progress when it was admitted, unless it has turned old since.
    pub count: Option<u32>,
}

impl Limit {
    pub fn get(&self, now: Moment) -> Option<u32> {
        (now < self.holds_until).then_some(if now < self.paused_until { 0 } else { self.rounded })
    }

    /// If the refusal is the servers', a few slow samples start the limit: in a large fleet, they
    /// have enough to go by before any host has.
    pub fn note_refusal(&mut self, threshold: Duration, now: Moment) {
        let is_recent = now - self.sampled_at < patience(threshold);
        self.samples_since_refusal = 0;
        if now < self.holds_until {
            self.hold(threshold, now);
        } else if is_recent && self.latencies.has_turned_slow() {
            self.start(threshold, now);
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
        let holds = now < self.holds_until;
        if !holds && now - self.sampled_at > lifetime {
            *self = Self { sampled_at: now, gap: 1.0, ..Self::zeroed() };
        }
        let sample = self.sample(ended, threshold, now);
        self.latencies.add(sample);
        if sample.is_cheap() {
            return self.note_cheap(threshold, now);
        }
        let gap = (now - self.sampled_at).div_duration_f32(threshold);
        self.gap += (gap.max(1e-6) - self.gap) / 8.0;
        (self.sampled_at, self.cheap_since_sampled) = (now, 0);

        let is_slow = self.latencies.is_slow(settings.min_samples, self.gap);
        if holds {
            self.adjust(is_slow, threshold, now);
        } else if is_slow && self.latencies.is_overloaded(self.gap) {
            self.start(threshold, now);
        }
    }

    fn start(&mut self, threshold: Duration, now: Moment) {
        self.note_use(true, threshold, now);
        let typical = self.latencies.typical(self.gap);
        self.set(typical.count_at(AIM), typical, threshold, now);
        self.hold(threshold, now);
    }

    fn hold(&mut self, threshold: Duration, now: Moment) {
        self.holds_until = now + 2 * patience(threshold);
    }

    fn adjust(&mut self, is_slow: bool, threshold: Duration, now: Moment) {
        let (typical, before) = (self.latencies.typical(self.gap), self.exact);
        let has_a_queue = is_slow && self.latencies.has_a_queue(typical);
        // Some backends get no quicker however much is shed. Their own time is just under the
        // threshold, or their slow requests are few among cheap ones.
        let overdue = self.note_use(has_a_queue || typical.latency < AIM, threshold, now);
        let aim = if typical.is_slow() { AIM } else { AIM * overdue };

        let limit = if typical.latency < aim {
            // Quick replies to a few requests say nothing against more. The extra half evens out the
            // shares of several hosts.
            let raised = typical.count_at(aim) + (before / 4.0).min(0.5);
            raised.clamp(before, GROWTH * before.max(typical.count))
        } else if !typical.is_slow() && before < 0.5 {
            GROWTH * before
        } else {
            // A few slow samples may be chance, so they take a threshold's time to have their effect.
            let weight = if is_slow { 1.0 } else { self.gap.min(1.0) };
            before - weight * (before - typical.count_at(aim)).max(0.0)
        };
        self.set(limit, typical, threshold, now);

        self.samples_since_refusal = self.samples_since_refusal.saturating_add(1);
        if is_slow && overdue > 1.0 && typical.count <= 2.0 {
            self.holds_until = Moment::LONG_AGO;
        } else if has_a_queue || self.samples_since_refusal < 4 * u16::from(ENOUGH) {
            self.hold(threshold, now);
        }
    }

    /// Below one, as when many hosts share a small pool, a limit is the share of the time with a request.
    fn set(&mut self, limit: f32, typical: Sample, threshold: Duration, now: Moment) {
        self.exact = limit.max(LEAST);
        self.rounded = ((self.exact + chance(now)) as u32).max(1);
        let pause = typical.latency * (self.exact.recip() - 1.0);
        self.paused_until = now + threshold.mul_f32(pause.clamp(0.0, LEAST.recip()));
    }

    /// Little's law gives a count that is lost. One at the limit stands for the limit before it was
    /// rounded, or a small limit would creep up.
    fn sample(&mut self, ended: Ended, threshold: Duration, now: Moment) -> Sample {
        let latency = ended.latency.div_duration_f32(threshold);
        if latency >= CHEAP {
            let stay = ended.age.min(OLD * threshold).max(ended.latency);
            self.stay += (stay.div_duration_f64(threshold) - self.stay) / 4.0;
        }
        let count = ended.count.map_or(self.stay as f32 / self.gap, |count| count as f32);
        let is_at_limit = now < self.holds_until && (count - self.exact).abs() < 1.0;
        // A long rest makes the limit move slowly, which a deep queue has no time for.
        let rest = ended.age.saturating_sub(ended.latency).div_duration_f32(threshold);
        let rest = if latency < OLD as f32 { rest.min(8.0) } else { 0.0 };
        Sample { latency, rest, count: if is_at_limit { self.exact } else { count.max(1.0) } }
    }

    /// Returns 1 while the limit is of use, and up to 2 once it has long been of none.
    fn note_use(&mut self, is_useful: bool, threshold: Duration, now: Moment) -> f32 {
        self.samples_since_useful = self.samples_since_useful.saturating_add(1);
        if is_useful {
            (self.useful_at, self.samples_since_useful) = (now, 0);
        }
        let by_samples = f32::from(self.samples_since_useful) / f32::from(ENOUGH);
        (now - self.useful_at).div_duration_f32(patience(threshold)).min(by_samples).clamp(1.0, 2.0)
    }

    /// While all requests are cheap, the limit doubles in each threshold's time.
    fn note_cheap(&mut self, threshold: Duration, now: Moment) {
        self.cheap_since_sampled = self.cheap_since_sampled.saturating_add(1);
        if self.cheap_since_sampled >= ENOUGH && now - self.sampled_at > threshold {
            (self.sampled_at, self.cheap_since_sampled) = (now, 0);
            self.exact = (2.0 * self.exact).clamp(1.0, 1e7);
            self.rounded = self.exact as u32;
        }
    }
}
