//! A time that means the same in every process.

use std::ops::{Add, Sub};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::time::{ClockId, clock_gettime};

/// In microseconds, on the system's monotonic clock. The default is decades before any real one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Moment(u64);

impl Moment {
    pub const LONG_AGO: Self = Self(0);
    /// When the system started.
    pub const BOOT: Self = Self(1_000_000_000_000_000);

    pub fn now() -> Self {
        Self::BOOT + clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
    }

    pub fn as_ms(self) -> u64 {
        self.0 / 1000
    }

    pub(crate) fn from_ms(ms: u64) -> Self {
        Self(ms * 1000)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros() as u64))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_micros() as u64))
    }
}

/// Zero if `earlier` is later, as it can be when another worker has read the clock since.
impl Sub for Moment {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}
