//! What every translation adds to `http`: the snippet, and the calls that start this project.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;
use ratelimitly_config::Config;
use ratelimitly_config::syntax::{Directive, Document, flatten, lua};

use super::blocks::Blocks;
use super::findings::Findings;
use super::sources::Sources;
use super::{SNIPPET, hashes, hidden};
use crate::handler::Handler;

pub const MODULE: &str = r#"require("resty.ratelimitly")"#;

/// The names of the modules' files, each with its `load_module`.
pub fn modules(document: &Document) -> impl Iterator<Item = (&[u8], &Directive)> {
    flatten(&document.directives).filter_map(|directive| match directive.words.as_slice() {
        [name, path] if **name == *b"load_module" => {
            Some((path.rsplit_str("/").next()?, directive))
        }
        _ => None,
    })
}

/// Whether ngx_lua is built in cannot be seen from a configuration, and loading it twice is fatal.
pub fn lacks_lua(document: &Document) -> Option<&'static str> {
    let advice = "nginx needs ngx_lua: OpenResty has it built in; elsewhere add load_module for \
        ndk_http_module.so and then ngx_http_lua_module.so at the top of nginx.conf";
    modules(document).all(|(file, _)| !file.contains_str("http_lua_module")).then_some(advice)
}

/// `more` is a further line for the end of `http`.
pub fn start(
    blocks: &Blocks,
    config: &Config,
    settings: &Path,
    more: Option<String>,
    sources: &mut Sources,
    findings: &mut Findings,
) {
    let http = blocks.http();
    let mut lines = Vec::from_iter(hashes::widen(http, sources));
    lines.push(format!("include {SNIPPET};"));
    lines.extend(hidden::maps(config));
    // A relative path would start at nginx's prefix, which depends on how nginx is started.
    let configure = format!("configure({})", lua::spell(settings.as_os_str().as_bytes()));
    for (phase, call) in [("init", &configure[..]), ("init_worker", "init_worker()")] {
        match http.handler(phase) {
            None => lines.push(format!("{phase}_by_lua_block {{ {MODULE}.{call} }}")),
            Some(handler) => join(handler, call, sources, findings),
        }
    }
    lines.extend(more);
    // Last, because nginx refuses `map_hash_bucket_size` after a `map`, and the snippet has some.
    sources.append(http.head, &lines);
}

/// Makes our call the first thing in a handler, because the user's code may return early.
pub fn join(handler: &Directive, call: &str, sources: &mut Sources, findings: &mut Findings) {
    let ours = format!("{MODULE}.{call};");
    if handler.name().ends_with(b"_block") {
        sources.prepend(handler, ours.as_bytes());
    } else if let Some(theirs) = code_of(handler, findings) {
        let phase = handler.name().split_str("_by_lua").next().unwrap_or_default();
        let block = [phase, b"_by_lua_block { ", ours.as_bytes(), b" ", &theirs, b"}"].concat();
        sources.replace(handler.file, handler.span.clone(), &block);
    }
    findings.warn(handler, format!("now starts with our call to {call}; keep it there"));
}

/// A handler's code as it can stand in a block, with anything after it. `None` if it is refused.
pub fn code_of(handler: &Directive, findings: &mut Findings) -> Option<Vec<u8>> {
    match Handler::of(findings.document, handler) {
        // The line end closes a comment.
        Some(Handler::Code(code))
            if code.contains_str("--") && !code.trim_end_with(is_indent).ends_with(b"\n") =>
        {
            Some([code, b"\n"].concat())
        }
        Some(Handler::Code(code)) => Some([code, b" "].concat()),
        Some(Handler::File(path)) if !path.contains(&b'$') => {
            Some(format!(r#"require("resty.ratelimitly.file")({}) "#, lua::spell(path)).into())
        }
        _ => {
            let message = "our call cannot be added to a handler whose file is chosen by a \
                variable; write it as a block that loads the file, and translate again";
            findings.refuse(handler, message);
            None
        }
    }
}

fn is_indent(character: char) -> bool {
    matches!(character, ' ' | '\t')
}
