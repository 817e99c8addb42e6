//! A backend's latest latencies, and what they say of it. All are in units of a guard's threshold.

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

const KEPT: usize = 12;
/// So many slow requests in a row are no chance, even where every second request is slow.
const STREAK: u32 = 16;
/// So many are enough where there has been no other, or where they show a queue that is building up.
const FEWEST: u32 = 8;
/// A request that is answered sooner has stood in no queue that matters. Such requests are counted
/// and not kept, so that a flood of them cannot crowd out the others.
pub(super) const CHEAP: f32 = 0.2;
/// The start of a streak is the mean of so many samples.
const FIRST: u32 = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sample {
    pub latency: f32,
    /// The requests that were in progress when it was admitted, itself included.
    pub count: f32,
    /// For how long it stayed in progress beyond its latency, as a stream does.
    pub rest: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Latencies {
    /// A ring.
    samples: [Sample; KEPT],
    next: u16,
    kept: u16,
    streak: Streak,
}

/// The slow samples since the latest that was neither slow nor cheap.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Streak {
    start: Sample,
    length: u32,
    /// The cheap requests that have ended among them.
    cheap: u32,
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
    pub fn add(&mut self, sample: Sample) {
        let Streak { start, length, cheap } = &mut self.streak;
        if sample.is_cheap() {
            return *cheap = cheap.saturating_add((*length > 0).into());
        }
        self.samples[usize::from(self.next)] = sample;
        (self.next, self.kept) = ((self.next + 1) % KEPT as u16, (self.kept + 1).min(KEPT as u16));
        if !sample.is_slow() {
            return self.streak = Streak::zeroed();
        }
        if *length < FIRST {
            start.latency += sample.latency / FIRST as f32;
            start.count += sample.count / FIRST as f32;
        }
        *length = length.saturating_add(1);
    }

    /// Whether all but the cheap requests have lately been slow, and at least `fewest` of them.
    /// Samples are a `gap` apart.
    pub fn is_slow(&self, fewest: u32, gap: f32) -> bool {
        let length = self.streak.length;
        let is_all = length == self.kept.into() && usize::from(self.kept) < KEPT;
        length >= fewest.max(FEWEST)
            && (length >= STREAK || is_all || self.has_grown(self.typical(gap)))
    }

    /// For a backend that [is slow](Self::is_slow): whether it has a queue, and more of one than comes
    /// and goes by chance at any busy backend.
    pub fn is_overloaded(&self, gap: f32) -> bool {
        let typical = self.typical(gap);
        let is_lasting = typical.latency >= 1.5 || self.streak.length as f32 * gap >= 8.0;
        is_lasting && self.has_a_queue(typical)
    }

    pub fn has_turned_slow(&self) -> bool {
        self.streak.length >= FIRST && self.streak.is_undiluted()
    }

    /// For a backend that [is slow](Self::is_slow): whether that is for want of capacity. Where many
    /// of its requests are cheap, the others may be slow by nature.
    pub fn has_a_queue(&self, typical: Sample) -> bool {
        self.streak.is_undiluted() || self.has_grown(typical)
    }

    /// Of about the latest threshold's time, if samples are a `gap` apart. There must be one. It goes
    /// by the quickest quarter, so that a long tail does not count.
    pub fn typical(&self, gap: f32) -> Sample {
        let recent = (gap.recip() as usize).clamp(FIRST as usize, KEPT).min(self.kept.into());
        let samples =
            (1..=recent).map(|back| self.samples[(usize::from(self.next) + KEPT - back) % KEPT]);
        let (quarter, half) = ((recent / 4).min(2), (recent / 2).min(5));
        let at = |rank: usize, value: fn(Sample) -> f32| {
            let mut values: SmallVec<[f32; KEPT]> = samples.clone().map(value).collect();
            *values.select_nth_unstable_by(rank, f32::total_cmp).1
        };
        let latency = at(quarter, |it| it.latency);
        // While the count climbs, its median must not be taken for that of the quick ones.
        let rest = at(quarter, |it| it.rest);
        let at_that_latency =
            (latency + rest) / at(quarter, |it| (it.latency + it.rest) / it.count);
        Sample { latency, rest, count: at(half, |it| it.count).min(at_that_latency) }
    }

    /// Whether requests have turned slower as more came, since the streak began.
    fn has_grown(&self, typical: Sample) -> bool {
        let start = self.streak.start;
        typical.latency >= 2.0 * start.latency && typical.count >= 1.5 * start.count
    }
}

impl Streak {
    /// Whether five in six of all requests were slow.
    fn is_undiluted(self) -> bool {
        self.cheap <= self.length / 5
    }
}
