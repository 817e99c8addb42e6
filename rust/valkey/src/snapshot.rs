//! A few records as the store had them at one moment, for the rules to run on.

use ratelimitly_proto::Id;
use ratelimitly_store::{Bucket, Marks, Override, Quota, Tables};

use crate::record::Record;

pub(crate) struct Snapshot {
    now_ms: u64,
    pub unix_ms: u64,
    records: Vec<(Id, Record)>,
}

impl Snapshot {
    pub fn new(now_ms: u64) -> Self {
        Self { now_ms, unix_ms: now_ms, records: Vec::new() }
    }

    /// `None` if the bytes are no record.
    pub fn add(&mut self, id: Id, bytes: &[u8]) -> Option<()> {
        let mut record = Record::read(bytes)?;
        record.keep_live(self.now_ms);
        self.records.push((id, record));
        Some(())
    }

    fn get(&self, id: Id) -> Option<&Record> {
        self.records.iter().find(|(other, _)| *other == id).map(|(_, record)| record)
    }

    fn change(&mut self, id: Id, change: impl FnOnce(&mut Record)) {
        if let Some((_, record)) = self.records.iter_mut().find(|(other, _)| *other == id) {
            change(record);
        }
    }
}

impl Tables for Snapshot {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn unix_ms(&self) -> u64 {
        self.unix_ms
    }

    fn bucket(&self, id: Id) -> Option<Bucket> {
        self.get(id)?.bucket
    }

    fn put_bucket(&mut self, id: Id, bucket: Bucket) {
        self.change(id, |record| record.bucket = Some(bucket));
    }

    fn quota(&self, id: Id) -> Option<Quota> {
        self.get(id)?.quota
    }

    fn room_for_quotas(&self) -> usize {
        usize::MAX
    }

    fn put_quota(&mut self, id: Id, quota: Quota) {
        self.change(id, |record| record.quota = Some(quota));
    }

    fn marks(&self, id: Id) -> Option<Marks> {
        self.get(id)?.marks
    }

    fn put_marks(&mut self, id: Id, marks: Marks) {
        self.change(id, |record| record.marks = Some(marks));
    }

    fn override_of(&self, id: Id) -> Option<Override> {
        self.get(id)?.overridden
    }

    fn note_of(&self, id: Id) -> &str {
        self.get(id).map_or("", |record| &record.note)
    }

    fn put_override(&mut self, id: Id, overridden: Override, note: Option<&str>) -> bool {
        self.change(id, |record| {
            record.overridden = Some(overridden);
            note.inspect(|&note| record.note = note.into());
        });
        true
    }
}
