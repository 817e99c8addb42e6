//! The state file on disk: taking it, making it, and going on after a failed save.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::mem;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use redb::Database;

use super::{Changes, Saved, StateError, format};
use crate::clock::Stamp;

pub struct Store {
    path: PathBuf,
    /// redb must be opened again after a failure, so its own lock would leave gaps.
    _lock: File,
    /// The file that was loaded. A save holds only changes, so it is of no use in any other.
    original: File,
    database: Option<Database>,
    /// What the latest save failed to write.
    backlog: Changes,
}

impl Store {
    /// Makes the file if there is none. One that is refused is left as it is.
    pub fn open(path: &Path) -> Result<(Self, Saved), StateError> {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        if path.is_symlink() {
            return Err(StateError::BrokenLink);
        }
        let lock_path = beside(&path, ".lock");
        let lock = private_file(&lock_path).map_err(|error| StateError::Lock(lock_path, error))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StateError::InUse,
            TryLockError::Error(error) => error.into(),
        })?;
        if !fs::exists(&path)? {
            create(&path)?;
        }
        let saved = format::read(fs::read(&path)?)?;
        let database = match open_database(&path) {
            // The counts are known, so it is no reason not to serve. Each save tries again.
            Err(StateError::Io(error)) if error.kind() == ErrorKind::StorageFull => None,
            database => Some(database?),
        };
        let original = File::open(&path)?;
        Ok((Self { path, _lock: lock, original, database, backlog: Changes::default() }, saved))
    }

    /// If it fails, the file is as it was, and the next save holds these changes too.
    pub fn save(&mut self, mut changes: Changes, stamp: Stamp) -> Result<(), StateError> {
        changes.include(mem::take(&mut self.backlog), stamp.monotonic_ms);
        self.write(&changes, stamp).inspect_err(|_| self.backlog = changes)
    }

    fn write(&mut self, changes: &Changes, stamp: Stamp) -> Result<(), StateError> {
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        if fs::metadata(&self.path).map(identity).ok() != Some(identity(self.original.metadata()?))
        {
            return Err(StateError::Replaced);
        }
        let database = self.database.take().map_or_else(|| open_database(&self.path), Ok)?;
        format::write(&database, changes, stamp)?;
        self.database = Some(database);
        Ok(())
    }
}

fn open_database(path: &Path) -> Result<Database, StateError> {
    Ok(format::builder().open(path).map_err(redb::Error::from)?)
}

/// Under another name, so that a crash leaves no half-made file to be refused as damaged.
fn create(path: &Path) -> Result<(), StateError> {
    let new = beside(path, ".new");
    private_file(&new)?;
    let database = format::builder().create(&new).map_err(redb::Error::from)?;
    format::write(&database, &Changes::default(), Stamp::default())?;
    drop(database);
    Ok(fs::rename(new, path)?)
}

fn private_file(path: &Path) -> std::io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
