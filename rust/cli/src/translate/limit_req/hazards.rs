//! What `limit_req` did that a handler in the rewrite phase cannot.

use super::{is_dry_run, status};
use crate::translate::blocks::{Block, Blocks};
use crate::translate::findings::Findings;
use crate::translate::locations::Routers;

pub fn find(blocks: &Blocks, findings: &mut Findings) {
    let routers = Routers::new(blocks);
    for block in blocks.iter() {
        for directive in block.all("limit_req_status").filter(|each| status(each).is_none()) {
            findings.refuse(directive, "needs one status from 400 to 599");
        }
        for directive in block.all("limit_req_log_level") {
            let message = "has no equivalent, because refusals are logged at warn and only a few \
                times; log $ratelimitly_limit_req_status in the access log instead";
            findings.warn(directive, message);
        }
        if block.limits() {
            late_addresses(blocks, block, findings);
        } else if blocks.serves(block) {
            subrequests(blocks, block, &routers, findings);
        }
    }
    for directive in blocks.http().all("rewrite_by_lua_no_postpone").filter(|on| on.says("on")) {
        let message = "may run the limits before set, rewrite and return, where limit_req ran after \
            them; remove it";
        findings.refuse(directive, message);
    }
}

/// A location's own realip settings take effect after the rewrite phase, just ahead of `limit_req`.
fn late_addresses<'a>(blocks: &Blocks<'a>, block: &Block<'a>, findings: &mut Findings) {
    for location in blocks.outwards(block).filter(|block| block.is("location")) {
        for name in ["set_real_ip_from", "real_ip_header", "real_ip_recursive"] {
            for directive in location.all(name) {
                let message = "takes effect after Lua's rewrite handler, so the limits would see \
                    the proxy's address; move it to the server or to http";
                findings.refuse(directive, message);
            }
        }
    }
}

/// `limit_req` applies to a subrequest of a request that it has not seen. We decide for none.
fn subrequests<'a>(
    blocks: &Blocks<'a>,
    block: &'a Block<'a>,
    routers: &Routers<'a>,
    findings: &mut Findings,
) {
    let Some(router) = routers.around(block) else { return };
    for directive in
        ["auth_request", "mirror"].iter().flat_map(|name| blocks.inherited(block, name))
    {
        let targets = directive.arguments().iter().flat_map(|uri| router.targets(uri));
        for target in targets.filter(|target| target.limits()) {
            let message = format!(
                "a subrequest is not limited, so {} would lose the limits of {}; put that \
                 limit_req in the first too",
                findings.describe(block.head),
                findings.describe(target.head)
            );
            match is_dry_run(blocks, target) {
                true => findings.warn(directive, message),
                false => findings.refuse(directive, message),
            }
        }
    }
}
