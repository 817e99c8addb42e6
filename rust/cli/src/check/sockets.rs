//! On a unix socket every client has the address `unix:`, unless the realip module gives it another.

use ratelimitly_config::{Variable, quoted};

use super::context::{Context, Site};
use super::findings::{Findings, Level};
use super::templates::Template;

pub fn examine(site: &Site, templates: &[Template], findings: &mut Findings) {
    for context in site.endpoints() {
        let Some(server) = context.enclosing("server") else { continue };
        let is_socket =
            |word: &[u8]| word.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"unix:"));
        let mut listens = server.own("listen").iter();
        let Some(listen) =
            listens.find(|each| each.arguments().first().is_some_and(|word| is_socket(word)))
        else {
            continue;
        };
        for limit in site.limits(context) {
            // A location's own settings take effect only after the rewrite phase.
            if trusts_sockets(server)
                || !limit.phase.ends_with("rewrite") && trusts_sockets(context)
            {
                continue;
            }
            let zones = limit.scope.into_iter().flat_map(|scope| scope.zones.iter());
            for zone in zones.map(|&zone| &site.loaded.config.zones[zone].name) {
                let naming = templates
                    .iter()
                    .filter(|each| each.names_buckets_of.as_deref() == Some(&zone[..]));
                let Some(address) =
                    naming.flat_map(|each| &each.variables).find(|each| is_address(each))
                else {
                    continue;
                };
                let message = format!(
                    "every client of a unix socket has the same {address}, so they share one bucket \
                     of zone {}; add \"set_real_ip_from unix:;\" and a real_ip_header that the proxy sets",
                    quoted(zone)
                );
                // `limit_req()` promises only what nginx's own does, which is the same.
                let level =
                    if limit.call.function == "limit_req" { Level::Note } else { Level::Warning };
                findings.add(level, site.place(listen), message);
            }
        }
    }
}

fn trusts_sockets(context: &Context) -> bool {
    context.setting("set_real_ip_from").iter().any(|each| each.says("unix:"))
}

fn is_address(variable: &Variable) -> bool {
    let names = ["ratelimitly_client", "remote_addr", "binary_remote_addr"];
    matches!(variable, Variable::Named(name) if names.contains(&&name[..]))
}
