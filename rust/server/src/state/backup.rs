//! Copying the state file while its server runs.
//!
//! A save reuses pages, so a plain copy can have halves of two. The server and the copier therefore
//! take turns, by a lock on the contents of `FILE.lock`. That is apart from the server's lock on the file as a whole.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::file::{LOCK, NEW, beside, if_found, install};
use super::guarded::GuardedFile;
use super::saver::PAUSE;
use super::{Saved, StateError, format};

const TRIES: u32 = 3000;
const BETWEEN_TRIES: Duration = Duration::from_millis(10);

/// While it lives, nobody else saves or copies.
pub(super) struct Turn<'a>(&'a File);

impl<'a> Turn<'a> {
    /// `None` while a copy is being made.
    pub fn to_save(lock: &'a File) -> Option<Self> {
        // A file system that has no such locks has no copier either.
        (set(lock, libc::F_WRLCK) != Err(Errno::EAGAIN)).then(|| Self(lock))
    }

    fn to_copy(lock: &'a File) -> Result<Self, StateError> {
        for _ in 0..TRIES {
            match set(lock, libc::F_RDLCK) {
                Ok(()) => return Ok(Self(lock)),
                Err(Errno::EAGAIN) => sleep(BETWEEN_TRIES),
                Err(errno) => return Err(io::Error::from(errno).into()),
            }
        }
        Err(io::Error::other("its server has been in the middle of a save for 30 s").into())
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = set(self.0, libc::F_UNLCK);
    }
}

/// Copies the state file at `from` to the new file `to`, and returns what the copy holds.
pub fn back_up(from: &Path, to: &Path) -> Result<Saved, StateError> {
    let from = fs::canonicalize(from)?;
    if !from.is_file() {
        return Err(StateError::Damaged("it is not a regular file".into()));
    }
    let (to, lock) = (std::path::absolute(to)?, if_found(File::open(beside(&from, LOCK)))?);
    let new = beside(&to, NEW);
    let mut options = File::options();
    let copy = options.read(true).write(true).create_new(true).mode(0o600).open(&new);
    let mut copy = copy.map_err(|error| StateError::Copy(new.clone(), error))?;
    let make = || {
        // What was counted before the command began is to be in the copy.
        sleep(if lock.is_some() { 2 * PAUSE } else { Duration::ZERO });
        let turn = lock.as_ref().map(Turn::to_copy).transpose()?;
        let copied = io::copy(&mut File::open(&from)?, &mut copy);
        drop(turn);
        copied
            .and_then(|_| copy.sync_all())
            .map_err(|error| StateError::Copy(new.clone(), error))?;
        let saved = format::read(GuardedFile::new(copy)?)?;
        install(&new, &to)?;
        Ok(saved)
    };
    make().inspect_err(|_| drop(fs::remove_file(&new)))
}

fn set(file: &File, kind: i32) -> nix::Result<()> {
    let whole = libc::flock { l_type: kind as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(file, FcntlArg::F_OFD_SETLK(&whole)).map(drop)
}
