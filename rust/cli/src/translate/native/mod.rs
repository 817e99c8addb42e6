//! Moves the limits of rl-nginx, the native module.

mod hazards;
mod redirects;
mod settings;

use std::path::Path;

use anyhow::{Result, bail};
use bstr::ByteSlice;
use ratelimitly_config::syntax::everything;
use ratelimitly_config::{Config, is_ours};
use ratelimitly_proto::Protocol;

use super::blocks::{Block, Blocks};
use super::findings::Findings;
use super::hazards::find_uncached_code;
use super::hooks::{self, MODULE};
use super::sharing::Calls;
use super::sources::Sources;
use super::variables::Variables;
use super::{Moved, lua_settings, secrets};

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
            true => bail!(
                "{file}: has only limit_req; add --limit-req and --key-file to move those limits"
            ),
            false => {
                bail!("{file}: has no ratelimitly directive, so there is nothing to translate")
            }
        }
    }
    let config = Config::from_document(document)?;
    blocks.name(|_, block| {
        !block.is("http") && block.directives.iter().any(|directive| is_ours(directive.name()))
    });
    blocks.take_scopes(&config)?;

    let (protocol, reason) = settings::protocol(protocol, &blocks, &config, findings);
    let settings = settings::extract(document, &blocks, protocol, sources);
    for (file, directive) in hooks::modules(document) {
        if MODULE_NAMES.iter().any(|name| file.contains_str(name)) {
            sources.remove(directive);
        }
    }
    let log = format!("log_by_lua_block {{ {MODULE}.log() }}");
    let log = blocks.http().handler("log").is_none().then_some(log);
    hooks::start(&blocks, path, log, sources, findings);
    if blocks.iter().any(Block::reports) {
        // Only the log handler of a request's last location runs, so every one needs our call.
        for handler in blocks.iter().filter_map(|block| block.handler("log")) {
            hooks::join(handler, "log()", sources, findings);
        }
    }
    let variables = Variables::new(document, &blocks, &config);
    CALLS.insert(&blocks, &variables, sources, findings);
    lua_settings::confine(&blocks, sources);

    find_uncached_code(&blocks, findings);
    hazards::find(&blocks, findings);
    redirects::find(&blocks, &variables, findings);
    let key = secrets::key(document, &blocks)?;
    Ok(Moved { settings, config, key, summary: vec![format!("protocol {protocol}: {reason}")] })
}
