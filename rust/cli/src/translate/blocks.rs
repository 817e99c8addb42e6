//! The blocks of `http` that requests pass through, each with the scope that applies in it.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use ratelimitly_config::syntax::{Body, Dialect, Directive, Document, flatten};
use ratelimitly_config::{Config, Scope};

/// `http` first, then its blocks in the order in which they open.
pub struct Blocks<'a>(Vec<Block<'a>>);

pub struct Block<'a> {
    pub head: &'a Directive,
    /// Its own directives, with includes replaced by what they bring in.
    pub directives: Vec<&'a Directive>,
    /// The name of its own scope, if it has one.
    pub name: Option<String>,
    /// Its own scope or the inherited one.
    pub scope: Option<&'a Scope>,
    /// Its place among all the blocks.
    pub index: usize,
    by_name: HashMap<&'a [u8], Vec<&'a Directive>>,
    parent: Option<usize>,
    children: Vec<usize>,
}

/// The scopes' names so far, and the last number that each stem has had.
#[derive(Default)]
struct Names {
    taken: HashSet<String>,
    numbers: HashMap<String, usize>,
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

    /// Names the blocks that are to have a scope of their own.
    pub fn name(&mut self, has_scope: impl Fn(&Self, &Block<'a>) -> bool) {
        let mut names = Names::default();
        for index in 0..self.0.len() {
            if has_scope(self, &self.0[index]) {
                self.0[index].name = Some(names.fresh(self.stem(&self.0[index])));
            }
        }
    }

    /// `config` has a scope for each named block, in the same order.
    pub fn take_scopes(&mut self, config: &'a Config) -> Result<()> {
        let mut scopes = config.scopes.iter();
        for index in 0..self.0.len() {
            self.0[index].scope = match self.0[index].name {
                Some(_) => Some(scopes.next().context("a block has no scope")?),
                None => self.parent(&self.0[index]).and_then(|parent| parent.scope),
            };
        }
        Ok(())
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
        let (name, scope) = (None, None);
        self.0.push(Block { head, directives, name, scope, index, by_name, parent, children });
        if let Some(parent) = parent {
            self.0[parent].children.push(index);
        }
        for directive in flatten(inner) {
            if matches!(directive.name(), b"server" | b"location" | b"if" | b"limit_except") {
                self.add(directive, Some(index));
            }
        }
    }

    /// A name that means something in metrics, such as `example_com_api`.
    fn stem(&self, block: &Block<'a>) -> String {
        const MAX_WORDS: usize = 6;
        const MAX_WORD: usize = 16;
        let server = self.outwards(block).find_map(|block| block.all("server_name").next());
        let server =
            server.and_then(|names| names.arguments().first()).map_or(&[][..], |name| name);
        let path =
            block.location().map_or(&[][..], |(_, path)| if path == b"/" { b"root" } else { path });
        let words =
            [server, path].into_iter().flat_map(|text| text.split(|b| !b.is_ascii_alphanumeric()));
        let words = words.filter(|word| (1..=MAX_WORD).contains(&word.len())).take(MAX_WORDS);
        let stem = words.map(String::from_utf8_lossy).collect::<Vec<_>>().join("_");
        if stem.is_empty() { String::from_utf8_lossy(block.head.name()).into() } else { stem }
    }
}

impl Names {
    fn fresh(&mut self, stem: String) -> String {
        let number = self.numbers.entry(stem.clone()).or_insert(1);
        let mut name = stem.clone();
        while !self.taken.insert(name.clone()) {
            *number += 1;
            name = format!("{stem}_{number}");
        }
        name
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
