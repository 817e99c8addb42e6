//! API keys: a Bech32 string that holds an ID, a secret and quotas.

use std::fmt;
use std::hash::{Hash, Hasher};

use bech32::primitives::decode::UncheckedHrpstring;
use bech32::{Bech32, Hrp};
use zeroize::Zeroizing;

use crate::blocks::Resource;
use crate::reader::{Reader, WireError};

/// A decoded API key. Its secret is zeroized on drop and left out of `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct ApiKey {
    pub auth: Auth,
    pub format: u8,
    pub id: u64,
    pub quotas: KeyQuotas,
    /// Boxed, so that moving the key leaves no copy behind.
    secret: Box<Zeroizing<[u8; 32]>>,
}

/// How a key's datagrams are authenticated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auth {
    /// AES-256-GCM.
    Aes,
    /// The secret itself, in clear.
    Cookie,
}

/// What a key's holder may use. `None` is no cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyQuotas {
    pub buckets: u32,
    pub services: u32,
    pub labels: u32,
    pub buffer_size: u32,
    pub horizon_ms: Option<u32>,
    pub window_ms: Option<u64>,
}

/// Why a string is not a key. No variant holds any part of the string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("the key is not Bech32: it must be letters and digits of one case, with no spaces")]
    Encoding,
    #[error("the key's checksum is wrong: a character is mistyped or missing")]
    Checksum,
    #[error("the key must start with rl-aes or rl-cookie")]
    Prefix,
    #[error("the key has the wrong length")]
    Length,
    #[error("the key's format is not 0, 1 or 2")]
    Format,
    #[error("the key's quotas are out of range")]
    KeyQuotas,
}

impl Hash for ApiKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.auth as u8, self.id, &self.secret[..]).hash(state);
    }
}

impl ApiKey {
    pub fn parse(text: &[u8]) -> Result<Self, KeyError> {
        let text = str::from_utf8(text).map_err(|_| KeyError::Encoding)?;
        let key = UncheckedHrpstring::new(text)
            .map_err(|_| KeyError::Encoding)?
            .validate_and_remove_checksum::<Bech32>()
            .map_err(|_| KeyError::Checksum)?;
        let auth = [Auth::Aes, Auth::Cookie]
            .into_iter()
            .find(|auth| auth.prefix() == key.hrp())
            .ok_or(KeyError::Prefix)?;
        key.validate_segwit_padding().map_err(|_| KeyError::Length)?;

        let payload = Zeroizing::new(key.byte_iter().collect::<Vec<_>>());
        let mut reader = Reader(&payload);
        let format = match payload[..] {
            _ if payload.len() == 60 => 0,
            [1 | 2, ..] if payload.len() == 45 => reader.u8()?,
            _ if payload.len() == 45 => return Err(KeyError::Format),
            _ => return Err(KeyError::Length),
        };
        let id = reader.u64()?;
        let mut secret = Box::new(Zeroizing::new([0; 32]));
        secret.copy_from_slice(reader.take(32)?);
        let quotas = match format {
            0 => KeyQuotas::from_fields(&mut reader)?,
            _ => KeyQuotas::from_word(format, reader.u32()?)?,
        };
        Ok(Self { auth, format, id, quotas, secret })
    }

    /// Spells a format-1 key for the local server: 2^20 buckets, 2^10 services, 2^12 labels,
    /// a buffer of 128, a 2 s horizon and any window.
    pub fn spell_local(auth: Auth, id: u64, secret: &[u8; 32]) -> Zeroizing<String> {
        const QUOTAS: u32 = 20 | 10 << 5 | 12 << 10 | 7 << 15 | 200 << 19 | ANY_WINDOW << 27;
        let payload = [&[1][..], &id.to_le_bytes(), secret, &QUOTAS.to_le_bytes()].concat();
        let text = bech32::encode::<Bech32>(auth.prefix(), &Zeroizing::new(payload));
        Zeroizing::new(text.expect("45 bytes are within Bech32's length"))
    }

    /// The name under which the hosted service publishes this key's servers.
    pub fn default_dns_name(&self) -> String {
        format!("c-{}.p0.ratelimitly.com", self.id)
    }

    pub fn secret(&self) -> &[u8; 32] {
        &self.secret
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApiKey").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Auth {
    pub fn name(self) -> &'static str {
        match self {
            Self::Aes => "aes",
            Self::Cookie => "cookie",
        }
    }

    fn prefix(self) -> Hrp {
        Hrp::parse_unchecked(&format!("rl-{}", self.name()))
    }
}

impl KeyQuotas {
    pub fn allows_window(&self, window_ms: u32) -> bool {
        self.window_ms.is_none_or(|max| u64::from(window_ms) <= max)
    }

    /// A quota has no window in this sense.
    pub fn allows(&self, resource: &Resource) -> bool {
        resource.periods().is_some() || self.allows_window(resource.rate.window_ms)
    }

    pub fn allows_buffer(&self, buffer_size: Option<u32>) -> bool {
        buffer_size.is_none_or(|size| size <= self.buffer_size)
    }

    fn from_fields(reader: &mut Reader) -> Result<Self, KeyError> {
        Ok(Self {
            buckets: reader.u32()?,
            services: reader.u32()?,
            labels: reader.u32()?,
            buffer_size: reader.u32()?,
            horizon_ms: Some(reader.u32()?).filter(|&ms| ms != 0),
            window_ms: None,
        })
    }

    fn from_word(format: u8, word: u32) -> Result<Self, KeyError> {
        let bits = |first: u32, count: u32| word >> first & ((1 << count) - 1);
        let (buckets, services, horizon) = (bits(0, 5), bits(5, 5), bits(19, 8));
        if buckets > 24 || services > 24 || !(1..=200).contains(&horizon) {
            return Err(KeyError::KeyQuotas);
        }
        let window_ms = match (format, bits(27, 5)) {
            (_, ANY_WINDOW) => None,
            (1, exponent) => Some(1 << exponent),
            (_, 0) => return Err(KeyError::KeyQuotas),
            (_, entry) => Some(WINDOW_SECONDS[entry as usize - 1] * 1000),
        };
        Ok(Self {
            buckets: 1 << buckets,
            services: 1 << services,
            labels: 1 << bits(10, 5),
            buffer_size: 1 << bits(15, 4),
            horizon_ms: Some(horizon * 10),
            window_ms,
        })
    }
}

impl From<WireError> for KeyError {
    fn from(_: WireError) -> Self {
        Self::Length
    }
}

const ANY_WINDOW: u32 = 31;

/// The largest windows that a format-2 key can name.
#[rustfmt::skip]
const WINDOW_SECONDS: [u64; 30] = {
    const M: u64 = 60;
    const H: u64 = 60 * M;
    const D: u64 = 24 * H;
    [
        1, 5, 10, 15, 30,
        M, 2 * M, 3 * M, 5 * M, 10 * M, 15 * M, 30 * M, 45 * M,
        H, 2 * H, 3 * H, 5 * H, 6 * H, 8 * H, 12 * H,
        D, 2 * D, 5 * D, 7 * D, 14 * D, 28 * D, 30 * D, 90 * D, 182 * D, 365 * D,
    ]
};
