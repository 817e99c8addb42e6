//! `check`, which stands in for `nginx -t`.

mod builtin;
mod calls;
mod context;
mod early;
mod erased;
mod findings;
mod late;
mod log;
mod redirects;
mod replaced;
mod satisfy;
mod snippet;
mod sockets;
mod templates;
mod variables;

use anyhow::{Result, ensure};
use clap::Args;
use ratelimitly_config::syntax::Dialect;

use crate::input::{Input, Loaded, Origin};
use crate::terminal;
use context::Site;
use findings::{Findings, Level};

#[derive(Args)]
pub struct Check {
    /// Fail on warnings too, such as of settings that could not be checked
    #[arg(long)]
    strict: bool,
    /// Fail on warnings and notes too
    #[arg(long)]
    pedantic: bool,
    /// Do not read the key's file or variable, and so check nothing against the key's quotas
    #[arg(long)]
    no_key: bool,
    #[command(flatten)]
    input: Input,
}

impl Check {
    pub fn run(&self) -> Result<()> {
        let loaded = self.input.load(self.no_key)?;
        let (config, file) = (&loaded.config, self.input.file.display());
        let mut findings = Findings::of(&loaded);

        // It would load, but is most likely what a failed copy left.
        let settings =
            if let Origin::File(settings) = &loaded.origin { settings } else { &loaded.document };
        if settings.directives.is_empty() {
            findings.add(Level::Warning, settings.files[0].path.display(), "holds no directives");
        }
        if loaded.document.dialect == Dialect::Nginx {
            examine_nginx(&loaded, &mut findings);
        }

        findings.print();
        let errors = findings.count(Level::Error);
        ensure!(errors == 0, "errors found: {errors}");
        let (warnings, notes) = (findings.count(Level::Warning), findings.count(Level::Note));
        ensure!(!self.strict || warnings == 0, "--strict allows no warnings");
        ensure!(
            !self.pedantic || warnings + notes == 0,
            "--pedantic allows no warnings and no notes"
        );

        let (zones, guards, scopes) =
            (config.zones.len(), config.guards.len(), config.scopes.len());
        let key = if self.no_key { "; the key was not read" } else { "" };
        let counts = format!("zones: {zones}, guards: {guards}, scopes: {scopes}{key}");
        Ok(terminal::print(format_args!("{file}: ok ({counts})"))?)
    }
}

fn examine_nginx(loaded: &Loaded, findings: &mut Findings) {
    let (site, templates) = (Site::new(loaded), templates::of(loaded));
    snippet::examine(&site, findings);
    calls::examine(&site, findings);
    early::examine(&site, findings);
    late::examine(&site, findings);
    replaced::examine(&site, findings);
    satisfy::examine(&site, findings);
    log::examine(&site, findings);
    erased::examine(&site, findings);
    sockets::examine(&site, &templates, findings);
    variables::examine(&loaded.declared, &templates, findings);
}
