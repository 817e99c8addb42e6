//! What is wrong with a call wherever it stands, and what could not be checked.

use ratelimitly_config::syntax::everything;
use ratelimitly_config::{quoted, suggestion};

use super::context::Site;
use super::findings::{Findings, Level};
use crate::handler::Handler;
use crate::input::Call;

pub fn examine(site: &Site, findings: &mut Findings) {
    for call in &site.loaded.lua.calls {
        unknown_scope(site, call, findings);
        if call.function == "reset"
            && site.loaded.config.store.as_ref().is_some_and(|it| !it.is_our_own())
        {
            let message = "the RateLimitly service cannot reset a bucket; set server to embedded, or to a server of your own";
            findings.add(Level::Error, format!("{}: reset", call.place), message);
        }
        if call.function == "access" && call.is_followed {
            let message = "nothing after access() runs, so a check that follows it lets everyone in; \
                pass that code to it, as in access(scope, function() ... end)";
            findings.add(Level::Note, &call.place, message);
        }
    }
    unknown_settings(site, findings);
    unread_files(site, findings);
}

fn unknown_scope(site: &Site, call: &Call, findings: &mut Findings) {
    let takes_a_scope = call.decides() || matches!(&call.function[..], "peek" | "reset");
    let Some(name) = call.scope.as_ref().filter(|_| takes_a_scope && site.is_configured()) else {
        return;
    };
    if site.scope(name).is_none() {
        let hint = suggestion(name, site.loaded.config.scopes.iter().map(|scope| &scope.name));
        let place = format!("{}: {}", call.place, call.function);
        findings.add(Level::Error, place, format!("there is no scope {}{hint}", quoted(name)));
    }
}

fn unknown_settings(site: &Site, findings: &mut Findings) {
    let calls = &site.loaded.lua.calls;
    for call in calls {
        if let Some(Err(place)) = &call.settings {
            let message = "only Lua can evaluate this part of configure()'s argument, so the settings \
                and scopes are unchecked; give it a path, or a table of literal values with the key \
                in auth_key_file or auth_key_env";
            findings.add(Level::Warning, place, message);
        }
    }
    if calls.iter().all(|call| call.settings.is_none())
        && let Some(call) = calls.iter().find(|call| call.function != "log")
    {
        let message = "needs a configure(), and none was found, so the settings and scopes are \
            unchecked; call it in init_by_lua, or in a module that lua_package_path leads to";
        findings.add(Level::Warning, format!("{}: {}", call.place, call.function), message);
    }
}

fn unread_files(site: &Site, findings: &mut Findings) {
    let document = &site.loaded.document;
    for directive in everything(&document.directives) {
        if let Some(Handler::File(path)) = Handler::of(document, directive)
            && !path.contains(&b'$')
            && site.handler(directive).is_none()
        {
            let message = "cannot be read, so its calls are unchecked; is --prefix right?";
            findings.add(
                Level::Warning,
                document.place(directive),
                format!("{} {message}", quoted(path)),
            );
        }
    }
}
