//! Storage that can be opened as a database without being changed.

use std::io::{self, ErrorKind};
use std::sync::Mutex;

use redb::{BackendError, StorageBackend};

use crate::lock;

/// Reads come from `base`, and writes stay in memory. Opening a database writes only a few pages.
#[derive(Debug)]
pub(super) struct Overlay<B> {
    base: B,
    edits: Mutex<Edits>,
}

#[derive(Debug)]
struct Edits {
    len: u64,
    /// The least that `len` has been. Past it, what was not written is zero.
    base_len: u64,
    /// Offsets and bytes, oldest first.
    writes: Vec<(u64, Vec<u8>)>,
}

impl<B: StorageBackend> Overlay<B> {
    pub fn new(base: B) -> io::Result<Self> {
        let len = base.len()?;
        Ok(Self { base, edits: Mutex::new(Edits { len, base_len: len, writes: Vec::new() }) })
    }
}

impl<B: StorageBackend> StorageBackend for Overlay<B> {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(lock(&self.edits).len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (edits, end) = (lock(&self.edits), offset.saturating_add(out.len() as u64));
        if end > edits.len {
            return Err(io::Error::from(ErrorKind::UnexpectedEof).into());
        }
        let (old, new) = out.split_at_mut((edits.base_len.clamp(offset, end) - offset) as usize);
        if !old.is_empty() {
            self.base.read(offset, old)?;
        }
        new.fill(0);
        for (at, bytes) in &edits.writes {
            let (from, to) = (offset.max(*at), end.min(at + bytes.len() as u64));
            if from < to {
                let shared = &bytes[(from - at) as usize..(to - at) as usize];
                out[(from - offset) as usize..][..shared.len()].copy_from_slice(shared);
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut edits = lock(&self.edits);
        (edits.len, edits.base_len) = (len, edits.base_len.min(len));
        for (at, bytes) in &mut edits.writes {
            bytes.truncate(len.saturating_sub(*at) as usize);
        }
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        lock(&self.edits).writes.push((offset, data.into()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use redb::backends::InMemoryBackend;

    use super::*;

    fn bytes(storage: &impl StorageBackend, from: u64) -> Vec<u8> {
        let mut bytes = vec![9; (storage.len().unwrap() - from) as usize];
        storage.read(from, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn it_reads_like_a_copy_and_leaves_its_base_alone() {
        let filled = || {
            let storage = InMemoryBackend::new();
            storage.set_len(50).and(storage.write(0, &[7; 50])).unwrap();
            storage
        };
        for seed in 0..50 {
            let mut rng = StdRng::seed_from_u64(seed);
            let (overlay, copy) = (Overlay::new(filled()).unwrap(), filled());
            for _ in 0..10 {
                let len = rng.random_range(20..80);
                let (at, data) = (rng.random_range(0..len - 10), rng.random::<[u8; 10]>());
                for storage in [&overlay as &dyn StorageBackend, &copy] {
                    storage.set_len(len).and(storage.write(at, &data)).unwrap();
                }
                let from = rng.random_range(0..len);
                assert_eq!(bytes(&overlay, from), bytes(&copy, from), "seed {seed}");
            }
            assert_eq!(bytes(&overlay.base, 0), [7; 50]);
        }
    }
}
