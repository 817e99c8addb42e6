//! A count over the last 60 to 75 s.

use bytemuck::{Pod, Zeroable};

const SLICE_MS: u64 = 15_000;

/// The count of each slice of time, from the current one back.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Slices([u32; 5]);

/// The number of the slice.
pub(super) fn at(now_ms: u64) -> u32 {
    (now_ms / SLICE_MS) as u32
}

impl Slices {
    pub const ONE: Self = Self([1, 0, 0, 0, 0]);

    /// As it is in a later slice.
    pub fn aged(self, from: u32, to: u32) -> Self {
        let steps = to.saturating_sub(from) as usize;
        Self(std::array::from_fn(|index| index.checked_sub(steps).map_or(0, |old| self.0[old])))
    }

    #[inline]
    pub fn total(self) -> u32 {
        self.0.into_iter().fold(0, u32::wrapping_add)
    }

    /// Over this slice and the one before, or since the count began if that is later.
    pub fn per_second(self, now_ms: u64, began_ms_ago: u64) -> f64 {
        let span_ms = (SLICE_MS + now_ms % SLICE_MS).min(began_ms_ago).max(1000);
        (f64::from(self.0[0]) + f64::from(self.0[1])) * 1000.0 / span_ms as f64
    }
}
