//! What nginx's `return` and `rewrite` do with a request before any Lua sees it.

use bstr::ByteSlice;
use ratelimitly_config::syntax::{Body, Directive, flatten};

/// The block's own directive that takes every request away, unless a `break` can come first.
pub fn exit_of(block: &Directive) -> Option<&Directive> {
    // In a server, `last` ends only its own directives, as `break` does.
    let stops = |each: &Directive| match flag(each) {
        _ if each.name() == b"break" => true,
        Some(b"break") => !redirects_the_client(each),
        Some(b"last") => block.name() == b"server" && !redirects_the_client(each),
        _ => false,
    };
    let may_stop =
        |each: &Directive| stops(each) || each.name() == b"if" && inside(each).any(stops);
    inside(block).take_while(|each| !may_stop(each)).find(|each| match each.name() {
        b"return" => true,
        b"rewrite" => {
            each.arguments().first().is_some_and(|pattern| matches_any_path(pattern))
                && (redirects_the_client(each) || flag(each) == Some(b"last"))
        }
        _ => false,
    })
}

/// Whether a path with `%0A` in it gets past such an exit, because `.*$` does not match it.
pub fn misses_line_ends(exit: &Directive) -> bool {
    exit.name() == b"rewrite"
        && exit.arguments().first().is_some_and(|pattern| pattern.contains(&b'$'))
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

fn flag(directive: &Directive) -> Option<&[u8]> {
    directive.arguments().get(2).filter(|_| directive.name() == b"rewrite").map(|flag| &flag[..])
}

fn matches_any_path(pattern: &[u8]) -> bool {
    let bare: Vec<_> = pattern.iter().copied().filter(|byte| !b"()".contains(byte)).collect();
    let bare = bare.strip_prefix(b"^").unwrap_or(&bare);
    matches!(bare.strip_prefix(b"/").unwrap_or(bare), b"" | b".*" | b".*$")
}
