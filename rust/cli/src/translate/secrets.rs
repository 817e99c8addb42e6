//! Gets the key into its own file, and keeps keys out of all the others.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use bstr::ByteSlice;
use ratelimitly_config::Problem;
use ratelimitly_config::syntax::{Body, Directive, Document, everything};
use zeroize::Zeroizing;

use super::blocks::Blocks;
use super::findings::Findings;
use super::sources::{Sources, Text};

pub fn gives_key(directive: &Directive) -> bool {
    matches!(directive.name(), b"ratelimitly_auth_key" | b"ratelimitly_auth_key_file")
}

/// The text of the key file, if the configuration has a key.
pub fn key(document: &Document, blocks: &Blocks) -> Result<Option<Text>> {
    let directive = blocks.http().directives.iter().find(|directive| gives_key(directive));
    let Some((directive, [word])) = directive.map(|found| (found, found.arguments())) else {
        return Ok(None);
    };
    Ok(Some(Zeroizing::new(match directive.name().ends_with(b"_file") {
        true => std::fs::read(document.folder(directive).join(OsStr::from_bytes(word)))?,
        false => [word, &b"\n"[..]].concat(),
    })))
}

/// Finds keys outside the key's directive. One in a comment can be hidden; hiding any other
/// would change what nginx does.
pub fn find_strays(sources: &Sources, findings: &mut Findings) {
    let document = findings.document;
    for (file, source) in sources.files.iter().enumerate() {
        for key in keys(&source.text) {
            let holder = everything(&document.directives).find(|directive| {
                let opaque =
                    matches!(directive.body, Body::Opaque) && directive.span.contains(&key.start);
                directive.file == file
                    && (opaque || directive.words.iter().any(|word| word.span.contains(&key.start)))
            });
            let place = source.place(key.start);
            if holder.is_none() && file < document.files.len() {
                let message = "the key in this comment is left out of the copy";
                findings.warnings.insert(Problem::new(place, message));
            } else if !holder.is_some_and(gives_key) {
                let message =
                    "this line holds a key, which may be copied only to the key file; take it out";
                findings.errors.insert(Problem::new(place, message));
            }
        }
    }
}

pub fn hide(text: &[u8]) -> Text {
    let (mut hidden, mut done) = (Text::default(), 0);
    for key in keys(text) {
        hidden.extend([&text[done..key.start], b"<hidden>"].concat());
        done = key.end;
    }
    hidden.extend(&text[done..]);
    hidden
}

/// Goes by looks, so that old and mistyped keys count and placeholders do not.
fn keys(text: &[u8]) -> Vec<Range<usize>> {
    const SHORTEST: usize = 40;
    let lower = Zeroizing::new(text.to_ascii_lowercase());
    let mut keys: Vec<Range<usize>> = Vec::new();
    for dash in lower.find_iter("rl-").map(|start| start + 2) {
        let rest = &lower[dash + 1..];
        let length = rest.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
        if length >= SHORTEST && (rest.starts_with(b"aes1") || rest.starts_with(b"cookie1")) {
            keys.push((dash - 2).max(keys.last().map_or(0, |last| last.end))..dash + 1 + length);
        }
    }
    keys
}
