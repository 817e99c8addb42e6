//! Limits that never run, because `return` or `rewrite` is done with the request before any Lua, or
//! because only subrequests come to them.

use std::ptr;

use bstr::ByteSlice;
use indexmap::IndexMap;
use ratelimitly_config::syntax::Directive;

use super::context::{Context, Limit, Site, matcher};
use super::findings::{Findings, Level};
use super::redirects;
use crate::rewrites;

pub fn examine<'a>(site: &Site<'a>, findings: &mut Findings) {
    let mut handlers = IndexMap::<_, (Limit, Vec<_>)>::new();
    for context in site.endpoints() {
        let mut limits = site.limits(context);
        limits.retain(Limit::has_rules);
        limits.dedup_by_key(|limit| limit.phase);
        if !limits.is_empty() && redirects::serves_subrequests(site, context) {
            subrequests(site, context, &limits, findings);
            continue;
        }
        for limit in limits {
            let forestalled = forestalling(context, limit.phase).map(|exit| (context, exit));
            let key = (limit.directive.file, limit.directive.span.start);
            handlers.entry(key).or_insert((limit, Vec::new())).1.push(forestalled);
        }
    }
    for (limit, endpoints) in handlers.values() {
        let runs_somewhere = endpoints.iter().any(Option::is_none);
        let verb = if runs_somewhere { "does not run" } else { "never runs" };
        for &(context, exit) in endpoints.iter().flatten() {
            let Some(level) = level(site, limit, runs_somewhere, context, exit) else { continue };
            let message = format!(
                "{verb} in {}, because the {} at {} comes before any Lua; answer with \
                 content_by_lua_block, or from a named location that \"try_files /.none @name;\" leads to",
                site.name(context.head),
                exit.name().escape_ascii(),
                site.loaded.document.place(exit),
            );
            findings.add_once(level, site.place(exit), limit.place(), message);
        }
    }
}

fn subrequests(site: &Site, context: &Context, limits: &[Limit], findings: &mut Findings) {
    let is_own = |limit: &&Limit| context.directives().any(|each| ptr::eq(each, limit.directive));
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
    exit: &'a Directive,
) -> Option<Level> {
    // A limit for a whole site is not meant for its redirects, its refusals or an exact path such as
    // a health check. And `limit_req()` promises no more than nginx's own does.
    if runs_somewhere || limit.call.function == "limit_req" {
        let is_exact = !context.is("location") || matcher(context.head).0 == b"=";
        return (status(exit) == Some(200) && !(runs_somewhere && is_exact)).then_some(Level::Note);
    }
    // The limit is still needed for the odd path that gets past the pattern.
    let is_content = |name: &[u8]| {
        name.ends_with(b"_pass") || name.starts_with(b"content_by_") || name == b"try_files"
    };
    if rewrites::misses_line_ends(exit) && context.directives().any(|each| is_content(each.name()))
    {
        return Some(Level::Note);
    }
    let is_lost = match onward(context, exit) {
        Some(uri) => redirects::target(site, context, uri).is_none_or(|target| {
            !site.limits(target).iter().any(|other| other.call.scope == limit.call.scope)
        }),
        // A request that is refused anyway needs no limit.
        None => status(exit).is_none_or(|status| status < 400),
    };
    Some(if is_lost { Level::Error } else { Level::Note })
}

/// The directive that keeps every request in `context` from the Lua of `phase`.
pub fn forestalling<'a>(context: &Context<'a>, phase: &str) -> Option<&'a Directive> {
    if phase == "server_rewrite" {
        return None;
    }
    let location = context.enclosing("location");
    // A redirect to a named location does not pass through the server's directives again.
    let is_named = location.is_some_and(|location| matcher(location.head).1.starts_with(b"@"));
    let server = context.enclosing("server").filter(|_| !is_named).and_then(exit_of);
    if phase == "rewrite" && context.says("rewrite_by_lua_no_postpone", "on").is_some() {
        return server;
    }
    // The methods of a `limit_except` pass over their location's `return`.
    let location =
        location.filter(|_| !context.is("limit_except") || context.own("proxy_pass").is_empty());
    let branch = Some(context).filter(|context| context.is("if"));
    server.or_else(|| branch.and_then(exit_of)).or_else(|| location.and_then(exit_of))
}

fn exit_of<'a>(context: &Context<'a>) -> Option<&'a Directive> {
    // A server is asked once for each of its locations, and mostly has neither.
    let has_any = !context.own("return").is_empty() || !context.own("rewrite").is_empty();
    has_any.then(|| rewrites::exit_of(context.head))?
}

fn status(exit: &Directive) -> Option<u16> {
    let code = exit.arguments().first().filter(|_| exit.name() == b"return")?;
    code.to_str().ok()?.parse().ok()
}

/// The URI at which the request is served after all, by `rewrite ... last` or `error_page CODE = URI`.
fn onward<'a>(context: &Context<'a>, exit: &'a Directive) -> Option<&'a [u8]> {
    if exit.name() == b"rewrite" && !rewrites::redirects_the_client(exit) {
        return Some(&exit.arguments()[1]);
    }
    let status = status(exit)?;
    let mut pages = context.setting("error_page").iter();
    match pages.find(|page| redirects::statuses(page).any(|code| code == status))?.arguments() {
        [.., answer, uri] if matches!(**answer, [b'='] | [b'=', b'2', ..]) => Some(uri),
        _ => None,
    }
}
