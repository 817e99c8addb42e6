//! Whether code can end with the request going on as approved, which is how `satisfy any` reads an
//! access handler that returns or calls `ngx.exit(ngx.OK)`.

use std::collections::HashSet;
use std::ops::Range;

use ratelimitly_config::syntax::lua::Token::*;

use super::outline::Outline;
use super::tokens::{Tokens, arguments, closer, is_field, nesting};

/// Lua refuses code that nests deeper.
const MAX_DEPTH: usize = 200;

/// The ways out of a block. Places are indexes of tokens.
#[derive(Default)]
pub struct Flow {
    pub reaches_its_end: bool,
    pub returns: Option<usize>,
    pub exits_with_ok: Option<usize>,
}

pub struct Reader<'a> {
    pub outline: &'a Outline<'a>,
    /// The user's functions that never return.
    pub endless: &'a HashSet<&'a [u8]>,
}

impl Flow {
    pub fn is_endless(&self) -> bool {
        !self.reaches_its_end && self.returns.is_none()
    }

    fn include(&mut self, inner: &Self) {
        self.returns = self.returns.or(inner.returns);
        self.exits_with_ok = self.exits_with_ok.or(inner.exits_with_ok);
    }
}

impl Reader<'_> {
    pub fn flow(&self, block: Range<usize>) -> Flow {
        self.block(block, 0)
    }

    fn block(&self, block: Range<usize>, depth: usize) -> Flow {
        let (tokens, mut flow) = (&self.outline.tokens[..block.end], Flow::default());
        let (mut returning, mut is_optional, mut brackets) = (None, false, 0);
        let mut at = block.start;
        while at < block.end && depth < MAX_DEPTH {
            let (before, tail) = tokens.split_at(at);
            is_optional &= brackets > 0 || !starts_a_statement(before, tail);
            match tail[0] {
                Word(keyword @ (b"if" | b"do" | b"repeat" | b"function")) => {
                    let end = closer(tail).map_or(block.end, |length| at + length);
                    let inner = match keyword {
                        b"if" => self.branches(at + 1..end, depth + 1),
                        _ => self.block(at + 1..end, depth + 1),
                    };
                    if keyword == b"function" {
                        flow.exits_with_ok = flow.exits_with_ok.or(inner.exits_with_ok);
                    } else {
                        flow.include(&inner);
                        if !inner.reaches_its_end && !is_optional && keyword != b"repeat" {
                            return flow;
                        }
                    }
                    at = end;
                }
                // The body of a loop may never run.
                Word(b"and" | b"or" | b"for" | b"while") if brackets == 0 => is_optional = true,
                Word(b"return") => returning = Some(at),
                Word(b"exit") if is_ok(&tail[1..]) => {
                    flow.exits_with_ok = flow.exits_with_ok.or(Some(at));
                }
                Word(_) if brackets == 0 && !is_optional && self.ends_the_handler(at) => {
                    // The function that `access` is given runs first.
                    let end =
                        arguments(&tail[1..]).map_or(at + 1, |(_, rest)| block.end - rest.len());
                    let inner = self.block(at + 1..end, depth + 1);
                    flow.exits_with_ok = flow.exits_with_ok.or(inner.exits_with_ok);
                    return flow;
                }
                sign @ Sign(_) => brackets += nesting(sign),
                _ => {}
            }
            at += 1;
        }
        flow.returns = flow.returns.or(returning);
        flow.reaches_its_end = returning.is_none();
        flow
    }

    /// `inside` is all between an `if` and its `end`.
    fn branches(&self, inside: Range<usize>, depth: usize) -> Flow {
        let (mut flow, mut has_else) = (Flow::default(), false);
        let (mut nested, mut start) = (0, None);
        for at in inside.start..=inside.end {
            let token = if at < inside.end { self.outline.tokens[at] } else { Word(b"elseif") };
            if nested == 0 && matches!(token, Word(b"then" | b"elseif" | b"else")) {
                if let Some(start) = start {
                    let branch = self.block(start..at, depth);
                    flow.include(&branch);
                    flow.reaches_its_end |= branch.reaches_its_end;
                }
                start = (token != Word(b"elseif")).then_some(at + 1);
                has_else |= token == Word(b"else");
            }
            nested += nesting(token);
        }
        flow.reaches_its_end |= !has_else;
        flow
    }

    /// Once a response has been sent, it no longer matters how the handler ends.
    fn ends_the_handler(&self, at: usize) -> bool {
        let (before, tail) = self.outline.tokens.split_at(at);
        let [Word(name), after @ ..] = tail else { return false };
        let mut mentions = self.outline.functions.iter().flat_map(|each| &each.ours);
        if arguments(after).is_none() {
            return false;
        }
        if let Some(ours) = mentions.find(|mention| mention.words.end == at + 1) {
            return ours.name == b"access";
        }
        match *name {
            b"exit" => true,
            b"error" => !is_field(before),
            b"exec" | b"redirect" | b"say" | b"print" | b"send_headers" | b"eof"
                if matches!(before, [.., Word(b"ngx"), Sign(b'.')]) =>
            {
                true
            }
            name => self.endless.contains(name),
        }
    }
}

fn is_ok(after_exit: Tokens) -> bool {
    matches!(arguments(after_exit), Some(([Word(b"0")] | [.., Word(b"OK")], _)))
}

/// Within a statement, an operator or a keyword stands between any two values.
fn starts_a_statement(before: Tokens, tail: Tokens) -> bool {
    let joins = |word: &[u8]| matches!(word, b"and" | b"or" | b"not" | b"for" | b"while" | b"in");
    let ends_a_value = match before {
        [.., Word(word)] => !joins(word),
        _ => matches!(before, [.., Text(_) | Sign(b')' | b']' | b'}' | b';')]),
    };
    ends_a_value && matches!(tail[0], Word(word) if !matches!(word, b"and" | b"or" | b"in" | b"do"))
}
