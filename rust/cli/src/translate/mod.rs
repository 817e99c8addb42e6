//! `translate`, which turns an `nginx.conf` that uses rl-nginx or `limit_req` into one that runs on
//! this project.

mod blocks;
mod exits;
mod findings;
mod hashes;
mod hazards;
mod hidden;
mod hooks;
mod layout;
mod limit_req;
mod links;
mod locations;
mod lua_settings;
mod names;
mod native;
mod output;
mod paths;
mod secrets;
mod sharing;
mod sources;
mod variables;

use std::collections::HashMap;
use std::path::{self, Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use ratelimitly_config::syntax::Document;
use ratelimitly_config::{Config, Scope, parse_server};
use ratelimitly_proto::Protocol;

use crate::terminal;
use blocks::Blocks;
use findings::Findings;
use layout::Layout;
use output::Output;
use sources::{Sources, Text};
pub use variables::{Variables, names_in};

const MAIN: &str = "nginx.conf";
const SETTINGS: &str = "ratelimitly.conf";
const KEY: &str = "api.key";
const SNIPPET: &str = "ratelimitly-http.conf";
const SNIPPET_TEXT: &str = include_str!("../../../../nginx-conf/ratelimitly-http.conf");
const SETTINGS_HEAD: &str =
    "# nginx -t does not read this file. Run `ratelimitly check` on it before a reload.";

#[derive(Args)]
pub struct Translate {
    /// A whole nginx.conf, which is left as it is
    file: PathBuf,
    /// A new or empty folder for nginx.conf and the files that it needs
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The wire protocol [default: 1 for a format-0 key or any buffer_size, else 2]
    #[arg(long, value_name = "N", value_parser = crate::protocol)]
    protocol: Option<Protocol>,
    /// Move the limits of nginx's own limit_req, rather than those of rl-nginx
    #[arg(long)]
    limit_req: bool,
    /// With --limit-req: the key, which is copied into DIR [default: none, and the server is embedded]
    #[arg(long, value_name = "FILE", requires = "limit_req")]
    key_file: Option<PathBuf>,
    /// With --key-file: the local server [default: the key's own servers]
    #[arg(long, value_name = "HOST:PORT", requires = "key_file", value_parser = server)]
    server: Option<String>,
}

/// What moving one module's limits comes to, beside its edits to the sources.
struct Moved {
    /// The text of `ratelimitly.conf`, and the scopes that it must load as.
    settings: Vec<u8>,
    scopes: HashMap<Vec<u8>, Limits>,
    key: Option<Text>,
    /// Lines for the user.
    summary: Vec<String>,
}

/// A scope's zones, guards and report.
type Limits = (Vec<usize>, Vec<usize>, Option<usize>);

impl Translate {
    pub fn run(&self) -> Result<()> {
        let document = Document::read(&self.file)?;
        let out = path::absolute(&self.out)?;
        ensure!(
            !out.to_string_lossy().contains(['*', '?', '[', '\\']),
            "{}: nginx would read this as a pattern, and miss includes; choose a path without * ? [ \\",
            out.display()
        );

        let (mut sources, mut findings) = (Sources::read(&document)?, Findings::new(&document));
        let settings = out.join(SETTINGS);
        let mut moved = if self.limit_req {
            let (server, protocol) =
                (self.server.as_deref(), self.protocol.unwrap_or(Protocol::V2));
            let key_file = self.key_file.as_deref();
            let connection =
                key_file.map(|key_file| limit_req::Connection { key_file, server, protocol });
            limit_req::translate(connection.as_ref(), &settings, &mut sources, &mut findings)?
        } else {
            native::translate(self.protocol, &settings, &mut sources, &mut findings)?
        };
        paths::find_relative(&mut findings);
        secrets::find_strays(&sources, &mut findings);
        findings.report()?;

        let mut layout = Layout::new(&sources, &out)?;
        // Its text may come from any of the files.
        let modes = document.files.iter().map(|file| layout::mode_of_a_copy(&file.path));
        let mode =
            modes.collect::<Result<Vec<_>>>()?.into_iter().fold(0o644, |all, mode| all & mode);
        layout.add(SETTINGS, secrets::hide(&hidden::rename(&moved.settings)), mode);
        layout.add(SNIPPET, SNIPPET_TEXT.as_bytes().to_vec().into(), 0o644);
        if let Some(key) = moved.key {
            layout.add(KEY, key, 0o600);
        }
        let output = Output::write(&out, &layout.files)?;
        layout.verify_includes()?;
        let written = verify_settings(&settings, &moved.scopes)?;
        output.keep();

        written.notes.iter().for_each(|note| terminal::eprint(format_args!("note: {note}")));
        written
            .warnings
            .iter()
            .for_each(|warning| terminal::eprint(format_args!("warning: {warning}")));
        let (main, files, scopes) = (out.join(MAIN), layout.files.len(), written.scopes.len());
        terminal::print(format_args!(
            "wrote {} (files: {files}, scopes: {scopes})",
            main.display()
        ))?;
        moved.summary.append(&mut layout.summary);
        moved.summary.push(format!(
            "configure() has the full path of {SETTINGS}; change it if you move the folder"
        ));
        moved.summary.extend(hooks::lacks_lua(&document).map(String::from));
        Ok(moved.summary.iter().try_for_each(terminal::print)?)
    }
}

fn server(text: &str) -> Result<String, String> {
    parse_server(text.as_bytes()).map(|_| text.into()).map_err(|server| format!("must be {server}"))
}

/// The limits of each scope, by its name.
fn limits_by_name(blocks: &Blocks) -> HashMap<Vec<u8>, Limits> {
    blocks.named().filter_map(|(name, block)| Some((name.into(), limits(block.scope?)))).collect()
}

fn limits(scope: &Scope) -> Limits {
    (scope.zones.to_vec(), scope.guards.to_vec(), scope.report)
}

/// Loads the written file as `configure` will, and holds it against the input.
fn verify_settings(path: &Path, input: &HashMap<Vec<u8>, Limits>) -> Result<Config> {
    let written = Config::from_file(path)?;
    let scopes = written.scopes.iter().map(|scope| (scope.name.to_vec(), limits(scope)));
    ensure!(
        HashMap::from_iter(scopes) == *input,
        "{SETTINGS} came out with other limits than the input"
    );
    Ok(written)
}
