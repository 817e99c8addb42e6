//! `top`: each zone's busiest buckets, on this host or on several.

mod hosts;
mod live;
mod table;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;

use crate::terminal;
use hosts::Hosts;
use table::Sort;

#[derive(Args)]
pub struct Top {
    /// The nginx.conf of this host, or the URL at which each host serves top()
    #[arg(value_name = "FILE|URL", required = true)]
    hosts: Vec<String>,
    /// nginx's prefix, where relative paths in Lua start [default: the folder of FILE]
    #[arg(long, short, value_name = "DIR")]
    prefix: Option<PathBuf>,
    /// What puts a bucket first
    #[arg(long, value_enum, default_value_t)]
    sort: Sort,
    /// The most buckets to show for a zone [default: what the terminal has room for, or else 20]
    #[arg(long, value_name = "N")]
    rows: Option<usize>,
    /// Print the lists once, as JSON
    #[arg(long, conflicts_with = "rows")]
    json: bool,
}

impl Top {
    pub fn run(self) -> Result<()> {
        let hosts = Hosts::new(&self.hosts, self.prefix)?;
        if !self.json && io::stdout().is_terminal() {
            return live::run(hosts, self.sort, self.rows);
        }
        let mut answers = hosts.ask();
        self.sort.apply(&mut answers.busiest);
        answers.failures.iter().for_each(terminal::eprint);
        ensure!(answers.answered > 0, "no host has answered");
        if self.json {
            terminal::print_json(&answers.busiest)?;
        } else {
            terminal::print(table::HEAD)?;
            table::lines(&answers.busiest, self.rows.unwrap_or(20))
                .iter()
                .try_for_each(|line| terminal::print(&line.text))?;
        }
        ensure!(answers.failures.is_empty(), "these counts lack the hosts that did not answer");
        Ok(())
    }
}
