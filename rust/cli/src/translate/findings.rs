//! What the user must know about a translation.

use std::fmt::Display;

use anyhow::{Result, ensure};
use indexmap::IndexSet;
use ratelimitly_config::Problem;
use ratelimitly_config::syntax::{Directive, Document};

use crate::terminal;

/// An error would lose a limit, a key's secrecy or the user's own code; a warning is any other
/// change of behaviour. They are sets, because a file may be included in several places.
pub struct Findings<'a> {
    pub document: &'a Document,
    pub errors: IndexSet<Problem>,
    pub warnings: IndexSet<Problem>,
}

impl<'a> Findings<'a> {
    pub fn new(document: &'a Document) -> Self {
        Self { document, errors: IndexSet::new(), warnings: IndexSet::new() }
    }

    pub fn refuse(&mut self, directive: &Directive, message: impl Display) {
        self.errors.insert(self.problem(directive, message));
    }

    pub fn warn(&mut self, directive: &Directive, message: impl Display) {
        self.warnings.insert(self.problem(directive, message));
    }

    /// `location /api (nginx.conf:12)`
    pub fn describe(&self, block: &Directive) -> String {
        let words: Vec<_> = block.words.iter().map(|word| String::from_utf8_lossy(word)).collect();
        format!("{} ({})", words.join(" "), self.document.place(block))
    }

    /// Prints them, and fails if there is an error.
    pub fn report(&mut self) -> Result<()> {
        self.warnings
            .drain(..)
            .for_each(|warning| terminal::eprint(format_args!("warning: {warning}")));
        self.errors.iter().for_each(|error| terminal::eprint(format_args!("error: {error}")));
        ensure!(self.errors.is_empty(), "nothing was written");
        Ok(())
    }

    fn problem(&self, directive: &Directive, message: impl Display) -> Problem {
        let (place, name) = (self.document.place(directive), directive.name().escape_ascii());
        Problem::new(format_args!("{place}: {name}"), message)
    }
}
