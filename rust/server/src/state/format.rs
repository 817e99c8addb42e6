//! The state file: a redb database whose values are in postcard's encoding. redb gives every page
//! a checksum and makes each save atomic.
//!
//! This format is released. A change needs a new [`VERSION`], and must go on reading this one.

use ratelimitly_proto::{Id, Rate};
use redb::backends::InMemoryBackend;
use redb::{Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition};
use serde::{Deserialize, Serialize};

use super::changes::{Changes, Sweep};
use super::{Saved, StateError};
use crate::bucket::Bucket;
use crate::clock::Stamp;
use crate::expiring::Expires;

pub const VERSION: u32 = 1;

const FORMAT: TableDefinition<(), u32> = TableDefinition::new("ratelimitly");
const HEAD: TableDefinition<(), &[u8]> = TableDefinition::new("head");
/// Lists of [`Record`]s, by the sweep's lap and a number that rises.
const RECORDS: TableDefinition<(u64, u64), &[u8]> = TableDefinition::new("records");

/// redb rounds a value's room up to a power of two, and this many nearly fill 16 KiB.
const RECORDS_IN_A_ROW: usize = 448;
const CACHE_BYTES: usize = 4 << 20;

/// As of the latest save.
#[derive(Serialize, Deserialize)]
struct Head {
    monotonic_ms: u64,
    latest_unix_ms: u64,
    lap: u64,
    last_swept: Option<[u8; 16]>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    id: [u8; 16],
    limit: u32,
    window_ms: u32,
    debt: u64,
    updated_ms: u64,
}

pub fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

/// Adds one save, and drops those that the sweep has made needless.
pub fn write(database: &Database, changes: &Changes, stamp: Stamp) -> Result<(), redb::Error> {
    let Sweep { lap, last } = changes.sweep;
    let Stamp { monotonic_ms, latest_unix_ms } = stamp;
    let head = Head { monotonic_ms, latest_unix_ms, lap, last_swept: last.map(|id| id.0) };

    let mut transaction = database.begin_write()?;
    // Otherwise damage to the latest save would pass for a crash during it.
    transaction.set_two_phase_commit(true);
    transaction.open_table(FORMAT)?.insert((), VERSION)?;
    transaction.open_table(HEAD)?.insert((), &encode(&head)[..])?;
    {
        let mut rows = transaction.open_table(RECORDS)?;
        let mut number = rows.last()?.map_or(0, |(key, _)| key.value().1);
        rows.retain_in(..(lap.saturating_sub(1), 0), |_, _| false)?;
        let mut records = changes.buckets.iter().map(Record::of).peekable();
        while records.peek().is_some() {
            let row: Vec<_> = records.by_ref().take(RECORDS_IN_A_ROW).collect();
            number += 1;
            rows.insert((lap, number), &encode(&row)[..])?;
        }
    }
    Ok(transaction.commit()?)
}

/// Reads a copy, because opening a database repairs it, and a refused file must stay as it is.
pub fn read(file: Vec<u8>) -> Result<Saved, StateError> {
    let damaged = |error: Box<dyn std::error::Error>| StateError::Damaged(error.to_string());
    let database = open_copy(file).map_err(damaged)?;
    match version(&database).map_err(damaged)? {
        VERSION => contents(&database).map_err(damaged),
        other => Err(StateError::Newer(other)),
    }
}

/// Whatever goes wrong with a copy in memory is the file's fault.
type Reading<T> = Result<T, Box<dyn std::error::Error>>;

fn open_copy(file: Vec<u8>) -> Reading<Database> {
    if file.is_empty() {
        return Err("it is empty".into());
    }
    let copy = InMemoryBackend::new();
    copy.set_len(file.len() as u64)?;
    copy.write(0, &file)?;
    Ok(builder().set_check_integrity_on_open(true).create_with_backend(copy)?)
}

fn version(database: &Database) -> Reading<u32> {
    let table = database.begin_read()?.open_table(FORMAT)?;
    Ok(table.get(())?.ok_or("it has no version")?.value())
}

fn contents(database: &Database) -> Reading<Saved> {
    let transaction = database.begin_read()?;
    let (head, rows) = (transaction.open_table(HEAD)?, transaction.open_table(RECORDS)?);
    let head: Head = postcard::from_bytes(head.get(())?.ok_or("it has no head")?.value())?;
    let mut saved = Saved {
        stamp: Stamp { monotonic_ms: head.monotonic_ms, latest_unix_ms: head.latest_unix_ms },
        sweep: Sweep { lap: head.lap, last: head.last_swept.map(Id) },
        ..Saved::default()
    };
    for row in rows.iter()? {
        for record in postcard::from_bytes::<Vec<Record>>(row?.1.value())? {
            let rate = Rate { limit: record.limit, window_ms: record.window_ms };
            let bucket = Bucket::new(rate, record.debt, record.updated_ms);
            let bucket = bucket.ok_or("a bucket owes more than it holds")?;
            if bucket.expiry_ms() > head.monotonic_ms {
                saved.buckets.insert(Id(record.id), bucket);
            }
        }
    }
    Ok(saved)
}

impl Record {
    fn of((id, bucket): (&Id, &Bucket)) -> Self {
        let Bucket { rate: Rate { limit, window_ms }, debt, updated_ms } = *bucket;
        Self { id: id.0, limit, window_ms, debt, updated_ms }
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("plain numbers always encode")
}

#[cfg(test)]
mod tests;
