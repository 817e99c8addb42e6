//! `replay`: access logs through the real engine, on their own clock.
//!
//! One thread reads the logs and puts their requests in order, and another decides them.

mod chart;
mod decide;
mod format;
mod least;
mod log;
mod order;
mod page;
mod report;
mod samples;
mod tally;
mod text;
mod time;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ratelimitly_config::{Assumptions, Config, Scope, quoted, suggestion};
use regex::bytes::{Regex, RegexBuilder};

use crate::input::Input;
use crate::terminal;
use decide::Decider;
use format::Format;
use log::Log;
use report::Report;
use values::Wanted;

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    input: Input,
    /// Access logs, plain or gzipped, in any order; - is standard input
    #[arg(value_name = "LOG", default_value = "-")]
    logs: Vec<PathBuf>,
    /// The scope whose zones every request meets
    #[arg(long, value_name = "NAME")]
    scope: String,
    /// The text of nginx's log_format, or its name in FILE [default: combined, or JSON lines]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    format: Option<String>,
    /// Replay only the requests whose path matches
    #[arg(long = "match", value_name = "REGEX", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| RegexBuilder::new(text).unicode(false).build())]
    paths: Option<Regex>,
    /// A variable that the log lacks; VALUE may use those that it has, as in 'user=$remote_user'
    #[arg(long = "var", value_name = "NAME=VALUE")]
    variables: Vec<OsString>,
    /// Mask nothing: neither the buckets, nor the lines that do not parse
    #[arg(long)]
    show: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report to this file, as one page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Replay {
    pub fn run(&self) -> Result<()> {
        let mut loaded = self.input.load_assuming(Assumptions {
            no_key: true,
            any_store: true,
            ..Default::default()
        })?;
        let format = self.format.as_ref().map(|text| Format::find(text, &loaded.document));
        let format = format.transpose().context("--format")?;
        for zone in &mut loaded.config.zones {
            (zone.dry_run, zone.show) = (false, zone.show || self.show);
        }
        let (config, scope) = (&loaded.config, self.scope(&loaded.config)?);
        let wanted = Wanted::new(config, scope, &self.variables, self.paths.as_ref())?;
        log::check_paths(&self.logs, self.html.as_deref())?;

        let progress = self.progress()?;
        let open = |path: &PathBuf| Log::open(path, format.as_ref(), &wanted, &progress);
        let mut logs = self.logs.iter().map(open).collect::<Result<Vec<_>>>()?;
        let mut decider = Decider::new(config, scope, &wanted.slots)?;
        thread::scope(|threads| {
            let (sender, batches) = mpsc::sync_channel(1);
            let logs = &mut logs;
            let reader =
                threads.spawn(move || order::merge(logs, |batch| drop(sender.send(batch))));
            batches.into_iter().flatten().for_each(|request| decider.decide(&request));
            reader.join().expect("reading does not panic")
        })?;
        progress.finish_and_clear();

        let report = Report::new(config, scope, decider.into_tally(), &logs, self.show)?;
        // A page that cannot be written must not cost the report, nor a closed pipe the page.
        let write = |path: &PathBuf| {
            fs::write(path, page::of(&report)).with_context(|| path.display().to_string())
        };
        let written = self.html.iter().try_for_each(write);
        match self.json {
            true => terminal::print_json(&report)?,
            false => text::lines(&report).into_iter().try_for_each(terminal::print)?,
        }
        written
    }

    fn scope<'a>(&self, config: &'a Config) -> Result<&'a Scope> {
        let (name, names) = (self.scope.as_bytes(), config.scopes.iter().map(|scope| &scope.name));
        let scope = config.scopes.iter().find(|scope| scope.name == name);
        let scope = scope.with_context(|| {
            format!("there is no scope {}{}", quoted(name), suggestion(name, names))
        })?;
        ensure!(
            !scope.zones.is_empty(),
            "scope {} has no zone, and guards are left out",
            quoted(name)
        );
        Ok(scope)
    }

    /// It shows only on a terminal. The size of a pipe is not known.
    fn progress(&self) -> Result<ProgressBar> {
        let size = |path| fs::metadata(path).ok().filter(|it| it.is_file()).map(|it| it.len());
        let (bar, template) = match self.logs.iter().map(size).sum() {
            Some(total) => {
                (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {eta} left")
            }
            None => (ProgressBar::new_spinner(), "{spinner} {bytes}"),
        };
        Ok(bar
            .with_style(ProgressStyle::with_template(template)?)
            .with_finish(ProgressFinish::AndClear))
    }
}
