//! The state file on disk: taking it, making it, and going on after a failed save.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use redb::Database;

use super::backup::Turn;
use super::changes::Sweep;
use super::guarded::GuardedFile;
use super::{Changes, Saved, StateError, format};
use crate::clock::Stamp;
use crate::records::Records;

pub struct StateFile {
    path: PathBuf,
    /// On a file of its own, so that it holds while the state file is made or replaced.
    lock: File,
    /// The file that was loaded. A save holds only changes, so it is of no use in any other.
    file: GuardedFile,
    /// `None` after a failure, since redb must then be opened again.
    database: Option<Database>,
}

impl StateFile {
    /// Makes the file if there is none. One that is refused is left as it is.
    pub fn open(path: &Path) -> Result<(Self, Saved), StateError> {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        if path.is_symlink() {
            return Err(StateError::BrokenLink);
        }
        if path.metadata().is_ok_and(|file| !file.is_file()) {
            return Err(StateError::NotAFile);
        }
        let lock = take_lock(&path)?;
        if !fs::exists(&path)? {
            install(&write_new(&path, &Records::default(), Stamp::default())?, &path)?;
        }
        // A hard link or a mount gives the file a name that has another lock.
        let file = GuardedFile::new(locked(File::options().read(true).write(true).open(&path)?)?)?;
        let saved = format::read(file.clone())?;
        let database = match Turn::to_save(&lock).map(|_turn| open_database(&file)).transpose() {
            // The counts are known, so it is no reason not to serve. Each save tries again.
            Err(StateError::Io(error)) if error.kind() == ErrorKind::StorageFull => None,
            database => database?,
        };
        Ok((Self { path, lock, file, database }, saved))
    }

    /// Reads a file that no server is using, and changes nothing.
    pub fn read(path: &Path) -> Result<Saved, StateError> {
        if !path.metadata()?.is_file() {
            return Err(StateError::Damaged("it is not a regular file".into()));
        }
        format::read(GuardedFile::new(locked(File::open(path)?)?)?)
    }

    /// If it fails, the file is as it was. With no changes, it only checks that it could save.
    pub(super) fn save(&mut self, changes: &Changes, stamp: Stamp) -> Result<(), StateError> {
        match changes.is_empty() && self.database.is_some() {
            true => self.check(),
            false => self.write(changes, stamp),
        }
    }

    /// Saves for the last time, and makes sure that the file will load.
    pub(super) fn close(&mut self, changes: &Changes, stamp: Stamp) -> Result<(), StateError> {
        self.write(changes, stamp)?;
        // Closing writes too. If a copy has just begun, the file is left as after a crash, which loses nothing.
        match Turn::to_save(&self.lock) {
            Some(_turn) => self.database = None,
            None => std::mem::forget(self.database.take()),
        }
        format::verify(self.file.clone())?;
        self.check()
    }

    /// Puts a file with all the records in place. Returns where it moved the one that was there.
    pub(super) fn rewrite(
        mut self,
        records: &Records,
        stamp: Stamp,
    ) -> Result<Option<PathBuf>, StateError> {
        self.database = None;
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        // If the lock went with the file, another server may have the path by now.
        if !is_at(&self.lock.metadata()?, &beside(&self.path, LOCK))? {
            self.lock = take_lock(&self.path)?;
        }
        let new = write_new(&self.path, records, stamp)?;
        let displaced = beside(&self.path, DISPLACED);
        let moved = if_found(fs::rename(&self.path, &displaced))?;
        install(&new, &self.path)?;
        Ok(moved.and(Some(displaced)))
    }

    fn check(&self) -> Result<(), StateError> {
        if !is_at(&self.file.metadata()?, &self.path)? {
            return Err(StateError::Replaced);
        }
        Ok(self.file.check()?)
    }

    fn write(&mut self, changes: &Changes, stamp: Stamp) -> Result<(), StateError> {
        self.check()?;
        let _turn = Turn::to_save(&self.lock).ok_or(StateError::BeingCopied)?;
        let database = self.database.take().map_or_else(|| open_database(&self.file), Ok)?;
        format::write(&database, |kind| changes.of(kind), stamp)?;
        self.database = Some(database);
        Ok(())
    }
}

pub(super) const LOCK: &str = ".lock";
pub(super) const NEW: &str = ".new";
const DISPLACED: &str = ".displaced";

fn open_database(file: &GuardedFile) -> Result<Database, StateError> {
    Ok(format::builder().create_with_backend(file.clone()).map_err(redb::Error::from)?)
}

fn take_lock(path: &Path) -> Result<File, StateError> {
    let lock = beside(path, LOCK);
    let opened = File::options().append(true).create(true).mode(0o600).open(&lock);
    locked(opened.map_err(|error| StateError::Lock(lock, error))?)
}

fn locked(file: File) -> Result<File, StateError> {
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(StateError::InUse),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Under another name, so that a crash leaves no half-made file to be refused as damaged.
fn write_new(path: &Path, records: &Records, stamp: Stamp) -> Result<PathBuf, StateError> {
    let new = beside(path, NEW);
    // A leftover may have a loose mode, or be a link.
    if_found(fs::remove_file(&new))?;
    File::options().write(true).create_new(true).mode(0o600).open(&new)?;
    let whole = |kind| (records.table(kind).records(), Sweep::default());
    let written = format::builder()
        .create(&new)
        .map_err(redb::Error::from)
        .and_then(|database| format::write(&database, whole, stamp));
    // The likely cause is a full disk, which needs the room.
    written.inspect_err(|_| drop(fs::remove_file(&new)))?;
    Ok(new)
}

pub(super) fn install(new: &Path, path: &Path) -> io::Result<()> {
    fs::rename(new, path)?;
    // Until the folder is on disk, a power cut could take the name, and every later save with it.
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

fn is_at(file: &Metadata, path: &Path) -> io::Result<bool> {
    let found = if_found(path.metadata())?;
    Ok(found.is_some_and(|found| (found.dev(), found.ino()) == (file.dev(), file.ino())))
}

pub(super) fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(super) fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
