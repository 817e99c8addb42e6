//! Directives that keep Lua's access handler from running, or that mean something else in the
//! new folder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use ratelimitly_config::syntax::Directive;

use super::Findings;
use super::blocks::{Block, Blocks, everything, says};

/// Endings of the directives whose relative paths start at the folder of `nginx.conf`.
const BESIDE_THE_CONFIGURATION: [&str; 12] = [
    "auth_basic_user_file",
    "ssl_certificate",
    "ssl_certificate_key",
    "ssl_client_certificate",
    "ssl_crl",
    "ssl_dhparam",
    "ssl_ech_file",
    "ssl_password_file",
    "ssl_session_ticket_key",
    "ssl_stapling_file",
    "ssl_trusted_certificate",
    "js_import",
];

pub fn find(blocks: &Blocks, findings: &mut Findings) {
    for block in blocks.iter() {
        if block.is_active() && blocks.serves(block) {
            satisfy_any(blocks, block, findings);
            let caching = blocks.inherited(block, "lua_code_cache");
            for directive in caching.into_iter().filter(|off| says(off, "off")) {
                let message = "gives each request a Lua state of its own, but ratelimitly keeps \
                    its client in the worker's; set it to on";
                findings.refuse(directive, message);
            }
        }
        if block.reports() {
            for directive in block.directives.iter().filter(|directive| answers_early(directive)) {
                let message = "answers before Lua's access handler, so these requests are not \
                    reported; to report them, answer from a named location that try_files leads to";
                findings.warn(directive, message);
            }
        }
    }
    for directive in blocks.http().all("access_by_lua_no_postpone").filter(|on| says(on, "on")) {
        let message = "lets limits be charged for requests that then fail authentication; \
            remove it to keep them free";
        findings.warn(directive, message);
    }
    for directive in everything(&findings.document.directives) {
        relative_path(directive, findings);
    }
}

fn satisfy_any(blocks: &Blocks, block: &Block, findings: &mut Findings) {
    for satisfy in blocks.inherited(block, "satisfy").into_iter().filter(|any| says(any, "any")) {
        let lost = if block.limits() { "limits" } else { "report" };
        let message = format!(
            "with \"any\", a client that passes another check would skip the {lost} of {}; set \
             `satisfy all;` there, or move its ratelimitly directives and its content to a named \
             location that has `satisfy all;` and no checks, and reach it with `try_files /.none @name;`",
            findings.describe(block.head)
        );
        match block.limits() {
            true => findings.refuse(satisfy, message),
            false => findings.warn(satisfy, message),
        }
    }
}

fn answers_early(directive: &Directive) -> bool {
    match (directive.name(), directive.arguments()) {
        (b"return", _) => true,
        (b"rewrite", [_, _, flag]) if matches!(&**flag, b"redirect" | b"permanent") => true,
        (b"rewrite", [_, target, ..]) => ["http://", "https://", "$scheme"]
            .iter()
            .any(|start| target.starts_with(start.as_bytes())),
        _ => false,
    }
}

/// Such files are not copied: they hold secrets, and other programs renew them in place.
fn relative_path(directive: &Directive, findings: &mut Findings) {
    let Some(path) = directive.arguments().last() else { return };
    let named =
        BESIDE_THE_CONFIGURATION.iter().any(|name| directive.name().ends_with(name.as_bytes()));
    let elsewhere =
        ["/", "data:", "engine:", "store:"].iter().any(|start| path.starts_with(start.as_bytes()));
    if named && !elsewhere && !path.is_empty() {
        let old = findings.document.folder(directive).join(OsStr::from_bytes(path));
        let message = format!(
            "a relative path now starts at the new folder, and {} is not copied; copy it, or give its full path",
            old.display()
        );
        findings.warn(directive, message);
    }
}
