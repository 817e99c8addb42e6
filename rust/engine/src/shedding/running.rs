//! A count of requests in progress, from which old ones drop out.
//!
//! An old request is a stream, a slow client or one whose end was never told, and says nothing of a
//! backend's queue. Requests are counted by the slice of time in which they came, so none has a record.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::Moment;

/// A request is old after so many times the threshold.
pub(super) const OLD: u32 = 4;
const SLICES_IN_A_THRESHOLD: u64 = 4;
const SLICES: u64 = OLD as u64 * SLICES_IN_A_THRESHOLD;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Running {
    slice_us: u64,
    /// The number of the newest slice, counted from the start of the clock.
    newest: u64,
    counts: [u32; SLICES as usize],
    /// How many were in progress when the oldest request left in a slice came, itself included, and
    /// the most when any did.
    lows: [u32; SLICES as usize],
    peaks: [u32; SLICES as usize],
    total: u32,
    /// How many of the host's workers had been killed, as of the counts.
    kills: u32,
}

/// When a count is read or changed.
#[derive(Clone, Copy)]
pub(super) struct Time {
    pub now: Moment,
    pub kills: u32,
}

impl Running {
    pub fn new(threshold: Duration) -> Self {
        let slice_us = (threshold.as_micros() as u64 / SLICES_IN_A_THRESHOLD).max(1);
        Self { slice_us, ..Self::zeroed() }
    }

    pub fn count(&self, time: Time) -> u32 {
        let passed = self.slice(time.now).saturating_sub(self.newest);
        if passed >= SLICES || time.kills != self.kills {
            return 0;
        }
        self.total - (1..=passed).map(|ahead| self.counts[place(self.newest + ahead)]).sum::<u32>()
    }

    pub fn enter(&mut self, time: Time) {
        self.advance(time);
        self.add(place(self.newest));
    }

    /// Takes out the request that came nearest to `came`, unless that is old by now. Returns how many
    /// were in progress then.
    pub fn leave(&mut self, came: Moment, time: Time) -> Option<u32> {
        self.advance(time);
        let (oldest, own) = (self.newest + 1 - SLICES, self.slice(came).min(self.newest));
        if own < oldest {
            return None;
        }
        let mut nearest_first = (own..=self.newest).chain((oldest..own).rev()).map(place);
        let place = nearest_first.find(|&place| self.counts[place] > 0)?;
        self.counts[place] -= 1;
        self.total -= 1;
        // The first of a burst to end are taken to be the first that came.
        let low = self.lows[place];
        self.lows[place] += (self.peaks[place] - low) / self.counts[place].max(1);
        Some(low)
    }

    /// Counts a request for as long as the threshold, with no end to be told.
    pub fn linger(&mut self, time: Time) {
        self.advance(time);
        self.add(place(self.newest + SLICES_IN_A_THRESHOLD));
    }

    fn add(&mut self, place: usize) {
        self.total += 1;
        if self.counts[place] == 0 {
            (self.lows[place], self.peaks[place]) = (self.total, self.total);
        }
        self.counts[place] += 1;
        self.peaks[place] = self.peaks[place].max(self.total);
    }

    /// Nothing tells which requests were a killed worker's, so then all are dropped.
    fn advance(&mut self, time: Time) {
        let newest = self.slice(time.now).max(self.newest);
        let passed = if time.kills == self.kills { newest - self.newest } else { SLICES };
        for place in (0..passed.min(SLICES)).map(|back| place(newest - back)) {
            self.total -= std::mem::take(&mut self.counts[place]);
        }
        (self.newest, self.kills) = (newest, time.kills);
    }

    fn slice(&self, moment: Moment) -> u64 {
        (moment - Moment::LONG_AGO).as_micros() as u64 / self.slice_us + SLICES
    }
}

fn place(slice: u64) -> usize {
    (slice % SLICES) as usize
}
