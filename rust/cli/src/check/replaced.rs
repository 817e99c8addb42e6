//! A block has one handler for each phase, so its own replaces an inherited one that has a limit.

use super::context::{Context, Limit, Site};
use super::early;
use super::findings::{Findings, Level};

pub fn examine(site: &Site, findings: &mut Findings) {
    // A request comes to the others from a location where it has met the limit.
    let is_public =
        |context: &&Context| !context.is_named() && context.setting("internal").is_empty();
    for context in site.endpoints().filter(is_public).filter(|each| site.limits(each).is_empty()) {
        for (outer, limit) in context.levels().flat_map(|level| replaced(site, context, level)) {
            let Some(directive) = context.handler(limit.phase) else { continue };
            // An empty handler has no other purpose than to opt out.
            if site.handler(directive).is_some_and(|handler| handler.is_empty)
                || early::forestalling(context, limit.phase).is_some()
            {
                continue;
            }
            let message = format!(
                "replaces the handler of {}, and no limit was found in it, so {} has none; call {}() \
                 here too, with a scope that has no rules if that is meant",
                site.name(outer.head),
                site.name(context.head),
                limit.call.function
            );
            findings.add_once(Level::Warning, "replaces", site.place(directive), message);
        }
    }
}

/// The limits that `context` would inherit but for a handler that stands in `level`.
fn replaced<'s, 'a>(
    site: &Site<'a>,
    context: &Context<'a>,
    level: &'s Context<'a>,
) -> Vec<(&'s Context<'a>, Limit<'a>)> {
    let Some(outer) = level.parent.as_deref() else { return Vec::new() };
    let is_replaced = |limit: &Limit| {
        limit.phase != "content" && context.handler(limit.phase).is_some_and(|own| level.has(own))
    };
    let limits = site.limits(outer).into_iter().filter(Limit::has_rules);
    limits.filter(is_replaced).map(|limit| (outer, limit)).collect()
}
