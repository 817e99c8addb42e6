//! What `limit_req` did that a handler in the rewrite phase cannot.

use bstr::ByteSlice;
use ratelimitly_config::syntax::everything;

use super::{is_dry_run, status};
use crate::handler::Code;
use crate::translate::blocks::{Block, Blocks};
use crate::translate::findings::Findings;
use crate::translate::locations::Routers;
use crate::translate::lua_settings;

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
            early_bodies(blocks, block, findings);
        } else if blocks.serves(block) {
            subrequests(blocks, block, &routers, findings);
        }
    }
    readers_of_the_status(findings);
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

/// A log shows the same as before, but code can tell the difference.
fn readers_of_the_status(findings: &mut Findings) {
    let document = findings.document;
    let reads = |text: &[u8]| text.to_ascii_lowercase().contains_str("limit_req_status");
    for directive in everything(&document.directives) {
        let is_test = matches!(directive.name(), b"if" | b"map");
        let code = Code::of(document, directive, Some(document.folder(directive)));
        let is_read = code.is_some_and(|code| reads(&code.text));
        if is_read && directive.name().ends_with(b"_file") {
            let message = "its file reads $limit_req_status, and is not changed; have it read \
                $ratelimitly_limit_req_status, which is \"-\" where no limit applied";
            findings.warn(directive, message);
        } else if is_read || is_test && directive.arguments().iter().any(|word| reads(word)) {
            let message = "reads $limit_req_status, which is now \"-\" rather than empty where no \
                limit applied; if it tests for that, compare with \"-\"";
            findings.warn(directive, message);
        }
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
