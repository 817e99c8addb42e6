//! What the Lua of an `nginx.conf` does with `resty.ratelimitly`, as far as that shows without
//! running it. Calls are followed into functions and modules by their names.

mod flow;
mod literal;
mod names;
mod outline;
mod reach;
mod sources;
mod tokens;

use std::collections::{HashMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path};
use std::rc::Rc;

use indexmap::IndexMap;
use ratelimitly_config::Value;
use ratelimitly_config::syntax::lua::Token::*;
use ratelimitly_config::syntax::{Directive, Document};

use outline::{Function, Mention, Outline};
use reach::Program;
use sources::{Source, Sources};
use tokens::{Tokens, arguments, first_text, nesting};

#[derive(Default)]
pub struct Lua {
    /// Those that some handler comes to, in order.
    pub calls: Vec<Rc<Call>>,
    /// By their directive's file and first byte.
    handlers: HashMap<(usize, usize), Handler>,
}

/// A call of one of this project's functions, or a mention that hands the function on.
pub struct Call {
    pub function: String,
    /// The first argument, if it is a literal string.
    pub scope: Option<Vec<u8>>,
    /// The argument of `configure`, or the place of what in it only Lua can evaluate.
    pub settings: Option<Result<Value, String>>,
    /// Another statement follows it in its block, or an `ngx.exit` follows that block.
    pub is_followed: bool,
    pub place: String,
}

pub struct Handler {
    pub calls: Vec<Rc<Call>>,
    /// A module or a file of the user's that it loads, and that was not found.
    pub unseen: Option<Vec<u8>>,
    /// It may come to `log` by a call that cannot be followed.
    pub may_log: bool,
    /// It has no code, or only `return`.
    pub is_empty: bool,
    /// The fields that it gives a value, in lower case, as nginx's variables are.
    pub assigns: HashSet<String>,
    /// Where an access handler that calls this project can return, or exit with `ngx.OK`.
    pub approves_at: Option<String>,
}

impl Lua {
    pub fn read(document: &Document, prefix: &Path) -> Self {
        let sources = Sources::read(document, prefix);
        let program = Program::new(&sources);
        let full_prefix = path::absolute(prefix.join(".")).unwrap_or_default().join("");
        let (mut calls, mut handlers) = (IndexMap::new(), HashMap::new());
        for &(directive, index) in &sources.handlers {
            let reach = program.reach(index);
            let mut own = Vec::new();
            for (source, function) in reach.functions() {
                let (text, outline) = (&sources.all[source], &program.outlines[source]);
                for mention in &function.ours {
                    let read =
                        || Rc::new(Call::read(text, outline, function, mention, &full_prefix));
                    own.push(
                        calls.entry((source, mention.words.start)).or_insert_with(read).clone(),
                    );
                }
            }
            let is_access = directive.name().starts_with(b"access_") && !own.is_empty();
            let approves_at = is_access.then(|| reach.approves_at()).flatten();
            let assigns = reach.functions().flat_map(|(_, function)| &function.assigns);
            let handler = Handler {
                calls: own,
                may_log: reach.may_log(),
                is_empty: matches!(
                    program.outlines[index].tokens[..],
                    [] | [Word(b"return")] | [Word(b"return"), Sign(b';')]
                ),
                assigns: assigns.map(|name| String::from_utf8_lossy(name).to_lowercase()).collect(),
                approves_at,
                unseen: reach.unseen,
            };
            handlers.insert((directive.file, directive.span.start), handler);
        }
        Self { calls: calls.into_values().collect(), handlers }
    }

    /// `None` if its code could not be read.
    pub fn handler(&self, directive: &Directive) -> Option<&Handler> {
        self.handlers.get(&(directive.file, directive.span.start))
    }
}

impl Call {
    /// Whether it applies a scope to the request.
    pub fn decides(&self) -> bool {
        matches!(&self.function[..], "access" | "enforce" | "check" | "limit_req")
    }

    fn read(
        source: &Source,
        outline: &Outline,
        function: &Function,
        mention: &Mention,
        prefix: &Path,
    ) -> Self {
        let tokens = &outline.tokens[..function.body.end];
        let place = |at: usize| source.place(outline.starts[at.min(tokens.len() - 1)]);
        let (name, at) = (mention.name, mention.words.end - 1);
        let called = arguments(&tokens[at + 1..]);
        let reader = literal::Reader { tokens, prefix: prefix.as_os_str().as_bytes() };
        let is_returned = tokens[..mention.words.start].ends_with(&[Word(b"return")]);
        Self {
            function: String::from_utf8_lossy(name).into(),
            scope: called.and_then(|(inner, _)| first_text(inner)),
            settings: (name == b"configure").then(|| reader.argument(at + 1).map_err(place)),
            is_followed: called.is_some_and(|(_, rest)| {
                !ends_a_block(rest) || !is_returned && exits_after_block(rest)
            }),
            place: place(at),
        }
    }
}

fn ends_a_block(tokens: Tokens) -> bool {
    let next = tokens.iter().find(|&&token| token != Sign(b';'));
    matches!(next, None | Some(Word(b"end" | b"else" | b"elseif" | b"until")))
}

fn exits_after_block(tokens: Tokens) -> bool {
    let mut depth = 1;
    let mut after = tokens.iter().skip_while(|&&token| {
        depth += nesting(token);
        depth > 0
    });
    after.any(|&token| token == Word(b"exit"))
}
