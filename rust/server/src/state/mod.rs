//! Keeping the records across restarts.
//!
//! The state file is a series of saves, in which the latest record under an ID stands. The serving
//! thread gathers [`Changes`], and the [`Saver`]'s thread takes them and has the [`StateFile`] add them.

mod backup;
mod changes;
mod file;
mod format;
mod guarded;
mod overlay;
mod saver;

use ratelimitly_proto::Id;
use strum::{EnumCount, VariantArray};

pub use backup::back_up;
pub use changes::Changes;
pub(crate) use changes::{Sweep, TableChanges};
pub use file::StateFile;
pub use saver::{Rewritten, Saver, Saving};

use crate::clock::Stamp;
use crate::records::{Kind, Record, Records};

/// What a state file holds.
#[derive(Debug, Default)]
pub struct Saved {
    pub stamp: Stamp,
    pub(crate) records: Records,
    pub(crate) sweeps: [Sweep; Kind::COUNT],
}

impl Saved {
    pub fn records(&self) -> impl Iterator<Item = (Kind, Id, Record)> {
        let of =
            |&kind| self.records.table(kind).records().map(move |(id, record)| (kind, id, record));
        Kind::VARIANTS.iter().flat_map(of)
    }

    /// How many buckets, quotas and overrides it has.
    pub fn sizes(&self) -> [usize; 3] {
        [self.records.buckets.len(), self.records.quotas.len(), self.records.overrides.len()]
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("another server is using it")]
    InUse,
    #[error(
        "it is damaged, or no state file ({0}); restore it, or move it away to start with no counts"
    )]
    Damaged(String),
    #[error("its format is version {0}, and this release reads up to version {known}; run the newer release", known = format::VERSION)]
    Newer(u32),
    #[error(
        "its header names another of redb's file formats ({0}); run the release that wrote it, or move it away to start with no counts"
    )]
    OtherRedbFormat(String),
    #[error("it is another program's redb database; name another file")]
    Foreign,
    #[error("it is not a regular file; name one, or give --state none to keep no counts")]
    NotAFile,
    #[error("it is a link to a file that does not exist; name that file itself")]
    BrokenLink,
    #[error("its lock, {}, cannot be opened: {}", .0.display(), .1)]
    Lock(std::path::PathBuf, std::io::Error),
    #[error("the file was removed or replaced while the server ran")]
    Replaced,
    #[error("another program wrote over the file while the server ran")]
    Overwritten,
    #[error("a backup is being taken")]
    BeingCopied,
    #[error("its copy, {}, cannot be written: {}", .0.display(), .1)]
    Copy(std::path::PathBuf, std::io::Error),
    #[error("the code that saves panicked")]
    Panicked,
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Storage(redb::Error),
}

impl From<redb::Error> for StateError {
    fn from(error: redb::Error) -> Self {
        match error {
            redb::Error::Io(error) => Self::Io(error),
            other => Self::Storage(other),
        }
    }
}
