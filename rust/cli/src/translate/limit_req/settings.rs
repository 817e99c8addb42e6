//! The text of `ratelimitly.conf` for a configuration that used `limit_req`.

use std::net::SocketAddr;

use ratelimitly_config::syntax::Document;

use super::Connection;
use super::limits::{Limit, Limits, plain};
use crate::translate::SETTINGS_HEAD;
use crate::translate::blocks::{Block, Blocks};
use crate::translate::layout::word;

const EMBEDDED: &str = "
# For limits across a fleet, put a key in its place: ratelimitly_auth_key_file api.key;
ratelimitly_server embedded;
";
const POLICY: &str = "
# If a fleet's servers are away, each host holds the limits by itself, and requests do not wait.
ratelimitly_fail    local;
ratelimitly_breaker on;
# A host refuses a flood without asking them. A client that keeps to its rate is served at most this late.
ratelimitly_cache   100ms;
# limit_req applies to error pages too.
ratelimitly_error_pages limit;
";

/// `key` is the directive that gives the key, if there is a `connection`.
pub fn write(
    document: &Document,
    blocks: &Blocks,
    limits: &Limits,
    connection: Option<&Connection>,
    key: &[u8],
) -> Vec<u8> {
    let mut text = Vec::from(SETTINGS_HEAD);
    match connection {
        Some(&Connection { protocol, server, .. }) => {
            text.extend([b"\n", key].concat());
            text.extend(format!("\nratelimitly_protocol {};\n", protocol as u8).bytes());
            text.extend(
                server
                    .iter()
                    .flat_map(|server| format!("ratelimitly_server {server};\n").into_bytes()),
            );
        }
        None => text.extend(EMBEDDED.bytes()),
    }
    // Lua cannot read nginx's resolver, so it stands in both files.
    if connection
        .and_then(|connection| connection.server)
        .is_none_or(|server| server.parse::<SocketAddr>().is_err())
        && let Some(resolver) = blocks.http().all("resolver").next()
    {
        text.extend(document.files[resolver.file].text[resolver.span.clone()].iter().chain(b"\n"));
    }
    text.extend(POLICY.bytes().chain(*b"\n"));
    for (limit, name) in &limits.zones {
        text.extend(zone(limit, name));
    }
    for (name, block) in blocks.named() {
        text.extend(scope(blocks, block, name, limits).bytes());
    }
    text
}

/// The bucket names counts on the servers, so its spelling must never change.
fn zone(limit: &Limit, name: &str) -> Vec<u8> {
    let Limit { zone, burst, delay } = limit;
    let head = format!("ratelimitly_zone {name} bucket=limit_req|{}| ", plain(zone.name));
    let unit = if zone.rate.window_ms == 1000 { 's' } else { 'm' };
    let delay = delay.map_or_else(String::new, |delay| format!(" delay={delay}"));
    // A bucket of one token cannot save up what refills while a denial is cached, so keep that to
    // a twentieth of the time between two requests.
    let cache = match zone.rate.window_ms / zone.rate.limit / 20 {
        0 if *burst == 0 => " cache=off".into(),
        ms @ ..100 if *burst == 0 => format!(" cache={ms}ms"),
        _ => String::new(),
    };
    let tail = format!(" rate={}r/{unit} burst={burst}{delay}{cache};\n", zone.rate.limit);
    [head.as_bytes(), &word(&[b"key=", zone.key].concat()), tail.as_bytes()].concat()
}

/// The three directives are inherited one by one, so each scope says all that applies in it.
fn scope<'a>(blocks: &Blocks<'a>, block: &Block<'a>, name: &str, limits: &Limits) -> String {
    let mut lines = Vec::new();
    for directive in blocks.inherited(block, "limit_req") {
        lines.extend(limits.of(directive).map(|(_, zone)| format!("ratelimitly zone={zone};")));
    }
    let statuses = blocks.inherited(block, "limit_req_status");
    let status = statuses.first().and_then(|directive| super::status(directive)).unwrap_or(503);
    lines.push(format!("ratelimitly_status limited={status} unavailable={status};"));
    if super::is_dry_run(blocks, block) {
        lines.push("ratelimitly_dry_run on;".into());
    }
    format!("\nscope {name} {{\n    {}\n}}\n", lines.join("\n    "))
}
