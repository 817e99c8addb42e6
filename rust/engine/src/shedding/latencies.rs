//! A backend's latest latencies, and what they say of it. All are in units of a guard's threshold.

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

/// The most and the fewest samples that make a typical one.
const KEPT: usize = 12;
const FEW: usize = 4;
/// So many slow requests in a row are no chance, even where every second request is slow.
const STREAK: u32 = 16;
/// So many are enough where there has been no other, or where the latency has doubled among them.
const SHORT_STREAK: u32 = 8;
/// A queue comes and goes by chance at any busy backend, but is not this deep, nor lasts this long.
const DEEP: f32 = 1.5;
const LONG: f32 = 8.0;
/// A request that is answered sooner has stood in no queue that matters.
const CHEAP: f32 = 0.2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sample {
    pub latency: f32,
    /// The requests that were in progress when it was admitted, itself included.
    pub count: f32,
    /// For how long it stayed in progress beyond its latency, as a stream does.
    pub rest: f32,
}

/// Cheap requests are counted and not kept, so that they cannot crowd out the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Latencies {
    /// A ring.
    samples: [Sample; KEPT],
    next: u16,
    kept: u16,
    /// The slow samples in a row, and the mean of the first few.
    streak: u32,
    start: Sample,
    /// These two are moving means.
    cheap_share: f32,
    gap: f32,
    padding: u32,
}

impl Sample {
    pub fn is_cheap(self) -> bool {
        self.latency < CHEAP
    }

    pub fn is_slow(self) -> bool {
        self.latency >= 1.0
    }

    /// The count that would give another latency. In a queue, a request's time is in proportion to it.
    pub fn count_at(self, latency: f32) -> f32 {
        self.count * (latency + self.rest) / (self.latency + self.rest)
    }
}

impl Latencies {
    pub fn new() -> Self {
        Self { gap: 1.0, ..Self::zeroed() }
    }

    /// `gap` is the time since the previous sample that was not cheap.
    pub fn add(&mut self, sample: Sample, gap: f32) {
        self.cheap_share += (f32::from(sample.is_cheap()) - self.cheap_share) / STREAK as f32;
        if sample.is_cheap() {
            return;
        }
        self.gap += (gap.max(1e-6) - self.gap) / SHORT_STREAK as f32;
        self.samples[usize::from(self.next)] = sample;
        (self.next, self.kept) = ((self.next + 1) % KEPT as u16, (self.kept + 1).min(KEPT as u16));
        if !sample.is_slow() {
            return (self.streak, self.start) = (0, Sample::zeroed());
        }
        if self.streak < FEW as u32 {
            self.start.latency += sample.latency / FEW as f32;
            self.start.count += sample.count / FEW as f32;
        }
        self.streak = self.streak.saturating_add(1);
    }

    /// The mean time between samples that are not cheap.
    pub fn gap(&self) -> f32 {
        self.gap
    }

    /// Whether so many requests are cheap that the others do not speak for the backend.
    pub fn is_mixed(&self) -> bool {
        self.cheap_share > 0.25
    }

    /// Whether the latest few samples were slow.
    pub fn is_turning_slow(&self) -> bool {
        self.streak >= FEW as u32
    }

    /// Whether too many in a row were slow for chance, and at least `fewest`.
    pub fn is_slow(&self, fewest: u32) -> bool {
        let is_all = self.streak == self.kept.into() && usize::from(self.kept) < KEPT;
        let is_building = || {
            let (start, now) = (self.start, self.typical());
            now.latency >= 2.0 * start.latency && now.count >= 1.5 * start.count
        };
        self.streak >= fewest.max(SHORT_STREAK)
            && (self.streak >= STREAK || is_all || is_building())
    }

    /// Whether that is more than a queue that chance has made.
    pub fn is_overloaded(&self, fewest: u32) -> bool {
        !self.is_mixed()
            && self.is_slow(fewest)
            && (self.streak as f32 * self.gap >= LONG || self.typical().latency >= DEEP)
    }

    /// Of about the latest threshold's time. There must be a sample. It goes by the quickest quarter,
    /// so that a long tail does not count.
    pub fn typical(&self) -> Sample {
        let recent = (self.gap.recip() as usize).clamp(FEW, KEPT).min(self.kept.into());
        let places = (1..=recent).map(|back| (usize::from(self.next) + KEPT - back) % KEPT);
        let ranked = |rank: usize, value: fn(Sample) -> f32| {
            let values = places.clone().map(|place| value(self.samples[place]));
            *values
                .collect::<SmallVec<[f32; KEPT]>>()
                .select_nth_unstable_by(rank, f32::total_cmp)
                .1
        };
        let [quartile, median] = [4, 2].map(|parts| (recent / parts).min(KEPT / parts - 1));
        let (latency, rest) = (ranked(quartile, |it| it.latency), ranked(quartile, |it| it.rest));
        // While the count climbs, the quick requests had less than its median.
        let time_for_each = ranked(quartile, |it| (it.latency + it.rest) / it.count);
        let count = ranked(median, |it| it.count).min((latency + rest) / time_for_each);
        Sample { latency, count, rest }
    }
}
