//! What `limit_req` did that a handler in the rewrite phase cannot.

use super::{is_dry_run, realip, status};
use crate::translate::blocks::{Block, Blocks};
use crate::translate::findings::Findings;
use crate::translate::locations::Routers;
use crate::translate::lua_settings;
use crate::translate::variables::Variables;

pub fn find(blocks: &Blocks, variables: &Variables, findings: &mut Findings) {
    let routers = Routers::new(blocks);
    for block in blocks.iter() {
        for directive in block.all("limit_req_status").filter(|each| status(each).is_none()) {
            findings.refuse(directive, "needs one status from 400 to 599");
        }
        for directive in block.all("limit_req_log_level") {
            let message = "has no equivalent, because refusals are logged at error and only a few \
                times; log $ratelimitly_limit_req_status in the access log instead";
            findings.warn(directive, message);
        }
        if block.limits() {
            realip::find(blocks, block, variables, findings);
            early_bodies(blocks, block, findings);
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

/// Where the site has Lua that needs the body, ngx_lua now reads it for our handler, which is earlier.
fn early_bodies<'a>(blocks: &Blocks<'a>, block: &Block<'a>, findings: &mut Findings) {
    let runs = |phase| blocks.inherited_handler(block, phase).is_some();
    if !lua_settings::has_own_lua(blocks, block) || runs("rewrite") || runs("server_rewrite") {
        return;
    }
    for on in
        blocks.inherited(block, "lua_need_request_body").into_iter().filter(|on| on.says("on"))
    {
        let message = "now has the body read before the limits and authentication; to keep it after \
            them, call ngx.req.read_body() in your Lua instead";
        findings.warn(on, message);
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
    for on in blocks.inherited(block, "ssi").into_iter().filter(|on| on.says("on")) {
        let message = "a subrequest is not limited, so a page that includes a limited location \
            escapes its limit; put that limit_req on the page too";
        findings.warn(on, message);
    }
    let names = ["auth_request", "mirror", "add_before_body", "add_after_body"];
    for directive in names.iter().flat_map(|name| blocks.inherited(block, name)) {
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
