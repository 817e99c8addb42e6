//! Little-endian fields, read from bytes that may be hostile.

use serde::de::DeserializeOwned;

/// Why a datagram was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("the datagram is cut short or malformed")]
    Malformed,
    #[error("the datagram does not authenticate")]
    Unauthentic,
}

pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], WireError> {
        self.0.split_off(..count).ok_or(WireError::Malformed)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], WireError> {
        self.take(N)?.try_into().map_err(|_| WireError::Malformed)
    }

    /// A value in postcard's encoding.
    pub fn postcard<T: DeserializeOwned>(&mut self) -> Result<T, WireError> {
        let value;
        (value, self.0) = postcard::take_from_bytes(self.0).map_err(|_| WireError::Malformed)?;
        Ok(value)
    }

    pub fn u8(&mut self) -> Result<u8, WireError> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, WireError> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, WireError> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, WireError> {
        self.array().map(u64::from_le_bytes)
    }
}
