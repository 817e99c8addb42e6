//! Opening what keeps the counts: a state file, a store, or nothing.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use ratelimitly_server::{Clock, Memory, Stamp, StateFile, Storage};
use ratelimitly_valkey::{Settings, Valkey};

use super::state_path;

pub struct Opened {
    pub storage: Arc<dyn Storage>,
    pub clock: Clock,
    /// For the first line of the log.
    pub place: Option<String>,
    /// What a saver needs.
    pub file: Option<(PathBuf, StateFile, Arc<Memory>)>,
}

impl Opened {
    pub fn store(settings: Settings) -> Result<Self> {
        let place = format!("store {} under {}", settings.address, settings.prefix);
        Ok(Self::new(Valkey::open(settings).context("the store")?, Some(place)))
    }

    /// `given` is the value of `--state`.
    pub fn file(given: Option<&Path>, port: u16) -> Result<Self> {
        let Some(path) = state_path::choose(given, port)? else {
            return Ok(Self::new(Arc::new(Memory::default()), None));
        };
        let (file, saved) = StateFile::open(&path).with_context(|| match given {
            Some(_) => path.display().to_string(),
            None => format!("{}: {}", state_path::DEFAULT_IS_UNUSABLE, path.display()),
        })?;
        let (clock, place) = (Clock::resume(saved.stamp), format!("state in {}", path.display()));
        let memory = Arc::new(Memory::restored(saved, clock.now()));
        Ok(Self {
            storage: memory.clone(),
            clock,
            place: Some(place),
            file: Some((path, file, memory)),
        })
    }

    fn new(storage: Arc<dyn Storage>, place: Option<String>) -> Self {
        Self { storage, clock: Clock::resume(Stamp::default()), place, file: None }
    }
}
