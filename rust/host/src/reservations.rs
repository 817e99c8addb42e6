//! The requests in progress under `cost=0`, each of which counts as a token of its bucket.

use bytemuck::{Pod, Zeroable};
use ratelimitly_proto::Id;
use ratelimitly_shm::SeatId;

use crate::host::Locked;
use crate::table::{Key, Record};

/// Each worker has its own record for a bucket, so that a dead worker's can be taken out.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Reserved {
    bucket: Key,
    worker: SeatId,
    count: u32,
}

impl Reserved {
    pub fn worker(&self) -> SeatId {
        self.worker
    }
}

impl Record for Reserved {
    fn key(&self) -> Key {
        self.bucket
    }
}

impl Locked<'_> {
    /// In all the workers.
    pub fn reserved(&self, bucket: Id) -> u32 {
        let table = &self.host.reservations;
        table.find_all(self, bucket.0).map(|index| table.get(self, index).count).sum()
    }

    /// Returns whether there was room.
    pub fn reserve(&mut self, bucket: Id) -> bool {
        let host = self.host;
        let Some(index) = self.own_reservations(bucket) else {
            return host
                .reservations
                .push(self, Reserved { bucket: bucket.0, worker: host.seat(), count: 1 });
        };
        host.reservations.get_mut(self, index).count += 1;
        true
    }

    /// Whether so many more reservations are sure to have room.
    pub fn can_reserve(&self, count: usize) -> bool {
        self.host.reservations.len(self) + count <= self.host.reservations.capacity()
    }

    /// Ends one of this worker's reservations.
    pub fn release(&mut self, bucket: Id) {
        let table = &self.host.reservations;
        match self.own_reservations(bucket) {
            Some(index) if table.get(self, index).count > 1 => {
                table.get_mut(self, index).count -= 1
            }
            Some(index) => table.remove(self, index),
            None => {}
        }
    }

    fn own_reservations(&self, bucket: Id) -> Option<usize> {
        let table = &self.host.reservations;
        table
            .find_all(self, bucket.0)
            .find(|&index| table.get(self, index).worker == self.host.seat())
    }
}
