//! Directives that stand in the way of any translation, or that mean something else in the new folder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ratelimitly_config::syntax::{Directive, everything};

use super::blocks::Blocks;
use super::findings::Findings;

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

pub fn find_uncached_code(blocks: &Blocks, findings: &mut Findings) {
    for block in blocks.iter().filter(|block| block.is_active() && blocks.serves(block)) {
        let caching = blocks.inherited(block, "lua_code_cache");
        for directive in caching.into_iter().filter(|off| off.says("off")) {
            let message = "gives each request a Lua state of its own, but ratelimitly keeps \
                its client in the worker's; set it to on";
            findings.refuse(directive, message);
        }
    }
}

/// Such files are not copied: they hold secrets, and other programs renew them in place.
pub fn find_relative_paths(findings: &mut Findings) {
    let document = findings.document;
    let has_js_folder = everything(&document.directives).any(|directive| {
        matches!(&directive.words[..], [name, folder] if **name == *b"js_path" && folder.starts_with(b"/"))
    });
    for directive in everything(&document.directives) {
        let Some(old) = old_path(directive, findings) else { continue };
        // An import that is not beside the configuration was found through `js_path`, and still is.
        if !(directive.name() == b"js_import" && has_js_folder && !old.exists()) {
            let message = format!(
                "a relative path now starts at the new folder, and {} is not copied; copy it, or give its full path",
                old.display()
            );
            findings.warn(directive, message);
        }
    }
}

/// Where a directive's path led, if it is one that starts at the folder of `nginx.conf`.
fn old_path(directive: &Directive, findings: &Findings) -> Option<PathBuf> {
    let path = directive.arguments().last().filter(|path| !path.is_empty())?;
    let named =
        BESIDE_THE_CONFIGURATION.iter().any(|name| directive.name().ends_with(name.as_bytes()));
    let elsewhere =
        ["/", "data:", "engine:", "store:"].iter().any(|start| path.starts_with(start.as_bytes()));
    (named && !elsewhere).then(|| findings.document.folder(directive).join(OsStr::from_bytes(path)))
}
