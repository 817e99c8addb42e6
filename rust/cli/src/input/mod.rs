//! The `FILE` of `check`, `doctor` and the controls, and the configuration that it comes to.

mod lua;
mod variables;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use ratelimitly_config::syntax::{Dialect, Document};
use ratelimitly_config::{Assumptions, Config, Value};

pub use lua::{Call, Handler, Lua};
pub use variables::{Declared, variables_in};

pub const NO_KEY: &str =
    "the configuration has no key, or gives configure() something that only Lua can evaluate";

#[derive(Args)]
pub struct Input {
    /// nginx's prefix, where relative paths in Lua start [default: the folder of FILE]
    #[arg(long, short, value_name = "DIR")]
    pub prefix: Option<PathBuf>,
    /// A directive file, an nginx.conf that uses this project, or a whole rl-nginx nginx.conf
    pub file: PathBuf,
}

pub struct Loaded {
    pub document: Document,
    pub lua: Lua,
    pub declared: Declared,
    pub config: Config,
    pub origin: Origin,
}

/// Where the configuration is written.
pub enum Origin {
    /// In `FILE`. If that has a `configure`, its argument cannot be known.
    Input,
    /// In a file that `configure` names.
    File(Document),
    /// In a table that is given to this call of [`Lua::calls`].
    Table(usize),
}

impl Input {
    pub fn prefix(&self) -> &Path {
        self.prefix.as_deref().or(self.file.parent()).unwrap_or(Path::new(""))
    }

    pub fn config(&self) -> Result<Config> {
        Ok(self.load(false)?.config)
    }

    pub fn load(&self, no_key: bool) -> Result<Loaded> {
        self.load_assuming(Assumptions { no_key, ..Assumptions::default() })
    }

    pub fn load_assuming(&self, assumptions: Assumptions) -> Result<Loaded> {
        let document = Document::read(&self.file)?;
        let (lua, (declared, sources)) = match document.dialect {
            Dialect::Nginx => (Lua::read(&document, self.prefix()), Declared::read(&document)),
            Dialect::Directives => Default::default(),
        };
        let assumptions = Assumptions { sources, ..assumptions };

        // Each is loaded, and the last is the one that stands.
        let mut configured = None;
        for (index, call) in lua.calls.iter().enumerate() {
            let Some(settings) = &call.settings else { continue };
            let load = |settings| self.configure(settings, index, &assumptions);
            let loaded = settings.as_ref().ok().map(load).transpose();
            configured = loaded.with_context(|| format!("{}: configure", call.place))?;
        }
        let (config, origin) = match configured {
            Some(configured) => configured,
            None => (Config::from_document_assuming(&document, &assumptions)?, Origin::Input),
        };
        Ok(Loaded { document, lua, declared, config, origin })
    }

    fn configure(
        &self,
        settings: &Value,
        call: usize,
        assumptions: &Assumptions,
    ) -> Result<(Config, Origin)> {
        match settings {
            Value::Text(path) => {
                let file = Document::read_directives(&self.prefix().join(OsStr::from_bytes(path)))?;
                Ok((Config::from_document_assuming(&file, assumptions)?, Origin::File(file)))
            }
            Value::Map(_) | Value::List(_) => {
                let config = Config::from_table_assuming(settings, self.prefix(), assumptions)?;
                Ok((config, Origin::Table(call)))
            }
            _ => bail!("takes a table or a path"),
        }
    }
}
