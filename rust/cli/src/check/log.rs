//! A final cost is charged, and a latency reported, only if the log handler of the request's last
//! location calls `log()`.

use ratelimitly_config::syntax::everything;
use ratelimitly_config::{Config, Scope, quoted};

use super::context::{Context, Site};
use super::findings::{Findings, Level};
use super::{early, redirects};

const CALL: &str = r#"require("resty.ratelimitly").log()"#;

pub fn examine(site: &Site, findings: &mut Findings) {
    let config = &site.loaded.config;
    let Some(first) = config.scopes.iter().find_map(|scope| loss(config, scope)) else { return };
    if !site.is_configured() {
        return;
    }
    let is_called = site.loaded.lua.calls.iter().any(|call| call.function == "log");
    let mut is_used = false;
    for context in site.endpoints() {
        for limit in site.limits(context) {
            let (level, lost) = match (&limit.call.scope, limit.scope) {
                // Its scope is chosen at run time.
                (None, _) if is_called => (Level::Warning, first.clone()),
                (None, _) => (Level::Error, first.clone()),
                (_, scope) => match scope.and_then(|scope| loss(config, scope)) {
                    Some(lost) => (Level::Error, lost),
                    None => continue,
                },
            };
            is_used = true;
            if early::forestalling(context, limit.phase).is_none() {
                demand(site, context, level, &lost, findings);
                for (redirect, target) in redirects::after_a_grant(site, context, &limit) {
                    let by = site.place(redirect);
                    let lost = format!("{lost} for a request that comes by {by}");
                    demand(site, target, Level::Warning, &lost, findings);
                }
            }
        }
    }
    if !is_called && !is_used {
        let document = &site.loaded.document;
        let mut handlers = everything(&document.directives).filter_map(|each| site.handler(each));
        // A module that was not found may use the scope.
        let level = if handlers.any(|handler| handler.unseen.is_some()) {
            Level::Warning
        } else {
            Level::Note
        };
        let message = format!(
            "no log() was found, and without it {first}; add log_by_lua_block {{ {CALL} }} to http"
        );
        findings.add(level, document.files[0].path.display(), message);
    }
}

/// What comes of a scope without `log()`, if it matters.
fn loss(config: &Config, scope: &Scope) -> Option<String> {
    let mut zones = scope.zones.iter().map(|&zone| &config.zones[zone]);
    match zones.find(|zone| zone.final_cost.is_some()) {
        Some(zone) => {
            Some(format!("the final_cost of zone {} is never charged", quoted(&zone.name)))
        }
        None => scope.report.map(|tracker| {
            format!("tracker {} gets no report", quoted(&config.trackers[tracker].name))
        }),
    }
}

/// Adds a finding unless the log handler of `context` calls `log()`.
fn demand(site: &Site, context: &Context, level: Level, lost: &str, findings: &mut Findings) {
    let location = || site.name(context.head);
    let Some(directive) = context.handler("log") else {
        let message = format!(
            "no log handler calls log() in {}, so {lost}; add log_by_lua_block {{ {CALL} }} here",
            location()
        );
        return findings.add_once(level, lost, site.place(site.contexts[0].head), message);
    };
    let handler = site.handler(directive);
    if handler.is_some_and(|handler| handler.calls.iter().any(|call| call.function == "log")) {
        return;
    }
    let (level, message) = match handler.map(|handler| handler.unseen.as_ref()) {
        Some(None) if handler.is_some_and(|handler| handler.may_log) => (
            level.min(Level::Warning),
            format!(
                "no call of log() could be followed from here, and without one, in {} {lost}; call \
                 it by name, as in {CALL}",
                location()
            ),
        ),
        Some(None) => (
            level,
            format!("does not call log(), so in {} {lost}; start it with {CALL}", location()),
        ),
        Some(Some(module)) => (
            level.min(Level::Warning),
            format!(
                "calls log() only if {} does, which was not found, and otherwise in {} {lost}; call \
                 it here, or give --prefix",
                quoted(module),
                location()
            ),
        ),
        None => (
            level.min(Level::Warning),
            format!("cannot be read, and unless it calls log(), in {} {lost}", location()),
        ),
    };
    findings.add_once(level, lost, site.place(directive), message);
}
