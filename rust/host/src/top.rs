//! The busiest buckets of each zone, over about the last minute.
//!
//! A bucket is counted exactly for as long as it has a row. Its hash picks a set of rows, and where
//! all are taken it may replace the one that has the least share of its own zone's requests. So no
//! zone can crowd out a quieter one. It does so only by chance, which spares the rows from a flood of
//! buckets that come once; a busy bucket soon has the luck, and misses only what it sent until then.

mod report;
mod slices;

use std::hash::BuildHasher;
use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use foldhash::quality::FixedState;
use ratelimitly_proto::Id;
use ratelimitly_shm::Transaction;

use crate::layout::Area;
use crate::memory::Memory;
use crate::moment::Moment;
use crate::table::scale;
pub use report::{Busiest, Busy, readable};
use slices::Slices;

const WAYS: usize = 8;
/// The places in which a zone is looked for.
const PROBES: usize = 32;
/// A newcomer to a full set waits, on average, for one in so many of its zone's requests.
const PATIENCE: f32 = 16_384.0;
/// In a zone with so many requests, a bucket that has had one is of no interest. So a flood of
/// those takes any such row, and gets no text.
const BUSY: u32 = 4096;

/// What a zone is listed under.
#[derive(Clone, Debug)]
pub struct ZoneName {
    key: u64,
    text: Text<92>,
}

/// The lists, behind the lock.
pub struct Top<'a> {
    transaction: Transaction<'a>,
    places: &'a Places,
    hasher: &'a FixedState,
    now_ms: u64,
    slice: u32,
}

/// The zones come first, and then the sets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Places {
    offset: usize,
    zones: usize,
    sets: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Zone {
    /// 0 if no zone has been here.
    key: u64,
    /// The latest that `requests` has been brought up to.
    slice: u32,
    requests: Slices,
    name: Text<92>,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Set {
    /// The latest that the rows have been brought up to.
    slice: u32,
    /// From each row's hash, or 0 if it is free.
    tags: [u32; WAYS],
    rows: [Row; WAYS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    counts: Counts,
    /// A row is not listed while this is empty.
    bucket: Text<76>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Counts {
    requests: Slices,
    refused: Slices,
    /// When it got the row. It wraps around.
    since_ms: u32,
    zone: u32,
    id: [u8; 16],
}

/// Its length, and then its bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
struct Text<const N: usize>([u8; N]);

impl ZoneName {
    pub fn new(name: &[u8]) -> Self {
        Self { key: FixedState::default().hash_one(name) | 1, text: Text::new(name) }
    }
}

impl Memory {
    /// The caller must not hold the lock already.
    #[inline]
    pub fn top(&self, now: Moment) -> Top<'_> {
        let (places, hasher, now_ms) = (&self.layout.top, &self.hasher, now.as_ms());
        Top { transaction: self.region.lock(), places, hasher, now_ms, slice: slices::at(now_ms) }
    }
}

impl Top<'_> {
    /// Returns whether the bucket has a row that wants its text, from [`Self::name`].
    #[inline]
    pub fn count_request(&mut self, name: &ZoneName, bucket: Id) -> bool {
        self.transaction.checkpoint();
        let Some(zone) = self.zone(name) else { return false };
        self.add_one(self.places.zone(zone) + offset_of!(Zone, requests));
        let (set, tag) = self.set(name, bucket);
        if let Some(row) = self.row(set, tag) {
            self.add_one(row + offset_of!(Row, counts.requests));
            return self.get::<Row>(row).bucket.is_empty();
        }
        let (free, requests) = (self.way(set, 0), self.requests_of(zone));
        let Some(way) = free.or_else(|| self.win_a_way(set, zone, requests, tag)) else {
            return false;
        };
        *self.transaction.get_mut(set + offset_of!(Set, tags) + way * size_of::<u32>()) = tag;
        *self.transaction.get_mut(row_at(set, way)) = Counts {
            requests: Slices::ONE,
            refused: Slices::default(),
            since_ms: self.now_ms as u32,
            zone: zone as u32,
            id: bucket.0,
        };
        // That is the text's length.
        *self.transaction.get_mut(row_at(set, way) + offset_of!(Row, bucket)) = 0u8;
        free.is_some() || requests < BUSY
    }

    /// `text` is stored as it is.
    pub fn name(&mut self, name: &ZoneName, bucket: Id, text: &[u8]) {
        let (set, tag) = self.set(name, bucket);
        if let Some(row) = self.row(set, tag) {
            self.transaction.get_mut::<Row>(row).bucket = Text::new(text);
        }
    }

    pub fn count_refusal(&mut self, name: &ZoneName, bucket: Id) {
        let (set, tag) = self.set(name, bucket);
        if let Some(row) = self.row(set, tag) {
            self.add_one(row + offset_of!(Row, counts.refused));
        }
    }

    /// Finds or makes a zone's place. One that has been idle for the whole window has no rows left.
    #[inline]
    fn zone(&mut self, name: &ZoneName) -> Option<usize> {
        let (places, slice) = (*self.places, self.slice);
        let first = scale(name.key, places.zones - PROBES);
        let (mut probes, at) = (first..first + PROBES, |index| places.zone(index));
        let found = probes.clone().find(|&index| *self.get::<u64>(at(index)) == name.key);
        let is_idle = |zone: &Zone| zone.requests.aged(zone.slice, slice).total() == 0;
        let index = found.or_else(|| probes.find(|&index| is_idle(self.get(at(index)))))?;
        if found.is_none() || self.get::<Zone>(at(index)).slice < slice {
            let zone = self.transaction.get_mut::<Zone>(at(index));
            let requests = zone.requests.aged(zone.slice, slice);
            *zone = Zone { key: name.key, slice, requests, name: name.text, padding: 0 };
        }
        Some(index)
    }

    /// The offset of a bucket's set, which it brings up to date, and the bucket's tag.
    #[inline]
    fn set(&mut self, name: &ZoneName, bucket: Id) -> (usize, u32) {
        let hash = self.hasher.hash_one((name.key, u128::from_le_bytes(bucket.0) as u64));
        let set = self.places.set(scale(hash, self.places.sets));
        if *self.get::<u32>(set + offset_of!(Set, slice)) < self.slice {
            self.transaction.get_mut::<Set>(set).age(self.slice);
        }
        (set, hash as u32 | 1)
    }

    #[inline]
    fn way(&self, set: usize, tag: u32) -> Option<usize> {
        let tags = self.get::<[u32; WAYS]>(set + offset_of!(Set, tags));
        tags.iter().position(|&other| other == tag)
    }

    #[inline]
    fn row(&self, set: usize, tag: u32) -> Option<usize> {
        Some(row_at(set, self.way(set, tag)?))
    }

    /// The way of a full set that a newcomer may take, if its zone has had so many `requests`.
    #[inline]
    fn win_a_way(&self, set: usize, zone: usize, requests: u32, tag: u32) -> Option<usize> {
        let luck = self.hasher.hash_one(u64::from(tag) << 32 | u64::from(requests));
        // The greatest share that it may replace, which is never less than its own.
        let reach = 65_536.0 / ((f32::from(luck as u16) + 1.0) * requests as f32);
        if reach * PATIENCE < 1.0 {
            return None;
        }
        let (rows, any) = (&self.get::<Set>(set).rows, scale(luck, WAYS));
        let Counts { requests: its, zone: its_zone, .. } = &rows[any].counts;
        if requests >= BUSY && its.total() == 1 && *its_zone as usize == zone {
            return Some(any);
        }
        let shares = rows.iter().map(|Row { counts, .. }| {
            let zone = (counts.zone as usize).min(self.places.zones - 1);
            counts.requests.total() as f32 / self.requests_of(zone).max(1) as f32
        });
        let (way, share) = shares.enumerate().min_by(|a, b| a.1.total_cmp(&b.1))?;
        (share <= reach).then_some(way)
    }

    #[inline]
    fn requests_of(&self, zone: usize) -> u32 {
        self.get::<Slices>(self.places.zone(zone) + offset_of!(Zone, requests)).total()
    }

    /// To the current slice, which comes first.
    #[inline]
    fn add_one(&mut self, slices: usize) {
        let count = self.transaction.get_mut::<u32>(slices);
        *count = count.wrapping_add(1);
    }

    #[inline]
    fn get<T: Pod>(&self, offset: usize) -> &T {
        self.transaction.get(offset)
    }
}

impl Places {
    pub fn of(Area { offset, size }: Area) -> Self {
        let zones = size / 12 / size_of::<Zone>() + PROBES;
        Self { offset, zones, sets: (size - zones * size_of::<Zone>()) / size_of::<Set>() }
    }

    fn zone(self, index: usize) -> usize {
        self.offset + index * size_of::<Zone>()
    }

    fn set(self, index: usize) -> usize {
        self.zone(self.zones) + index * size_of::<Set>()
    }
}

impl Set {
    fn age(&mut self, slice: u32) {
        for (tag, Row { counts: row, .. }) in self.tags.iter_mut().zip(&mut self.rows) {
            row.requests = row.requests.aged(self.slice, slice);
            row.refused = row.refused.aged(self.slice, slice);
            *tag = if row.requests.total() == 0 { 0 } else { *tag };
        }
        self.slice = self.slice.max(slice);
    }
}

impl<const N: usize> Text<N> {
    /// One that is too long ends in dots.
    fn new(text: &[u8]) -> Self {
        let mut bytes = [b'.'; N];
        let kept = if text.len() < N { text } else { &text[..N - 4] };
        bytes[0] = text.len().min(N - 1) as u8;
        bytes[1..][..kept.len()].copy_from_slice(kept);
        Self(bytes)
    }

    fn is_empty(&self) -> bool {
        self.0[0] == 0
    }

    fn bytes(&self) -> &[u8] {
        &self.0[1..][..usize::from(self.0[0]).min(N - 1)]
    }
}

fn row_at(set: usize, way: usize) -> usize {
    set + offset_of!(Set, rows) + way * size_of::<Row>()
}
