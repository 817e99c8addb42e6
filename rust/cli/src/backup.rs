//! `backup`: a consistent copy of a state file, while its server runs.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ratelimitly_server::Saved;

use crate::terminal;

#[derive(Args)]
pub struct Backup {
    /// The server's state file, which it names when it starts
    #[arg(value_name = "STATE")]
    from: PathBuf,
    /// The copy to make; it must not exist
    #[arg(value_name = "COPY")]
    to: PathBuf,
}

impl Backup {
    pub fn run(&self) -> Result<()> {
        let (from, to) = (self.from.display(), self.to.display());
        ensure!(
            self.to.symlink_metadata().is_err(),
            "{to} exists, and a backup replaces nothing; name a new file"
        );
        let saved =
            ratelimitly_server::back_up(&self.from, &self.to).with_context(|| from.to_string())?;
        Ok(terminal::print(format_args!("{to}: {}", sizes(&saved)))?)
    }
}

pub fn sizes(saved: &Saved) -> String {
    let [buckets, quotas, overrides] = saved.sizes();
    format!("{quotas} quotas, {overrides} overrides and {buckets} buckets")
}
