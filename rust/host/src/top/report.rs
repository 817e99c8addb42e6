//! The lists as `top()` serves them, and as the command merges them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bstr::ByteSlice;
use ratelimitly_proto::Id;
use serde::{Deserialize, Serialize};

use super::{Set, Zone};
use crate::memory::Memory;
use crate::moment::Moment;

/// A zone lists so many of its busiest buckets, and beside them as many of the most refused.
const LISTED: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Busiest {
    /// Each list has the busiest first.
    pub zones: BTreeMap<String, Vec<Busy>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Busy {
    pub bucket: String,
    pub id: String,
    pub requests: u64,
    pub refused: u64,
    pub per_second: f64,
}

/// A bucket's bytes as text, with escapes for ASCII's controls and for what is not UTF-8.
pub fn readable(bucket: &[u8]) -> String {
    let words = bucket.split(|&byte| byte == b' ').map(|word| word.escape_bytes().to_string());
    words.collect::<Vec<_>>().join(" ")
}

impl Memory {
    /// It takes the lock for one set of rows at a time.
    pub fn busiest(&self, now: Moment) -> Busiest {
        let (places, mut rows) = (self.layout.top, BTreeMap::<_, Vec<_>>::new());
        for index in 0..places.sets {
            let (mut set, slice) = {
                let top = self.top(now);
                (*top.get::<Set>(places.set(index)), top.slice)
            };
            set.age(slice);
            for (_, row) in set
                .tags
                .into_iter()
                .zip(set.rows)
                .filter(|(tag, row)| *tag != 0 && !row.bucket.is_empty())
            {
                rows.entry((row.counts.zone as usize).min(places.zones - 1)).or_default().push(row);
            }
        }
        let mut busiest = Busiest::default();
        for (zone, mut rows) in rows {
            rows.sort_by_cached_key(|row| Reverse(row.counts.requests.total()));
            let mut others = rows.split_off(LISTED.min(rows.len()));
            others.retain(|row| row.counts.refused.total() > 0);
            others.sort_by_cached_key(|row| Reverse(row.counts.refused.total()));
            let listed = rows.iter().chain(others.iter().take(LISTED)).map(|row| {
                // Another worker may have read the clock after this one.
                let age_ms =
                    ((now.as_ms() as u32).wrapping_sub(row.counts.since_ms) as i32).unsigned_abs();
                let per_second = row.counts.requests.per_second(now.as_ms(), age_ms.into());
                Busy {
                    bucket: readable(row.bucket.bytes()),
                    id: Id(row.counts.id).to_string(),
                    requests: row.counts.requests.total().into(),
                    refused: row.counts.refused.total().min(row.counts.requests.total()).into(),
                    per_second: (per_second * 100.0).round() / 100.0,
                }
            });
            let name = self.top(now).get::<Zone>(places.zone(zone)).name;
            busiest.add(name.bytes().to_str_lossy().into(), listed);
        }
        busiest
    }
}

impl Busiest {
    /// Adds another host's counts to those of the same IDs.
    pub fn merge(&mut self, other: Self) {
        other.zones.into_iter().for_each(|(zone, buckets)| self.add(zone, buckets));
    }

    fn add(&mut self, zone: String, buckets: impl IntoIterator<Item = Busy>) {
        let list = self.zones.entry(zone).or_default();
        list.extend(buckets);
        list.sort_by(|a, b| a.id.cmp(&b.id));
        list.dedup_by(|other, kept| {
            let is_same = other.id == kept.id;
            if is_same {
                kept.requests = kept.requests.saturating_add(other.requests);
                kept.refused = kept.refused.saturating_add(other.refused);
                kept.per_second += other.per_second;
            }
            is_same
        });
        list.sort_by_key(|busy| Reverse(busy.requests));
    }
}
