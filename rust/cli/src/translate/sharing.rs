//! Gives each block with a scope a handler that calls us, and keeps the user's own code in it.
//!
//! A location has one handler for a phase, and a child's replaces its parent's. The limit used to
//! follow the user's code, and it still does unless that code could then skip it.

use ratelimitly_config::syntax::Directive;

use super::blocks::{Block, Blocks};
use super::exits::{Exit, exit_of};
use super::findings::Findings;
use super::hooks::{MODULE, code_of};
use super::sources::Sources;
use super::variables::Variables;
use crate::handler::Code;

/// Where and how a translation calls us.
pub struct Calls {
    pub phase: &'static str,
    /// The function for a handler that has nothing else, and one that returns.
    pub alone: &'static str,
    pub shared: &'static str,
    /// That one takes the code to follow it as a function, so as to see whether it returns.
    pub takes_handler: bool,
}

impl Calls {
    pub fn insert(
        &self,
        blocks: &Blocks,
        variables: &Variables,
        sources: &mut Sources,
        findings: &mut Findings,
    ) {
        for block in blocks.iter() {
            let own = block.handler(self.phase);
            // A scope that does nothing still has to displace its parent's.
            let displaces = own.is_none() && blocks.parent(block).is_some_and(Block::is_active);
            let is_needed = block.is_active() || displaces;
            let name = blocks.outwards(block).find_map(|block| block.name.as_deref());
            let Some(name) = name.filter(|_| is_needed && (own.is_some() || block.name.is_some()))
            else {
                continue;
            };
            let body = match blocks.inherited_handler(block, self.phase) {
                Some(theirs) => self.beside(theirs, block, name, variables, findings),
                None => Some(format!(" {MODULE}.{}(\"{name}\") ", self.alone).into_bytes()),
            };
            let Some(body) = body else { continue };
            let handler = [self.phase.as_bytes(), b"_by_lua_block {", &body, b"}"].concat();
            match own {
                Some(own) => sources.replace(own.file, own.span.clone(), &handler),
                None => sources.prepend(block.head, &handler),
            }
        }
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
        let exit = code.map_or(Exit::Perhaps, |code| exit_of(&code.text));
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
                let (before, after) = match self.takes_handler {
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
