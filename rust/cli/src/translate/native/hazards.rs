//! Directives that keep Lua's access handler from running where the native module did.

use ratelimitly_config::syntax::Directive;

use crate::translate::blocks::{Block, Blocks};
use crate::translate::findings::Findings;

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
    match (directive.name(), directive.arguments()) {
        (b"return", _) => true,
        (b"rewrite", [_, _, flag]) if matches!(&**flag, b"redirect" | b"permanent") => true,
        (b"rewrite", [_, target, ..]) => ["http://", "https://", "$scheme"]
            .iter()
            .any(|start| target.starts_with(start.as_bytes())),
        _ => false,
    }
}
