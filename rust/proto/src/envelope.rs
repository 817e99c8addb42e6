//! What surrounds a PDU: the tenant header and the authentication block.

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use subtle::ConstantTimeEq;

use crate::key::{ApiKey, Auth};
use crate::pdu::{Pdu, write_pair};
use crate::reader::{Reader, WireError};

pub const MAX_DATAGRAM: usize = 1200;

/// Must be fresh and random for every encryption: a whole fleet shares the key.
pub type Nonce = [u8; 12];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub [u8; 16]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The key's ID in a request or report, the server's ID in a response.
    pub sender: u64,
    pub request_id: RequestId,
    pub unix_ms: u64,
    /// In a response, `false` asks the client to change its source port.
    pub keep_port: bool,
}

/// Seals and opens the datagrams of one key.
pub struct Envelope(Secret);

enum Secret {
    Aes(Box<Aes256Gcm>),
    Cookie(ApiKey),
}

impl RequestId {
    /// Makes a version-4 UUID of random bytes.
    pub fn from_random(mut bytes: [u8; 16]) -> Self {
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        Self(bytes)
    }

    /// The ID that a datagram's header holds, whether or not the datagram is authentic.
    pub fn of(datagram: &[u8]) -> Option<Self> {
        Header::read(&mut Reader(datagram)).ok().map(|header| header.request_id)
    }
}

impl Auth {
    /// The largest PDU that fits a datagram.
    pub fn max_pdu(self) -> usize {
        MAX_DATAGRAM - HEADER_SIZE - self.block().1
    }

    /// The tag and size of the authentication block.
    fn block(self) -> (usize, usize) {
        match self {
            Self::Aes => (0x4541, 32),
            Self::Cookie => (0x4143, 36),
        }
    }
}

impl Envelope {
    pub fn new(key: &ApiKey) -> Self {
        Self(match key.auth {
            Auth::Aes => Secret::Aes(Box::new(Aes256Gcm::new(key.secret().into()))),
            Auth::Cookie => Secret::Cookie(key.clone()),
        })
    }

    /// Appends one datagram to `out`, around the PDU that `write_pdu` appends.
    pub fn seal(
        &self,
        header: &Header,
        nonce: &Nonce,
        out: &mut Vec<u8>,
        write_pdu: impl FnOnce(&mut Vec<u8>),
    ) {
        let start = out.len();
        header.write(out);
        let (tag, size) = self.auth().block();
        write_pair(tag, size, out);
        match &self.0 {
            Secret::Cookie(key) => {
                out.extend_from_slice(key.secret());
                write_pdu(out);
            }
            Secret::Aes(cipher) => {
                out.extend_from_slice(nonce);
                let associated = out.len() - start;
                out.extend_from_slice(&[0; GCM_TAG]);
                write_pdu(out);
                let (associated, rest) = out[start..].split_at_mut(associated);
                let (tag, pdu) = rest.split_at_mut(GCM_TAG);
                let sealed = cipher.encrypt_inout_detached(nonce.into(), associated, pdu.into());
                tag.copy_from_slice(&sealed.expect("GCM refuses only gigabytes"));
            }
        }
    }

    /// Authenticates a datagram and decrypts it in place.
    pub fn open<'a>(&self, datagram: &'a mut [u8]) -> Result<(Header, Pdu<'a>), WireError> {
        if datagram.len() > MAX_DATAGRAM {
            return Err(WireError::Malformed);
        }
        let mut reader = Reader(datagram);
        let header = Header::read(&mut reader)?;
        let (tag, size) = self.auth().block();
        if (usize::from(reader.u16()?), usize::from(reader.u16()?)) != (tag, size) {
            return Err(WireError::Unauthentic);
        }
        reader.take(size - 4)?;
        let pdu_start = datagram.len() - reader.0.len();
        let (front, pdu) = datagram.split_at_mut(pdu_start);
        if !self.authenticate(front, pdu).ok_or(WireError::Malformed)? {
            return Err(WireError::Unauthentic);
        }
        Ok((header, Pdu::parse(pdu)?))
    }

    /// `front` is every byte before the PDU.
    fn authenticate(&self, front: &[u8], pdu: &mut [u8]) -> Option<bool> {
        Some(match &self.0 {
            Secret::Cookie(key) => front.last_chunk::<32>()?.ct_eq(key.secret()).into(),
            Secret::Aes(cipher) => {
                let (associated, tag) = front.split_last_chunk::<GCM_TAG>()?;
                let nonce: &Nonce = associated.last_chunk()?;
                cipher
                    .decrypt_inout_detached(nonce.into(), associated, pdu.into(), tag.into())
                    .is_ok()
            }
        })
    }

    fn auth(&self) -> Auth {
        match self.0 {
            Secret::Aes(_) => Auth::Aes,
            Secret::Cookie(_) => Auth::Cookie,
        }
    }
}

impl Header {
    fn write(&self, out: &mut Vec<u8>) {
        write_pair(HEADER_TAG.into(), HEADER_SIZE, out);
        out.extend_from_slice(&self.sender.to_le_bytes());
        out.extend_from_slice(&self.request_id.0);
        out.extend_from_slice(&self.unix_ms.to_le_bytes());
        out.extend_from_slice(&[self.keep_port.into(), 0, 0, 0]);
    }

    fn read(reader: &mut Reader) -> Result<Self, WireError> {
        let (tag, size) = (reader.u16()?, usize::from(reader.u16()?));
        if tag != HEADER_TAG || size < HEADER_SIZE {
            return Err(WireError::Malformed);
        }
        // A longer header is a later revision's; its extra fields are skipped.
        let mut fields = Reader(reader.take(size - 4)?);
        Ok(Self {
            sender: fields.u64()?,
            request_id: RequestId(fields.array()?),
            unix_ms: fields.u64()?,
            keep_port: fields.u8()? != 0,
        })
    }
}

const HEADER_TAG: u16 = 0x4C52;
const HEADER_SIZE: usize = 40;
const GCM_TAG: usize = 16;
