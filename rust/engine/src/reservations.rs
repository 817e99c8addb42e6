//! The token that a request with `cost=0` stands for until its final cost is known.

use foldhash::HashMap;
use ratelimitly_host::Locked;
use ratelimitly_proto::Id;

use crate::item::Item;

/// Its number in this worker.
pub(crate) type Reservation = u64;

/// Host memory counts them for each bucket. This says which they are, so that each ends only once.
#[derive(Default)]
pub(crate) struct Reservations {
    running: HashMap<Reservation, Id>,
    issued: Reservation,
}

impl Reservations {
    /// Counts the item's request under `key`. Returns whether there was room to.
    pub fn reserve(&mut self, memory: &mut Locked, item: &mut Item, key: Id) -> bool {
        let has_room = memory.reserve(key);
        if has_room {
            self.issued += 1;
            self.running.insert(self.issued, key);
            item.replace_reservation(Some(self.issued));
        }
        has_room
    }

    /// Returns whether it was still running.
    pub fn release(&mut self, memory: &mut Locked, reservation: Reservation) -> bool {
        self.running.remove(&reservation).map(|key| memory.release(key)).is_some()
    }

    /// Releases the item's reservation. Returns whether it had one.
    pub fn take_back(&mut self, memory: &mut Locked, item: &mut Item) -> bool {
        item.replace_reservation(None).is_some_and(|reservation| self.release(memory, reservation))
    }

    pub fn is_running(&self, reservation: Reservation) -> bool {
        self.running.contains_key(&reservation)
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }
}
