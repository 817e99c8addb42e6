//! Content-defined IDs. They name state on the servers, so their derivation never changes.

use std::fmt;

use blake2::{Blake2s256, Digest};
use serde::{Deserialize, Serialize};

/// The ID of a bucket, a tracker or an operation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub [u8; 16]);

impl Id {
    /// For a name that never goes on the wire.
    pub fn of(name: &str) -> Self {
        Self::derive("", name.as_bytes(), [])
    }

    pub(crate) fn derive(
        domain: &str,
        name: &[u8],
        numbers: impl IntoIterator<Item = u32>,
    ) -> Self {
        let mut hash = Blake2s256::new();
        hash.update(domain);
        hash.update([0]);
        hash.update((name.len() as u32).to_le_bytes());
        hash.update(name);
        for number in numbers {
            hash.update(number.to_le_bytes());
        }
        let digest = hash.finalize();
        Self(std::array::from_fn(|i| digest[i]))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
