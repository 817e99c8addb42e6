//! Copying a state file into a store.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ratelimitly_proto::Id;
use ratelimitly_server::{self as server, Clock, Kind, RECEIPT_KEPT_MS, Saved};
use ratelimitly_store::{Bucket, Marks, Override};
use redis::{Connection, Pipeline, RedisResult};

use crate::address::Settings;
use crate::batch::Batch;
use crate::primary::Finder;
use crate::record::{Record, write_doubles};
use crate::script::{Caller, Error};

/// One transaction holds a whole state file.
const PATIENCE: Duration = Duration::from_secs(120);
/// As in keys.lua.
const LONGEST_MS: u64 = 4000 * 86_400_000;

/// Copies all or nothing, and returns the store's warnings. It replaces no count that the store has.
pub fn import(saved: &Saved, settings: Settings) -> Result<Vec<String>, Error> {
    let settings = Arc::new(settings);
    let (primary, description) = Finder::new(settings.clone()).find()?;
    let copy = || {
        let connection = &mut settings.connect(&primary)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        connection.set_write_timeout(Some(PATIENCE))?;
        let store_ms = Caller::new(&settings).call(connection, &Batch::default(), None)?.now_ms;
        let own_ms = Clock::resume(saved.stamp).now().monotonic_ms;
        copy(saved, &settings, connection, own_ms, store_ms)
    };
    match copy().map_err(|error| Error::of(&error, &primary, &settings))? {
        0 => Ok(description.warnings),
        known => Err(Error::Refused(format!(
            "nothing was copied, because {primary} already counts {known} of these buckets; copy before \
             any server uses the store, or give another --store-prefix"
        ))),
    }
}

/// Returns how many of the buckets the store has already, in which case nothing is copied.
fn copy(
    saved: &Saved,
    settings: &Settings,
    connection: &mut Connection,
    own_ms: u64,
    store_ms: u64,
) -> RedisResult<usize> {
    let (mut records, mut writes) = (HashMap::<Id, Record>::new(), redis::pipe());
    let clocks = Clocks { own_ms, store_ms };
    for (kind, id, part) in saved.records() {
        let server::Record::Receipt(receipt) = part else {
            clocks.add(part, records.entry(id).or_default());
            continue;
        };
        let (mut value, letter) = (Vec::new(), if kind == Kind::Charges { 'c' } else { 'o' });
        write_doubles([receipt.unix_ms], &mut value);
        value.push(receipt.is_cancelled.into());
        writes
            .pset_ex(settings.key(format_args!("{letter}:{id}")), value, RECEIPT_KEPT_MS)
            .ignore();
    }

    let mut checks = redis::pipe();
    for (id, mut record) in records {
        let left_ms = record.keep_live(store_ms).saturating_sub(store_ms);
        if left_ms > 0 {
            let key = settings.record_key(id);
            checks.exists(&key);
            writes.pset_ex(key, record.write(), left_ms.min(LONGEST_MS)).ignore();
            list(id, &record, store_ms, settings, &mut writes);
        }
    }
    let known = match checks.is_empty() {
        true => 0,
        false => checks.query::<Vec<usize>>(connection)?.into_iter().sum(),
    };
    if known == 0 && !writes.is_empty() {
        writes.atomic().exec(connection)?;
    }
    Ok(known)
}

/// Adds it to the list of bans and overrides, if it has either.
fn list(id: Id, record: &Record, now_ms: u64, settings: &Settings, writes: &mut Pipeline) {
    let until_ms =
        record.marks.map(|it| it.banned_until_ms).max(record.overridden.map(|it| it.until_ms));
    let Some(until_ms) = until_ms.filter(|&until_ms| until_ms > now_ms) else { return };
    for (name, score) in [("listed", 0), ("ends", until_ms)] {
        writes.zadd(settings.key(name), id.to_string(), score).ignore();
        writes.pexpire(settings.key(name), LONGEST_MS as i64).ignore();
    }
}

/// One moment, by the state file's own time and by the store's.
struct Clocks {
    own_ms: u64,
    store_ms: u64,
}

impl Clocks {
    fn add(&self, part: server::Record, record: &mut Record) {
        match part {
            server::Record::Bucket(bucket) => record.bucket = self.bucket(bucket),
            server::Record::Quota(quota) => record.quota = Some(quota),
            server::Record::Marks(it) => {
                let [banned_until_ms, kept_until_ms, reset_ms] =
                    [it.banned_until_ms, it.kept_until_ms, it.reset_ms].map(|ms| self.time(ms));
                record.marks = Some(Marks { banned_until_ms, kept_until_ms, reset_ms, ..it });
            }
            server::Record::Override(both) => {
                let (it, note) = *both;
                let bucket = it.bucket.and_then(|bucket| self.bucket(bucket));
                record.overridden =
                    Some(Override { until_ms: self.time(it.until_ms), bucket, ..it });
                record.note = note.into();
            }
            server::Record::Receipt(_) => {}
        }
    }

    fn bucket(&self, bucket: Bucket) -> Option<Bucket> {
        let (rate, spent, updated_ms) = bucket.parts();
        Bucket::new(rate, spent, self.time(updated_ms))
    }

    /// 0 stays "never".
    fn time(&self, ms: u64) -> u64 {
        if ms == 0 { 0 } else { ms.saturating_add(self.store_ms).saturating_sub(self.own_ms) }
    }
}
