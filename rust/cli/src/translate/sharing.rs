//! Gives each block with a scope a handler that calls us, and keeps the user's own code in it.
//!
//! A location has one handler for a phase, and a child's replaces its parent's. The limit used to
//! follow the user's code, and it still does unless that code could then skip it.

use std::collections::HashSet;

use ratelimitly_config::syntax::Directive;

use super::blocks::{Block, Blocks};
use super::exits::{Exit, exit_of, may_redirect};
use super::findings::Findings;
use super::hooks::{MODULE, code_of};
use super::sources::Sources;
use super::variables::Variables;
use crate::handler::Code;
use crate::rewrites::Misses;

/// Where and how a translation calls us.
pub struct Calls {
    pub phase: &'static str,
    /// The function for a handler that has nothing else, and one that returns.
    pub alone: &'static str,
    pub shared: &'static str,
    /// That one takes the code to follow it as a function, so as to see whether it redirects.
    pub takes_handler: bool,
}

impl Calls {
    /// The blocks whose indices are `unhandled` get none, and those inside them have scopes of their own.
    pub fn insert(
        &self,
        blocks: &Blocks,
        unhandled: &HashSet<usize>,
        variables: &Variables,
        sources: &mut Sources,
        findings: &mut Findings,
    ) {
        for block in blocks.iter() {
            let own = block.handler(self.phase);
            // A scope that does nothing still has to displace its parent's.
            let displaces = own.is_none() && blocks.parent(block).is_some_and(Block::is_active);
            let is_needed = block.is_active() || displaces;
            let has_own = own.is_some() || block.name.is_some();
            let Some(name) = blocks.scope_name(block).filter(|_| is_needed) else { continue };
            if unhandled.contains(&block.index) {
                // It takes over the requests that match no location.
                if block.is("server") && blocks.serves(block) {
                    let handler = format!("{}_by_lua_block {{{}}}", self.phase, self.call(name));
                    sources.append(block.head, &[format!("location / {{ {handler} }}")]);
                }
                continue;
            } else if !has_own || block.is_active() && !self.would_run(blocks, block) {
                continue;
            }
            let body = match blocks.inherited_handler(block, self.phase) {
                Some(theirs) => self.beside(theirs, block, name, variables, findings),
                None => Some(self.call(name).into_bytes()),
            };
            let Some(body) = body else { continue };
            let handler = [self.phase.as_bytes(), b"_by_lua_block {", &body, b"}"].concat();
            match own {
                Some(own) => sources.replace(own.file, own.span.clone(), &handler),
                None => sources.prepend(block.head, &handler),
            }
        }
    }

    /// The body of a handler that has nothing else.
    fn call(&self, name: &str) -> String {
        format!(" {MODULE}.{}(\"{name}\") ", self.alone)
    }

    /// Whether any request would come to a handler in `block`. The limit never saw one that `return`
    /// or `rewrite` takes away first.
    fn would_run<'a>(&self, blocks: &Blocks<'a>, block: &Block<'a>) -> bool {
        let is_named = blocks.outwards(block).any(Block::is_named);
        // A named location is reached past its server's directives, and `limit_except` past its location's.
        let comes_first = |other: &&Block| match other.is("server") {
            true => !is_named,
            false => other.index == block.index,
        };
        let mut exits = blocks.outwards(block).filter(comes_first).filter_map(|other| other.exit);
        let has_work = || block.makes_content() || block.all("try_files").next().is_some();
        let is_taken = exits.any(|exit| {
            exit.misses == Misses::Nothing || exit.misses == Misses::LineEnds && !has_work()
        });
        let inherits = |child: &&Block| {
            child.name.is_none() && child.handler(self.phase).is_none() && !child.is("if")
        };
        !is_taken && (blocks.serves(block) || block.is("if") || block.is("limit_except"))
            || blocks.children(block).filter(inherits).any(|child| self.would_run(blocks, child))
    }

    /// The body of a handler that runs the user's code and our call. `None` if it is refused.
    fn beside(
        &self,
        handler: &Directive,
        block: &Block,
        name: &str,
        variables: &Variables,
        findings: &mut Findings,
    ) -> Option<Vec<u8>> {
        let theirs = code_of(handler, findings)?;
        if !block.is_active() {
            return Some([b" ", &theirs[..]].concat());
        }
        let ours = format!("{MODULE}.{}(\"{name}\")", self.shared);
        let code = Code::of(findings.document, handler, None);
        let exit = code.as_ref().map_or(Exit::Perhaps, |code| exit_of(&code.text));
        let changeable = block.scope.and_then(|scope| variables.changeable(scope));
        let place = findings.describe(block.head);
        match (exit, changeable) {
            (Exit::Yes, Some(variable)) => {
                let message = format!(
                    "calls ngx.exit for a request that goes on, which would skip a limit after it, \
                     and may change ${variable}, which a limit before it would miss in {place}; \
                     write return in place of that exit"
                );
                findings.refuse(handler, message);
                return None;
            }
            (Exit::Yes | Exit::Perhaps, None) => {
                let message = format!(
                    "may end the handler early, so in {place} the limit now comes before it, and \
                     counts the requests that it refuses or redirects; move our call after it if it never \
                     calls ngx.exit for a request that goes on"
                );
                findings.warn(handler, message);
                let redirects = code.is_none_or(|code| may_redirect(&code.text));
                let (before, after) = match self.takes_handler && redirects {
                    true => {
                        (format!(" {MODULE}.{}(\"{name}\", function(...) ", self.shared), "end) ")
                    }
                    false => (format!(" {ours}; "), ""),
                };
                return Some([before.as_bytes(), &theirs, after.as_bytes()].concat());
            }
            (Exit::Perhaps, Some(variable)) => {
                let message = format!(
                    "may set ${variable}, so in {place} our call follows it; see that the code \
                     which it loads never calls ngx.exit(ngx.OK), which would skip the limit"
                );
                findings.warn(handler, message);
            }
            (Exit::Never, _) => {
                let message = format!("is followed by our call in {place}; keep that last");
                findings.warn(handler, message);
            }
        }
        let after = format!("end own() if not ngx.headers_sent then {ours} end ");
        Some([b" local function own(...) ", &theirs[..], after.as_bytes()].concat())
    }
}
