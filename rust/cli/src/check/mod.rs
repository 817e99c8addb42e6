//! `check`, which stands in for `nginx -t`.

mod calls;
mod notes;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{Write, stdout};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ratelimitly_config::syntax::{Dialect, Document};
use ratelimitly_config::{Config, Problem, quoted, suggestion};

use calls::Call;

const TAKE_A_SCOPE: [&str; 5] = ["access", "enforce", "check", "peek", "limit_req"];

#[derive(Args)]
pub struct Check {
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Fail on warnings and notes too
    #[arg(long)]
    pedantic: bool,
    /// nginx's prefix, where relative paths in Lua start [default: the folder of FILE]
    #[arg(long, short, value_name = "DIR")]
    prefix: Option<PathBuf>,
    /// A directive file, an nginx.conf that uses this project, or a whole rl-nginx nginx.conf
    file: PathBuf,
}

impl Check {
    pub fn run(&self) -> Result<()> {
        let document = Document::read(&self.file)?;
        let prefix = self.prefix.as_deref().or(self.file.parent()).unwrap_or(Path::new(""));
        let is_nginx = document.dialect == Dialect::Nginx;
        let calls = if is_nginx { calls::find(&document, prefix) } else { Vec::new() };
        let configured = configured(&calls, prefix)?;
        // Without `configure`'s file, the scopes that the calls name cannot be known.
        let knows_scopes = configured.is_some();
        let mut config = match configured {
            Some(config) => config,
            None => Config::from_document(&document)?,
        };

        // It would load, but is most likely what a failed copy left.
        if document.directives.is_empty() {
            config.warnings.push(Problem::new(self.file.display(), "holds no directives"));
        }
        config.notes.extend(calls.iter().filter_map(notes::unreachable_code));
        let errors = if knows_scopes { unknown_scopes(&calls, &config) } else { Vec::new() };
        if knows_scopes {
            config.notes.extend(notes::missing_snippet(&document));
            config.notes.extend(notes::unread_files(&document, prefix));
            config.notes.extend(notes::unwatched_holds(&document, &config));
        }

        for (kind, problems) in
            [("note", &config.notes), ("warning", &config.warnings), ("error", &errors)]
        {
            problems.iter().for_each(|problem| eprintln!("{kind}: {problem}"));
        }
        ensure!(errors.is_empty(), "a request that comes to an unknown scope gets 500");
        ensure!(!self.strict || config.warnings.is_empty(), "--strict allows no warnings");
        let is_clean = config.warnings.is_empty() && config.notes.is_empty();
        ensure!(!self.pedantic || is_clean, "--pedantic allows no warnings and no notes");

        let (zones, guards, scopes) =
            (config.zones.len(), config.guards.len(), config.scopes.len());
        let (file, mut stdout) = (self.file.display(), stdout());
        writeln!(stdout, "{file}: ok (zones: {zones}, guards: {guards}, scopes: {scopes})")?;
        if !knows_scopes && !calls.is_empty() {
            writeln!(
                stdout,
                "no configure() names a file, so its settings and scopes are unchecked"
            )?;
        }
        Ok(())
    }
}

/// Loads each file that `configure` names. The last call is the one that stands.
fn configured(calls: &[Call], prefix: &Path) -> Result<Option<Config>> {
    let mut config = None;
    for call in calls.iter().filter(|call| call.function == "configure") {
        let load = |path: &Vec<u8>| Config::from_file(&prefix.join(OsStr::from_bytes(path)));
        let loaded = call.argument.as_ref().map(load).transpose();
        config = loaded.with_context(|| format!("{}: configure", call.place))?;
    }
    Ok(config)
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
