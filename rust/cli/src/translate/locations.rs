//! Which locations of a server an internal redirect may reach.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Included, Unbounded};

use bstr::ByteSlice;
use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::Look;
use regex_syntax::hir::literal::{ExtractKind, Extractor};

use super::blocks::{Block, Blocks};

/// One for each server, by its block's index.
pub struct Routers<'a> {
    blocks: &'a Blocks<'a>,
    routers: HashMap<usize, Router<'a>>,
}

/// The locations directly in a server or a location.
pub struct Router<'a> {
    block: &'a Block<'a>,
    /// Named locations are among these.
    exact: BTreeMap<&'a [u8], Router<'a>>,
    prefixes: BTreeMap<&'a [u8], Router<'a>>,
    /// A pattern is `None` if PCRE's syntax is more than this engine knows.
    patterns: Vec<(Option<Regex>, Router<'a>)>,
}

impl<'a> Routers<'a> {
    pub fn new(blocks: &'a Blocks<'a>) -> Self {
        let servers = blocks.iter().filter(|block| block.is("server"));
        let routers = servers.map(|server| (server.index, Router::new(blocks, server))).collect();
        Self { blocks, routers }
    }

    /// For the server that `block` is in.
    pub fn around(&self, block: &'a Block<'a>) -> Option<&Router<'a>> {
        self.blocks.outwards(block).find_map(|block| self.routers.get(&block.index))
    }

    /// Whether a client's request can come to `target`, by itself or by a redirect that is spelled out.
    pub fn takes_requests(&self, target: &'a Block<'a>) -> bool {
        let blocks = self.blocks;
        let is_hidden = target.is_named() || !blocks.inherited(target, "internal").is_empty();
        let Some(router) = self.around(target).filter(|_| is_hidden) else { return true };
        let mut pending = vec![router.block];
        while let Some(block) = pending.pop() {
            let pages = blocks.inherited(block, "error_page");
            let fallbacks = block.all("try_files").chain(pages).map(|each| each.arguments().last());
            let rewrites = block.all("rewrite").map(|each| each.arguments().get(1));
            let mut reached =
                fallbacks.chain(rewrites).flatten().flat_map(|uri| router.targets(uri));
            if reached.any(|found| found.index == target.index) {
                return true;
            }
            pending.extend(blocks.children(block));
        }
        false
    }
}

impl<'a> Router<'a> {
    /// Every block in which a redirect to `uri` may end.
    pub fn targets(&self, uri: &[u8]) -> Vec<&'a Block<'a>> {
        let path = uri.split_str("?").next().unwrap_or_default();
        match (path.first(), path.find_byte(b'$')) {
            (Some(b'@'), None) => {
                self.exact.get(path).map(|named| named.block).into_iter().collect()
            }
            (Some(b'/'), None) => self.matches(path),
            (Some(b'/' | b'@' | b'$'), Some(variable)) => {
                let mut found = self.beginning_with(&path[..variable]);
                if path.starts_with(b"/") {
                    found.extend(self.matches(&path[..variable]));
                }
                found
            }
            // A status, or a redirect that the client follows.
            _ => Vec::new(),
        }
    }

    fn new(blocks: &'a Blocks<'a>, block: &'a Block<'a>) -> Self {
        let mut router =
            Self { block, exact: BTreeMap::new(), prefixes: BTreeMap::new(), patterns: Vec::new() };
        for child in blocks.children(block) {
            let Some((modifier, name)) = child.location() else { continue };
            let inner = Self::new(blocks, child);
            if modifier.starts_with(b"~") {
                let mut regex = RegexBuilder::new(&name.to_str_lossy());
                regex.unicode(false).case_insensitive(modifier == b"~*");
                router.patterns.push((regex.build().ok(), inner));
            } else if modifier == b"=" || name.starts_with(b"@") {
                router.exact.insert(name, inner);
            } else {
                router.prefixes.insert(name, inner);
            }
        }
        router
    }

    /// nginx's choice of location, but with every regular expression that may match.
    fn matches(&self, path: &[u8]) -> Vec<&'a Block<'a>> {
        if let Some(exact) = self.exact.get(path) {
            return vec![exact.block];
        }
        let longest = self.prefixes_of(path).next();
        let mut found = longest.map_or_else(|| vec![self.block], |prefix| prefix.matches(path));
        let prefix = longest.unwrap_or(self).block;
        if longest.is_some() && matches!(prefix.location(), Some((b"^~", _))) {
            return found;
        }
        for (regex, inner) in &self.patterns {
            match regex.as_ref().map(|regex| regex.is_match(path)) {
                Some(false) => {}
                Some(true) => {
                    // It beats the prefix, though not what was found inside the prefix.
                    found.retain(|other| other.index != prefix.index);
                    found.extend(inner.matches(path));
                    break;
                }
                None => found.extend(inner.matches(path)),
            }
        }
        found
    }

    /// The longest first.
    fn prefixes_of(&self, path: &[u8]) -> impl Iterator<Item = &Self> {
        (0..=path.len()).rev().filter_map(|length| self.prefixes.get(&path[..length]))
    }

    /// The locations that a path may reach when only its `start` is known.
    fn beginning_with(&self, start: &[u8]) -> Vec<&'a Block<'a>> {
        let longer = [&self.exact, &self.prefixes].into_iter().flat_map(|locations| {
            let from_start = locations.range::<[u8], _>((Included(start), Unbounded));
            from_start.take_while(|(name, _)| name.starts_with(start)).map(|(_, inner)| inner)
        });
        let patterns = self.patterns.iter().filter(|_| !start.starts_with(b"@"));
        let mut found = Vec::new();
        for inner in longer.chain(patterns.map(|(_, inner)| inner)) {
            found.push(inner.block);
            found.extend(inner.beginning_with(start));
        }
        for shorter in self.prefixes_of(start) {
            found.extend(shorter.beginning_with(start));
        }
        found
    }
}

/// Whether a block can serve the path of a folder, which alone leads to an `index`.
pub fn may_end_in_a_slash(block: &Block) -> bool {
    match block.location() {
        Some((b"=", path)) => path.ends_with(b"/"),
        Some((b"~" | b"~*", pattern)) => {
            let mut parser = ParserBuilder::new().unicode(false).utf8(false).build();
            let Ok(pattern) = parser.parse(&pattern.to_str_lossy()) else { return true };
            let endings = Extractor::new().kind(ExtractKind::Suffix).extract(&pattern);
            let is_other = |ending: &[u8]| ending.last().is_some_and(|&last| last != b'/');
            !pattern.properties().look_set_suffix().contains(Look::End)
                || !endings
                    .literals()
                    .is_some_and(|all| all.iter().all(|end| is_other(end.as_bytes())))
        }
        _ => true,
    }
}
