//! The names that code gives to modules, and to the functions of `resty.ratelimitly`.

use std::collections::{HashMap, HashSet};

use ratelimitly_config::syntax::lua::Token::*;

use super::tokens::{Tokens, arguments, is_assigned, is_field, is_indexed, required};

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
    /// The fields in which it keeps `resty.ratelimitly`, whatever their table.
    fields: HashSet<&'c [u8]>,
    globals: &'g HashMap<&'c [u8], Meaning<'c>>,
}

impl<'g, 'c> Names<'g, 'c> {
    pub fn read(tokens: Tokens<'_, 'c>, globals: &'g HashMap<&'c [u8], Meaning<'c>>) -> Self {
        let (own, exported, fields) = Default::default();
        let mut names = Self { own, exported, fields, globals };
        for at in (0..tokens.len()).filter(|&at| tokens[at] == Sign(b'=')) {
            let (before, value) = (&tokens[..at], &tokens[at + 1..]);
            let is_ours = names.our_module(&[], value).is_some_and(|after| !is_indexed(after));
            let Some((name, is_local)) = assigned(before, value) else {
                if let (true, [.., Word(field)]) = (is_ours, before) {
                    names.fields.insert(field);
                }
                continue;
            };
            let meaning = match (names.our_function(&[], value), required(value)) {
                (Some((_, after)), _) if arguments(after).is_some() => continue,
                (Some((function, _)), _) => Meaning::OurFunction(function),
                (None, Some((module, _))) => Meaning::Module(module),
                (None, None) if is_ours => Meaning::Module(MODULE.into()),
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
        if let [Word(name), rest @ ..] = tail
            && let Some(Meaning::OurFunction(function)) = self.variable(before, name)
        {
            return Some((function, rest));
        }
        match self.our_module(before, tail)? {
            [Sign(b'.'), Word(function), rest @ ..]
            | [Sign(b':'), Word(function @ b"log"), rest @ ..] => Some((function, rest)),
            _ => None,
        }
    }

    /// If `tail` starts with `resty.ratelimitly` itself: what follows.
    pub fn our_module<'t>(&self, before: Tokens, tail: Tokens<'t, 'c>) -> Option<Tokens<'t, 'c>> {
        if let Some((module, rest)) = required(tail) {
            return (module == MODULE).then_some(rest);
        }
        let [Word(name), rest @ ..] = tail else { return None };
        let is_ours = match self.variable(before, name) {
            Some(meaning) => matches!(meaning, Meaning::Module(module) if module == MODULE),
            None => is_field(before) && self.fields.contains(name),
        };
        (is_ours && !is_assigned(rest) && !before.ends_with(&[Word(b"local")])).then_some(rest)
    }

    fn variable(&self, before: Tokens, name: &[u8]) -> Option<&Meaning<'c>> {
        self.own.get(name).or(self.globals.get(name)).filter(|_| !is_field(before))
    }
}

/// Whether the module between the start of `tail` and `after` is only being put in a variable.
pub fn is_kept(before: Tokens, tail: Tokens, after: Tokens) -> bool {
    let targets = before.strip_suffix(&[Sign(b'=')]);
    !is_indexed(after) && targets.is_some_and(|targets| assigned(targets, tail).is_some())
}

/// The variable that gets `value` in the list that `before` ends with, and whether it is `local`.
fn assigned<'c>(before: Tokens<'_, 'c>, value: Tokens) -> Option<(&'c [u8], bool)> {
    // `pcall` returns the module second.
    let position = usize::from(value.starts_with(&[Word(b"pcall")]));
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
