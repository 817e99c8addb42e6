//! Where the internal redirects and subrequests that a configuration spells out lead.

use bstr::ByteSlice;
use ratelimitly_config::syntax::Directive;
use regex::bytes::RegexBuilder;

use super::context::{Context, Site, matcher};

/// The location that takes `uri` in the server of `from`, unless a variable decides that.
pub fn target<'s, 'a>(
    site: &'s Site<'a>,
    from: &Context<'a>,
    uri: &[u8],
) -> Option<&'s Context<'a>> {
    let path = uri.split_str("?").next().filter(|path| !path.contains(&b'$'))?;
    let locations = || site.locations_beside(from).map(|each| (each, matcher(each.head)));
    let is_named = path.starts_with(b"@");
    let exact =
        locations().find(|(_, (modifier, name))| (is_named || *modifier == b"=") && *name == path);
    if exact.is_some() || !path.starts_with(b"/") {
        return exact.map(|(location, _)| location);
    }
    let prefixes = locations()
        .filter(|(_, (modifier, name))| matches!(*modifier, b"" | b"^~") && path.starts_with(name));
    let longest = prefixes.max_by_key(|(_, (_, name))| name.len());
    let matches = |(location, (modifier, pattern)): &(&Context, (&[u8], &[u8]))| {
        let is_reached = location
            .parent
            .as_ref()
            .is_some_and(|parent| parent.is("server") || path.starts_with(matcher(parent.head).1));
        modifier.starts_with(b"~") && is_reached && {
            let mut regex = RegexBuilder::new(&pattern.to_str_lossy());
            regex.unicode(false).case_insensitive(*modifier == b"~*");
            regex.build().is_ok_and(|regex| regex.is_match(path))
        }
    };
    let found = match longest {
        Some((_, (b"^~", _))) => longest,
        _ => locations().find(matches).or(longest),
    };
    found.map(|(location, _)| location)
}

/// Whether it is an internal location that `auth_request` or `mirror` calls. No scope applies there.
pub fn serves_subrequests(site: &Site, context: &Context) -> bool {
    let names_it = |each: &&Directive| {
        each.arguments().first().is_some_and(|uri| uri.starts_with(matcher(context.head).1))
    };
    let calls_it = |other: &Context| {
        ["auth_request", "mirror"].iter().any(|name| other.setting(name).iter().any(names_it))
    };
    !context.own("internal").is_empty() && site.locations_beside(context).any(calls_it)
}

/// Those that an `error_page` is for.
pub fn statuses(page: &Directive) -> impl Iterator<Item = u16> {
    page.arguments().iter().filter_map(|word| word.to_str().ok()?.parse().ok())
}
