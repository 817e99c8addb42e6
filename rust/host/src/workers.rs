//! What a worker tells the others: how it is, and which servers it knows.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_proto::Id;

use crate::host::{Host, Locked};
use crate::layout::Area;
use crate::moment::Moment;
use crate::table::{Key, Record, Table};

/// A worker that has said nothing for this long is stuck, or gone.
const LIFETIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub pid: u32,
    pub servers: u16,
    pub ready: bool,
    pub breaker_open: bool,
}

/// Text or numbers under a key. A full table forgets the oldest.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Note<T> {
    key: Key,
    written: Moment,
    body: T,
}

/// The pid, the servers, and the two flags.
type PackedHealth = [u32; 4];
/// Padded with spaces.
type Servers = [u8; 2048];

impl<T: Pod> Record for Note<T> {
    fn key(&self) -> Key {
        self.key
    }
}

impl Host {
    /// `worker` is nginx's number for it, which its successor has too.
    pub fn publish_health(&self, worker: usize, health: Health, now: Moment) {
        let Health { pid, servers, ready, breaker_open } = health;
        let body: PackedHealth = [pid, servers.into(), ready.into(), breaker_open.into()];
        self.lock(now).write(self.memory.layout.health, (worker as u128).to_le_bytes(), body, now);
    }

    pub fn health(&self, worker: usize, now: Moment) -> Option<Health> {
        let note = self
            .lock(now)
            .read::<PackedHealth>(self.memory.layout.health, (worker as u128).to_le_bytes());
        let [pid, servers, ready, breaker_open] =
            note.filter(|note| now - note.written < LIFETIME)?.body;
        Some(Health {
            pid,
            servers: servers as u16,
            ready: ready != 0,
            breaker_open: breaker_open != 0,
        })
    }

    /// Leaves the addresses that a name has for the workers that start later, as many of its words as fit.
    pub fn publish_servers(&self, name: Id, addresses: &str, now: Moment) {
        let (mut body, mut end) = ([b' '; size_of::<Servers>()], 0);
        for address in addresses.split(' ') {
            let Some(place) = body.get_mut(end..end + address.len()) else { break };
            place.copy_from_slice(address.as_bytes());
            end += address.len() + 1;
        }
        self.lock(now).write(self.memory.layout.servers, name.0, body, now);
    }

    pub fn servers(&self, name: Id, now: Moment) -> String {
        let note = self.lock(now).read::<Servers>(self.memory.layout.servers, name.0);
        note.map_or_else(String::new, |note| {
            String::from_utf8_lossy(note.body.trim_ascii_end()).into()
        })
    }
}

impl Locked<'_> {
    fn write<T: Pod>(&mut self, area: Area, key: Key, body: T, written: Moment) {
        let recency = |note: &Note<T>| { note.written }.as_ms() as f64;
        Table::new(area, &self.host.memory).put(self, Note { key, written, body }, recency);
    }

    fn read<T: Pod>(&self, area: Area, key: Key) -> Option<Note<T>> {
        let table = Table::new(area, &self.host.memory);
        Some(*table.get(self, table.find(self, key)?))
    }
}
