//! Who is alive. A process holds its seat's mutex for as long as it lives, so no pid is ever trusted.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bytemuck::{Pod, Zeroable};

use crate::mutex::RobustMutex;
use crate::region::Region;

/// nginx has at most 1,024 processes, each with a Lua VM for `http` and one for `stream`.
pub const SEATS: usize = 2048;

#[repr(C)]
pub(crate) struct SeatState {
    pub held: RobustMutex,
    /// How often it has been taken and cleared, so it is odd while it has a holder, dead or alive.
    turns: AtomicU32,
    /// Its holder has said that it will go.
    is_leaving: AtomicBool,
}

/// Names one holder of one seat. The default names none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct SeatId(u32);

/// To the others, dropping it is the same as dying. It must not be inherited by a fork.
pub struct Seat {
    region: Arc<Region>,
    id: SeatId,
    /// The thread that took it must give it back.
    thread: PhantomData<*const ()>,
}

impl Region {
    /// Takes a seat that is clear. `None` if there is none.
    pub fn take_seat(self: &Arc<Self>) -> Option<Seat> {
        self.header().seats.iter().enumerate().find_map(|(index, seat)| {
            let mut held = seat.held.try_lock().then(|| self.seat_at(index))?;
            let turns = seat.turns.load(Ordering::Relaxed);
            (turns % 2 == 0).then(|| {
                seat.is_leaving.store(false, Ordering::Relaxed);
                seat.turns.store(turns.wrapping_add(1), Ordering::Relaxed);
                held.id = SeatId::new(index, turns.wrapping_add(1));
                held
            })
        })
    }

    /// Clears the seat of each holder that has gone, once `release` has undone what that one held.
    /// `release` is also told whether it had [said that it would go](Seat::note_leaving).
    pub fn clear_seats(self: &Arc<Self>, mut release: impl FnMut(SeatId, bool)) {
        // Seats are taken in order, so those that have ever been used come first.
        let used =
            self.header().seats.iter().take_while(|seat| seat.turns.load(Ordering::Relaxed) > 0);
        for (index, seat) in used.enumerate() {
            if seat.turns.load(Ordering::Relaxed) % 2 == 1 && seat.held.try_lock() {
                let (_held, turns) = (self.seat_at(index), seat.turns.load(Ordering::Relaxed));
                if turns % 2 == 1 {
                    release(SeatId::new(index, turns), seat.is_leaving.load(Ordering::Relaxed));
                    seat.turns.store(turns.wrapping_add(1), Ordering::Relaxed);
                }
            }
        }
    }

    /// Whether any seat has ever been taken.
    pub fn has_had_seats(&self) -> bool {
        self.header().seats[0].turns.load(Ordering::Relaxed) > 0
    }

    /// Whether the holder is alive, or has gone since the seats were last cleared.
    pub fn is_seated(&self, id: SeatId) -> bool {
        let index = id.0 as usize % SEATS;
        let turns = self.header().seats[index].turns.load(Ordering::Relaxed);
        turns % 2 == 1 && SeatId::new(index, turns) == id
    }

    /// For a seat whose mutex this thread has just taken.
    fn seat_at(self: &Arc<Self>, index: usize) -> Seat {
        Seat { region: self.clone(), id: SeatId::new(index, 0), thread: PhantomData }
    }
}

impl SeatId {
    fn new(index: usize, turns: u32) -> Self {
        Self(turns.wrapping_mul(SEATS as u32) + index as u32)
    }
}

impl Seat {
    pub fn id(&self) -> SeatId {
        self.id
    }

    pub fn note_leaving(&self) {
        let seat = &self.region.header().seats[self.id.0 as usize % SEATS];
        seat.is_leaving.store(true, Ordering::Relaxed);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // SAFETY: a seat is made only by the thread that took its mutex, and cannot be sent to another.
        unsafe { self.region.header().seats[self.id.0 as usize % SEATS].held.unlock() };
    }
}
