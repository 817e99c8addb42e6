//! Puts our Lua calls where the native module used to act, around the handlers already there.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;
use ratelimitly_config::syntax::{Directive, Document, flatten};

use super::blocks::{Block, Blocks};
use super::sources::Sources;
use super::{Findings, SNIPPET};

/// Whether ngx_lua is built in cannot be seen from a configuration, and loading it twice is fatal.
pub const LOAD_LUA: &str = "nginx needs ngx_lua: OpenResty has it built in; elsewhere add \
    load_module for ndk_http_module.so and then ngx_http_lua_module.so at the top of nginx.conf";

const MODULE: &str = r#"require("resty.ratelimitly")"#;
const NATIVE_NAMES: [&str; 5] = ["ratelimitly", "rl-nginx", "rl_nginx", "_rl_module", "_rn_module"];

/// Drops the native module's `load_module`. Returns whether ngx_lua has one.
pub fn unload_native(document: &Document, sources: &mut Sources) -> bool {
    let mut loads_lua = false;
    for directive in flatten(&document.directives) {
        if let (b"load_module", [path]) = (directive.name(), directive.arguments()) {
            let file = path.rsplit_str("/").next().unwrap_or_default();
            loads_lua |= file.contains_str("http_lua_module");
            if NATIVE_NAMES.iter().any(|name| file.contains_str(name)) {
                sources.remove(directive);
            }
        }
    }
    loads_lua
}

pub fn insert(blocks: &Blocks, settings: &Path, sources: &mut Sources, findings: &mut Findings) {
    let http = blocks.http();
    let mut lines = vec![format!("include {SNIPPET};")];
    // A relative path would start at nginx's prefix, which depends on how nginx is started.
    let configure = format!("configure({})", lua_string(settings.as_os_str().as_bytes()));
    for (phase, call) in
        [("init", &configure[..]), ("init_worker", "init_worker()"), ("log", "log()")]
    {
        match http.handler(phase) {
            None => lines.push(format!("{phase}_by_lua_block {{ {MODULE}.{call} }}")),
            Some(_) if phase == "log" => {}
            Some(handler) if is_block(handler) => join(handler, call, sources, findings),
            Some(handler) if phase == "init" => {
                findings.refuse(handler, cannot_join(phase, "no limit would load"))
            }
            Some(handler) => {
                findings.warn(handler, cannot_join(phase, "discovery waits for the first request"))
            }
        }
    }
    // Last, because nginx refuses `map_hash_bucket_size` after a `map`, and the snippet has some.
    sources.append(http.head, &lines);

    if blocks.iter().any(Block::reports) {
        join_log_handlers(blocks, sources, findings);
    }
    for block in blocks.iter() {
        access(blocks, block, sources, findings);
    }
}

/// Only the log handler of a request's last location runs, so every one of them needs our call.
fn join_log_handlers(blocks: &Blocks, sources: &mut Sources, findings: &mut Findings) {
    for block in blocks.iter() {
        match blocks.outwards(block).find_map(|block| block.handler("log")) {
            Some(handler) if block.reports() && !is_block(handler) => {
                findings.refuse(handler, cannot_join("log", "guards would get no reports"))
            }
            _ => {}
        }
        match block.handler("log") {
            Some(handler) if is_block(handler) => join(handler, "log()", sources, findings),
            Some(handler) if !block.reports() => findings.warn(
                handler,
                cannot_join("log", "a request that is redirected here is not reported"),
            ),
            _ => {}
        }
    }
}

/// A location has one access handler, and we cannot share it: ours must come last, and the
/// user's code may end the handler early.
fn access(blocks: &Blocks, block: &Block, sources: &mut Sources, findings: &mut Findings) {
    let own = block.handler("access");
    let inherited = blocks.outwards(block).find_map(|block| block.handler("access"));
    // A block that only inherits both has had its parent's refusal.
    if let Some(handler) =
        inherited.filter(|_| block.is_active() && (own.is_some() || block.name.is_some()))
    {
        let place = findings.describe(block.head);
        let clash = match (own, &block.name) {
            (Some(_), Some(_)) => format!("{place} needs its one access handler for ratelimitly"),
            (Some(_), None) => {
                format!("would replace the ratelimitly handler that {place} inherits")
            }
            (None, _) => format!("would be replaced by the ratelimitly handler of {place}"),
        };
        let way_out = "move this code to rewrite_by_lua_block; or take it out, translate, and put \
            it back with our access() call as the last thing on every path that lets a request in";
        findings.refuse(handler, format!("{clash}; {way_out}"));
    }
    // A scope that does nothing still has to displace its parent's.
    let needed = block.is_active() || blocks.parent(block).is_some_and(Block::is_active);
    if let (Some(name), None, true) = (&block.name, own, needed) {
        sources
            .prepend(block.head, &format!("access_by_lua_block {{ {MODULE}.access(\"{name}\") }}"));
    }
}

/// First, because the user's code may return early.
fn join(handler: &Directive, call: &str, sources: &mut Sources, findings: &mut Findings) {
    sources.prepend(handler, &format!("{MODULE}.{call};"));
    findings.warn(handler, format!("now starts with our call to {call}; keep it there"));
}

fn is_block(handler: &Directive) -> bool {
    handler.name().ends_with(b"_block")
}

fn cannot_join(phase: &str, consequence: &str) -> String {
    format!(
        "our call cannot be added to this form, so {consequence}; write it as {phase}_by_lua_block \
         {{ ... }}, with dofile(\"/full/path.lua\") for a file, and translate again"
    )
}

fn lua_string(bytes: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b' '..=b'~' if !b"\"\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03}"),
    };
    format!("\"{}\"", bytes.iter().map(escape).collect::<String>())
}
