//! Which locations of a server an internal redirect may reach.

use bstr::ByteSlice;
use regex_lite::RegexBuilder;

use super::blocks::{Block, Blocks};

pub struct Router<'a> {
    blocks: &'a Blocks<'a>,
    server: &'a Block<'a>,
}

impl<'a> Router<'a> {
    /// For the server that `block` is in.
    pub fn around(blocks: &'a Blocks<'a>, block: &'a Block<'a>) -> Option<Self> {
        blocks
            .outwards(block)
            .find(|block| block.is("server"))
            .map(|server| Self { blocks, server })
    }

    /// Every block in which a redirect to `uri` may end.
    pub fn targets(&self, uri: &[u8]) -> Vec<&'a Block<'a>> {
        let path = uri.split_str("?").next().unwrap_or_default();
        let mut locations = self.locations(self.server);
        match (path.first(), path.find_byte(b'$')) {
            (Some(b'@'), None) => locations
                .find(|(_, _, name)| *name == path)
                .map(|(block, ..)| block)
                .into_iter()
                .collect(),
            (Some(b'/'), None) => self.matches(self.server, path),
            (Some(b'/' | b'@' | b'$'), Some(variable)) => {
                let mut found = self.beginning_with(self.server, &path[..variable]);
                if path.starts_with(b"/") {
                    found.extend(self.matches(self.server, &path[..variable]));
                }
                found
            }
            // A status, or a redirect that the client follows.
            _ => Vec::new(),
        }
    }

    /// nginx's choice of location, but with every regular expression that may match.
    fn matches(&self, parent: &'a Block<'a>, path: &[u8]) -> Vec<&'a Block<'a>> {
        let mut locations = self.locations(parent);
        if let Some((exact, ..)) =
            locations.find(|&(_, modifier, name)| modifier == b"=" && name == path)
        {
            return vec![exact];
        }
        let longest = self
            .locations(parent)
            .filter(|(_, modifier, name)| {
                matches!(*modifier, b"" | b"^~") && path.starts_with(name)
            })
            .max_by_key(|(.., name)| name.len());
        let mut found =
            longest.map_or_else(|| vec![parent], |(block, ..)| self.matches(block, path));
        if longest.is_some_and(|(_, modifier, _)| modifier == b"^~") {
            return found;
        }
        for (block, modifier, pattern) in
            self.locations(parent).filter(|(_, modifier, _)| modifier.starts_with(b"~"))
        {
            let regex = RegexBuilder::new(&pattern.to_str_lossy())
                .case_insensitive(modifier == b"~*")
                .build();
            match regex.map(|regex| regex.is_match(&path.to_str_lossy())) {
                Ok(false) => {}
                Ok(true) => {
                    // It beats the prefix, though not what was found inside the prefix.
                    let prefix = longest.map_or(parent, |(block, ..)| block);
                    found.retain(|other| !std::ptr::eq(*other, prefix));
                    found.extend(self.matches(block, path));
                    break;
                }
                // PCRE knows more syntax than this engine does.
                Err(_) => found.extend(self.matches(block, path)),
            }
        }
        found
    }

    /// The locations that a path may reach when only its `start` is known.
    fn beginning_with(&self, parent: &'a Block<'a>, start: &[u8]) -> Vec<&'a Block<'a>> {
        let mut found = Vec::new();
        for (block, modifier, name) in self.locations(parent) {
            if name.starts_with(start) || (modifier.starts_with(b"~") && !start.starts_with(b"@")) {
                found.push(block);
            }
            found.extend(self.beginning_with(block, start));
        }
        found
    }

    /// The locations directly in `parent`, each with its modifier and path.
    fn locations(
        &self,
        parent: &'a Block<'a>,
    ) -> impl Iterator<Item = (&'a Block<'a>, &'a [u8], &'a [u8])> {
        let children = self.blocks.children(parent);
        children
            .filter_map(|block| block.location().map(|(modifier, path)| (block, modifier, path)))
    }
}
