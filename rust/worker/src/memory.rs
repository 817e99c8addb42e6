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
    sized_by: SizedBy,
    master: u32,
}

/// Where `http` and `stream` differ, both use the size of the later of these, or else the larger.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SizedBy {
    Default,
    Dict,
    Setting,
}

#[derive(Default)]
pub struct MemorySource {
    hold: Option<Arc<Hold>>,
    adopted: Option<Memory>,
    host: Option<Rc<Host>>,
}

impl MemorySource {
    /// For the master. It takes the size of the snippet's dict, if there is one.
    pub fn map(&mut self, size: Option<usize>) -> io::Result<()> {
        match size {
            Some(size) => self.hold(size.clamp(Memory::MIN_SIZE, Memory::MAX_SIZE), SizedBy::Dict),
            None => self.hold(Memory::DEFAULT_SIZE, SizedBy::Default),
        }
    }

    /// Takes a `memory` setting.
    pub fn choose(&mut self, size: usize) -> Result<(), String> {
        let in_master =
            |hold: &&Arc<Hold>| hold.master == std::process::id() && self.host.is_none();
        match self.hold.as_ref().filter(in_master) {
            Some(hold) if hold.sized_by == SizedBy::Setting && hold.memory.size() != size => {
                Err("there is one for the host, and it has been given another size already".into())
            }
            Some(_) => self
                .hold(size, SizedBy::Setting)
                .map_err(|error| format!("cannot be mapped: {error}")),
            None if self.shared().is_some_and(|memory| memory.size() == size) => Ok(()),
            None => Err("can be set only in init_by_lua, before the workers start".into()),
        }
    }

    /// For a worker that has inherited none: takes the mapping of a dict in which nothing is stored.
    pub fn adopt(&mut self, address: usize, size: usize) -> io::Result<()> {
        // nginx keeps a list of the pages at the start, and then the empty dict's own few.
        let unused = size.saturating_sub(size / 64 + (256 << 10)) & !4095;
        if unused < Memory::MIN_SIZE {
            return Err(io::Error::other("it must have at least 2m"));
        }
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

    /// The memory that the workers use.
    pub fn shared(&self) -> Option<Memory> {
        let inherited = holds().into_iter().max_by_key(|hold| hold.rank());
        self.adopted.clone().or(inherited.map(|hold| hold.memory.clone()))
    }

    fn hold(&mut self, size: usize, sized_by: SizedBy) -> io::Result<()> {
        let others = holds();
        // `stream` may hold a memory that the workers have left for a chosen one. Its counts are stale.
        let (joined, fresh): (Vec<_>, Vec<_>) =
            others.iter().partition(|hold| hold.memory.was_joined());
        let in_use = joined.into_iter().max_by_key(|hold| hold.rank());
        let same = in_use.into_iter().chain(fresh).find(|hold| hold.memory.size() == size);
        let memory =
            same.map_or_else(|| Memory::new(size, seed()), |hold| Ok(hold.memory.clone()))?;
        if let Some(old) = in_use.filter(|_| !memory.was_joined()) {
            memory.note_resize(old.memory.size());
        }
        memory.set_rank(sized_by as u64);
        let hold = self.hold.insert(Hold { memory, sized_by, master: std::process::id() }.into());
        *HOLDS.lock().unwrap_or_else(PoisonError::into_inner) =
            others.iter().chain([&*hold]).map(Arc::downgrade).collect();
        Ok(())
    }
}

impl Hold {
    /// The workers use the greatest.
    fn rank(&self) -> (SizedBy, usize) {
        (self.sized_by, self.memory.size())
    }
}

fn holds() -> Vec<Arc<Hold>> {
    HOLDS.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
}

fn seed() -> u64 {
    RandomState::new().hash_one(())
}
