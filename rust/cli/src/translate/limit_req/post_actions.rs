//! Keeps our handler out of the locations that `post_action` leads to.
//!
//! ngx_lua ends a request after any rewrite handler once its response has been sent, so there the
//! action would never run. A handler cannot be switched off, so the blocks around have none either.

use std::collections::HashSet;

use crate::translate::blocks::{Block, Blocks};
use crate::translate::findings::Findings;
use crate::translate::locations::Routers;

/// The indices of the blocks that would have our handler, and must not.
pub fn find_unhandled(blocks: &Blocks, findings: &mut Findings) -> HashSet<usize> {
    let mut unhandled = HashSet::new();
    let routers = Routers::new(blocks);
    let is_limited = |block| !blocks.inherited(block, "limit_req").is_empty();
    for from in blocks.iter().filter(|block| blocks.serves(block)) {
        let Some(&action) = blocks.inherited(from, "post_action").first() else { continue };
        let Some((router, uri)) = routers.around(from).zip(action.arguments().first()) else {
            continue;
        };
        // A handler of the site's own has always ended the action.
        let runs = |target: &&Block| blocks.inherited_handler(target, "rewrite").is_none();
        for target in router.targets(uri).into_iter().filter(runs).filter(|to| is_limited(to)) {
            let place = findings.describe(target.head);
            let around = || blocks.outwards(target).filter(|block| is_limited(block));
            if unhandled.insert(target.index)
                && (routers.takes_requests(target)
                    || around().skip(1).any(|outer| is_bound_to(blocks, outer)))
            {
                let message = format!(
                    "cannot run behind Lua's rewrite handler, and without one {place} or a block around it \
                     would lose its limits; give the action a named location of its own, and keep \
                     try_files out of the server's own directives"
                );
                findings.refuse(action, message);
            } else if !is_limited(from) {
                let message = format!(
                    "cannot run behind Lua's rewrite handler, so the limits of {place} no longer apply \
                     to it; put that limit_req where the request is served"
                );
                findings.warn(action, message);
            }
            unhandled.extend(around().map(|block| block.index));
        }
    }
    unhandled
}

/// Whether a block serves requests that no `location /` could take over.
fn is_bound_to(blocks: &Blocks, block: &Block) -> bool {
    block.is("location") || blocks.serves(block) && block.all("try_files").next().is_some()
}
