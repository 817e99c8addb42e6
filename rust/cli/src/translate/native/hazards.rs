//! Directives that keep Lua's access handler from running where the native module did.

use std::collections::HashSet;

use ratelimitly_config::syntax::Directive;

use crate::rewrites::redirects_the_client;
use crate::translate::blocks::{Block, Blocks};
use crate::translate::findings::Findings;
use crate::translate::locations::Routers;

pub fn find(blocks: &Blocks, findings: &mut Findings) {
    for block in blocks.iter() {
        if block.is_active() && blocks.serves(block) {
            satisfy_any(blocks, block, findings);
        }
        if block.reports() {
            for directive in block.directives.iter().filter(|directive| answers_early(directive)) {
                let message = "answers before Lua's access handler, so these requests are not \
                    reported; to report them, answer from a named location that try_files leads to";
                findings.warn(directive, message);
            }
        }
    }
    for directive in blocks.http().all("access_by_lua_no_postpone").filter(|on| on.says("on")) {
        let message = "lets limits be charged for requests that then fail authentication; \
            remove it to keep them free";
        findings.warn(directive, message);
    }
}

/// The indices of the locations that only subrequests come to. Neither module decides for those.
pub fn find_unhandled<'a>(blocks: &'a Blocks<'a>, routers: &Routers<'a>) -> HashSet<usize> {
    let mut targets = HashSet::new();
    let all = blocks.iter().filter_map(|block| Some((block, routers.around(block)?)));
    all.flat_map(|(block, router)| {
        let makers = ["auth_request", "mirror"].map(|name| blocks.inherited(block, name)).concat();
        makers.into_iter().flat_map(Directive::arguments).flat_map(|uri| router.targets(uri))
    })
    .filter(|target| targets.insert(target.index) && target.is_active())
    .filter(|target| blocks.children(target).next().is_none() && !routers.takes_requests(target))
    .map(|target| target.index)
    .collect()
}

fn satisfy_any(blocks: &Blocks, block: &Block, findings: &mut Findings) {
    for satisfy in blocks.inherited(block, "satisfy").into_iter().filter(|any| any.says("any")) {
        let lost = if block.limits() { "limits" } else { "report" };
        let message = format!(
            "with \"any\", a client that passes another check would skip the {lost} of {}; set \
             `satisfy all;` there, or move its ratelimitly directives and its content to a named \
             location that has `satisfy all;` and no checks, and reach it with `try_files /.none @name;`",
            findings.describe(block.head)
        );
        match block.limits() {
            true => findings.refuse(satisfy, message),
            false => findings.warn(satisfy, message),
        }
    }
}

fn answers_early(directive: &Directive) -> bool {
    directive.name() == b"return"
        || directive.name() == b"rewrite" && redirects_the_client(directive)
}
