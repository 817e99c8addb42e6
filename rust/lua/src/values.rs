//! One request's nginx variables, read from Lua without allocating.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;

use mlua::state::RawLua;
use mlua::{FromLua, Lua, Result, Table, Value, ffi};
use ratelimitly_config::Variables;

/// The table in which Lua has put the variables, at their slots plus one.
pub struct Values(pub Table);

/// Where a Lua string's bytes are; none for any other value. mlua's own borrow of a string
/// allocates a reference count.
struct Bytes(*const [u8]);

impl Variables for Values {
    fn append(&mut self, slot: usize, out: &mut Vec<u8>) {
        if let Ok(Bytes(bytes)) = self.0.raw_get(slot + 1) {
            // SAFETY: the table still holds the string, because no Lua code has run since, and Lua
            // never moves or changes a string.
            out.extend_from_slice(unsafe { &*bytes });
        }
    }
}

impl FromLua for Bytes {
    fn from_lua(_: Value, _: &Lua) -> Result<Self> {
        unreachable!("a table's raw_get reads from the stack")
    }

    unsafe fn from_stack(index: c_int, lua: &RawLua) -> Result<Self> {
        // SAFETY: mlua passes a valid index, and lua_tolstring does nothing to what is a string already.
        unsafe {
            if ffi::lua_type(lua.state(), index) != ffi::LUA_TSTRING {
                return Ok(Self(&[]));
            }
            let mut length = 0;
            let start = ffi::lua_tolstring(lua.state(), index, &mut length);
            Ok(Self(ptr::slice_from_raw_parts(start.cast(), length)))
        }
    }
}
