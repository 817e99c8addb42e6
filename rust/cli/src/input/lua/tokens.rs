//! Small shapes in a list of Lua's tokens.

use ratelimitly_config::syntax::lua::{Token, Token::*};

pub type Tokens<'t, 'c> = &'t [Token<'c>];

/// If `tokens` start with a call's arguments: those, without their parentheses, and what follows.
pub fn arguments<'t, 'c>(tokens: Tokens<'t, 'c>) -> Option<(Tokens<'t, 'c>, Tokens<'t, 'c>)> {
    match tokens.first()? {
        Text(_) => Some(tokens.split_at(1)),
        Sign(b'{') => Some(tokens.split_at(closer(tokens)? + 1)),
        Sign(b'(') => closer(tokens).map(|end| (&tokens[1..end], &tokens[end + 1..])),
        _ => None,
    }
}

/// The first argument, if it is a literal string.
pub fn first_text(arguments: Tokens) -> Option<Vec<u8>> {
    match arguments {
        [text] | [text, Sign(b','), ..] => text.text(),
        _ => None,
    }
}

/// If `tokens` start with `require "NAME"`, `pcall(require, "NAME")` or `package.loaded["NAME"]`,
/// which may stand in parentheses or an `assert`: the name, and what follows.
pub fn required<'t, 'c>(tokens: Tokens<'t, 'c>) -> Option<(Vec<u8>, Tokens<'t, 'c>)> {
    let (name, rest) = match tokens {
        [Word(b"require"), Sign(b'('), name, Sign(b')'), rest @ ..]
        | [Word(b"require"), name, rest @ ..]
        | [Word(b"pcall"), Sign(b'('), Word(b"require"), Sign(b','), name, Sign(b')'), rest @ ..]
        | [
            Word(b"package"),
            Sign(b'.'),
            Word(b"loaded"),
            Sign(b'['),
            name,
            Sign(b']'),
            rest @ ..,
        ] => (name, rest),
        [Word(b"assert"), Sign(b'('), Word(b"require"), ..] => return required(&tokens[1..]),
        [Sign(b'('), Word(b"require"), ..] => {
            let (inner, rest) = arguments(tokens)?;
            let (name, more) = required(inner)?;
            return matches!(more, [] | [Sign(b','), Text(_)]).then_some((name, rest));
        }
        _ => return None,
    };
    Some((name.text()?, rest))
}

/// Whether the name before `after` is given a value.
pub fn is_assigned(after: Tokens) -> bool {
    matches!(after, [Sign(b'='), next, ..] if *next != Sign(b'='))
}

/// Whether a field is taken of the value before `after`.
pub fn is_indexed(after: Tokens) -> bool {
    matches!(after, [Sign(b'.' | b':' | b'['), ..])
}

/// Where the bracket or the block that `tokens` start with is closed.
pub fn closer(tokens: Tokens) -> Option<usize> {
    let mut depth = 0;
    tokens.iter().position(|&token| {
        depth += nesting(token);
        depth == 0
    })
}

/// 1 for a token that opens a bracket or a block, and -1 for one that closes it.
pub fn nesting(token: Token) -> isize {
    match token {
        Sign(b'(' | b'{' | b'[') | Word(b"if" | b"do" | b"function" | b"repeat") => 1,
        Sign(b')' | b'}' | b']') | Word(b"end" | b"until") => -1,
        _ => 0,
    }
}

/// Whether the word after `before` is the name of a field or a method.
pub fn is_field(before: Tokens) -> bool {
    matches!(before, [.., Sign(b'.' | b':')]) && !matches!(before, [.., Sign(b'.'), Sign(b'.')])
}
