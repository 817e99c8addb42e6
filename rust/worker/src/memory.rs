//! How a process comes by its host memory.
//!
//! The master maps it, and workers inherit it. At a reload the new Lua VM starts before the old one
//! is closed, and so takes the memory over. A worker that loads this library only after the fork
//! uses a shared dict's memory instead.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use ratelimitly_host::{Host, Memory};

/// One for each Lua VM that was started in the master and is still open.
static HOLDS: Mutex<Vec<Weak<Hold>>> = Mutex::new(Vec::new());

struct Hold {
    memory: Memory,
    /// A `memory` setting chose its size, which then holds for `http` and `stream` alike.
    is_chosen: bool,
    master: u32,
}

#[derive(Default)]
pub struct MemorySource {
    hold: Option<Arc<Hold>>,
    adopted: Option<Memory>,
    host: Option<Rc<Host>>,
}

impl MemorySource {
    /// For the master. `http` and `stream` may differ in it, and then both use the larger.
    pub fn map(&mut self, size: usize) -> io::Result<()> {
        self.hold(size.clamp(Memory::MIN_SIZE, Memory::MAX_SIZE), false)
    }

    /// Takes a `memory` setting.
    pub fn choose(&mut self, size: usize) -> Result<(), String> {
        let in_master =
            |hold: &&Arc<Hold>| hold.master == std::process::id() && self.host.is_none();
        match self.hold.as_ref().filter(in_master) {
            Some(hold) if hold.is_chosen && hold.memory.size() != size => {
                Err("there is one for the host, and it has been given another size already".into())
            }
            Some(_) => self.hold(size, true).map_err(|error| format!("cannot be mapped: {error}")),
            None if self.shared().is_some_and(|memory| memory.size() == size) => Ok(()),
            None => Err("can be set only in init_by_lua, before the workers start".into()),
        }
    }

    /// For a worker that has inherited none: takes the mapping of a dict in which nothing is stored.
    pub fn adopt(&mut self, address: usize, size: usize) -> io::Result<()> {
        // nginx keeps a list of the pages at the start, and then the empty dict's own few.
        let unused = size.saturating_sub(size / 64 + (256 << 10)) & !4095;
        self.adopted = Some(Memory::adopt(address + (size & !4095), unused, seed())?);
        Ok(())
    }

    /// Whether the other workers have the same memory.
    pub fn is_shared(&self) -> bool {
        self.shared().is_some()
    }

    /// Joins the memory, so it is only for a worker. With none to share, the worker has its own.
    pub fn host(&mut self) -> &Rc<Host> {
        let host = self.host.take().unwrap_or_else(|| {
            let own = || Memory::new(Memory::DEFAULT_SIZE, seed()).expect("memory for a worker");
            Host::join(&self.shared().unwrap_or_else(own)).into()
        });
        self.host.insert(host)
    }

    fn shared(&self) -> Option<Memory> {
        let inherited = holds().into_iter().max_by_key(|hold| (hold.is_chosen, hold.memory.size()));
        self.adopted.clone().or(inherited.map(|hold| hold.memory.clone()))
    }

    fn hold(&mut self, size: usize, is_chosen: bool) -> io::Result<()> {
        let others = holds();
        let mut memories = others.iter().map(|hold| &hold.memory);
        let same = memories.clone().find(|memory| memory.size() == size).cloned();
        let memory = same.map_or_else(|| Memory::new(size, seed()), Ok)?;
        if let Some(old) =
            memories.find(|other| other.was_joined()).filter(|_| !memory.was_joined())
        {
            memory.note_resize(old.size());
        }
        let hold = self.hold.insert(Hold { memory, is_chosen, master: std::process::id() }.into());
        *HOLDS.lock().unwrap_or_else(PoisonError::into_inner) =
            others.iter().chain([&*hold]).map(Arc::downgrade).collect();
        Ok(())
    }
}

fn holds() -> Vec<Arc<Hold>> {
    HOLDS.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
}

fn seed() -> u64 {
    RandomState::new().hash_one(())
}
