//! The functions that a handler comes to, in its own code and in what that loads.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;
use ratelimitly_config::syntax::lua::{self, Token::*};

use super::flow;
use super::names::{Meaning, Names};
use super::outline::{Alias, Function, Outline};
use super::sources::{Load, Source, Sources};
use super::tokens::{Tokens, closer};

pub struct Program<'a> {
    sources: &'a Sources<'a>,
    /// One for each source.
    pub outlines: Vec<Outline<'a>>,
    /// The sources of `init_by_lua*` and `init_worker_by_lua*`, whose globals every handler sees.
    inits: Vec<usize>,
    /// The modules that those keep in each variable, alone or in a table.
    modules: HashMap<&'a [u8], Vec<Load>>,
}

pub struct Reach<'a> {
    program: &'a Program<'a>,
    /// Indexes of a source and of a function in it. The handler's own code comes first.
    reached: IndexSet<(usize, usize)>,
    /// The sources whose functions it can call.
    visible: IndexSet<usize>,
    pub unseen: Option<Vec<u8>>,
}

impl<'a> Program<'a> {
    pub fn new(sources: &'a Sources<'a>) -> Self {
        let split = |source: &'a Source| lua::tokens(source.text()).unzip();
        let scanned: Vec<(Vec<_>, Vec<_>)> = sources.all.iter().map(split).collect();
        let mut globals = HashMap::new();
        // Twice, since a name for a function may come before the name for its module.
        for (_, tokens) in scanned.iter().chain(&scanned) {
            let exported = Names::read(tokens, &globals).exported;
            globals.extend(exported);
        }
        let inits = sources.handlers.iter().filter(|(each, _)| each.name().starts_with(b"init_"));
        let inits: Vec<_> = inits.map(|&(_, source)| source).collect();
        let (mut outlines, mut modules) = (Vec::new(), HashMap::new());
        for (source, (starts, tokens)) in scanned.into_iter().enumerate() {
            let names = Names::read(&tokens, &globals);
            if inits.contains(&source) {
                modules.extend(tables_of_modules(&tokens));
            }
            outlines.push(Outline::new(tokens, starts, &names));
            for (name, meaning) in names.own.into_iter().filter(|_| inits.contains(&source)) {
                if let Meaning::Module(module) = meaning {
                    modules.insert(name, vec![Load::Module(module)]);
                }
            }
        }
        Self { sources, outlines, inits, modules }
    }

    pub fn reach(&'a self, handler: usize) -> Reach<'a> {
        let (mut reached, mut unseen) = (IndexSet::from([(handler, 0)]), None);
        let mut visible: IndexSet<_> = self.inits.iter().copied().chain([handler]).collect();
        let (mut called, mut next) = (HashSet::<&[u8]>::new(), 0);
        while next < reached.len() {
            while let Some(&(source, function)) = reached.get_index(next) {
                let function = &self.outlines[source].functions[function];
                called.extend(&function.called);
                let globals = function.variables.iter().filter_map(|name| self.modules.get(name));
                for load in function.loads.iter().chain(globals.flatten()) {
                    match self.sources.find(load) {
                        Some(source) => {
                            visible.insert(source);
                            reached.insert((source, 0));
                        }
                        None => unseen = unseen.or(load.users_own().map(Vec::from)),
                    }
                }
                next += 1;
            }
            self.add_aliases(&visible, &mut called, |(new, old)| (new, old));
            for &source in &visible {
                let functions = self.outlines[source].functions.iter().enumerate();
                let wanted = functions.filter(|(_, function)| called.contains(function.name));
                reached.extend(wanted.map(|(index, _)| (source, index)));
            }
        }
        Reach { program: self, reached, visible, unseen }
    }

    /// Adds to `names` the other end of each alias that starts at one, going the way of `direction`.
    fn add_aliases(
        &self,
        sources: &IndexSet<usize>,
        names: &mut HashSet<&'a [u8]>,
        direction: fn(Alias<'a>) -> Alias<'a>,
    ) {
        let aliases = sources.iter().flat_map(|&source| &self.outlines[source].aliases);
        let aliases = aliases.copied().map(direction);
        while let Some((_, to)) =
            aliases.clone().find(|(from, to)| names.contains(from) && !names.contains(to))
        {
            names.insert(to);
        }
    }
}

impl<'a> Reach<'a> {
    /// Each with the index of its source.
    pub fn functions(&self) -> impl Iterator<Item = (usize, &'a Function<'a>)> {
        let outlines = &self.program.outlines;
        self.reached
            .iter()
            .map(move |&(source, index)| (source, &outlines[source].functions[index]))
    }

    pub fn may_log(&self) -> bool {
        self.visible.iter().any(|&source| self.program.outlines[source].may_log)
    }

    /// The place where the handler can return, or exit with `ngx.OK`.
    pub fn approves_at(&self) -> Option<String> {
        let outlines = &self.program.outlines;
        let flow = |endless: &HashSet<_>, source: usize, function: &Function| {
            flow::Reader { outline: &outlines[source], endless }.flow(function.body.clone())
        };
        let named = || self.functions().filter(|(_, function)| !function.name.is_empty());
        let mut endless = HashSet::new();
        while let Some((_, function)) = named().find(|&(source, function)| {
            !endless.contains(function.name) && flow(&endless, source, function).is_endless()
        }) {
            endless.insert(function.name);
            self.program.add_aliases(&self.visible, &mut endless, |(new, old)| (old, new));
        }

        let (handler, code) = self.functions().next()?;
        let own = flow(&endless, handler, code);
        let end = code.body.end.checked_sub(1).filter(|_| own.reaches_its_end);
        let (source, at) = match own.exits_with_ok.or(own.returns).or(end) {
            Some(at) => (handler, at),
            None => named().find_map(|(source, function)| {
                Some((source, flow(&endless, source, function).exits_with_ok?))
            })?,
        };
        Some(self.program.sources.all[source].place(outlines[source].starts[at]))
    }
}

/// What each `NAME = { ... }` loads.
fn tables_of_modules<'c>(tokens: Tokens<'_, 'c>) -> impl Iterator<Item = (&'c [u8], Vec<Load>)> {
    (0..tokens.len()).filter_map(|at| {
        let [Word(name), Sign(b'='), Sign(b'{'), ..] = tokens[at..] else { return None };
        let table = &tokens[at + 2..];
        Some((name, (0..closer(table)?).filter_map(|at| Load::at(&table[at..])).collect()))
    })
}
