//! The worker's desk, and the functions with which Lua works it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use mlua::{FromLuaMulti, IntoLuaMulti, Lua, Result, Table};

use crate::describe;
use crate::desk::Desk;
use crate::inquiry::Inquiry;

/// Whether a Lua VM of this process runs a client. Only workers set it, so no fork inherits it.
static CLAIMED: AtomicBool = AtomicBool::new(false);

pub struct Worker {
    pub desk: RefCell<Desk>,
    /// Where `turn` lists tickets.
    finished: Table,
    born: Instant,
    owns_process: Cell<bool>,
}

impl Worker {
    pub fn new(lua: &Lua) -> Result<Self> {
        Ok(Self {
            desk: RefCell::default(),
            finished: lua.create_table()?,
            born: Instant::now(),
            owns_process: Cell::new(false),
        })
    }

    pub fn export(self: &Rc<Self>, lua: &Lua, core: &Table) -> Result<()> {
        core.set("finished", &self.finished)?;
        self.define(lua, core, "clock", |worker, _, ()| Ok(worker.born.elapsed().as_secs_f64()))?;
        self.define(lua, core, "claim", |worker, _, ()| Ok(worker.claim()))?;
        self.define(lua, core, "inquiry", |_, _, ticket| Ok(Inquiry::new(ticket)))?;
        self.define(lua, core, "doorbell", |worker, lua, ()| worker.doorbell(lua))?;
        self.define(lua, core, "ring", |worker, _, ()| {
            worker.desk.borrow().hub.ring();
            Ok(())
        })?;
        self.define(lua, core, "wind_down", |worker, _, ()| {
            worker.desk.borrow_mut().close_all();
            Ok(())
        })?;
        self.define(lua, core, "turn", |worker, _, ()| worker.turn())?;
        self.define(lua, core, "chores", |worker, lua, ()| worker.chores(lua))
    }

    fn define<A: FromLuaMulti, R: IntoLuaMulti>(
        self: &Rc<Self>,
        lua: &Lua,
        core: &Table,
        name: &str,
        function: impl Fn(&Self, &Lua, A) -> Result<R> + 'static,
    ) -> Result<()> {
        let worker = self.clone();
        core.set(
            name,
            lua.create_function(move |lua, arguments| function(&worker, lua, arguments))?,
        )
    }

    /// With `lua_code_cache off` every request has a VM of its own, and each would start a thread.
    fn claim(&self) -> bool {
        self.owns_process.set(self.owns_process.get() || !CLAIMED.swap(true, Ordering::Relaxed));
        self.owns_process.get()
    }

    fn doorbell(&self, lua: &Lua) -> Result<std::result::Result<Table, String>> {
        let installed = self.desk.borrow_mut().hub.install_doorbell();
        Ok(match installed {
            Ok((port, password)) => Ok(table!(lua, { port: port, password: password })?),
            Err(error) => Err(error.to_string()),
        })
    }

    /// Returns how many tickets it has listed, and whether there are chores.
    fn turn(&self) -> Result<(usize, bool)> {
        let (mut count, mut listed) = (0, Ok(()));
        let chores = self.desk.borrow_mut().turn(|ticket| {
            count += 1;
            if let Err(error) = self.finished.raw_seti(count, ticket) {
                listed = Err(error);
            }
        });
        listed.map(|()| (count, chores))
    }

    /// Returns the notices for the log, and whether the client's thread is alive.
    fn chores(&self, lua: &Lua) -> Result<(Table, bool)> {
        let desk = &mut *self.desk.borrow_mut();
        desk.sweep();
        let hub = &mut desk.hub;
        let alive = hub.is_running();
        if alive {
            hub.revive();
        }
        let notices =
            describe::list(lua, hub.take_notices(), |notice| describe::notice(lua, notice));
        Ok((notices?, alive))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.owns_process.get() {
            CLAIMED.store(false, Ordering::Relaxed);
        }
    }
}
