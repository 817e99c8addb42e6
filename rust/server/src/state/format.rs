//! The state file: a redb database whose values are in postcard's encoding. redb gives every page
//! a checksum and makes each save atomic.
//!
//! This format is released. A change needs a new [`VERSION`], and must go on reading every earlier one.
//! Version 1 has only the buckets. Version 2 adds a table of rows for each other kind, and their sweeps.

mod rows;

use ratelimitly_proto::Id;
use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition,
    TableError, TableHandle,
};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::changes::Sweep;
use super::overlay::Overlay;
use super::{Saved, StateError};
use crate::clock::Stamp;
use crate::records::{Kind, Record};

pub const VERSION: u32 = 2;

const FORMAT: TableDefinition<(), u32> = TableDefinition::new("ratelimitly");
const HEAD: TableDefinition<(), &[u8]> = TableDefinition::new("head");
/// By the name of their table. The head has that of the buckets.
const SWEEPS: TableDefinition<&str, SavedSweep> = TableDefinition::new("sweeps");

/// redb rounds a value's room up to a power of two, and this many buckets nearly fill 16 KiB.
const RECORDS_IN_A_ROW: usize = 448;
const CACHE_BYTES: usize = 4 << 20;

/// The lap, and the last ID that it has swept.
type SavedSweep = (u64, Option<[u8; 16]>);

/// As of the latest save.
#[derive(Serialize, Deserialize)]
struct Head {
    monotonic_ms: u64,
    latest_unix_ms: u64,
    lap: u64,
    last_swept: Option<[u8; 16]>,
}

/// Rows, by the sweep's lap and a number that rises.
fn rows_of(kind: Kind) -> TableDefinition<'static, (u64, u64), &'static [u8]> {
    TableDefinition::new(match kind {
        Kind::Buckets => "records",
        Kind::Quotas => "quotas",
        Kind::Marks => "marks",
        Kind::Overrides => "overrides",
        Kind::Charges => "charges",
        Kind::Operations => "operations",
    })
}

pub fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

/// Adds one save, and drops those that the sweeps have made needless. `table` gives what is to be
/// saved of each, and how far its sweep has come.
pub fn write<R: Iterator<Item = (Id, Record)>>(
    database: &Database,
    table: impl Fn(Kind) -> (R, Sweep),
    Stamp { monotonic_ms, latest_unix_ms }: Stamp,
) -> Result<(), redb::Error> {
    let mut transaction = database.begin_write()?;
    // Otherwise damage to the latest save would pass for a crash during it.
    transaction.set_two_phase_commit(true);
    transaction.open_table(FORMAT)?.insert((), VERSION)?;
    for &kind in Kind::VARIANTS {
        let (records, Sweep { lap, last }) = table(kind);
        let (mut records, last_swept) = (records.peekable(), last.map(|id| id.0));
        if kind == Kind::Buckets {
            let head = Head { monotonic_ms, latest_unix_ms, lap, last_swept };
            transaction.open_table(HEAD)?.insert((), &encode(&head)[..])?;
        } else if records.peek().is_some() {
            transaction.open_table(SWEEPS)?.insert(rows_of(kind).name(), (lap, last_swept))?;
        } else {
            continue;
        }
        let mut rows = transaction.open_table(rows_of(kind))?;
        let mut number = rows.last()?.map_or(0, |(key, _)| key.value().1);
        rows.retain_in(..(lap.saturating_sub(1), 0), |_, _| false)?;
        while records.peek().is_some() {
            number += 1;
            rows.insert((lap, number), &rows::write(records.by_ref().take(RECORDS_IN_A_ROW))[..])?;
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
        Some(1..=VERSION) => Ok(database),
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
    let head = heads.get(()).map_err(refusal)?.ok_or_else(|| damaged("it has no head"))?;
    let Head { monotonic_ms, latest_unix_ms, lap, last_swept } =
        postcard::from_bytes(head.value()).map_err(damaged)?;
    let mut saved = Saved { stamp: Stamp { monotonic_ms, latest_unix_ms }, ..Saved::default() };
    for &kind in Kind::VARIANTS {
        let sweep = match kind {
            Kind::Buckets => Some((lap, last_swept)),
            _ => sweep_of(&transaction, kind).map_err(refusal)?,
        };
        let Some((lap, last)) = sweep else { continue };
        saved.sweeps[kind as usize] = Sweep { lap, last: last.map(Id) };
        for row in
            transaction.open_table(rows_of(kind)).map_err(refusal)?.iter().map_err(refusal)?
        {
            for (id, record) in rows::read(kind, row.map_err(refusal)?.1.value())? {
                saved.records.load(kind, id, record, monotonic_ms);
            }
        }
    }
    Ok(saved)
}

/// `None` if no record of the kind has ever been saved.
fn sweep_of(file: &ReadTransaction, kind: Kind) -> Result<Option<SavedSweep>, redb::Error> {
    match file.open_table(SWEEPS) {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        sweeps => Ok(sweeps?.get(rows_of(kind).name())?.map(|sweep| sweep.value())),
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("numbers and text always encode")
}

#[cfg(test)]
mod tests;
