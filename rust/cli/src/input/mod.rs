//! The `FILE` of `check`, `doctor` and `peek`, and the configuration that it comes to.

mod calls;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use ratelimitly_config::Config;
use ratelimitly_config::syntax::{Dialect, Document};

pub use calls::Call;

pub const NO_KEY: &str = "the configuration has no key, or gives it to configure() in a table";

#[derive(Args)]
pub struct Input {
    /// nginx's prefix, where relative paths in Lua start [default: the folder of FILE]
    #[arg(long, short, value_name = "DIR")]
    prefix: Option<PathBuf>,
    /// A directive file, an nginx.conf that uses this project, or a whole rl-nginx nginx.conf
    pub file: PathBuf,
}

pub struct Loaded {
    pub document: Document,
    /// Those of this project in the Lua of an `nginx.conf`.
    pub calls: Vec<Call>,
    pub config: Config,
    /// `config` is from a file that `configure` names, rather than from the document itself.
    pub is_configured: bool,
}

impl Input {
    pub fn prefix(&self) -> &Path {
        self.prefix.as_deref().or(self.file.parent()).unwrap_or(Path::new(""))
    }

    pub fn load(&self) -> Result<Loaded> {
        let document = Document::read(&self.file)?;
        let calls = match document.dialect {
            Dialect::Nginx => calls::find(&document, self.prefix()),
            Dialect::Directives => Vec::new(),
        };
        let (config, is_configured) = match configured(&calls, self.prefix())? {
            Some(config) => (config, true),
            None => (Config::from_document(&document)?, false),
        };
        Ok(Loaded { document, calls, config, is_configured })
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
