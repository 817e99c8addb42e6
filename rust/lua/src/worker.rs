//! The worker's desk, and the functions with which Lua works it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use mlua::{Lua, Result, Table};
use ratelimitly_decision::{Plan, Ticket};

use crate::client::Pool;
use crate::describe;
use crate::desk::Desk;
use crate::export::Exporter;
use crate::inquiry::{Inquiries, SharedInquiry};

/// Whether a Lua VM of this process runs a client, for `http` and for `stream`, which have a VM
/// each. Only workers set them, so no fork inherits one.
static HTTP_CLAIMED: AtomicBool = AtomicBool::new(false);
static STREAM_CLAIMED: AtomicBool = AtomicBool::new(false);

pub struct Worker {
    pub desk: RefCell<Desk>,
    pub pool: RefCell<Pool>,
    inquiries: RefCell<Inquiries>,
    /// Where `turn` lists tickets.
    finished: Table,
    born: Instant,
    claimed: Cell<Option<&'static AtomicBool>>,
}

impl Worker {
    pub fn new(lua: &Lua) -> Result<Self> {
        Ok(Self {
            desk: RefCell::default(),
            pool: RefCell::default(),
            inquiries: RefCell::default(),
            finished: lua.create_table()?,
            born: Instant::now(),
            claimed: Cell::new(None),
        })
    }

    pub fn export(self: &Rc<Self>, lua: &Lua, core: &Table) -> Result<()> {
        core.set("finished", &self.finished)?;
        let core = Exporter { lua, table: core, value: self.clone() };
        core.define("clock", |worker, _, ()| Ok(worker.born.elapsed().as_secs_f64()))?;
        core.define("claim", |worker, _, in_stream| Ok(worker.claim(in_stream)))?;
        core.define("inquiry", |worker, _, ticket| Ok(worker.inquiries.borrow_mut().open(ticket)))?;
        core.define("doorbell", |worker, lua, ()| worker.doorbell(lua))?;
        core.define("ring", |worker, _, ()| {
            worker.desk.borrow().hub.ring();
            Ok(())
        })?;
        core.define("wind_down", |worker, _, ()| {
            worker.desk.borrow_mut().close_all();
            Ok(())
        })?;
        core.define("turn", |worker, _, ()| worker.turn())?;
        core.define("chores", |worker, lua, ()| worker.chores(lua))
    }

    pub fn inquiry(&self, ticket: Ticket) -> Result<SharedInquiry> {
        self.inquiries.borrow().get(ticket)
    }

    /// Ends the wait of an inquiry that has no fail policy. Gives Lua its plan as `describe` has it,
    /// or `nil` and why the servers did not answer.
    pub fn answer(
        &self,
        ticket: Ticket,
        describe: impl FnOnce(&Plan) -> Result<Table>,
    ) -> Result<std::result::Result<Table, &'static str>> {
        let inquiry = self.inquiry(ticket)?;
        let plan = &mut inquiry.borrow_mut().plan;
        plan.give_up();
        match plan.failure() {
            Some(cause) => Ok(Err(cause.name())),
            None => describe(plan).map(Ok),
        }
    }

    /// With `lua_code_cache off` every request has a VM of its own, and each would start a thread.
    fn claim(&self, in_stream: bool) -> bool {
        let flag = if in_stream { &STREAM_CLAIMED } else { &HTTP_CLAIMED };
        if !flag.swap(true, Ordering::Relaxed) {
            self.claimed.set(Some(flag));
        }
        self.claimed.get().is_some()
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
        self.pool.borrow_mut().sweep(desk);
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
        if let Some(flag) = self.claimed.get() {
            flag.store(false, Ordering::Relaxed);
        }
    }
}
