//! A location's own realip settings take effect after the rewrite phase, just ahead of `limit_req`.

use ratelimitly_config::syntax::Directive;

use crate::translate::blocks::{Block, Blocks};
use crate::translate::findings::Findings;
use crate::translate::variables::Variables;

const SETTINGS: [&str; 3] = ["set_real_ip_from", "real_ip_header", "real_ip_recursive"];

/// `block` has limits.
pub fn find<'a>(
    blocks: &Blocks<'a>,
    block: &Block<'a>,
    variables: &Variables,
    findings: &mut Findings,
) {
    let Some(server) = blocks.outwards(block).find(|block| block.is("server")) else { return };
    if blocks.inherited(block, SETTINGS[0]).is_empty() {
        return;
    }
    // What merely repeats the server's settings has taken effect already.
    let is_late = |name: &&str| {
        !words(&blocks.inherited(block, name)).eq(words(&blocks.inherited(server, name)))
    };
    let address = block.scope.and_then(|scope| variables.address(scope));
    for directive in SETTINGS
        .into_iter()
        .filter(is_late)
        .flat_map(|name| blocks.inherited(block, name).first().copied())
    {
        match &address {
            Some(name) => findings.refuse(directive, format!(
                "takes effect after Lua's rewrite handler, so the limits would build ${name} on the \
                 proxy's address; move it to the server or to http"
            )),
            None => findings.warn(directive,
                "takes effect after Lua's rewrite handler, so a request that the limits refuse is \
                 logged with the proxy's address; to log the client's, move it to the server or to http"
            ),
        }
    }
}

fn words<'a>(directives: &[&'a Directive]) -> impl Iterator<Item = &'a [u8]> {
    directives.iter().flat_map(|directive| directive.arguments()).map(|word| &word[..])
}
