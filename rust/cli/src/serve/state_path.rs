//! Where the state file is.

use std::env;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xdg::BaseDirectories;

/// Goes before any fault of a file that the user did not name.
pub const DEFAULT_IS_UNUSABLE: &str =
    "cannot use the default state file (give --state FILE, or --state none to keep no counts)";

/// The file that `--state` names, or else the port's own, whose folder is made.
pub fn choose(flag: Option<&Path>, port: u16) -> Result<Option<PathBuf>> {
    match flag {
        Some(path) if path.as_os_str() == "none" => Ok(None),
        Some(path) => Ok(Some(path.into())),
        // The next start would have another port, and so never find the file.
        None if port == 0 => Ok(None),
        None => {
            let folder = default_folder().context(DEFAULT_IS_UNUSABLE)?;
            Ok(Some(folder.join(format!("{port}.state"))))
        }
    }
}

fn default_folder() -> Result<PathBuf> {
    // systemd lists every StateDirectory of the unit.
    let listed = env::var_os("STATE_DIRECTORY").unwrap_or_default();
    let folder = env::split_paths(&listed)
        .find(|folder| !folder.as_os_str().is_empty())
        .or_else(|| BaseDirectories::with_prefix("ratelimitly").get_state_home())
        .context("this user has no home folder")?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.with_context(|| folder.display().to_string())?;
    Ok(folder)
}
