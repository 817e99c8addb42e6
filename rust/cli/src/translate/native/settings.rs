//! Moves the module's directives out of nginx's files and into the text of `ratelimitly.conf`.

use std::collections::HashMap;

use ratelimitly_config::syntax::{Directive, Document};
use ratelimitly_config::{Config, is_ours};
use ratelimitly_proto::Protocol;

use crate::translate::blocks::{Block, Blocks};
use crate::translate::findings::Findings;
use crate::translate::sources::Sources;
use crate::translate::{KEY, SETTINGS_HEAD, secrets};

/// The number of the protocol to write, and why.
pub fn protocol(
    told: Option<Protocol>,
    blocks: &Blocks,
    config: &Config,
    findings: &mut Findings,
) -> (u8, &'static str) {
    let has_buffer = |tracker: &&Directive| {
        tracker.arguments().iter().any(|word| word.starts_with(b"buffer_size="))
    };
    let buffered: Vec<_> = blocks.http().all("ratelimitly_tracker").filter(has_buffer).collect();
    let old_key = config.connection().is_some_and(|connection| connection.key.format == 0);
    match (told, blocks.http().all("ratelimitly_protocol").next()) {
        (Some(Protocol::V1), _) => (1, "as --protocol says"),
        (Some(Protocol::V2), _) => {
            for tracker in buffered {
                findings.refuse(
                    tracker,
                    "protocol 2 has no buffer_size; remove it, or use --protocol 1",
                );
            }
            (2, "as --protocol says")
        }
        (None, Some(written)) => (if written.says("2") { 2 } else { 1 }, "as the input says"),
        _ if old_key => (1, "the key is of format 0"),
        _ if !buffered.is_empty() => (1, "a tracker sets buffer_size, which protocol 2 lacks"),
        _ => (
            2,
            "the official clients speak it now; --protocol 1 keeps the wire of an older rl-nginx",
        ),
    }
}

pub fn extract(
    document: &Document,
    blocks: &Blocks,
    protocol: u8,
    sources: &mut Sources,
) -> Vec<u8> {
    let mut writer = Writer { document, text: Vec::new() };
    writer.line(0, SETTINGS_HEAD.as_bytes());
    writer.line(0, format!("ratelimitly_protocol {protocol};").as_bytes());
    for directive in &blocks.http().directives {
        match directive.name() {
            _ if secrets::gives_key(directive) => {
                writer.line(0, format!("ratelimitly_auth_key_file {KEY};").as_bytes())
            }
            b"ratelimitly_protocol" => {}
            b"ratelimitly_guard" => writer.guard(directive),
            // Lua cannot read nginx's resolver, so it stands in both files.
            name if is_ours(name) || name == b"resolver" => writer.copy(0, directive),
            _ => {}
        }
    }
    let mut inner = Inner::new();
    for (name, block) in blocks.named() {
        let outer = blocks.parent(block).and_then(|parent| blocks.scope_name(parent));
        inner.entry(outer).or_default().push((name, block));
    }
    writer.scopes_in(None, &inner, 0);

    let directives = blocks.iter().flat_map(|block| &block.directives);
    directives.filter(|directive| is_ours(directive.name())).for_each(|ours| sources.remove(ours));
    writer.text
}

/// What the user may want to change, if any guard is given `shed=all`.
pub fn shedding_note(blocks: &Blocks) -> Option<String> {
    let note = "guards have shed=all, as in rl-nginx; without it, they shed only what the backend cannot serve";
    blocks
        .http()
        .all("ratelimitly_guard")
        .any(|guard| !chooses_shedding(guard))
        .then(|| note.into())
}

fn chooses_shedding(guard: &Directive) -> bool {
    guard.arguments().iter().any(|word| word.starts_with(b"shed=") || word.starts_with(b"fair="))
}

/// The scopes directly inside each, or inside none.
type Inner<'a> = HashMap<Option<&'a str>, Vec<(&'a str, &'a Block<'a>)>>;

struct Writer<'a> {
    document: &'a Document,
    text: Vec<u8>,
}

impl Writer<'_> {
    fn scopes_in(&mut self, outer: Option<&str>, inner: &Inner, depth: usize) {
        for &(name, block) in inner.get(&outer).into_iter().flatten() {
            self.text.push(b'\n');
            self.line(depth, format!("scope {name} {{").as_bytes());
            for directive in super::own_rules(block) {
                self.copy(depth + 1, directive);
            }
            self.scopes_in(Some(name), inner, depth + 1);
            self.line(depth, b"}");
        }
    }

    /// rl-nginx's guards shed all or nothing.
    fn guard(&mut self, guard: &Directive) {
        let text = &self.document.files[guard.file].text[guard.span.clone()];
        match text.strip_suffix(b";").filter(|_| !chooses_shedding(guard)) {
            Some(text) => self.line(0, &[text, b" shed=all;"].concat()),
            None => self.line(0, text),
        }
    }

    fn copy(&mut self, depth: usize, directive: &Directive) {
        self.line(depth, &self.document.files[directive.file].text[directive.span.clone()]);
    }

    fn line(&mut self, depth: usize, text: &[u8]) {
        self.text.extend([&b"    ".repeat(depth), text, b"\n"].concat());
    }
}
