//! The names that code gives to modules, and to the functions of `resty.ratelimitly`.

use std::collections::HashMap;

use ratelimitly_config::syntax::lua::Token::*;

use super::tokens::{Tokens, arguments, is_field, required};

const MODULE: &[u8] = b"resty.ratelimitly";

#[derive(Clone)]
pub enum Meaning<'c> {
    Module(Vec<u8>),
    OurFunction(&'c [u8]),
}

/// Those that one source can use. Its own hide the global ones.
pub struct Names<'g, 'c> {
    pub own: HashMap<&'c [u8], Meaning<'c>>,
    /// Those of its own that are not `local`.
    pub exported: HashMap<&'c [u8], Meaning<'c>>,
    globals: &'g HashMap<&'c [u8], Meaning<'c>>,
}

impl<'g, 'c> Names<'g, 'c> {
    pub fn read(tokens: Tokens<'_, 'c>, globals: &'g HashMap<&'c [u8], Meaning<'c>>) -> Self {
        let mut names = Self { own: HashMap::new(), exported: HashMap::new(), globals };
        for at in (0..tokens.len()).filter(|&at| tokens[at] == Sign(b'=')) {
            let (before, value) = (&tokens[..at], &tokens[at + 1..]);
            // `pcall` returns the module second.
            let position = usize::from(value.starts_with(&[Word(b"pcall")]));
            let Some((name, is_local)) = assigned(before, position) else { continue };
            let meaning = match (names.our_function(&[], value), required(value)) {
                (Some((_, after)), _) if arguments(after).is_some() => continue,
                (Some((function, _)), _) => Meaning::OurFunction(function),
                (None, Some((module, _))) => Meaning::Module(module),
                (None, None) => continue,
            };
            if !is_local {
                names.exported.insert(name, meaning.clone());
            }
            names.own.insert(name, meaning);
        }
        names
    }

    /// If `tail` starts with a function of this project: that, and what follows.
    pub fn our_function<'t>(
        &self,
        before: Tokens,
        tail: Tokens<'t, 'c>,
    ) -> Option<(&'c [u8], Tokens<'t, 'c>)> {
        let after_module = match (required(tail), tail) {
            (Some((module, rest)), _) => (module == MODULE).then_some(rest)?,
            (None, [Word(name), rest @ ..]) if !is_field(before) => {
                match self.own.get(name).or(self.globals.get(name))? {
                    Meaning::Module(module) => (module == MODULE).then_some(rest)?,
                    Meaning::OurFunction(function) => return Some((function, rest)),
                }
            }
            _ => return None,
        };
        let [Sign(b'.'), Word(function), rest @ ..] = after_module else { return None };
        Some((function, rest))
    }
}

/// The variable at `position` in the list that `before` ends with, and whether that list is `local`.
fn assigned<'c>(before: Tokens<'_, 'c>, position: usize) -> Option<(&'c [u8], bool)> {
    let mut start = before.len().checked_sub(1)?;
    while start >= 2 && before[start - 1] == Sign(b',') {
        start -= 2;
    }
    let Word(name) = *before.get(start + 2 * position)? else { return None };
    match before[..start] {
        [.., Word(b"local")] => Some((name, true)),
        [.., Word(b"_G"), Sign(b'.')] => Some((name, false)),
        // A field, or a key in a table.
        [.., Sign(b'.' | b'{' | b'=')] => None,
        _ => (start + 1 == before.len()).then_some((name, false)),
    }
}
