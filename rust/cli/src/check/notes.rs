//! The traps that only a whole `nginx.conf` shows.

use std::path::Path;

use ratelimitly_config::syntax::{Directive, Document, everything};
use ratelimitly_config::{Config, Problem, quoted};

use crate::handler::{Code, Handler};
use crate::input::Call;

pub fn missing_snippet(document: &Document) -> Option<Problem> {
    let is_our_dict = |directive: &Directive| {
        directive.name() == b"lua_shared_dict"
            && directive.arguments().first().is_some_and(|name| name[..] == *b"ratelimitly")
    };
    let message = "nginx will not start without \"include ratelimitly-http.conf;\" in http";
    (!everything(&document.directives).any(is_our_dict))
        .then(|| Problem::new(document.files[0].path.display(), message))
}

pub fn unread_files(document: &Document, prefix: &Path) -> impl Iterator<Item = Problem> {
    everything(&document.directives).filter_map(move |directive| {
        let Some(Handler::File(path)) = Handler::of(document, directive) else { return None };
        let is_unread =
            !path.contains(&b'$') && Code::of(document, directive, Some(prefix)).is_none();
        let message = "cannot be read, so its calls are unchecked; is --prefix right?";
        is_unread
            .then(|| Problem::new(document.place(directive), format!("{} {message}", quoted(path))))
    })
}

pub fn unreachable_code(call: &Call) -> Option<Problem> {
    (call.function == "access" && call.is_followed).then(|| {
        let message = "nothing after access() runs, so a check that follows it lets everyone in; use enforce()";
        Problem::new(&call.place, message)
    })
}

pub fn unwatched_holds(document: &Document, config: &Config) -> Option<Problem> {
    let enforcing = config.scopes.iter().filter(|scope| !scope.dry_run);
    let mut zones = enforcing.flat_map(|scope| scope.zones.iter()).map(|&zone| &config.zones[zone]);
    let zone = zones.find(|zone| zone.delay.is_some() && !zone.dry_run)?;
    let watches = everything(&document.directives)
        .any(|directive| directive.name() == b"lua_check_client_abort" && directive.says("on"));
    (!watches).then(|| {
        let message = format!(
            "zone {} holds requests, and a hold outlasts a client that leaves; set \
             \"lua_check_client_abort on;\" where it applies",
            quoted(&zone.name)
        );
        Problem::new(document.files[0].path.display(), message)
    })
}
