//! The worker's hub, and the functions with which the Lua driver works it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};

use mlua::{FromLuaMulti, IntoLuaMulti, Lua, Result, Table};
use ratelimitly_client::{Call, Hub, Notice};
use ratelimitly_common::Cause;
use ratelimitly_proto::Verdict;

/// Whether a Lua VM of this process runs a client. Only workers set it, so no fork inherits it.
static CLAIMED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Worker {
    pub hub: RefCell<Hub>,
    owns_process: Cell<bool>,
}

/// The name of each result, at its code.
pub fn result_names() -> Vec<&'static str> {
    ["allowed", "limited", "shed"].into_iter().chain(Cause::FAILURES.map(Cause::name)).collect()
}

impl Worker {
    pub fn export(self: &Rc<Self>, lua: &Lua, core: &Table) -> Result<()> {
        self.define(lua, core, "claim", |worker, _, ()| Ok(worker.claim()))?;
        self.define(lua, core, "doorbell", |worker, lua, ()| {
            match worker.hub.borrow_mut().install_doorbell() {
                Ok(port_and_password) => port_and_password.into_lua_multi(lua),
                Err(error) => (mlua::Nil, error.to_string()).into_lua_multi(lua),
            }
        })?;
        self.define(lua, core, "turn", |worker, _, out: Table| worker.turn(&out))?;
        self.define(lua, core, "chores", |worker, lua, ()| {
            let mut hub = worker.hub.borrow_mut();
            let alive = hub.is_running();
            if alive {
                hub.revive();
            }
            let notices = hub.take_notices().into_iter().map(|notice| match notice {
                Notice::Problem { cause, text } => {
                    lua.create_table_from([("cause", cause.name()), ("text", &text)])
                }
                Notice::Recovered { cause } => lua.create_table_from([("cause", cause.name())]),
                Notice::Debug(text) => lua.create_table_from([("text", text)]),
            });
            Ok((notices.collect::<Result<Vec<_>>>()?, alive))
        })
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

    /// Sends what is queued, and writes what is finished into `out`.
    /// Returns how many numbers it wrote, and whether there are chores.
    fn turn(&self, out: &Table) -> Result<(usize, bool)> {
        let mut hub = self.hub.borrow_mut();
        hub.flush();
        let (mut length, mut written) = (0, Ok(()));
        let chores = hub.collect(|call| {
            write_call(call, |number| {
                length += 1;
                if let Err(error) = out.raw_seti(length, number) {
                    written = Err(error);
                }
            });
        });
        written.map(|()| (length, chores))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.owns_process.get() {
            CLAIMED.store(false, Ordering::Relaxed);
        }
    }
}

/// Writes the ticket, the result's code and a count of rows, then five numbers for each row:
/// its item, and then for a resource the limit, window, tokens used and deficit, and for a guard
/// the threshold, 0, the latency and 1 if it failed.
fn write_call(call: &Call, mut write: impl FnMut(f64)) {
    let (code, detailed) = match call.outcome {
        Ok(Verdict::Granted) => (1, call.detailed),
        Ok(Verdict::Limited) => (2, true),
        Ok(Verdict::Shed) => (3, true),
        Err(failure) => (failure as u8, false),
    };
    let items = if detailed { &call.items[..] } else { &[] };
    [call.ticket as f64, code.into(), items.len() as f64].into_iter().for_each(&mut write);

    let resources =
        call.request.blocks.resources.iter().zip(&call.response.usages).map(|(asked, answer)| {
            [asked.rate.limit, asked.rate.window_ms, answer.used, answer.deficit.into()]
        });
    let guards = call
        .response
        .guards
        .iter()
        .map(|guard| [guard.threshold_ms, 0, guard.latency_ms, (!guard.passes()).into()]);
    for (item, figures) in items.iter().zip(resources.chain(guards)) {
        write((item + 1) as f64);
        figures.into_iter().map(f64::from).for_each(&mut write);
    }
}
