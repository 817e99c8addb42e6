//! The host's table of gates.

use std::time::Duration;

use foldhash::HashMap;
use ratelimitly_host::{Key, Locked, Moment, Record, Table};
use ratelimitly_proto::Guard;
use smallvec::SmallVec;

use super::gate::Gate;
use super::running::Time;

/// A threshold can be a template, and each of a tracker's gates is a step for all of its requests.
const MOST_FOR_A_TRACKER: usize = 16;

pub(super) struct Gates(pub Table<Gate>);

/// Of one guard, over all of its trackers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub in_progress: u32,
    /// The lowest, if any is in force.
    pub limit: Option<u32>,
}

impl Gates {
    /// Returns the index of a guard's gate, which it may make in place of one that has long been unused.
    pub fn find(&self, memory: &mut Locked, guard: &Guard, name: u64, now: Moment) -> usize {
        let (table, tracker) = (&self.0, guard.tracker.id.0);
        let siblings = |memory| table.find_all(memory, tracker);
        let found = siblings(memory).find(|&index| table.get(memory, index).is_for(guard, name));
        if let Some(index) = found {
            if now - table.get(memory, index).used_at > Duration::from_millis(100) {
                table.get_mut(memory, index).used_at = now;
            }
            return index;
        }
        let unused = if siblings(memory).count() < MOST_FOR_A_TRACKER {
            let least = table.least_used(memory, tracker, |gate| gate.used_at.as_ms() as f64);
            least.map(|(index, _)| index)
        } else {
            siblings(memory).min_by_key(|&index| table.get(memory, index).used_at)
        };
        unused.inspect(|&index| table.remove(memory, index));
        table.push(memory, Gate::new(guard, name, now));
        table.len(memory) - 1
    }

    pub fn get<'a>(&self, memory: &'a Locked, index: usize) -> &'a Gate {
        self.0.get(memory, index)
    }

    pub fn get_mut<'a>(&self, memory: &'a mut Locked, index: usize) -> &'a mut Gate {
        self.0.get_mut(memory, index)
    }

    pub fn change_all(&self, memory: &mut Locked, tracker: Key, change: impl Fn(&mut Gate)) {
        let indexes: SmallVec<[usize; 4]> = self.0.find_all(memory, tracker).collect();
        indexes.into_iter().for_each(|index| change(self.get_mut(memory, index)));
    }

    /// On each tracker, it goes by the threshold that was used last. Another may be from before a reload.
    pub fn load(&self, memory: &Locked, name: u64, time: Time) -> Load {
        let gates = (0..self.0.len(memory)).map(|index| self.get(memory, index));
        let mut named: Vec<_> = gates.filter(|gate| gate.name == name).collect();
        named.sort_by_key(|gate| gate.used_at);
        let latest: HashMap<_, _> = named.into_iter().map(|gate| (gate.key(), gate)).collect();
        Load {
            in_progress: latest.values().map(|gate| gate.running.count(time)).sum(),
            limit: latest.values().filter_map(|gate| gate.limit.get(time.now)).min(),
        }
    }
}
