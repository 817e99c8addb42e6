//! The region itself, before any worker has joined it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::quality::FixedState;
use ratelimitly_proto::Id;
use ratelimitly_shm::Region;

use crate::layout::{Layout, VERSION, word};
use crate::table::{Record, Table};

#[derive(Clone)]
pub struct Memory {
    pub(crate) region: Arc<Region>,
    pub(crate) layout: Layout,
    pub(crate) hasher: FixedState,
    size: usize,
}

impl Memory {
    /// What the kernel calls its descriptor.
    pub const NAME: &str = Region::NAME;
    pub const MIN_SIZE: usize = 1 << 20;
    pub const DEFAULT_SIZE: usize = 32 << 20;
    pub const MAX_SIZE: usize = 16 << 30;

    /// Processes that are forked later share it. A secret `seed` keeps clients from choosing buckets that collide.
    pub fn new(size: usize, seed: u64) -> io::Result<Self> {
        Self::of(size, seed, |words| Region::new(size, words, VERSION))
    }

    /// The memory in the unused end of a shared mapping: see [`Region::adopt`].
    pub fn adopt(end: usize, size: usize, seed: u64) -> io::Result<Self> {
        Self::of(size, seed, |words| Region::adopt(end, size, words, VERSION))
    }

    /// The memory of a running nginx, through one of its processes' descriptors.
    pub fn open(file: File) -> io::Result<Self> {
        let size = file.metadata()?.len() as usize;
        Self::of(size, 0, |words| Region::open(file, size, words, VERSION))
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The table of accounts, and one for a few records about their sweeps. The engine defines both.
    pub fn account_tables<A: Record, S: Record>(&self) -> (Table<A>, Table<S>) {
        (Table::new(self.layout.accounts, self), Table::new(self.layout.sweeps, self))
    }

    /// The table of what is still to be told to our own servers, which the engine defines too.
    pub fn adjustment_table<A: Record>(&self) -> Table<A> {
        Table::new(self.layout.adjustments, self)
    }

    /// The tables of gradual guards and of their tenants, which the engine defines too.
    pub fn shedding_tables<G: Record, T: Record>(&self) -> (Table<G>, Table<T>) {
        (Table::new(self.layout.gates, self), Table::new(self.layout.tenants, self))
    }

    pub fn was_joined(&self) -> bool {
        self.region.has_had_seats()
    }

    /// Notes that it takes the place of a memory of another size, for one worker to tell.
    pub fn note_resize(&self, old_size: usize) {
        self.word(word::OLD_SIZE).store(old_size as u64, Ordering::Relaxed);
    }

    pub fn take_resize(&self) -> Option<usize> {
        Some(self.word(word::OLD_SIZE).swap(0, Ordering::Relaxed) as usize).filter(|&size| size > 0)
    }

    /// Of a master's several memories, its workers use the one for which this is greatest.
    pub fn rank(&self) -> (u64, usize) {
        (self.word(word::RANK).load(Ordering::Relaxed), self.size)
    }

    pub fn set_rank(&self, rank: u64) {
        self.word(word::RANK).store(rank, Ordering::Relaxed);
    }

    /// Notes the directive file that its nginx has loaded, so that the command can find it.
    pub fn note_source(&self, file: &Path) {
        self.word(word::SOURCE).store(fingerprint(file), Ordering::Relaxed);
    }

    pub fn has_source(&self, file: &Path) -> bool {
        self.word(word::SOURCE).load(Ordering::Relaxed) == fingerprint(file)
    }

    pub(crate) fn word(&self, index: usize) -> &AtomicU64 {
        &self.region.words()[index]
    }

    fn of(
        size: usize,
        seed: u64,
        map: impl FnOnce(usize) -> io::Result<Region>,
    ) -> io::Result<Self> {
        if !(Self::MIN_SIZE..=Self::MAX_SIZE).contains(&size) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it must be from 1m to 16g"));
        }
        let layout = Layout::of(size);
        let region = Arc::new(map(layout.words)?);
        // The first process to come chooses it.
        let (word, order) = (&region.words()[word::SEED], Ordering::Relaxed);
        let _ = word.compare_exchange(0, seed | 1, order, order);
        Ok(Self { hasher: FixedState::with_seed(word.load(order)), region, layout, size })
    }
}

fn fingerprint(file: &Path) -> u64 {
    let path = file.canonicalize().unwrap_or_else(|_| file.into());
    u128::from_le_bytes(Id::of(&path.to_string_lossy()).0) as u64
}
