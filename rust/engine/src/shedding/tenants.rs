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

/// Of a guard that is shedding: the tenant that last had the most in progress.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Busiest {
    pub key: Key,
    /// How many refusals in a row have been its own.
    refusals: u64,
}

impl Busiest {
    /// By how many a tenant with `own` in progress may go past the `limit`, if the busiest has `most`.
    /// The busiest then gets no place until the count is below the limit again.
    pub fn lead(&mut self, tenant: Key, [own, most]: [u32; 2], limit: u32) -> u32 {
        if own > most {
            *self = Self { key: tenant, refusals: 0 };
        }
        // A small limit shows a flood in its refusals rather than in its count.
        let for_a_flood = (self.refusals / 4).min(4) as u32;
        let for_the_count = (most + 1).saturating_sub(own).min(limit.max(2));
        if tenant == self.key { 0 } else { for_the_count.max(for_a_flood) }
    }

    pub fn note_refusal(&mut self, tenant: Key) {
        self.refusals = if tenant == self.key { self.refusals + 1 } else { 0 };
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
