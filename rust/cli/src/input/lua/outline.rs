//! One source's functions, and what each of them calls and loads.

use std::collections::HashSet;
use std::ops::Range;

use ratelimitly_config::syntax::lua::{Token, Token::*};

use super::names::{Names, is_kept};
use super::sources::Load;
use super::tokens::{Tokens, arguments, closer, is_assigned, is_field, is_indexed, required};

pub struct Outline<'c> {
    pub tokens: Vec<Token<'c>>,
    /// The byte at which each token starts.
    pub starts: Vec<usize>,
    /// The code outside any named function comes first.
    pub functions: Vec<Function<'c>>,
    pub aliases: Vec<Alias<'c>>,
    /// Whether a call that cannot be followed could come to `log` through it: it has that function,
    /// uses our module as a value, or loads a module that it chooses at run time.
    pub may_log: bool,
}

/// `NEW` and `OLD` of `a.NEW = b.OLD`.
pub type Alias<'c> = (&'c [u8], &'c [u8]);

/// A function without a name counts as part of the one around it.
#[derive(Default)]
pub struct Function<'c> {
    /// The last word of it: `admit` for `_M.admit`.
    pub name: &'c [u8],
    pub body: Range<usize>,
    pub ours: Vec<Mention<'c>>,
    /// The last words of all else that it calls, or passes to a call.
    pub called: HashSet<&'c [u8]>,
    pub variables: HashSet<&'c [u8]>,
    /// The fields that it gives a value: `cost` for `ngx.var.cost = 1`.
    pub assigns: HashSet<&'c [u8]>,
    pub loads: Vec<Load>,
}

/// A function of `resty.ratelimitly`, and the tokens that stand for it.
pub struct Mention<'c> {
    pub name: &'c [u8],
    pub words: Range<usize>,
}

impl<'c> Outline<'c> {
    pub fn new(tokens: Vec<Token<'c>>, starts: Vec<usize>, names: &Names<'_, 'c>) -> Self {
        let mut functions = vec![Function { body: 0..tokens.len(), ..Function::default() }];
        let (mut around, mut at) = (vec![0], 0);
        let (mut aliases, mut may_log) = (Vec::new(), false);
        while at < tokens.len() {
            around.retain(|&index| at < functions[index].body.end);
            if let Some(function) = named_function(&tokens, at) {
                at = function.body.start;
                around.push(functions.len());
                functions.push(function);
                continue;
            }
            let function = &mut functions[around[around.len() - 1]];
            let (before, tail) = tokens.split_at(at);
            let is_used = |after| arguments(after).is_some() || is_passed(before, after);
            if let Some((name, after)) = names.our_function(before, tail) {
                let last = tokens.len() - after.len() - 1;
                // `M.finish = ratelimitly.log` hands it to callers that cannot be followed.
                if is_used(after)
                    || matches!(before, [.., Sign(b'.' | b'{' | b','), Word(_), Sign(b'=')])
                        && name == b"log"
                {
                    function.ours.push(Mention { name, words: at..last + 1 });
                }
                may_log |= name == b"log";
                at = last;
            } else if let Some(after) = names.our_module(before, tail) {
                may_log |= !is_kept(before, tail, after);
                at = tokens.len() - after.len() - 1;
            } else if let [Word(name), after @ ..] = tail {
                function.loads.extend(Load::at(tail));
                may_log |= is_unknown_load(tail);
                if is_used(after) {
                    function.called.insert(name);
                } else if let [.., Word(alias), Sign(b'=')] = before_path(before)
                    && !is_indexed(after)
                {
                    aliases.push((*alias, *name));
                }
                if !is_field(before) {
                    function.variables.insert(name);
                } else if is_assigned(after) {
                    function.assigns.insert(name);
                }
            }
            at += 1;
        }
        Self { tokens, starts, functions, aliases, may_log }
    }
}

/// `function a.NAME()` or `NAME = function()`, if its `function` is at `at`.
fn named_function<'c>(tokens: Tokens<'_, 'c>, at: usize) -> Option<Function<'c>> {
    let tail = Some(&tokens[at..]).filter(|tail| tail[0] == Word(b"function"))?;
    let head = tail.iter().position(|&token| token == Sign(b'('))?;
    let name = match (&tokens[..at], &tail[1..head]) {
        (_, [.., Word(name)]) | ([.., Word(name), Sign(b'=')], []) => name,
        _ => return None,
    };
    let body = at + head + closer(&tail[head..])? + 1..at + closer(tail)?;
    (body.start <= body.end).then(|| Function { name, body, ..Function::default() })
}

/// Whether the name between `before` and `after` is a whole argument, as in `pcall(limits.admit)`.
fn is_passed(before: Tokens, after: Tokens) -> bool {
    matches!((before_path(before), after), ([.., Sign(b'(' | b',')], [Sign(b')' | b','), ..]))
}

/// `before` without the `a.b.` that it ends with.
fn before_path<'t, 'c>(mut before: Tokens<'t, 'c>) -> Tokens<'t, 'c> {
    while let [earlier @ .., Word(_), Sign(b'.')] = before {
        before = earlier;
    }
    before
}

fn is_unknown_load(tail: Tokens) -> bool {
    matches!(tail, [Word(b"require"), Sign(b'('), ..] | [Word(b"require"), Sign(b','), Word(_), ..])
        && required(tail).is_none()
}
