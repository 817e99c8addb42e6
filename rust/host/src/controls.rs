//! The bans, resets, top-ups and overrides of `embedded`.

use bytemuck::{Pod, Zeroable};
use ratelimitly_proto::{Action, Effect, Id, Rate};
use ratelimitly_store::{Marks, Override};

use crate::buckets::StoredBucket;
use crate::host::{Host, Locked};
use crate::memory::Memory;
use crate::moment::Moment;
use crate::table::{Key, Record, Table};

pub(crate) struct Controls {
    marks: Table<StoredMarks>,
    overrides: Table<StoredOverride>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StoredMarks {
    id: Key,
    banned_until_ms: u64,
    kept_until_ms: u64,
    reset_ms: u64,
    top_up: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StoredOverride {
    id: Key,
    until_ms: u64,
    /// All zeros if it has none.
    bucket: StoredBucket,
    /// Without a rate, it blocks unless it `allows`.
    limit: u32,
    window_ms: u32,
    allows: u32,
    note_size: u32,
    note: [u8; Action::MAX_NOTE],
}

impl Record for StoredMarks {
    fn key(&self) -> Key {
        self.id
    }
}

impl Record for StoredOverride {
    fn key(&self) -> Key {
        self.id
    }
}

impl Host {
    /// Each bucket that may have a ban or an override, in order.
    pub fn controlled_buckets(&self, now: Moment) -> Vec<Id> {
        let (memory, Controls { marks, overrides }) = (self.lock(now), &self.controls);
        let mut keys: Vec<_> = marks.keys(&memory).chain(overrides.keys(&memory)).map(Id).collect();
        drop(memory);
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}

impl Controls {
    pub fn new(memory: &Memory) -> Self {
        let layout = memory.layout;
        Self {
            marks: Table::new(layout.marks, memory),
            overrides: Table::new(layout.overrides, memory),
        }
    }

    #[inline]
    pub fn marks(&self, memory: &Locked, id: Id) -> Option<Marks> {
        let stored = self.marks.find_if_any(memory, id.0)?;
        let StoredMarks { banned_until_ms, kept_until_ms, reset_ms, top_up, .. } = *stored;
        Some(Marks { banned_until_ms, kept_until_ms, reset_ms, top_up: top_up as u32 })
    }

    pub fn put_marks(&self, memory: &mut Locked, Id(id): Id, marks: Marks) {
        let Marks { banned_until_ms, kept_until_ms, reset_ms, top_up } = marks;
        let stored =
            StoredMarks { id, banned_until_ms, kept_until_ms, reset_ms, top_up: top_up.into() };
        let now_ms = memory.now_ms;
        let worth = |other: &StoredMarks| {
            let (banned_until_ms, kept_until_ms) = (other.banned_until_ms, other.kept_until_ms);
            Marks { banned_until_ms, kept_until_ms, reset_ms: 0, top_up: other.top_up as u32 }
                .worth(now_ms)
        };
        if self.marks.put(memory, stored, worth).is_some_and(|worth| worth > 0.0) {
            memory.host.note_eviction();
        }
    }

    #[inline]
    pub fn override_of(&self, memory: &Locked, id: Id) -> Option<Override> {
        let stored = self.overrides.find_if_any(memory, id.0)?;
        let effect = match *stored {
            StoredOverride { window_ms: 0, allows: 0, .. } => Effect::Block,
            StoredOverride { window_ms: 0, .. } => Effect::Allow,
            StoredOverride { limit, window_ms, .. } => Effect::Rate(Rate { limit, window_ms }),
        };
        Some(Override {
            until_ms: stored.until_ms,
            effect,
            bucket: stored.bucket.at(memory.now_ms),
        })
    }

    pub fn note_of<'a>(&self, memory: &'a Locked, id: Id) -> &'a str {
        let stored = self.overrides.find_if_any(memory, id.0);
        let note = stored.and_then(|stored| stored.note.get(..stored.note_size as usize));
        str::from_utf8(note.unwrap_or_default()).unwrap_or_default()
    }

    pub fn put_override(
        &self,
        memory: &mut Locked,
        id: Id,
        record: Override,
        note: Option<&str>,
    ) -> bool {
        let note = note.unwrap_or_else(|| self.note_of(memory, id)).as_bytes();
        let Rate { limit, window_ms } =
            if let Effect::Rate(rate) = record.effect { rate } else { Rate::default() };
        let mut stored = StoredOverride {
            id: id.0,
            until_ms: record.until_ms,
            bucket: record
                .bucket
                .map_or(Zeroable::zeroed(), |bucket| StoredBucket::new(id, bucket)),
            limit,
            window_ms,
            allows: (record.effect == Effect::Allow).into(),
            note_size: note.len() as u32,
            note: [0; _],
        };
        stored.note.iter_mut().zip(note).for_each(|(place, byte)| *place = *byte);
        if let Some(index) = self.overrides.find(memory, id.0) {
            *self.overrides.get_mut(memory, index) = stored;
            return true;
        }
        let now_ms = memory.now_ms;
        self.overrides.retain(&mut memory.transaction, |other| now_ms < other.until_ms);
        self.overrides.push(memory, stored)
    }
}
