//! An open file that notices when another program writes over it.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use redb::{BackendError, StorageBackend};

use super::StateError;
use crate::lock;

/// Covers redb's header, which has the checksum of the latest save and so differs for each one.
const HEAD_BYTES: usize = 512;

/// Every access first checks that the file's length and head are as this server left them. So a
/// `cp` is noticed even in the middle of a save, and what it copied is not written into.
#[derive(Clone, Debug)]
pub(super) struct GuardedFile(Arc<Watched>);

#[derive(Debug)]
struct Watched {
    file: File,
    expected: Mutex<Fingerprint>,
}

#[derive(Debug, PartialEq, Eq)]
struct Fingerprint {
    len: u64,
    head: [u8; HEAD_BYTES],
}

impl GuardedFile {
    pub fn new(file: File) -> io::Result<Self> {
        let expected = Mutex::new(Fingerprint::of(&file)?);
        Ok(Self(Arc::new(Watched { file, expected })))
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.0.file.metadata()
    }

    pub fn check(&self) -> io::Result<()> {
        self.access(|_, _| Ok(()))
    }

    fn access<T>(
        &self,
        work: impl FnOnce(&File, &mut Fingerprint) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut expected = lock(&self.0.expected);
        if Fingerprint::of(&self.0.file)? != *expected {
            return Err(io::Error::other(StateError::Overwritten));
        }
        work(&self.0.file, &mut expected)
    }
}

impl StorageBackend for GuardedFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.access(|_, expected| Ok(expected.len))?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.access(|file, _| file.read_exact_at(out, offset))?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.access(|file, expected| file.set_len(len).map(|()| expected.len = len))?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.access(|file, _| file.sync_data())?)
    }

    /// redb sets the length first, so a write never changes it.
    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.access(|file, expected| {
            file.write_all_at(data, offset)?;
            let head = expected.head.iter_mut().skip(offset.min(HEAD_BYTES as u64) as usize);
            head.zip(data).for_each(|(known, written)| *known = *written);
            Ok(())
        })?)
    }
}

impl Fingerprint {
    fn of(file: &File) -> io::Result<Self> {
        let mut head = [0; HEAD_BYTES];
        // A shorter file leaves zeros.
        file.read_at(&mut head, 0)?;
        Ok(Self { len: file.metadata()?.len(), head })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_copy_of_any_length_is_noticed_between_two_writes_and_is_left_whole() {
        for copy in [vec![], vec![1; 1000], vec![2; 4096], vec![2; 8192]] {
            let named = tempfile::NamedTempFile::new().unwrap();
            let file = GuardedFile::new(named.reopen().unwrap()).unwrap();
            file.set_len(4096).and(file.write(0, &[1; 2048])).unwrap();
            file.check().unwrap();
            fs::write(&named, &copy).unwrap();
            assert!(file.write(0, &[3; 320]).is_err() && file.set_len(4096).is_err());
            assert!(file.check().is_err() && fs::read(&named).unwrap() == copy);
        }
    }
}
