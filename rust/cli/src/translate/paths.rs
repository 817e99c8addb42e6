//! Relative paths, which mean something else in the new folder.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use ratelimitly_config::syntax::{Directive, Document, everything};

use super::findings::Findings;
use super::variables::names_in;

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

/// Variables that hold a name, never a full path.
const NAMES: [&str; 4] = ["host", "http_host", "server_name", "ssl_server_name"];

/// Such files are not copied: they hold secrets, and other programs renew them in place.
pub fn find_relative(findings: &mut Findings) {
    let document = findings.document;
    let has_js_folder = everything(&document.directives).any(|directive| {
        matches!(&directive.words[..], [name, folder] if **name == *b"js_path" && folder.starts_with(b"/"))
    });
    let mut known = HashMap::new();
    for directive in everything(&document.directives).filter(|each| names_a_file(each)) {
        let Some(path) = directive.arguments().last() else { continue };
        let relative = match leading_variable(path) {
            Some(name) if !NAMES.contains(&&name[..]) => {
                known.entry(name).or_insert_with_key(|name| relative_value(document, name)).clone()
            }
            _ => is_relative(path).then(|| path.to_vec()),
        };
        let Some(relative) = relative else { continue };
        let old = document.folder(directive).join(OsStr::from_bytes(&relative));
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

fn names_a_file(directive: &Directive) -> bool {
    BESIDE_THE_CONFIGURATION.iter().any(|name| directive.name().ends_with(name.as_bytes()))
}

fn leading_variable(path: &[u8]) -> Option<String> {
    names_in(path).next().filter(|_| path.starts_with(b"$"))
}

/// Whether it is known to be. A variable may well hold a full path.
fn is_relative(path: &[u8]) -> bool {
    let is_elsewhere =
        ["/", "data:", "engine:", "store:"].iter().any(|start| path.starts_with(start.as_bytes()));
    !path.is_empty()
        && !is_elsewhere
        && leading_variable(path).is_none_or(|name| NAMES.contains(&&name[..]))
}

/// A relative path that a `set` or an entry of a `map` gives the variable.
fn relative_value(document: &Document, name: &str) -> Option<Vec<u8>> {
    let is_it = |word: &[u8]| leading_variable(word).is_some_and(|other| other == name);
    let relative = |value: &[u8]| is_relative(value).then(|| value.to_vec());
    everything(&document.directives).find_map(|directive| {
        match (directive.name(), directive.arguments()) {
            (b"set", [variable, value]) if is_it(variable) => relative(value),
            (b"map", [_, variable]) if is_it(variable) => {
                let mut found = None;
                document.visit_entries(directive, |entry| {
                    if let [_, value] = entry
                        && found.is_none()
                    {
                        found = relative(value);
                    }
                });
                found
            }
            _ => None,
        }
    })
}
