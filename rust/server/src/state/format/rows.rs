//! Records as the file has them. A row is a list of one kind of them, in postcard's encoding.
//!
//! These types are the released format. They repeat the store's own, so that those can change.

use ratelimitly_proto::{Effect, Id, Period, Rate};
use ratelimitly_store::{Bucket, Marks, Override, Quota};
use serde::{Deserialize, Serialize};

use super::{damaged, encode};
use crate::records::{Kind, Receipt, Record};
use crate::state::StateError;

#[derive(Serialize, Deserialize)]
struct SavedBucket {
    limit: u32,
    window_ms: u32,
    debt: u64,
    updated_ms: u64,
}

/// Since version 2. In the table of buckets, a record is a bare [`SavedBucket`].
#[derive(Serialize, Deserialize)]
enum Saved {
    Quota {
        start_s: u32,
        end_s: u32,
        limit: u32,
        used: u64,
        top_up: u64,
        generation: u32,
    },
    Marks {
        banned_until_ms: u64,
        kept_until_ms: u64,
        reset_ms: u64,
        top_up: u32,
    },
    Override {
        until_ms: u64,
        effect: SavedEffect,
        bucket: Option<SavedBucket>,
        note: String,
    },
    Receipt {
        made_ms: u64,
        unix_ms: u64,
        expiry_ms: u64,
        is_cancelled: bool,
    },
    /// Never in the file.
    Bucket(SavedBucket),
}

#[derive(Serialize, Deserialize)]
enum SavedEffect {
    Block,
    Allow,
    Rate { limit: u32, window_ms: u32 },
}

pub fn write(records: impl Iterator<Item = (Id, Record)>) -> Vec<u8> {
    let (mut buckets, mut others) = (Vec::new(), Vec::new());
    for (Id(id), record) in records {
        match Saved::from(record) {
            Saved::Bucket(bucket) => buckets.push((id, bucket)),
            other => others.push((id, other)),
        }
    }
    if others.is_empty() { encode(&buckets) } else { encode(&others) }
}

pub fn read(kind: Kind, row: &[u8]) -> Result<Vec<(Id, Record)>, StateError> {
    let saved: Vec<([u8; 16], Saved)> = match kind {
        Kind::Buckets => postcard::from_bytes(row)
            .map(|row: Vec<_>| row.into_iter().map(|(id, it)| (id, Saved::Bucket(it))).collect()),
        _ => postcard::from_bytes(row),
    }
    .map_err(damaged)?;
    saved.into_iter().map(|(id, saved)| Ok((Id(id), saved.try_into()?))).collect()
}

impl From<Record> for Saved {
    fn from(record: Record) -> Self {
        match record {
            Record::Bucket(bucket) => Self::Bucket(bucket.into()),
            Record::Quota(Quota {
                period: Period { start_s, end_s },
                limit,
                used,
                top_up,
                generation,
            }) => Self::Quota { start_s, end_s, limit, used, top_up, generation },
            Record::Marks(Marks { banned_until_ms, kept_until_ms, reset_ms, top_up }) => {
                Self::Marks { banned_until_ms, kept_until_ms, reset_ms, top_up }
            }
            Record::Override(noted) => {
                let (Override { until_ms, effect, bucket }, note) = *noted;
                let effect = match effect {
                    Effect::Block => SavedEffect::Block,
                    Effect::Allow => SavedEffect::Allow,
                    Effect::Rate(Rate { limit, window_ms }) => {
                        SavedEffect::Rate { limit, window_ms }
                    }
                };
                Self::Override {
                    until_ms,
                    effect,
                    bucket: bucket.map(Into::into),
                    note: note.into(),
                }
            }
            Record::Receipt(Receipt { made_ms, unix_ms, expiry_ms, is_cancelled }) => {
                Self::Receipt { made_ms, unix_ms, expiry_ms, is_cancelled }
            }
        }
    }
}

impl TryFrom<Saved> for Record {
    type Error = StateError;

    fn try_from(saved: Saved) -> Result<Self, StateError> {
        Ok(match saved {
            Saved::Bucket(bucket) => Self::Bucket(bucket.try_into()?),
            Saved::Quota { start_s, end_s, limit, used, top_up, generation } => {
                Self::Quota(Quota {
                    period: Period { start_s, end_s },
                    limit,
                    used,
                    top_up,
                    generation,
                })
            }
            Saved::Marks { banned_until_ms, kept_until_ms, reset_ms, top_up } => {
                Self::Marks(Marks { banned_until_ms, kept_until_ms, reset_ms, top_up })
            }
            Saved::Override { until_ms, effect, bucket, note } => {
                let effect = match effect {
                    SavedEffect::Block => Effect::Block,
                    SavedEffect::Allow => Effect::Allow,
                    SavedEffect::Rate { limit, window_ms } => {
                        Effect::Rate(Rate { limit, window_ms })
                    }
                };
                let bucket = bucket.map(TryInto::try_into).transpose()?;
                Self::Override((Override { until_ms, effect, bucket }, note.into()).into())
            }
            Saved::Receipt { made_ms, unix_ms, expiry_ms, is_cancelled } => {
                Self::Receipt(Receipt { made_ms, unix_ms, expiry_ms, is_cancelled })
            }
        })
    }
}

impl From<Bucket> for SavedBucket {
    fn from(bucket: Bucket) -> Self {
        let (Rate { limit, window_ms }, debt, updated_ms) = bucket.parts();
        Self { limit, window_ms, debt, updated_ms }
    }
}

impl TryFrom<SavedBucket> for Bucket {
    type Error = StateError;

    fn try_from(
        SavedBucket { limit, window_ms, debt, updated_ms }: SavedBucket,
    ) -> Result<Self, StateError> {
        Self::new(Rate { limit, window_ms }, debt, updated_ms)
            .ok_or_else(|| damaged("a bucket has no rate"))
    }
}
