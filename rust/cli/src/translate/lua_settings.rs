//! Keeps the site's settings for its own Lua away from requests that meet only our handler.

use super::blocks::{Block, Blocks};
use super::sources::Sources;

/// Any handler sets these off, and their effect outlasts it. The first then drops requests that
/// nginx would finish without their client, and the second buffers bodies that it would stream.
const LASTING: [&str; 2] = ["lua_check_client_abort", "lua_need_request_body"];

pub fn confine(blocks: &Blocks, sources: &mut Sources) {
    for name in LASTING {
        // Its value in the output, for each block so far.
        let mut values: Vec<bool> = Vec::new();
        for block in blocks.iter() {
            let was_on = blocks.inherited(block, name).iter().any(|on| on.says("on"));
            let own = block.all(name).next();
            let is_on = match blocks.parent(block) {
                Some(parent) if own.is_none() => values[parent.index],
                _ => was_on,
            };
            let matters = blocks.serves(block) || block.is("if") && block.takes_settings(blocks);
            let has_ours = blocks.outwards(block).any(Block::is_active);
            let wanted =
                if matters { was_on && (!has_ours || has_own_lua(blocks, block)) } else { is_on };
            if wanted != is_on {
                let line = format!("{name} {};", if wanted { "on" } else { "off" });
                match own {
                    Some(own) => sources.replace(own.file, own.span.clone(), line.as_bytes()),
                    None => sources.prepend(block.head, line.as_bytes()),
                }
            }
            values.push(wanted);
        }
    }
}

/// Whether a request that `block` serves meets a handler of the site's own that can yield.
pub fn has_own_lua<'a>(blocks: &Blocks<'a>, block: &Block<'a>) -> bool {
    let phases = ["server_rewrite", "rewrite", "access", "precontent"];
    // A location's content handler passes on to its `if`s, but not to the locations in it.
    let location = blocks.outwards(block).find(|block| !block.is("if"));
    phases.iter().any(|phase| blocks.inherited_handler(block, phase).is_some())
        || location.into_iter().chain([block]).any(|block| block.handler("content").is_some())
}
