//! `translate`, which turns an rl-nginx `nginx.conf` into one that runs on this project.

mod blocks;
mod hazards;
mod hooks;
mod layout;
mod locations;
mod output;
mod redirects;
mod secrets;
mod settings;
mod sources;

use std::fmt::Display;
use std::io::{Write, stdout};
use std::path::{self, Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use ratelimitly_config::syntax::{Directive, Document};
use ratelimitly_config::{Config, Problem};
use ratelimitly_proto::Protocol;

use blocks::Blocks;
use layout::Layout;
use output::Output;
use sources::Sources;

const MAIN: &str = "nginx.conf";
const SETTINGS: &str = "ratelimitly.conf";
const KEY: &str = "api.key";
const SNIPPET: &str = "ratelimitly-http.conf";
const SNIPPET_TEXT: &str = include_str!("../../../../nginx-conf/ratelimitly-http.conf");

#[derive(Args)]
pub struct Translate {
    /// A whole rl-nginx nginx.conf, which is left as it is
    file: PathBuf,
    /// A new or empty folder for nginx.conf and the files that it needs
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The wire protocol [default: 1 for a format-0 key or any buffer_size, else 2]
    #[arg(long, value_name = "N", value_parser = crate::protocol)]
    protocol: Option<Protocol>,
}

impl Translate {
    pub fn run(&self) -> Result<()> {
        let document = Document::read(&self.file)?;
        let http = blocks::http(&document)?;
        let config = Config::from_document(&document)?;
        let blocks = Blocks::read(http, &config)?;
        let out = path::absolute(&self.out)?;
        ensure!(
            !out.to_string_lossy().contains(['*', '?', '[', '\\']),
            "{}: nginx would read this as a pattern, and miss includes; choose a path without * ? [ \\",
            out.display()
        );

        let mut findings = Findings { document: &document, errors: vec![], warnings: vec![] };
        let mut sources = Sources::read(&document)?;
        let (protocol, reason) = settings::protocol(self.protocol, &blocks, &config, &mut findings);
        let settings = settings::extract(&document, &blocks, protocol, &mut sources);
        let loads_lua = hooks::unload_native(&document, &mut sources);
        hooks::insert(&blocks, &out.join(SETTINGS), &mut sources, &mut findings);
        hazards::find(&blocks, &mut findings);
        redirects::find(&blocks, &config, &mut findings);
        secrets::find_strays(&sources, &mut findings);

        findings.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        findings.errors.iter().for_each(|error| eprintln!("error: {error}"));
        ensure!(findings.errors.is_empty(), "nothing was written");

        let mut layout = Layout::new(&sources, &out)?;
        // Its text may come from any of the files.
        let modes = document.files.iter().map(|file| layout::mode_of_a_copy(&file.path));
        let mode =
            modes.collect::<Result<Vec<_>>>()?.into_iter().fold(0o644, |all, mode| all & mode);
        layout.add(SETTINGS, secrets::hide(&settings), mode);
        layout.add(SNIPPET, SNIPPET_TEXT.as_bytes().to_vec().into(), 0o644);
        if let Some(key) = secrets::key(&document, &blocks)? {
            layout.add(KEY, key, 0o600);
        }
        let output = Output::write(&out, &layout.files)?;
        layout.verify_includes()?;
        let written = verify_settings(&out.join(SETTINGS), &config)?;
        output.keep();

        written.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        let (main, scopes) = (out.join(MAIN), written.scopes.len());
        let mut stdout = stdout();
        writeln!(
            stdout,
            "wrote {} (files: {}, scopes: {scopes})",
            main.display(),
            layout.files.len()
        )?;
        writeln!(stdout, "protocol {protocol}: {reason}")?;
        writeln!(
            stdout,
            "configure() has the full path of {SETTINGS}; change it if you move the folder"
        )?;
        if !loads_lua {
            writeln!(stdout, "{}", hooks::LOAD_LUA)?;
        }
        Ok(())
    }
}

/// Loads the written file as `configure` will, and holds it against the input.
fn verify_settings(path: &Path, input: &Config) -> Result<Config> {
    let written = Config::from_file(path)?;
    let limits = |config: &Config| -> Vec<_> {
        config.scopes.iter().map(|s| (s.zones.clone(), s.guards.clone(), s.report)).collect()
    };
    ensure!(
        limits(&written) == limits(input),
        "{SETTINGS} came out with other limits than the input"
    );
    Ok(written)
}

/// What the user must know. An error would lose a limit, a key's secrecy or the user's own code;
/// a warning is any other change of behaviour.
struct Findings<'a> {
    document: &'a Document,
    errors: Vec<Problem>,
    warnings: Vec<Problem>,
}

impl Findings<'_> {
    fn refuse(&mut self, directive: &Directive, message: impl Display) {
        let problem = self.problem(directive, message);
        add_once(&mut self.errors, problem);
    }

    fn warn(&mut self, directive: &Directive, message: impl Display) {
        let problem = self.problem(directive, message);
        add_once(&mut self.warnings, problem);
    }

    /// `location /api (nginx.conf:12)`
    fn describe(&self, block: &Directive) -> String {
        let words: Vec<_> = block.words.iter().map(|word| String::from_utf8_lossy(word)).collect();
        format!("{} ({})", words.join(" "), self.document.place(block))
    }

    fn problem(&self, directive: &Directive, message: impl Display) -> Problem {
        let (place, name) = (self.document.place(directive), directive.name().escape_ascii());
        Problem::new(format_args!("{place}: {name}"), message)
    }
}

/// A file that is included in several places would otherwise repeat its findings.
fn add_once(problems: &mut Vec<Problem>, problem: Problem) {
    if !problems.contains(&problem) {
        problems.push(problem);
    }
}
