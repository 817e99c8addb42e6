//! `check`, which stands in for `nginx -t`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use ratelimitly_config::syntax::Document;
use ratelimitly_config::{Config, Problem};

#[derive(Args)]
pub struct Check {
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// A directive file, or a whole rl-nginx nginx.conf
    file: PathBuf,
}

impl Check {
    pub fn run(&self) -> Result<()> {
        let document = Document::read(&self.file)?;
        let mut config = Config::from_document(&document)?;
        // It would load, but is most likely what a failed copy left.
        if document.directives.is_empty() {
            config.warnings.push(Problem::new(self.file.display(), "holds no directives"));
        }
        for warning in &config.warnings {
            eprintln!("warning: {warning}");
        }
        ensure!(!self.strict || config.warnings.is_empty(), "--strict allows no warnings");
        let (zones, guards, scopes) =
            (config.zones.len(), config.guards.len(), config.scopes.len());
        let file = self.file.display();
        Ok(writeln!(stdout(), "{file}: ok (zones: {zones}, guards: {guards}, scopes: {scopes})")?)
    }
}
