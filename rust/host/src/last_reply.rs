//! When the servers last answered any worker.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;

use crate::layout::word;
use crate::memory::Memory;
use crate::moment::Moment;
use crate::table::scale;

/// A word's low bits are the time in milliseconds, and the rest say whose it is.
const TIME: u64 = (1 << 42) - 1;

/// One word, which any thread may use. Connections that hash to the same word take it from each other.
pub struct LastReply {
    memory: Memory,
    index: usize,
    owner: u64,
}

impl LastReply {
    /// Workers that give an equal `name` share it.
    pub fn new(memory: &Memory, name: impl Hash) -> Self {
        let hash = memory.hasher.hash_one(name);
        let index = word::LAST_REPLIES.start + scale(hash, word::LAST_REPLIES.len());
        Self { memory: memory.clone(), index, owner: hash << TIME.count_ones() }
    }

    pub fn get(&self) -> Option<Moment> {
        let word = self.memory.word(self.index).load(Relaxed);
        (word != 0 && word & !TIME == self.owner).then(|| Moment::from_ms(word & TIME))
    }

    pub fn note(&self, arrived: Moment) {
        if self.get().is_none_or(|latest| latest.as_ms() < arrived.as_ms()) {
            self.memory.word(self.index).store(self.owner | arrived.as_ms(), Relaxed);
        }
    }
}
