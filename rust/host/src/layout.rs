//! Where everything lies in a region of a given size.

use ratelimitly_shm::Region;

use crate::top::Places;

/// Raise it with any change to this file, or to a record that lies in one of its areas.
pub(crate) const VERSION: u32 = 5;

/// The indexes of the atomic words. The counters take all from their first.
pub(crate) mod word {
    pub const SEED: usize = 0;
    pub const HAS_FINAL_COSTS: usize = 1;
    pub const EVICTIONS: usize = 2;
    pub const OLD_SIZE: usize = 3;
    pub const KILLS: usize = 4;
    pub const OPERATIONS: usize = 5;
    pub const RANK: usize = 6;
    pub const SOURCE: usize = 7;
    pub const LAST_REPLIES: std::ops::Range<usize> = 8..520;
    pub const COUNTERS: usize = 520;
}

/// The offset of the latest time at which the lock was taken.
pub(crate) const CLOCK: usize = 0;

/// Bytes behind the lock.
#[derive(Clone, Copy, Debug)]
pub struct Area {
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub words: usize,
    pub buckets: Area,
    pub marks: Area,
    pub overrides: Area,
    pub accounts: Area,
    pub adjustments: Area,
    pub sweeps: Area,
    pub trackers: Area,
    pub gates: Area,
    pub tenants: Area,
    pub reservations: Area,
    pub servers: Area,
    pub health: Area,
    pub top: Places,
}

impl Layout {
    /// A bucket takes 38 bytes, so its area has room for one in each 64 bytes of the whole.
    pub fn of(size: usize) -> Self {
        let buckets = size / 64 * 39;
        let percent = (size - buckets - Region::OVERHEAD) / 100;
        let mut end = CLOCK + 64;
        let mut area = |size: usize| {
            let offset = end;
            end += size & !63;
            Area { offset, size: size & !63 }
        };
        Self {
            words: (24 * percent - 64) / 64 * 8,
            buckets: area(buckets),
            marks: area(5 * percent),
            overrides: area(2 * percent),
            accounts: area(33 * percent),
            adjustments: area(6 * percent),
            sweeps: area(percent),
            trackers: area(7 * percent),
            gates: area(5 * percent),
            tenants: area(3 * percent),
            reservations: area(4 * percent),
            servers: area(2 * percent),
            health: area(percent),
            top: Places::of(area(7 * percent)),
        }
    }
}
