//! The calls of `resty.ratelimitly` in the Lua of an `nginx.conf`.

use std::collections::HashSet;
use std::path::Path;

use ratelimitly_config::syntax::lua::{self, Token, Token::*};
use ratelimitly_config::syntax::{Document, everything};

use crate::handler::Code;

pub struct Call {
    pub function: String,
    /// Absent unless it is one literal string.
    pub argument: Option<Vec<u8>>,
    /// Another statement follows it in its block, or an `ngx.exit` follows that block.
    pub is_followed: bool,
    pub place: String,
}

/// Finds them through `require`, and through any name that some handler gives the module.
pub fn find(document: &Document, prefix: &Path) -> Vec<Call> {
    let handlers = everything(&document.directives);
    let codes: Vec<_> =
        handlers.filter_map(|each| Code::of(document, each, Some(prefix))).collect();
    let scanned: Vec<(Vec<_>, Vec<_>)> =
        codes.iter().map(|code| lua::tokens(&code.text).unzip()).collect();
    let names: HashSet<_> =
        scanned.iter().flat_map(|(_, tokens)| tails(tokens).filter_map(alias)).collect();

    let mut calls = Vec::new();
    for (code, (starts, tokens)) in codes.iter().zip(&scanned) {
        for (index, tail) in tails(tokens).enumerate() {
            let is_field = index > 0 && tokens[index - 1] == Sign(b'.');
            let is_returned = index > 0 && tokens[index - 1] == Word(b"return");
            let after_module = match tail {
                [Word(name), rest @ ..] if names.contains(name) && !is_field => Some(rest),
                _ => after_require(tail),
            };
            if let Some([Sign(b'.'), Word(function), rest @ ..]) = after_module
                && let Some((argument, rest)) = arguments(rest)
            {
                calls.push(Call {
                    function: String::from_utf8_lossy(function).into(),
                    argument,
                    is_followed: !ends_a_block(rest) || !is_returned && exits_after_block(rest),
                    place: code.place(starts[index]),
                });
            }
        }
    }
    calls
}

type Tokens<'t, 'c> = &'t [Token<'c>];

fn tails<'t, 'c>(tokens: Tokens<'t, 'c>) -> impl Iterator<Item = Tokens<'t, 'c>> {
    (0..tokens.len()).map(|start| &tokens[start..])
}

/// `NAME = require "resty.ratelimitly"`
fn alias<'c>(tokens: Tokens<'_, 'c>) -> Option<&'c [u8]> {
    let [Word(name), Sign(b'='), rest @ ..] = tokens else { return None };
    (after_require(rest)?.first() != Some(&Sign(b'.'))).then_some(name)
}

fn after_require<'t, 'c>(tokens: Tokens<'t, 'c>) -> Option<Tokens<'t, 'c>> {
    let [Word(b"require"), rest @ ..] = tokens else { return None };
    let (module, rest) = arguments(rest)?;
    (module? == b"resty.ratelimitly").then_some(rest)
}

/// If `tokens` start with a call's arguments: the one literal string that they are, and what follows.
fn arguments<'t, 'c>(tokens: Tokens<'t, 'c>) -> Option<(Option<Vec<u8>>, Tokens<'t, 'c>)> {
    match tokens {
        [text @ Text(_), rest @ ..] | [Sign(b'('), text @ Text(_), Sign(b')'), rest @ ..] => {
            Some((text.text(), rest))
        }
        [Sign(b'(' | b'{'), ..] => {
            let mut depth = 0;
            let end = tokens.iter().position(|token| {
                match token {
                    Sign(b'(' | b'{') => depth += 1,
                    Sign(b')' | b'}') => depth -= 1,
                    _ => {}
                }
                depth == 0
            })?;
            Some((None, &tokens[end + 1..]))
        }
        _ => None,
    }
}

fn ends_a_block(tokens: Tokens) -> bool {
    let next = tokens.iter().find(|&&token| token != Sign(b';'));
    matches!(next, None | Some(Word(b"end" | b"else" | b"elseif" | b"until")))
}

fn exits_after_block(tokens: Tokens) -> bool {
    let mut depth = 1;
    let mut after = tokens.iter().skip_while(|token| {
        match token {
            Word(b"if" | b"do" | b"function" | b"repeat") => depth += 1,
            Word(b"end" | b"until") => depth -= 1,
            _ => {}
        }
        depth > 0
    });
    after.any(|&token| token == Word(b"exit"))
}
