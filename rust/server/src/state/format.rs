//! The state file: a redb database whose values are in postcard's encoding. redb gives every page
//! a checksum and makes each save atomic.
//!
//! This format is released. A change needs a new [`VERSION`], and must go on reading this one.

use ratelimitly_proto::{Id, Rate};
use ratelimitly_store::Bucket;
use redb::{
    Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, TableHandle,
};
use serde::{Deserialize, Serialize};

use super::changes::Sweep;
use super::overlay::Overlay;
use super::{Saved, StateError};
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
pub fn write<'a>(
    database: &Database,
    buckets: impl Iterator<Item = (&'a Id, &'a Bucket)>,
    Sweep { lap, last }: Sweep,
    stamp: Stamp,
) -> Result<(), redb::Error> {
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
        let mut records = buckets.map(Record::of).peekable();
        while records.peek().is_some() {
            let row: Vec<_> = records.by_ref().take(RECORDS_IN_A_ROW).collect();
            number += 1;
            rows.insert((lap, number), &encode(&row)[..])?;
        }
    }
    Ok(transaction.commit()?)
}

pub fn read(file: impl StorageBackend) -> Result<Saved, StateError> {
    contents(&open_unchanged(file)?)
}

/// Checks every page's checksum, and loads nothing.
pub fn verify(file: impl StorageBackend) -> Result<(), StateError> {
    open_unchanged(file).map(drop)
}

/// Opening a database repairs it, and a file that is refused must stay as it is.
fn open_unchanged(file: impl StorageBackend) -> Result<Database, StateError> {
    if file.len().map_err(refusal)? == 0 {
        return Err(damaged("it is empty"));
    }
    let opened =
        builder().set_check_integrity_on_open(true).create_with_backend(Overlay::new(file)?);
    let database = opened.map_err(refusal)?;
    match version(&database).map_err(refusal)? {
        Some(VERSION) => Ok(database),
        Some(other) => Err(StateError::Newer(other)),
        None => Err(damaged("it has no version")),
    }
}

fn version(database: &Database) -> Result<Option<u32>, redb::Error> {
    Ok(database.begin_read()?.open_table(FORMAT)?.get(())?.map(|version| version.value()))
}

/// Tells damage from the other reasons for which redb cannot read a file.
fn refusal(error: impl Into<redb::Error>) -> StateError {
    match error.into() {
        redb::Error::Io(error) if error.raw_os_error().is_some() => StateError::Io(error),
        redb::Error::UpgradeRequired(version) => {
            StateError::OtherRedbFormat(format!("the older version {version}"))
        }
        // redb has no error of its own for a newer format.
        redb::Error::Corrupted(text) if text.contains("file format version") => {
            StateError::OtherRedbFormat(text)
        }
        redb::Error::TableDoesNotExist(name) if name == FORMAT.name() => StateError::Foreign,
        other => damaged(other),
    }
}

fn damaged(cause: impl ToString) -> StateError {
    StateError::Damaged(cause.to_string())
}

fn contents(database: &Database) -> Result<Saved, StateError> {
    let transaction = database.begin_read().map_err(refusal)?;
    let heads = transaction.open_table(HEAD).map_err(refusal)?;
    let rows = transaction.open_table(RECORDS).map_err(refusal)?;
    let head = heads.get(()).map_err(refusal)?.ok_or_else(|| damaged("it has no head"))?;
    let head: Head = postcard::from_bytes(head.value()).map_err(damaged)?;
    let mut saved = Saved {
        stamp: Stamp { monotonic_ms: head.monotonic_ms, latest_unix_ms: head.latest_unix_ms },
        sweep: Sweep { lap: head.lap, last: head.last_swept.map(Id) },
        ..Saved::default()
    };
    for row in rows.iter().map_err(refusal)? {
        let (_, row) = row.map_err(refusal)?;
        for record in postcard::from_bytes::<Vec<Record>>(row.value()).map_err(damaged)? {
            let rate = Rate { limit: record.limit, window_ms: record.window_ms };
            let bucket = Bucket::new(rate, record.debt, record.updated_ms);
            let bucket = bucket.filter(|bucket| bucket.used() <= rate.limit);
            let bucket = bucket.ok_or_else(|| damaged("a bucket owes more than it holds"))?;
            if bucket.expiry_ms() > head.monotonic_ms {
                saved.buckets.insert(Id(record.id), bucket);
            } else {
                saved.buckets.remove(Id(record.id));
            }
        }
    }
    Ok(saved)
}

impl Record {
    fn of((id, bucket): (&Id, &Bucket)) -> Self {
        let (Rate { limit, window_ms }, debt, updated_ms) = bucket.parts();
        Self { id: id.0, limit, window_ms, debt, updated_ms }
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("plain numbers always encode")
}

#[cfg(test)]
mod tests;
