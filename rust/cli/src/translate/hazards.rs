//! Directives that stand in the way of any translation.

use super::blocks::Blocks;
use super::findings::Findings;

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
