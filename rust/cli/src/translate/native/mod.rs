//! Moves the limits of rl-nginx, the native module.

mod hazards;
mod redirects;
mod settings;

use std::path::Path;

use anyhow::{Result, bail};
use bstr::ByteSlice;
use ratelimitly_config::syntax::{Directive, everything};
use ratelimitly_config::{Config, is_ours};
use ratelimitly_proto::Protocol;

use super::blocks::{Block, Blocks};
use super::findings::Findings;
use super::hazards::find_uncached_code;
use super::hooks::{self, MODULE};
use super::locations::Routers;
use super::sharing::Calls;
use super::sources::Sources;
use super::variables::Variables;
use super::{Moved, limits_by_name, lua_settings, names, secrets};

const MODULE_NAMES: [&str; 5] = ["ratelimitly", "rl-nginx", "rl_nginx", "_rl_module", "_rn_module"];
const CALLS: Calls =
    Calls { phase: "access", alone: "access", shared: "enforce", takes_handler: false };

/// `path` is where the settings will be.
pub fn translate(
    protocol: Option<Protocol>,
    path: &Path,
    sources: &mut Sources,
    findings: &mut Findings,
) -> Result<Moved> {
    let document = findings.document;
    let mut blocks = Blocks::read(document)?;
    let names = || everything(&document.directives).map(|directive| directive.name());
    if !names().any(is_ours) {
        let file = document.files[0].path.display();
        match names().any(|name| name == b"limit_req") {
            true => bail!("{file}: has only limit_req; add --limit-req to move those limits"),
            false => {
                bail!("{file}: has no ratelimitly directive, so there is nothing to translate")
            }
        }
    }
    let config = Config::from_document(document)?;
    // Listed once, because each of a server's many locations asks for the server's.
    let own: Vec<Vec<_>> = blocks.iter().map(|block| own_rules(block).collect()).collect();
    let has_rules = |block: &Block| !own[block.index].is_empty();
    blocks.name(names::choose(document, &blocks, CALLS.phase, has_rules, |block| {
        rules(&blocks, &own, block)
    }));
    // It has one for each block with rules, in their order.
    let mut scopes = config.scopes.iter();
    blocks.take_scopes(|block| if has_rules(block) { scopes.next() } else { None });

    let (protocol, reason) = settings::protocol(protocol, &blocks, &config, findings);
    let settings = settings::extract(document, &blocks, protocol, sources);
    for (file, directive) in hooks::modules(document) {
        if MODULE_NAMES.iter().any(|name| file.contains_str(name)) {
            sources.remove(directive);
        }
    }
    let log = format!("log_by_lua_block {{ {MODULE}.log() }}");
    let log = blocks.http().handler("log").is_none().then_some(log);
    hooks::start(&blocks, &config, path, log, sources, findings);
    if blocks.iter().any(Block::reports)
        || config.zones.iter().any(|zone| zone.final_cost.is_some())
    {
        // Only the log handler of a request's last location runs, so every one needs our call.
        for handler in blocks.iter().filter_map(|block| block.handler("log")) {
            hooks::join(handler, "log()", sources, findings);
        }
    }
    let variables = Variables::new(document, &config);
    let routers = Routers::new(&blocks);
    CALLS.insert(
        &blocks,
        &hazards::find_unhandled(&blocks, &routers),
        &variables,
        sources,
        findings,
    );
    lua_settings::confine(&blocks, sources);

    find_uncached_code(&blocks, findings);
    hazards::find(&blocks, findings);
    redirects::find(&blocks, &routers, &variables, findings);
    let key = secrets::key(document, &blocks)?;
    let mut summary = vec![format!("protocol {protocol}: {reason}")];
    summary.extend(settings::shedding_note(&blocks));
    Ok(Moved { settings, scopes: limits_by_name(&blocks), key, summary })
}

/// Those of `http` define things, and make no scope.
fn own_rules<'a>(block: &Block<'a>) -> impl Iterator<Item = &'a Directive> {
    let directives = if block.is("http") { &[] } else { &block.directives[..] };
    directives.iter().copied().filter(|each| is_ours(each.name()))
}

/// The directives that have a say in `block`. `own` has each block's own, by its index.
fn rules<'a>(
    blocks: &Blocks<'a>,
    own: &[Vec<&'a Directive>],
    block: &Block<'a>,
) -> Vec<&'a Directive> {
    const REPLACED_WHOLE: [&[u8]; 3] =
        [b"ratelimitly", b"ratelimitly_label", b"ratelimitly_report"];
    let mut rules: Vec<&Directive> = Vec::new();
    for level in blocks.outwards(block) {
        let is_replaced = |rule: &&Directive| {
            REPLACED_WHOLE.contains(&rule.name())
                && rules.iter().any(|nearer| nearer.name() == rule.name())
        };
        let kept: Vec<_> =
            own[level.index].iter().copied().filter(|rule| !is_replaced(rule)).collect();
        rules.extend(kept);
    }
    rules
}
