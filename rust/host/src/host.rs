//! One worker's hold on the memory.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering;

use foldhash::HashMap;
use ratelimitly_proto::Id;
use ratelimitly_shm::{Seat, SeatId, Transaction};
use ratelimitly_store::Quota;

use crate::buckets::StoredBucket;
use crate::controls::Controls;
use crate::counters::KnownCounters;
use crate::layout::{CLOCK, word};
use crate::memory::Memory;
use crate::moment::Moment;
use crate::reservations::Reserved;
use crate::table::Table;
use crate::trackers::Chunk;

/// Make it after the fork. To the other workers, dropping it is the same as dying.
pub struct Host {
    pub(crate) memory: Memory,
    pub(crate) buckets: Table<StoredBucket>,
    pub(crate) controls: Controls,
    pub(crate) trackers: Table<Chunk>,
    pub(crate) reservations: Table<Reserved>,
    pub(crate) counters: RefCell<KnownCounters>,
    /// Only [`Self::for_replay`] has them.
    pub(crate) quotas: Option<RefCell<HashMap<Id, Quota>>>,
    seat: Seat,
}

/// The memory behind the lock. What is done through it takes effect whole or not at all, even if
/// the worker is killed.
pub struct Locked<'a> {
    pub(crate) host: &'a Host,
    pub(crate) transaction: Transaction<'a>,
    /// It never steps back from one holder of the lock to the next.
    pub(crate) now_ms: u64,
}

impl Host {
    pub fn join(memory: &Memory) -> Self {
        let layout = memory.layout;
        let reservations = Table::new(layout.reservations, memory);
        release_for_the_dead(memory, &reservations);
        Self {
            buckets: Table::new(layout.buckets, memory),
            controls: Controls::new(memory),
            trackers: Table::new(layout.trackers, memory),
            reservations,
            counters: RefCell::default(),
            quotas: None,
            seat: memory.region.take_seat().expect("there is a seat for all that nginx can start"),
            memory: memory.clone(),
        }
    }

    /// A host that lives in this process alone, and so may keep quotas too. Its wall clock is the
    /// time since [`Moment::BOOT`].
    pub fn for_replay(memory: &Memory) -> Self {
        Self { quotas: Some(RefCell::default()), ..Self::join(memory) }
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The caller must not hold the lock already.
    pub fn lock(&self, now: Moment) -> Locked<'_> {
        let mut transaction = self.memory.region.lock();
        let latest_ms = *transaction.get::<u64>(CLOCK);
        if now.as_ms() > latest_ms {
            *transaction.get_mut(CLOCK) = now.as_ms();
        }
        Locked { host: self, transaction, now_ms: now.as_ms().max(latest_ms) }
    }

    /// Names this worker to the others.
    pub fn seat(&self) -> SeatId {
        self.seat.id()
    }

    /// It goes on saying so of a dead worker until [`Self::maintain`] has run in any other.
    pub fn is_alive(&self, worker: SeatId) -> bool {
        self.memory.region.is_seated(worker)
    }

    /// Releases what dead workers had in progress. Call it a few times a second.
    pub fn maintain(&self) {
        release_for_the_dead(&self.memory, &self.reservations);
    }

    /// Says that this worker will finish its requests and go.
    pub fn note_leaving(&self) {
        self.seat.note_leaving();
    }

    /// How many workers have gone without saying so.
    pub fn kills(&self) -> u32 {
        self.memory.word(word::KILLS).load(Ordering::Relaxed) as u32
    }

    /// Whether any worker has [noted](Self::note_final_cost) one, so that any bucket may be in debt.
    pub fn has_final_costs(&self) -> bool {
        self.memory.word(word::HAS_FINAL_COSTS).load(Ordering::Relaxed) != 0
    }

    pub fn note_final_cost(&self) {
        if !self.has_final_costs() {
            self.memory.word(word::HAS_FINAL_COSTS).store(1, Ordering::Relaxed);
        }
    }

    /// No other worker or host has the same.
    pub fn new_operation_id(&self) -> Id {
        let number = self.memory.word(word::OPERATIONS).fetch_add(1, Ordering::Relaxed);
        Id(bytemuck::cast([self.memory.hasher.hash_one("host"), number]))
    }

    /// How many counts have been forgotten for room.
    pub fn evictions(&self) -> u64 {
        self.memory.word(word::EVICTIONS).load(Ordering::Relaxed)
    }

    pub fn note_eviction(&self) {
        self.memory.word(word::EVICTIONS).fetch_add(1, Ordering::Relaxed);
    }
}

fn release_for_the_dead(memory: &Memory, reservations: &Table<Reserved>) {
    memory.region.clear_seats(|worker, was_leaving| {
        memory.word(word::KILLS).fetch_add((!was_leaving).into(), Ordering::Relaxed);
        reservations.retain(&mut memory.region.lock(), |reserved| reserved.worker() != worker);
    });
}
