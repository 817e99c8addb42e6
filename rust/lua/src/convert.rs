//! Lua values as the configuration crate takes them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use mlua::serde::de::{Deserializer, Options};
use mlua::{FromLuaMulti, Lua, MultiValue};
use ratelimitly_config::{Config, Problem, Value, Variables};
use ratelimitly_worker::Times;
use serde_path_to_error::Segment;

/// The table in which Lua puts one request's nginx variables, each at its slot plus one.
#[derive(Clone, Copy)]
pub struct Values<'a>(pub &'a mlua::Table);

impl Variables for Values<'_> {
    fn append(&mut self, slot: usize, out: &mut Vec<u8>) {
        // mlua copies a string for half of what it takes to lend one.
        if let Ok(value) = self.0.raw_get::<mlua::BString>(slot + 1) {
            out.extend_from_slice(&value);
        }
    }
}

/// `source` is a table, or else names the `file`. Relative paths start at `prefix`.
pub fn config(source: mlua::Value, file: Option<&Path>, prefix: &Path) -> Result<Config, Problem> {
    file.map_or_else(|| Config::from_table(&value(source)?, prefix), Config::from_file)
}

pub fn value(table: mlua::Value) -> Result<Value, Problem> {
    // Left to itself, mlua would drop the named fields of a table that also has a list part.
    let options = Options::new().detect_mixed_tables(true);
    serde_path_to_error::deserialize(Deserializer::new_with_options(table, options)).map_err(
        |error| {
            let mut problem = Problem::new(place(error.path()), explain(error.inner()));
            problem.misuse = true;
            problem
        },
    )
}

pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Spells a path as the configuration crate does, with lists counted from 1.
fn place(path: &serde_path_to_error::Path) -> String {
    // Deeper than any setting lies.
    const SHOWN: usize = 8;
    let steps = path.iter().take(SHOWN).map(|segment| match segment {
        Segment::Seq { index } => format!("[{}]", index + 1),
        Segment::Unknown => String::new(),
        name => format!(".{name}"),
    });
    let steps: String = steps.collect();
    steps.strip_prefix('.').map_or_else(|| format!("the table{steps}"), String::from)
}

/// serde calls both `ngx.null` and a hole in a list a "unit value", which tells a Lua user nothing.
fn explain(error: &mlua::Error) -> String {
    match error {
        mlua::Error::DeserializeError(message) if message.starts_with("invalid type") => {
            "must not be null, or a hole in a list".into()
        }
        mlua::Error::DeserializeError(message) if message.starts_with("unsupported value") => {
            "must be a boolean, number, string or table".into()
        }
        mlua::Error::DeserializeError(message) => message.clone(),
        other => other.to_string(),
    }
}

/// What `timing.measure` returns, as a function's last arguments. `None` if there are none.
pub struct Measured(pub Option<Times>);

impl FromLuaMulti for Measured {
    fn from_lua_multi(values: MultiValue, lua: &Lua) -> mlua::Result<Self> {
        let (request, client_left, upstream, is_cut_short, backend) = lua.unpack_multi(values)?;
        let [request, upstream, backend] =
            [request, upstream, backend].map(|seconds: Option<f64>| seconds.map(duration));
        Ok(Self(request.map(|request| Times {
            request,
            client_left,
            upstream,
            is_cut_short,
            backend,
        })))
    }
}

/// Rounded to microseconds, so that nginx's whole milliseconds stay whole.
pub fn duration(seconds: f64) -> Duration {
    Duration::from_micros((seconds * 1e6).round() as u64)
}
