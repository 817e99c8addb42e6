//! Whether `ratelimitly-http.conf` is included, is of this version, and stands where nginx takes it.

use bstr::ByteSlice;
use ratelimitly_config::syntax::Directive;

use super::context::{Context, Site};
use super::findings::{Findings, Level};

const SNIPPET: &str = include_str!("../../../../nginx-conf/ratelimitly-http.conf");

pub fn examine(site: &Site, findings: &mut Findings) {
    let Some(http) = site.contexts.first() else { return };
    if site.loaded.lua.calls.iter().any(|call| call.function == "configure") {
        version(site, http, findings);
    }
    late_map_sizes(site, http, findings);
}

/// `configure` demands each of the snippet's dicts, and the name of one is its version.
fn version(site: &Site, http: &Context, findings: &mut Findings) {
    let dict = |name: &str| http.own("lua_shared_dict").iter().find(|dict| dict.says(name));
    let mut needed =
        SNIPPET.lines().filter_map(|line| line.strip_prefix("lua_shared_dict ")?.split(' ').next());
    let Some(ours) = dict("ratelimitly") else {
        let message = "nginx will not start without \"include ratelimitly-http.conf;\" in http";
        return findings.add(Level::Error, site.loaded.document.files[0].path.display(), message);
    };
    if let Some(missing) = needed.find(|name| dict(name).is_none()) {
        let message = format!(
            "is of another version, as it lacks the dict {missing}, so nginx will not start; replace \
             it with the ratelimitly-http.conf that this version installs"
        );
        findings.add(Level::Error, site.loaded.document.files[ours.file].path.display(), message);
    }
}

/// The first `map` fixes these sizes at their defaults.
fn late_map_sizes(site: &Site, http: &Context, findings: &mut Findings) {
    let mut from_first_map = http.directives().skip_while(|each| each.name() != b"map");
    let Some(map) = from_first_map.next() else { return };
    let is_ours = map.arguments().last().is_some_and(|name| name.starts_with_str("$ratelimitly_"));
    let is_size =
        |each: &&Directive| matches!(each.name(), b"map_hash_bucket_size" | b"map_hash_max_size");
    for size in from_first_map.filter(is_size) {
        let message = format!(
            "nginx refuses it as a duplicate after the first map, which is at {}; move it above {}",
            site.loaded.document.place(map),
            if is_ours { "the include of ratelimitly-http.conf" } else { "that" }
        );
        findings.add(Level::Error, site.place(size), message);
    }
}
