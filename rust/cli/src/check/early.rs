//! Limits that never run, because `return` or `rewrite` is done with the request before any Lua, or
//! because only subrequests come to them.

use std::iter::successors;
use std::ptr;

use bstr::ByteSlice;
use indexmap::IndexMap;
use ratelimitly_config::syntax::Directive;

use super::context::{Context, Limit, Site};
use super::findings::{Findings, Level};
use super::redirects;
use crate::rewrites::{self, Exit, Misses, matcher};

/// nginx ends a request after this many internal redirects.
const MAX_REDIRECTS: usize = 10;

pub fn examine(site: &Site, findings: &mut Findings) {
    // By the handler's line, which several blocks may inherit or include.
    let mut handlers = IndexMap::<_, Vec<_>>::new();
    for context in site.endpoints() {
        let mut limits = site.limits(context);
        limits.retain(Limit::has_rules);
        limits.dedup_by_key(|limit| limit.phase);
        if !limits.is_empty() && redirects::serves_subrequests(site, context) {
            subrequests(site, context, &limits, findings);
            continue;
        }
        for limit in limits {
            let file = &site.loaded.document.files[limit.directive.file].path;
            let uses = handlers.entry((file, limit.directive.span.start)).or_default();
            uses.push((context, exit_before(context, limit.phase), limit));
        }
    }
    for uses in handlers.values() {
        let runs_somewhere = uses.iter().any(|(_, exit, _)| exit.is_none());
        for (context, exit, limit) in uses {
            let Some(exit) = *exit else { continue };
            let Some(level) = level(site, limit, runs_somewhere, context, exit) else { continue };
            let verb = match exit.misses {
                Misses::OwnPath => "almost never runs",
                _ if runs_somewhere => "does not run",
                _ => "never runs",
            };
            let way_out = match onward(context, exit.directive) {
                Some(_) => "call it in the location that the request goes on to",
                None => {
                    "answer with content_by_lua_block, or from a named location that \
                     \"try_files /.none @name;\" leads to"
                }
            };
            let message = format!(
                "{verb} in {}, because the {} at {} comes before any Lua; {way_out}",
                site.name(context.head),
                exit.directive.name().escape_ascii(),
                site.loaded.document.place(exit.directive),
            );
            findings.add_once(level, site.place(exit.directive), limit.place(), message);
        }
    }
}

fn subrequests(site: &Site, context: &Context, limits: &[Limit], findings: &mut Findings) {
    let is_own = |limit: &&Limit| context.has(limit.directive);
    for limit in limits.iter().filter(is_own).filter(|limit| limit.call.function != "limit_req") {
        let message = format!(
            "a subrequest is not limited, so this does nothing for auth_request or mirror in {}; \
             call it in the location that makes the subrequest",
            site.name(context.head)
        );
        findings.add(Level::Warning, limit.place(), message);
    }
}

/// How much it matters that `exit` keeps the requests of `context` from `limit`.
fn level<'a>(
    site: &Site<'a>,
    limit: &Limit,
    runs_somewhere: bool,
    context: &Context<'a>,
    exit: Exit<'a>,
) -> Option<Level> {
    let status = status(exit.directive);
    // `limit_req()` promises no more than nginx's own does.
    let is_stock = limit.call.function == "limit_req";
    let is_own = context.has(limit.directive);
    let loss = loss_further_on(site, limit, context, exit.directive);
    if !is_stock && (is_own || !runs_somewhere) && loss > Some(Level::Note) {
        return loss;
    }
    if exit.misses == Misses::OwnPath {
        return None;
    }
    // A limit for a whole site is not meant for its redirects, its refusals or an exact path such as
    // a health check.
    if runs_somewhere || is_stock {
        let is_exact = !context.is("location") || matcher(context.head).0 == b"=";
        let level = if is_own && !is_stock { Level::Warning } else { Level::Note };
        return (status == Some(200) && !(runs_somewhere && is_exact)).then_some(level);
    }
    // The limit is still needed for the odd path that gets past the pattern.
    let is_content = |name: &[u8]| {
        name.ends_with(b"_pass") || name.starts_with(b"content_by_") || name == b"try_files"
    };
    let is_needed =
        exit.misses == Misses::LineEnds && context.directives().any(|each| is_content(each.name()));
    // A request that is refused anyway needs no limit.
    let is_lost = onward(context, exit.directive).is_none() && status.is_none_or(|code| code < 400);
    Some(if is_lost && !is_needed { Level::Error } else { Level::Note })
}

/// The worst that comes of the requests that `context` sends to other locations, up to its `exit`.
fn loss_further_on<'a>(
    site: &Site<'a>,
    limit: &Limit,
    context: &Context<'a>,
    exit: &'a Directive,
) -> Option<Level> {
    let meets_the_scope = |first: &Context<'a>| {
        let mut way = successors(Some(first), |&location| {
            let uri = match exit_before(location, "access") {
                Some(exit) => onward(location, exit.directive)?,
                None => location.own("try_files").first()?.arguments().last()?,
            };
            redirects::target(site, location, uri)
        })
        .take(MAX_REDIRECTS)
        .filter(|location| exit_before(location, "access").is_none());
        way.any(|each| site.limits(each).iter().any(|other| other.call.scope == limit.call.scope))
    };
    let earlier = context.own("rewrite").iter().copied().take_while(|each| !ptr::eq(*each, exit));
    let earlier = earlier.filter(|each| context.has(exit) && rewrites::flag(each) == Some(b"last"));
    let uris = earlier.chain([exit]).filter_map(|each| onward(context, each));
    uris.map(|uri| match redirects::target(site, context, uri) {
        Some(target) if meets_the_scope(target) => Level::Note,
        Some(_)
            if !redirects::other_targets(site, context, uri).into_iter().any(meets_the_scope) =>
        {
            Level::Error
        }
        _ => Level::Warning,
    })
    .max()
}

/// The directive that keeps every ordinary request in `context` from the Lua of `phase`.
pub fn forestalling<'a>(context: &Context<'a>, phase: &str) -> Option<&'a Directive> {
    let exit = exit_before(context, phase).filter(|exit| exit.misses != Misses::OwnPath)?;
    Some(exit.directive)
}

fn exit_before<'a>(context: &Context<'a>, phase: &str) -> Option<Exit<'a>> {
    if phase == "server_rewrite" {
        return None;
    }
    // A redirect to a named location does not pass through the server's directives again.
    let server = context.enclosing("server").filter(|_| !context.is_named());
    if phase == "rewrite" && context.says("rewrite_by_lua_no_postpone", "on").is_some() {
        return server?.exit;
    }
    // The methods of a `limit_except` pass over their location's `return`.
    let location = context
        .enclosing("location")
        .filter(|_| !context.is("limit_except") || context.own("proxy_pass").is_empty());
    let branch = Some(context).filter(|context| context.is("if"));
    [server, branch, location].into_iter().find_map(|level| level?.exit)
}

fn status(exit: &Directive) -> Option<u16> {
    let code = exit.arguments().first().filter(|_| exit.name() == b"return")?;
    code.to_str().ok()?.parse().ok()
}

/// The URI at which the request is served after all, by `rewrite` or `error_page CODE = URI`.
fn onward<'a>(context: &Context<'a>, exit: &'a Directive) -> Option<&'a [u8]> {
    if exit.name() == b"rewrite" && !rewrites::redirects_the_client(exit) {
        return exit.arguments().get(1).map(|uri| &uri[..]);
    }
    let status = status(exit)?;
    let mut pages = context.setting("error_page").iter();
    match pages.find(|page| redirects::statuses(page).any(|code| code == status))?.arguments() {
        [.., answer, uri] if matches!(**answer, [b'='] | [b'=', b'2', ..]) => Some(uri),
        _ => None,
    }
}
