//! Named counters. Adding to one takes no lock, and none is ever forgotten: a counter that vanished
//! would look like a quiet day.
//!
//! They lie in a list that only grows. Its first word is its length in words, and each entry is the
//! count, the name's length, and the name.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use foldhash::HashMap;

use crate::host::Host;
use crate::layout::word;

/// It is good in any worker, for as long as the memory lasts.
#[derive(Clone, Copy, Debug)]
pub struct Counter(usize);

/// As much of the list as this worker has read.
#[derive(Default)]
pub(crate) struct KnownCounters {
    by_name: HashMap<Box<[u8]>, Counter>,
    words: usize,
}

impl Host {
    /// Finds or makes the counter. `None` if there is no room. The caller must not hold the lock.
    pub fn counter(&self, name: &[u8]) -> Option<Counter> {
        let mut known = self.counters.borrow_mut();
        if let Some(&counter) = known.by_name.get(name) {
            return Some(counter);
        }
        let (length, list) = self.list();
        let _lock = self.memory.region.lock();
        known.catch_up(length, list);
        if !known.by_name.contains_key(name) {
            let entry = list.get(known.words..known.words + 2 + name.len().div_ceil(8))?;
            entry[1].store(name.len() as u64, Relaxed);
            for (word, bytes) in entry[2..].iter().zip(name.chunks(8)) {
                word.store(
                    bytes.iter().rfold(0, |rest, &byte| rest << 8 | u64::from(byte)),
                    Relaxed,
                );
            }
            length.store((known.words + entry.len()) as u64, Release);
            known.catch_up(length, list);
        }
        known.by_name.get(name).copied()
    }

    pub fn add(&self, counter: Counter, amount: u64) {
        self.list().1[counter.0].fetch_add(amount, Relaxed);
    }

    /// Every counter, by name.
    pub fn counts(&self) -> Vec<(Box<[u8]>, u64)> {
        let (mut known, (length, list)) = (self.counters.borrow_mut(), self.list());
        known.catch_up(length, list);
        let mut counts: Vec<_> = known
            .by_name
            .iter()
            .map(|(name, counter)| (name.clone(), list[counter.0].load(Relaxed)))
            .collect();
        counts.sort_unstable();
        counts
    }

    fn list(&self) -> (&AtomicU64, &[AtomicU64]) {
        let words = &self.memory.region.words()[word::COUNTERS..];
        (&words[0], &words[1..])
    }
}

impl KnownCounters {
    fn catch_up(&mut self, length: &AtomicU64, list: &[AtomicU64]) {
        let end = length.load(Acquire) as usize;
        while self.words < end {
            let size = list[self.words + 1].load(Relaxed) as usize;
            let bytes =
                list[self.words + 2..].iter().flat_map(|word| word.load(Relaxed).to_le_bytes());
            self.by_name.insert(bytes.take(size).collect(), Counter(self.words));
            self.words += 2 + size.div_ceil(8);
        }
    }
}
