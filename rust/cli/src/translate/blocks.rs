//! The blocks of `http` that requests pass through, each with the scope that applies in it.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use ratelimitly_config::Scope;
use ratelimitly_config::syntax::{Body, Dialect, Directive, Document, flatten};

use crate::rewrites;

/// `http` first, then its blocks in the order in which they open.
pub struct Blocks<'a>(Vec<Block<'a>>);

pub struct Block<'a> {
    pub head: &'a Directive,
    /// Its own directives, with includes replaced by what they bring in.
    pub directives: Vec<&'a Directive>,
    /// The name of its own scope, if it has one. Other blocks may have the same.
    pub name: Option<String>,
    /// Its own scope or the inherited one.
    pub scope: Option<&'a Scope>,
    /// Its place among all the blocks.
    pub index: usize,
    /// Its own `return` or `rewrite` that takes every request away.
    pub exit: Option<rewrites::Exit<'a>>,
    by_name: HashMap<&'a [u8], Vec<&'a Directive>>,
    parent: Option<usize>,
    children: Vec<usize>,
}

impl<'a> Blocks<'a> {
    pub fn read(document: &'a Document) -> Result<Self> {
        let file = document.files[0].path.display();
        let http = flatten(&document.directives).find(|directive| directive.name() == b"http");
        let http = http.filter(|http| {
            document.dialect == Dialect::Nginx && matches!(http.body, Body::Block(_))
        });
        let http =
            http.with_context(|| format!("{file}: has no http block; give the main nginx.conf"))?;
        let mut blocks = Self(Vec::new());
        blocks.add(http, None);
        Ok(blocks)
    }

    /// `names` go by the blocks' indices.
    pub fn name(&mut self, mut names: HashMap<usize, String>) {
        self.0.iter_mut().for_each(|block| block.name = names.remove(&block.index));
    }

    /// `own` is called for each block in order. One for which it has no scope inherits.
    pub fn take_scopes(&mut self, mut own: impl FnMut(&Block) -> Option<&'a Scope>) {
        for index in 0..self.0.len() {
            let block = &self.0[index];
            self.0[index].scope = own(block).or_else(|| self.parent(block)?.scope);
        }
    }

    /// The first block with each scope's name.
    pub fn named(&self) -> impl Iterator<Item = (&str, &Block<'a>)> {
        let mut seen = HashSet::new();
        let all = self.iter().filter_map(|block| Some((block.name.as_deref()?, block)));
        all.filter(move |(name, _)| seen.insert(*name))
    }

    /// The name of the scope that applies in `block`.
    pub fn scope_name<'s>(&'s self, block: &'s Block<'a>) -> Option<&'s str> {
        self.outwards(block).find_map(|block| block.name.as_deref())
    }

    pub fn http(&self) -> &Block<'a> {
        &self.0[0]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Block<'a>> {
        self.0.iter()
    }

    pub fn parent(&self, block: &Block) -> Option<&Block<'a>> {
        block.parent.map(|parent| &self.0[parent])
    }

    pub fn children(&self, block: &Block) -> impl Iterator<Item = &Block<'a>> {
        block.children.iter().map(|&child| &self.0[child])
    }

    /// `block`, then the blocks around it.
    pub fn outwards<'s>(&'s self, block: &'s Block<'a>) -> impl Iterator<Item = &'s Block<'a>> {
        std::iter::successors(Some(block), |block| self.parent(block))
    }

    /// The directives of this name that apply in `block`: those of the nearest block with any.
    pub fn inherited(&self, block: &Block<'a>, name: &str) -> Vec<&'a Directive> {
        let mut levels = self.outwards(block).map(|block| block.all(name).collect::<Vec<_>>());
        levels.find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// The Lua handler of a phase that applies in `block`.
    pub fn inherited_handler(&self, block: &Block<'a>, phase: &str) -> Option<&'a Directive> {
        self.outwards(block).find_map(|block| block.handler(phase))
    }

    /// Whether a request can be served under this block's own settings.
    pub fn serves(&self, block: &Block) -> bool {
        let catch_all = |child: &Block| matches!(child.location(), Some((b"" | b"^~", b"/")));
        block.is("location") || (block.is("server") && !self.children(block).any(catch_all))
    }

    fn add(&mut self, head: &'a Directive, parent: Option<usize>) {
        let Body::Block(inner) = &head.body else { return };
        let index = self.0.len();
        let (directives, children) = (flatten(inner).collect(), Vec::new());
        let mut by_name = HashMap::<_, Vec<_>>::new();
        flatten(inner).for_each(|each| by_name.entry(each.name()).or_default().push(each));
        let (name, scope, exit) = (None, None, rewrites::exit_of(head));
        self.0.push(Block {
            head,
            directives,
            name,
            scope,
            index,
            exit,
            by_name,
            parent,
            children,
        });
        if let Some(parent) = parent {
            self.0[parent].children.push(index);
        }
        for directive in flatten(inner) {
            if matches!(directive.name(), b"server" | b"location" | b"if" | b"limit_except") {
                self.add(directive, Some(index));
            }
        }
    }
}

impl<'a> Block<'a> {
    pub fn is(&self, kind: &str) -> bool {
        self.head.name() == kind.as_bytes()
    }

    /// Whether nginx takes a location's directives in it, such as Lua's.
    pub fn takes_settings(&self, blocks: &Blocks) -> bool {
        let in_server = blocks.parent(self).is_some_and(|parent| parent.is("server"));
        !(self.is("limit_except") || self.is("if") && in_server)
    }

    /// Its own directives of this name.
    pub fn all(&self, name: &str) -> impl Iterator<Item = &'a Directive> {
        self.by_name.get(name.as_bytes()).into_iter().flatten().copied()
    }

    /// Its own Lua handler for a phase, whether a block, a file or a string.
    pub fn handler(&self, phase: &str) -> Option<&'a Directive> {
        let forms = ["_block", "_file", ""];
        forms.iter().find_map(|form| self.all(&format!("{phase}_by_lua{form}")).next())
    }

    /// A location's modifier, which may be empty or touch the path, and its path.
    pub fn location(&self) -> Option<(&'a [u8], &'a [u8])> {
        match self.head.arguments() {
            [modifier, path] if self.is("location") => Some((modifier, path)),
            [word] if self.is("location") => Some(word.split_at(match **word {
                [b'~', b'*', ..] => 2,
                [b'~' | b'=', ..] => 1,
                _ => 0,
            })),
            _ => None,
        }
    }

    /// Whether it answers with something other than files.
    pub fn makes_content(&self) -> bool {
        let mut names = self.directives.iter().map(|directive| directive.name());
        names.any(|name| name.ends_with(b"_pass") || name.starts_with(b"content_by_lua"))
    }

    pub fn is_named(&self) -> bool {
        self.location().is_some_and(|(_, path)| path.starts_with(b"@"))
    }

    pub fn limits(&self) -> bool {
        self.scope.is_some_and(|scope| scope.items() > 0)
    }

    pub fn reports(&self) -> bool {
        self.scope.is_some_and(|scope| scope.report.is_some())
    }

    /// Whether our access handler must run here.
    pub fn is_active(&self) -> bool {
        self.limits() || self.reports()
    }
}
