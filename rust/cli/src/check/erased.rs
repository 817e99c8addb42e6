//! After an internal redirect nginx runs `set` again, which erases what a `final_cost` was to read.

use std::ptr;

use ratelimitly_config::syntax::Directive;
use ratelimitly_config::{Zone, quoted};

use super::context::{Context, Site};
use super::findings::{Findings, Level};
use super::redirects;
use crate::translate::names_in;

pub fn examine(site: &Site, findings: &mut Findings) {
    let zones = &site.loaded.config.zones;
    for from in site.endpoints() {
        for limit in site.limits(from) {
            let own = limit.scope.iter().flat_map(|scope| scope.zones.iter());
            for zone in own.map(|&zone| &zones[zone]).filter(|zone| zone.final_cost.is_some()) {
                for (redirect, target) in redirects::after_a_grant(site, from, &limit) {
                    let Some((set, name)) = eraser(site, zone, from, target) else { continue };
                    let message = format!(
                        "runs again for a request that comes by {}, and erases ${name} before the \
                         final_cost of zone {} is charged; declare it in http instead, with \
                         map \"\" ${name} {{ default \"\"; never ${name}; }}",
                        site.place(redirect),
                        quoted(&zone.name)
                    );
                    findings.add_once(Level::Warning, "erases", site.place(set), message);
                }
            }
        }
    }
}

/// A `set` on the way to `target`, of a variable that got its value in `from`.
fn eraser<'a>(
    site: &Site<'a>,
    zone: &Zone,
    from: &Context<'a>,
    target: &Context<'a>,
) -> Option<(&'a Directive, String)> {
    let server = target.enclosing("server").filter(|_| !target.is_named());
    let names = site.variables.behind(zone.final_cost_slots());
    let mut sets = server.into_iter().chain([target]).flat_map(sets);
    sets.find(|(_, name)| names.contains(name) && is_filled(site, name, from, target))
}

/// Whether `from` gives the variable a value that `target` does not give it again.
fn is_filled<'a>(site: &Site<'a>, name: &str, from: &Context<'a>, target: &Context<'a>) -> bool {
    let by_lua = ["rewrite", "access", "precontent", "content"].into_iter().any(|phase| {
        let is_repeated = |own| target.handler(phase).is_some_and(|other| ptr::eq(own, other));
        let directive = from.handler(phase).filter(|&own| !is_repeated(own));
        directive.and_then(|own| site.handler(own)).is_some_and(|code| code.assigns.contains(name))
    });
    by_lua || !from.is("server") && !ptr::eq(from, target) && sets(from).any(|(_, set)| set == name)
}

fn sets<'a>(context: &Context<'a>) -> impl Iterator<Item = (&'a Directive, String)> {
    let directives = ["set", "set_by_lua"].into_iter().flat_map(|name| context.own(name));
    directives.filter_map(|&set| Some((set, names_in(set.arguments().first()?).next()?)))
}
