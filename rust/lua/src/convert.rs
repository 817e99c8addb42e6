//! Lua values as the configuration crate takes them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use mlua::serde::de::{Deserializer, Options};
use mlua::{LuaString, Table};
use ratelimitly_config::{Problem, Value, Variables};

/// The table in which Lua has put one request's variables, at their slots plus one.
pub struct Values(pub Table);

impl Variables for Values {
    fn append(&mut self, slot: usize, out: &mut Vec<u8>) {
        if let Ok(value) = self.0.raw_get::<LuaString>(slot + 1) {
            out.extend_from_slice(&value.as_bytes());
        }
    }
}

pub fn value(table: mlua::Value) -> Result<Value, Problem> {
    // Left to itself, mlua would drop the named fields of a table that also has a list part.
    let options = Options::new().detect_mixed_tables(true);
    serde_path_to_error::deserialize(Deserializer::new_with_options(table, options)).map_err(
        |error| {
            let message = match error.inner() {
                mlua::Error::DeserializeError(message) => message.clone(),
                other => other.to_string(),
            };
            let mut problem = match error.path().iter().len() {
                0 => Problem::new("the table", message),
                _ => Problem::new(error.path(), message),
            };
            problem.misuse = true;
            problem
        },
    )
}

pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// A latency as the wire holds it: whole milliseconds from 1 to `u32::MAX`.
pub fn observed_ms(milliseconds: f64) -> u32 {
    (milliseconds.round() as u32).max(1)
}
