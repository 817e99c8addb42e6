//! What takes effect only after the rewrite phase, and so too late for a limit that stands there.

use ratelimitly_config::syntax::Directive;

use super::context::{Context, Limit, Site};
use super::early;
use super::findings::{Findings, Level};
use crate::translate::names_in;

const REALIP: [&str; 3] = ["set_real_ip_from", "real_ip_header", "real_ip_recursive"];

pub fn examine(site: &Site, findings: &mut Findings) {
    for context in site.endpoints() {
        for limit in site.limits(context).iter().filter(|limit| limit.phase.ends_with("rewrite")) {
            if let Some((directive, harm)) = setting(site, context, limit)
                && early::forestalling(context, limit.phase).is_none()
            {
                // A scope that is chosen at run time may be another.
                let level = if limit.scope.is_some() { Level::Error } else { Level::Warning };
                let message = format!(
                    "takes effect after Lua's rewrite handler, so the limit at {} {harm}",
                    limit.call.place
                );
                findings.add(level, site.place(directive), message);
            }
        }
    }
}

/// One that `limit` would miss in the rewrite phase, with what comes of that and the way out.
pub fn setting<'a>(
    site: &Site<'a>,
    context: &Context<'a>,
    limit: &Limit,
) -> Option<(&'a Directive, String)> {
    let chosen = site.loaded.config.scopes.iter().filter(|_| limit.call.scope.is_none());
    limit.scope.into_iter().chain(chosen).find_map(|scope| {
        let address = own_realip(context).and_then(|directive| {
            let name = site.variables.address(scope)?;
            let way_out = "move it to the server or to http";
            Some((directive, format!("builds ${name} on the proxy's address; {way_out}")))
        });
        address.or_else(|| {
            context.setting("auth_request_set").iter().find_map(|&directive| {
                let name = names_in(directive.arguments().first()?).next()?;
                let harm = format!("finds ${name} unset; call it from access_by_lua_block");
                site.variables.of(scope).contains(&name).then_some((directive, harm))
            })
        })
    })
}

/// What merely repeats the server's settings has taken effect already.
fn own_realip<'a>(context: &Context<'a>) -> Option<&'a Directive> {
    let server = context.enclosing("server").filter(|_| !context.setting(REALIP[0]).is_empty())?;
    let values = |level: &Context<'a>, name| -> Vec<&[u8]> {
        level.setting(name).iter().flat_map(|each| each.arguments()).map(|word| &word[..]).collect()
    };
    let name = REALIP.into_iter().find(|name| values(context, name) != values(server, name))?;
    context.setting(name).first().copied()
}
