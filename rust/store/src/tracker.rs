//! A latency tracker: recent samples, read as their minimum.

use ratelimitly_proto::{Sample, TrackerSettings};

/// The most samples that any tracker keeps.
pub const MAX_SAMPLES: u32 = 1 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub expiry_ms: u64,
    pub latency_ms: u32,
}

impl Observation {
    pub fn new(sample: &Sample, now_ms: u64) -> Self {
        let expiry_ms = now_ms + u64::from(sample.tracker.settings.ttl_ms);
        Self { expiry_ms, latency_ms: sample.observed_ms }
    }
}

/// How many samples a tracker keeps: as many as a guard can read, within its buffer.
pub fn room(settings: TrackerSettings) -> u32 {
    let read = settings.max_samples.max(settings.min_samples);
    read.min(settings.buffer_size.unwrap_or(u32::MAX)).clamp(1, MAX_SAMPLES)
}

/// 0, which passes any guard, until the tracker has enough samples.
pub fn latency_ms(
    settings: TrackerSettings,
    newest_first: impl Iterator<Item = Observation>,
    now_ms: u64,
) -> u32 {
    let (mut count, mut least) = (0, u32::MAX);
    for observation in newest_first.take_while(|observation| now_ms < observation.expiry_ms) {
        if count < settings.max_samples {
            least = least.min(observation.latency_ms);
        }
        count += 1;
    }
    if count.min(settings.max_samples) == 0 || count < settings.min_samples { 0 } else { least }
}
