//! `check`, which stands in for `nginx -t`.

mod notes;

use std::collections::HashSet;

use anyhow::{Result, ensure};
use clap::Args;
use ratelimitly_config::{Config, Problem, quoted, suggestion};

use crate::input::{Call, Input, Loaded};
use crate::terminal;

const TAKE_A_SCOPE: [&str; 5] = ["access", "enforce", "check", "peek", "limit_req"];

#[derive(Args)]
pub struct Check {
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Fail on warnings and notes too
    #[arg(long)]
    pedantic: bool,
    #[command(flatten)]
    input: Input,
}

impl Check {
    pub fn run(&self) -> Result<()> {
        let Loaded { document, calls, mut config, is_configured } = self.input.load()?;
        let file = self.input.file.display();

        // It would load, but is most likely what a failed copy left.
        if document.directives.is_empty() {
            config.warnings.push(Problem::new(&file, "holds no directives"));
        }
        config.notes.extend(calls.iter().filter_map(notes::unreachable_code));
        let mut errors = Vec::new();
        if is_configured {
            errors = unknown_scopes(&calls, &config);
            config.notes.extend(notes::missing_snippet(&document));
            config.notes.extend(notes::unread_files(&document, self.input.prefix()));
            config.notes.extend(notes::unwatched_holds(&document, &config));
        }

        for (kind, problems) in
            [("note", &config.notes), ("warning", &config.warnings), ("error", &errors)]
        {
            problems.iter().for_each(|problem| terminal::eprint(format_args!("{kind}: {problem}")));
        }
        ensure!(errors.is_empty(), "a request that comes to an unknown scope gets 500");
        ensure!(!self.strict || config.warnings.is_empty(), "--strict allows no warnings");
        let is_clean = config.warnings.is_empty() && config.notes.is_empty();
        ensure!(!self.pedantic || is_clean, "--pedantic allows no warnings and no notes");

        let (zones, guards, scopes) =
            (config.zones.len(), config.guards.len(), config.scopes.len());
        terminal::print(format_args!(
            "{file}: ok (zones: {zones}, guards: {guards}, scopes: {scopes})"
        ))?;
        if !is_configured && !calls.is_empty() {
            terminal::print(
                "no configure() names a file, so its settings and scopes are unchecked",
            )?;
        }
        Ok(())
    }
}

fn unknown_scopes(calls: &[Call], config: &Config) -> Vec<Problem> {
    let known = || config.scopes.iter().map(|scope| &scope.name[..]);
    let names: HashSet<_> = known().collect();
    let unknown = |call: &Call| {
        let name = call.argument.as_deref().filter(|name| !names.contains(name))?;
        let message = format!("there is no scope {}{}", quoted(name), suggestion(name, known()));
        Some(Problem::new(format_args!("{}: {}", call.place, call.function), message))
    };
    calls
        .iter()
        .filter(|call| TAKE_A_SCOPE.contains(&&call.function[..]))
        .filter_map(unknown)
        .collect()
}
