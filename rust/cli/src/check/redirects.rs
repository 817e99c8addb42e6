//! Where the internal redirects and subrequests that a configuration spells out lead.

use std::sync::LazyLock;

use bstr::ByteSlice;
use ratelimitly_config::syntax::Directive;
use regex::bytes::{Regex, RegexBuilder};

use super::context::{Context, Limit, Site};
use crate::rewrites::matcher;

/// The location that takes `uri` in the server of `from`, or else that server. If `uri` has
/// variables, it is the one that most of their values lead to.
pub fn target<'s, 'a>(
    site: &'s Site<'a>,
    from: &'s Context<'a>,
    uri: &[u8],
) -> Option<&'s Context<'a>> {
    let path = &typical_path(uri)?[..];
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
    found.map(|(location, _)| location).or(from.enclosing("server"))
}

/// The locations that other values of the variables in `uri` may lead to.
pub fn other_targets<'s, 'a>(
    site: &'s Site<'a>,
    from: &Context<'a>,
    uri: &[u8],
) -> Vec<&'s Context<'a>> {
    let Some((start, _)) = without_query(uri).split_once_str("$") else { return Vec::new() };
    // A pattern that does not name the start is meant for paths of a form that `from` may ensure.
    let has_a_form = matcher(from.head).0.starts_with(b"~");
    let may_take = |location: &&Context| match matcher(location.head) {
        (b"~" | b"~*", pattern) => has_a_form || pattern.contains_str(start),
        (_, name) => name.starts_with(start),
    };
    site.locations_beside(from).filter(may_take).collect()
}

/// Each redirect that a request can take once `limit` has admitted it, with its target.
pub fn after_a_grant<'s, 'a>(
    site: &'s Site<'a>,
    from: &'s Context<'a>,
    limit: &Limit,
) -> impl Iterator<Item = (&'a Directive, &'s Context<'a>)> {
    let refusals = limit.scope.map(|scope| scope.status).unwrap_or_default();
    let refusals = [refusals.limited, refusals.shed, refusals.unavailable];
    let follows_a_grant =
        move |page: &&&Directive| statuses(page).any(|code| !refusals.contains(&code));
    let pages = from.setting("error_page").iter().filter(follows_a_grant);
    pages.chain(from.own("try_files")).filter_map(move |&redirect| {
        Some((redirect, target(site, from, redirect.arguments().last()?)?))
    })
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

/// With a made-up segment for each variable. `None` if a variable may hold any URI at all.
fn typical_path(uri: &[u8]) -> Option<Vec<u8>> {
    static VARIABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)/?\$(\d|\w+|\{\w+\})").expect("the pattern is valid"));
    let path = without_query(uri);
    let is_own_path = ["$uri", "$request_uri"].iter().any(|name| path.starts_with_str(name));
    (is_own_path || !path.starts_with(b"$")).then(|| VARIABLE.replace_all(path, b"/-").into())
}

fn without_query(uri: &[u8]) -> &[u8] {
    let starts = ["?", "$is_args", "${is_args}"].into_iter().filter_map(|start| uri.find(start));
    &uri[..starts.min().unwrap_or(uri.len())]
}
