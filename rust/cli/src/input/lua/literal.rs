//! The value of an expression that needs no running: the argument of `configure`.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use ratelimitly_config::Value;
use ratelimitly_config::syntax::lua::Token::*;

use super::tokens::{Tokens, is_field};

/// Deeper than any setting lies.
const MAX_DEPTH: usize = 16;

pub struct Reader<'t, 'c> {
    pub tokens: Tokens<'t, 'c>,
    /// What `ngx.config.prefix()` returns.
    pub prefix: &'t [u8],
}

/// A value and the index of the token after it, or the index of a token that only Lua can evaluate.
type Read = Result<(Value, usize), usize>;

impl Reader<'_, '_> {
    /// The first argument of the call whose arguments start at `at`.
    pub fn argument(&self, at: usize) -> Result<Value, usize> {
        if self.tokens.get(at) != Some(&Sign(b'(')) {
            return Ok(self.operand(at, 0)?.0);
        }
        let (value, end) = self.expression(at + 1, 0)?;
        matches!(self.tokens[end..], [Sign(b')' | b','), ..]).then_some(value).ok_or(end)
    }

    fn expression(&self, at: usize, depth: usize) -> Read {
        let (mut value, mut end) = self.operand(at, depth)?;
        while let [Sign(b'.'), Sign(b'.'), ..] = self.tokens[end..] {
            match (&mut value, self.operand(end + 2, depth)?) {
                (Value::Text(text), (Value::Text(more), further)) => {
                    text.extend(more.iter());
                    end = further;
                }
                _ => return Err(end),
            }
        }
        Ok((value, end))
    }

    fn operand(&self, at: usize, depth: usize) -> Read {
        let text = |bytes: Vec<u8>| Value::Text(bytes.into());
        let number = |parts: &[&[u8]]| {
            let number = parts.concat().to_str().ok().and_then(|digits| digits.parse().ok());
            number.map(Value::Number).ok_or(at)
        };
        let (value, length) = match self.tokens[at..] {
            _ if depth > MAX_DEPTH => return Err(at),
            [Sign(b'{'), ..] => return self.table(at + 1, depth + 1),
            [token @ Text(_), ..] => (text(token.text().ok_or(at)?), 1),
            [Word(flag @ (b"true" | b"false")), ..] => (Value::Bool(flag == b"true"), 1),
            [Word(whole @ [b'0'..=b'9', ..]), Sign(b'.'), Word(part), ..] => {
                (number(&[whole, b".", part])?, 3)
            }
            [Word(whole @ [b'0'..=b'9', ..]), ..] => (number(&[whole])?, 1),
            [Sign(b'-'), Word(whole @ [b'0'..=b'9', ..]), ..] => (number(&[b"-", whole])?, 2),
            [
                Word(b"ngx"),
                Sign(b'.'),
                Word(b"config"),
                Sign(b'.'),
                Word(b"prefix"),
                Sign(b'('),
                Sign(b')'),
                ..,
            ] => (text(self.prefix.into()), 7),
            [Word(name), ..] => (self.local(name, at, depth + 1)?, 1),
            _ => return Err(at),
        };
        Ok((value, at + length))
    }

    /// A local variable cannot have changed if nothing names it but its declaration and the use at `at`.
    fn local(&self, name: &[u8], at: usize, depth: usize) -> Result<Value, usize> {
        let tokens = self.tokens;
        let is_key = |at: usize| {
            matches!(tokens[at.saturating_sub(1)..], [Sign(b'{' | b','), _, Sign(b'='), ..])
        };
        let names_it =
            |&at: &usize| tokens[at] == Word(name) && !is_field(&tokens[..at]) && !is_key(at);
        let [declared, _] = (1..tokens.len()).filter(names_it).collect::<Vec<_>>()[..] else {
            return Err(at);
        };
        let [Word(b"local"), _, Sign(b'='), ..] = tokens[declared - 1..] else { return Err(at) };
        let (value, end) = self.expression(declared + 2, depth)?;
        match tokens[end..] {
            [Word(b"and" | b"or"), ..] => Err(end),
            [Word(_) | Sign(b';'), ..] => Ok(value),
            _ => Err(end),
        }
    }

    /// `at` is just past the `{`. Names are sorted, as they are for a table that Lua has made.
    fn table(&self, mut at: usize, depth: usize) -> Read {
        let (mut items, mut named) = (Vec::new(), BTreeMap::new());
        while self.tokens.get(at) != Some(&Sign(b'}')) {
            let (key, start) = match self.tokens[at..] {
                [Word(key), Sign(b'='), ..] => (Some(key.to_vec()), at + 2),
                [Sign(b'['), key, Sign(b']'), Sign(b'='), ..] => {
                    (Some(key.text().ok_or(at)?), at + 4)
                }
                _ => (None, at),
            };
            let end = match key {
                Some(key) if self.tokens.get(start) == Some(&Word(b"nil")) => {
                    named.remove(&key);
                    start + 1
                }
                key => {
                    let (value, end) = self.expression(start, depth)?;
                    match key {
                        Some(key) => drop(named.insert(key, value)),
                        None => items.push(value),
                    }
                    end
                }
            };
            at = match self.tokens[end..] {
                _ if !items.is_empty() && !named.is_empty() => return Err(at),
                [Sign(b',' | b';'), ..] => end + 1,
                [Sign(b'}'), ..] => end,
                _ => return Err(end),
            };
        }
        let value = match items.is_empty() {
            true => Value::Map(named.into_iter().collect()),
            false => Value::List(items),
        };
        Ok((value, at + 1))
    }
}
