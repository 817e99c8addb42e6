//! The host's counts, which `host_counts.lua` keeps in a shared dict.

use std::time::Instant;

use mlua::{FromLuaMulti, Lua, ObjectLike, Result, Table};
use ratelimitly_engine::{CheckId, Engine, Finished, HostCounts, LocalCharge, RequestState};
use ratelimitly_proto::Resource;

use crate::describe;

pub struct LuaCounts<'a> {
    lua: &'a Lua,
    /// The latest error that Lua has raised.
    pub result: Result<()>,
}

impl<'a> LuaCounts<'a> {
    pub fn new(lua: &'a Lua) -> Self {
        Self { lua, result: Ok(()) }
    }

    /// [`Engine::finish`] with these counts.
    pub fn finish<'e>(
        lua: &'a Lua,
        engine: &'e mut Engine,
        check: CheckId,
        state: &mut RequestState,
        now: Instant,
    ) -> Result<Finished<'e>> {
        let mut counts = Self::new(lua);
        let finished = engine.finish(check, state, &mut counts, now);
        counts.result.and_then(|()| finished.ok_or_else(|| mlua::Error::runtime("no such check")))
    }

    fn call<R: FromLuaMulti + Default>(
        &mut self,
        name: &str,
        argument: Result<Table>,
        flag: bool,
    ) -> R {
        let call = || {
            self.lua.named_registry_value::<Table>(MODULE)?.call_function(name, (argument?, flag))
        };
        call().map_err(|error| self.result = Err(error)).unwrap_or_default()
    }
}

/// Where the Lua module is kept in the registry.
pub const MODULE: &str = "ratelimitly.host_counts";

impl HostCounts for LuaCounts<'_> {
    fn take(&mut self, charges: &mut [LocalCharge]) {
        let tables =
            describe::list(self.lua, charges.iter(), |each| charge(self.lua, each.resource));
        let waits: Option<Table> = self.call("take", tables, false);
        for (index, charge) in charges.iter_mut().enumerate() {
            charge.exhausted_s = waits.as_ref().and_then(|waits| waits.raw_get(index + 1).ok());
        }
    }

    fn owe(&mut self, resource: Resource, releases: bool) {
        self.call("owe", charge(self.lua, resource), releases)
    }

    fn has(&mut self, resource: Resource) -> bool {
        self.call("has", charge(self.lua, resource), false)
    }
}

fn charge(lua: &Lua, Resource { id, rate, tokens }: Resource) -> Result<Table> {
    let key = lua.create_string([&id.0[..], &rate.window_ms.to_le_bytes()].concat())?;
    table!(lua, { key: key, tokens: tokens, limit: rate.limit, window_ms: rate.window_ms })
}
