//! Under `satisfy any`, the first access check that approves a request ends the phase. Lua's comes
//! last, and approves by returning.

use ratelimitly_config::syntax::Directive;

use super::context::{Context, Limit, Site};
use super::findings::{Findings, Level};
use super::{early, late, redirects};

/// The directives that switch a check on, of nginx, NGINX Plus and the common modules.
#[rustfmt::skip]
const AUTHENTICATORS: [&str; 10] = [
    "auth_basic", "auth_request", "auth_jwt", "auth_oidc", "auth_digest", "auth_gss", "auth_ldap",
    "auth_pam", "js_access", "shib_request",
];

pub fn examine(site: &Site, findings: &mut Findings) {
    for context in site.endpoints() {
        let Some(satisfy) = context.says("satisfy", "any") else { continue };
        let limits = site.limits(context);
        let (in_phase, others): (Vec<_>, Vec<_>) =
            limits.iter().partition(|limit| limit.phase == "access");
        let Some(first) = in_phase.first() else { continue };
        if early::forestalling(context, "access").is_some()
            || redirects::serves_subrequests(site, context)
        {
            continue;
        }
        let under = format!("under {}", site.name(satisfy));
        let location = site.name(context.head);

        let approves_at =
            site.handler(first.directive).and_then(|handler| handler.approves_at.as_ref());
        if let Some((place, check)) = approves_at.zip(refusing_check(context)) {
            let message = format!(
                "the handler can return here, which {under} lets into {location} a client that {} \
                 refused; use access(scope, function() ... end), which runs your code and never returns, \
                 and do not call ngx.exit(ngx.OK)",
                site.name(check)
            );
            findings.add_once(Level::Error, &under, place, message);
        }

        let Some(check) = approving_check(context) else { continue };
        let later = fallback_limits(site, context);
        for limit in in_phase {
            let repeats = |other: &Limit| {
                other.call.scope == limit.call.scope && other.call.function != "check"
            };
            if others.iter().copied().chain(&later).any(repeats) {
                continue;
            }
            let (level, lost) = match limit.scope {
                _ if limit.has_rules() => (Level::Error, "limit"),
                Some(scope) if scope.report.is_some() => (Level::Note, "report"),
                _ => continue,
            };
            let earlier = match late::setting(site, context, limit) {
                None => "from rewrite_by_lua_block, which runs before authentication, or ",
                Some(_) => "",
            };
            let message = format!(
                "{under}, a client that passes {} skips this {lost} in {location}; call it \
                 {earlier}from a named location with \"satisfy all;\" and no checks, which \"try_files /.none @name;\" leads to",
                site.name(check)
            );
            findings.add_once(level, &under, limit.place(), message);
        }
    }
}

/// One that can end the phase before Lua's turn.
fn approving_check<'a>(context: &Context<'a>) -> Option<&'a Directive> {
    if context.says("access_by_lua_no_postpone", "on").is_some() {
        return None;
    }
    address_rule(context, b"allow").or_else(|| authenticator(context))
}

fn refusing_check<'a>(context: &Context<'a>) -> Option<&'a Directive> {
    authenticator(context).or_else(|| address_rule(context, b"deny"))
}

fn authenticator<'a>(context: &Context<'a>) -> Option<&'a Directive> {
    let mut settings = AUTHENTICATORS.iter().filter_map(|name| context.setting(name).first());
    settings.find(|setting| !setting.says("off")).copied()
}

/// The first `allow` or `deny` that can apply. They are inherited together, and tried in order.
fn address_rule<'a>(context: &Context<'a>, kind: &[u8]) -> Option<&'a Directive> {
    let level =
        context.levels().find(|level| level.own("allow").len() + level.own("deny").len() > 0)?;
    let mut rules = level.directives().filter(|each| matches!(each.name(), b"allow" | b"deny"));
    rules.find(|rule| rule.name() == kind || rule.says("all")).filter(|rule| rule.name() == kind)
}

/// The limits of the named location to which `try_files` sends every request, if nothing skips them.
fn fallback_limits<'a>(site: &Site<'a>, context: &Context<'a>) -> Vec<Limit<'a>> {
    let Some([files @ .., target]) = context.own("try_files").first().map(|each| each.arguments())
    else {
        return Vec::new();
    };
    let is_certain = target.starts_with(b"@") && !files.iter().any(|file| file.contains(&b'$'));
    let is_safe =
        |target: &&Context| target.says("satisfy", "any").and(approving_check(target)).is_none();
    let target = redirects::target(site, context, target).filter(|_| is_certain).filter(is_safe);
    target.map(|target| site.limits(target)).unwrap_or_default()
}
