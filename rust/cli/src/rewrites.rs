//! What nginx's `return` and `rewrite` do with a request before any Lua sees it.

use bstr::ByteSlice;
use ratelimitly_config::syntax::{Body, Directive, flatten};

use crate::paths::Paths;

/// A `return` or a `rewrite` that takes a block's requests away.
#[derive(Clone, Copy)]
pub struct Exit<'a> {
    pub directive: &'a Directive,
    pub misses: Misses,
}

/// The paths that get past an exit, from fewest to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Misses {
    Nothing,
    /// Those with `%0A`, which `.*$` does not match.
    LineEnds,
    /// Also those that are not below the location's folder: `/api/` for `^/api/(.+)`.
    OwnPath,
}

/// The block's own exit, unless a `break` can come first.
pub fn exit_of(block: &Directive) -> Option<Exit<'_>> {
    // In a server, `last` ends only its own directives, as `break` does.
    let stops = |each: &Directive| match flag(each) {
        _ if each.name() == b"break" => true,
        Some(b"break") => !redirects_the_client(each),
        Some(b"last") => block.name() == b"server" && !redirects_the_client(each),
        _ => false,
    };
    // A `rewrite` with no flag leaves its location after the last directive, unless one stops.
    let can_stay = block.name() != b"location" || inside(block).any(|each| has(each, stops));
    let is_path_unknown =
        can_stay && inside(block).any(|each| has(each, goes_on)) || block.name() != b"location";
    let location = (!is_path_unknown).then(|| matcher(block));

    let mut exits = Vec::new();
    for directive in inside(block).take_while(|each| !has(each, stops)) {
        let misses = match (directive.name(), directive.arguments()) {
            (b"return", _) => Some(Misses::Nothing),
            (b"rewrite", [pattern, _, ..]) if !(can_stay && goes_on(directive)) => {
                misses(pattern, location)
            }
            _ => None,
        };
        exits.extend(misses.map(|misses| Exit { directive, misses }));
    }
    let first = exits.iter().find(|exit| !goes_on(exit.directive)).or(exits.last())?;
    Some(Exit { misses: exits.iter().map(|exit| exit.misses).min()?, ..*first })
}

/// A location's modifier and its path, with or without a space between them.
pub fn matcher(location: &Directive) -> (&[u8], &[u8]) {
    match location.arguments() {
        [modifier, path] => (modifier, path),
        [path] => {
            let modifier =
                ["~*", "~", "=", "^~"].into_iter().find(|each| path.starts_with(each.as_bytes()));
            path.split_at(modifier.map_or(0, str::len))
        }
        _ => (b"", b""),
    }
}

pub fn redirects_the_client(rewrite: &Directive) -> bool {
    let is_url = |target: &[u8]| {
        ["http://", "https://", "$scheme"].iter().any(|start| target.starts_with_str(start))
    };
    matches!(flag(rewrite), Some(b"redirect" | b"permanent"))
        || rewrite.arguments().get(1).is_some_and(|target| is_url(target))
}

fn inside(block: &Directive) -> impl Iterator<Item = &Directive> {
    flatten(if let Body::Block(inner) = &block.body { inner } else { &[] })
}

pub fn flag(directive: &Directive) -> Option<&[u8]> {
    directive.arguments().get(2).filter(|_| directive.name() == b"rewrite").map(|flag| &flag[..])
}

/// Whether `test` holds for the directive, or for one inside it if it is an `if`.
fn has(directive: &Directive, test: impl Fn(&Directive) -> bool) -> bool {
    test(directive) || directive.name() == b"if" && inside(directive).any(test)
}

/// Whether it is a `rewrite` that hands its result to the next directive.
fn goes_on(directive: &Directive) -> bool {
    directive.name() == b"rewrite" && flag(directive).is_none() && !redirects_the_client(directive)
}

/// `None` if the pattern misses ordinary paths of the location, which is given as by [`matcher`].
fn misses(pattern: &[u8], location: Option<(&[u8], &[u8])>) -> Option<Misses> {
    let (modifier, name) = location.unwrap_or((b"", b"/"));
    let pattern = Paths::matching(pattern)?;
    let taken = Paths::of_location(modifier, name).or_else(|| Paths::matching(b""))?;
    let ordinary = (1..=u8::MAX).filter(|&byte| byte != b'\n');
    if pattern.includes(&taken, ordinary.clone()) {
        let is_whole = pattern.includes(&taken, 1..=u8::MAX);
        return Some(if is_whole { Misses::Nothing } else { Misses::LineEnds });
    }
    let is_folder = location.is_some() && matches!(modifier, b"" | b"^~") && name.starts_with(b"/");
    (is_folder && pattern.includes(&Paths::below(name)?, ordinary)).then_some(Misses::OwnPath)
}
