//! The requests that each tenant of a `fair` guard has in progress.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::{Key, Locked, Moment, Record, Table};

use super::running::{Running, Time};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tenant {
    key: Key,
    running: Running,
}

impl Record for Tenant {
    fn key(&self) -> Key {
        self.key
    }
}

/// A tenant with nothing in progress has no record, and a full table forgets one that has little.
pub(super) struct Tenants(pub Table<Tenant>);

impl Tenants {
    pub fn count(&self, memory: &Locked, key: Key, time: Time) -> u32 {
        self.0.find(memory, key).map_or(0, |index| self.0.get(memory, index).running.count(time))
    }

    pub fn enter(&self, memory: &mut Locked, key: Key, threshold: Duration, time: Time) {
        let known = self.0.find(memory, key).map(|index| self.0.get(memory, index).running);
        let mut running = known.unwrap_or_else(|| Running::new(threshold));
        running.enter(time);
        self.0.put(memory, Tenant { key, running }, |other| other.running.count(time).into());
    }

    pub fn leave(&self, memory: &mut Locked, key: Key, came: Moment, lingers: bool, time: Time) {
        let Some(index) = self.0.find(memory, key) else { return };
        let running = &mut self.0.get_mut(memory, index).running;
        running.leave(came, time);
        if lingers {
            running.linger(time);
        } else if running.count(time) == 0 {
            self.0.remove(memory, index);
        }
    }
}
