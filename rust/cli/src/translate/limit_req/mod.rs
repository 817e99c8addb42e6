//! Moves the limits of nginx's own `limit_req`.
//!
//! That module runs after the rewrite phase and before authentication. Lua's rewrite handler is
//! the last thing before it, so the limits move there.

mod hazards;
mod limits;
mod post_actions;
mod realip;
mod settings;
mod status;

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};
use bstr::ByteSlice;
use ratelimitly_config::syntax::{Directive, Document, MAX_BYTES, everything, read_text};
use ratelimitly_config::{Config, is_ours, read_key_file};
use ratelimitly_proto::Protocol;
use zeroize::Zeroizing;

use super::blocks::{Block, Blocks};
use super::findings::Findings;
use super::hazards::find_uncached_code;
use super::sharing::Calls;
use super::sources::Sources;
use super::variables::Variables;
use super::{KEY, Moved, SETTINGS, hooks, limits_by_name, lua_settings, names};
use limits::Limits;

const CALLS: Calls =
    Calls { phase: "rewrite", alone: "limit_req", shared: "limit_req", takes_handler: true };
const INHERITED: [&str; 3] = ["limit_req", "limit_req_status", "limit_req_dry_run"];
const FLEET_WIDE: &str = "N hosts used to admit N times each rate, and now admit it once: raise the \
    rates in ratelimitly.conf if they were one host's share";
const EMBEDDED: &str = "each host still counts alone; to share the limits, put a key in place of \
    \"ratelimitly_server embedded;\" in ratelimitly.conf";
const ERROR_LOG: &str = "the error log no longer has a \"limiting requests\" line for each refusal; \
    point fail2ban and its like at $ratelimitly_limit_req_status in an access log";

/// What the command line says of the servers.
pub struct Connection<'a> {
    pub key_file: &'a Path,
    pub server: Option<&'a str>,
    pub protocol: Protocol,
}

/// `path` is where the settings will be. With no `connection`, the server is embedded.
pub fn translate(
    connection: Option<&Connection>,
    path: &Path,
    sources: &mut Sources,
    findings: &mut Findings,
) -> Result<Moved> {
    let document = findings.document;
    let mut blocks = Blocks::read(document)?;
    require_stock(document)?;
    connection.map(|connection| read_key_file(connection.key_file)).transpose()?;
    let key = connection.map(|connection| read_text(connection.key_file, MAX_BYTES)).transpose()?;

    let limits = Limits::read(&blocks, findings);
    if !findings.errors.is_empty() {
        findings.report()?;
    }
    let unhandled = post_actions::find_unhandled(&blocks, findings);
    let needs_scope = |block: &Block| {
        let inherits_no_handler = !block.is("if")
            && !block.is("limit_except")
            && blocks.parent(block).is_some_and(|parent| unhandled.contains(&parent.index));
        inherits_no_handler || INHERITED.iter().any(|name| block.all(name).next().is_some())
    };
    blocks.name(names::choose(document, &blocks, CALLS.phase, needs_scope, |block| {
        rules(&blocks, block)
    }));
    let write = |key: &[u8]| settings::write(document, &blocks, &limits, connection, key);
    let settings = write(format!("ratelimitly_auth_key_file {KEY};").as_bytes());
    // The key's file is not there yet.
    let text = key.as_ref().map(|key| key.trim_ascii()).unwrap_or_default();
    let with_key = write(&Zeroizing::new([b"ratelimitly_auth_key ", text, b";"].concat()));
    let config = Config::from_document(&Document::parse(Path::new(SETTINGS), with_key.into())?)?;
    let scopes: HashMap<_, _> =
        config.scopes.iter().map(|scope| (&scope.name[..], scope)).collect();
    blocks.take_scopes(|block| scopes.get(block.name.as_ref()?.as_bytes()).copied());

    let directives = blocks.iter().flat_map(|block| &block.directives);
    directives
        .filter(|each| each.name().starts_with(b"limit_req"))
        .for_each(|each| sources.remove(each));
    let map = status::rename(blocks.http(), sources, findings);
    hooks::start(&blocks, &config, path, map, sources, findings);
    let variables = Variables::new(document, &config);
    CALLS.insert(&blocks, &unhandled, &variables, sources, findings);
    lua_settings::confine(&blocks, sources);

    find_uncached_code(&blocks, findings);
    hazards::find(&blocks, &variables, findings);
    Ok(Moved {
        settings,
        scopes: limits_by_name(&blocks),
        summary: [if key.is_some() { FLEET_WIDE } else { EMBEDDED }, ERROR_LOG]
            .map(String::from)
            .into(),
        key,
    })
}

fn require_stock(document: &Document) -> Result<()> {
    let file = document.files[0].path.display();
    let names = || everything(&document.directives).map(Directive::name);
    ensure!(
        !names().any(is_ours),
        "{file}: uses rl-nginx; translate it without --limit-req, which leaves limit_req as it is"
    );
    ensure!(
        !document.files.iter().any(|source| source.text.contains_str("never $ratelimitly_outcome")),
        "{file}: uses this project already, which loads one configuration; add zones with burst to that by hand"
    );
    ensure!(
        names().any(|name| name == b"limit_req"),
        "{file}: has no limit_req, so there is nothing to translate"
    );
    Ok(())
}

/// The directives that apply in `block`, if it has a limit.
fn rules<'a>(blocks: &Blocks<'a>, block: &Block<'a>) -> Vec<&'a Directive> {
    let each = INHERITED.map(|name| blocks.inherited(block, name));
    if each[0].is_empty() { Vec::new() } else { each.concat() }
}

fn is_dry_run<'a>(blocks: &Blocks<'a>, block: &Block<'a>) -> bool {
    blocks.inherited(block, "limit_req_dry_run").iter().any(|on| on.says("on"))
}

fn status(directive: &Directive) -> Option<u16> {
    let [code] = directive.arguments() else { return None };
    code.to_str().ok()?.parse().ok().filter(|code| (400..=599).contains(code))
}
