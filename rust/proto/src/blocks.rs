//! The fixed-size blocks inside a PDU.

use std::fmt;

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::id::Id;
use crate::reader::{Reader, WireError};
use crate::terms::{Periods, Terms};
use crate::trailer::Status;

/// The protocol version. Nothing on the wire names it; the two differ in a tracker's settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    V1 = 1,
    V2 = 2,
}

impl Protocol {
    pub fn other(self) -> Self {
        if self == Self::V1 { Self::V2 } else { Self::V1 }
    }
}

/// So many tokens in a window.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Rate {
    pub limit: u32,
    pub window_ms: u32,
}

impl Rate {
    /// The bucket that holds `burst` + 1 tokens and refills at this rate, as nearly as a window of
    /// whole milliseconds allows. `None` if no window is long enough. A rate of zero has no burst.
    pub fn with_burst(self, burst: u32) -> Option<Self> {
        if self.limit == 0 {
            return Some(self);
        }
        let limit = burst.checked_add(1)?;
        let (tokens_ms, per_window) =
            (u64::from(limit) * u64::from(self.window_ms), u64::from(self.limit));
        let window_ms = u32::try_from((tokens_ms + per_window / 2) / per_window).ok()?;
        Some(Self { limit, window_ms: window_ms.max(1) })
    }

    pub fn per_second(self) -> f64 {
        1000.0 * f64::from(self.limit) / f64::from(self.window_ms)
    }
}

/// As a configuration spells it: `5r/10m`.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { limit, window_ms } = *self;
        let mut units = [("h", 3_600_000), ("m", 60_000), ("s", 1000)].into_iter();
        match units.find(|(_, unit_ms)| window_ms % unit_ms == 0).unwrap_or(("ms", 1)) {
            (unit, unit_ms) if unit_ms == window_ms => write!(f, "{limit}r/{unit}"),
            (unit, unit_ms) => write!(f, "{limit}r/{}{unit}", window_ms / unit_ms),
        }
    }
}

/// Tokens asked of a bucket. More than [`Self::BLOCK_TOKENS`] travel as repeated blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resource {
    pub id: Id,
    pub rate: Rate,
    pub tokens: u32,
    pub terms: Option<Terms>,
}

/// A server's answer to a [`Resource`]. On the wire the two have the same layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub id: Id,
    pub window_ms: u32,
    /// The tokens used in the window, this request's included if it was granted.
    pub used: u32,
    /// The tokens that were missing.
    pub deficit: u32,
    /// From our own stores: for an operation, and for a bucket that is under any control.
    pub status: Option<Status>,
}

/// The settings that, with a service name, define a latency tracker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TrackerSettings {
    pub ttl_ms: u32,
    pub max_samples: u32,
    /// Present in protocol 1 and absent in protocol 2, so it decides the layout and the ID.
    pub buffer_size: Option<u32>,
    pub min_samples: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracker {
    pub id: Id,
    pub settings: TrackerSettings,
    /// Its ID and `buffer_size` in the other protocol, if it may have to be sent in either.
    pub other: Option<(Id, Option<u32>)>,
}

/// A condition on a tracker's latency. `latency_ms` is 0 in a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    pub tracker: Tracker,
    pub threshold_ms: u32,
    pub latency_ms: u32,
}

/// One measured latency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub tracker: Tracker,
    pub observed_ms: u32,
}

impl Resource {
    /// The bytes of one block.
    pub const SIZE: usize = 28;
    /// The most that one block can ask for.
    pub const BLOCK_TOKENS: u32 = u16::MAX as u32;

    pub fn new(bucket: &[u8], rate: Rate, tokens: u32) -> Self {
        let id = Id::derive("ratelimitly.resource.v1", bucket, [rate.window_ms, rate.limit]);
        Self::of(id, rate, tokens)
    }

    pub fn of(id: Id, rate: Rate, tokens: u32) -> Self {
        Self { id, rate, tokens, terms: None }
    }

    /// It leaves out the limit and when the periods start, so that the count outlasts a change of either.
    pub fn quota_id(bucket: &[u8], nominal_s: u32) -> Id {
        Id::derive("ratelimitly.quota.v1", bucket, [nominal_s])
    }

    /// A quota of `limit` in each period of about `nominal_s`.
    pub fn quota(bucket: &[u8], nominal_s: u32, limit: u32, periods: Periods, tokens: u32) -> Self {
        let id = Self::quota_id(bucket, nominal_s);
        let rate = Rate { limit, window_ms: periods.current().length_ms() };
        Self { id, rate, tokens, terms: Some(Terms { ban_ms: 0, periods: Some(periods) }) }
    }

    /// Names a bucket to a control, which finds the rest in the store.
    pub fn by_id(id: Id, tokens: u32) -> Self {
        Self::of(id, Rate::default(), tokens)
    }

    /// Present for a quota.
    pub fn periods(&self) -> Option<Periods> {
        self.terms?.periods
    }

    pub fn ban_ms(&self) -> u32 {
        self.terms.map_or(0, |terms| terms.ban_ms)
    }

    /// For whatever is no client's request: being refused this bans nobody.
    pub fn without_ban(self) -> Self {
        Self { terms: self.terms.map(|terms| Terms { ban_ms: 0, ..terms }), ..self }
    }

    /// There is no request for zero tokens, but a denied one is charged nothing and still gets
    /// every bucket's usage. So buckets are read by asking for a token of each beside this.
    pub fn never_granted() -> Self {
        static RESOURCE: LazyLock<Resource> = LazyLock::new(|| {
            Resource::new(b"ratelimitly-peek", Rate { limit: 1, window_ms: 1000 }, 2)
        });
        *RESOURCE
    }

    /// The block that answers this one.
    pub fn answer(self, used: u32, deficit: u32) -> Usage {
        Usage { id: self.id, window_ms: self.rate.window_ms, used, deficit, status: None }
    }

    pub(crate) fn blocks(&self) -> usize {
        self.tokens.div_ceil(Self::BLOCK_TOKENS).max(1) as usize
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let mut left = self.tokens;
        for _ in 0..self.blocks() {
            let tokens = left.min(Self::BLOCK_TOKENS);
            left -= tokens;
            out.extend_from_slice(&self.id.0);
            write_u32s([self.rate.window_ms, self.rate.limit, tokens], out);
        }
    }

    pub(crate) fn read(reader: &mut Reader) -> Result<Self, WireError> {
        let id = Id(reader.array()?);
        let rate = Rate { window_ms: reader.u32()?, limit: reader.u32()? };
        let (tokens, _padding) = (reader.u16()?, reader.u16()?);
        Ok(Self::of(id, rate, tokens.into()))
    }
}

impl Usage {
    /// Of a bucket that was asked for at this `limit`.
    pub fn remaining(self, limit: u32) -> u32 {
        self.status.map_or(limit.saturating_sub(self.used), Status::remaining)
    }

    /// With tokens added that the store has not been told of yet.
    pub fn with_owed(self, tokens: u32) -> Self {
        let status = self.status.map(|it| Status { used: it.used.saturating_add(tokens), ..it });
        Self { used: self.used.saturating_add(tokens), status, ..self }
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.id.0);
        write_u32s([self.window_ms, self.used, self.deficit.min(Resource::BLOCK_TOKENS)], out);
    }

    pub(crate) fn read(reader: &mut Reader) -> Result<Self, WireError> {
        let id = Id(reader.array()?);
        let (window_ms, used) = (reader.u32()?, reader.u32()?);
        let (deficit, _padding) = (reader.u16()?, reader.u16()?);
        Ok(Self { id, window_ms, used, deficit: deficit.into(), status: None })
    }
}

impl TrackerSettings {
    fn fields(&self) -> impl Iterator<Item = u32> {
        [self.ttl_ms, self.max_samples]
            .into_iter()
            .chain(self.buffer_size)
            .chain([self.min_samples])
    }
}

impl Tracker {
    pub fn new(service: &[u8], settings: TrackerSettings) -> Self {
        let domain = match settings.buffer_size {
            Some(_) => "ratelimitly.latency-tracker.v1",
            None => "ratelimitly.latency-tracker.v2",
        };
        Self { id: Id::derive(domain, service, settings.fields()), settings, other: None }
    }

    /// A tracker that can be sent in either protocol. `settings` are those of protocol 1.
    pub fn in_both(service: &[u8], settings: TrackerSettings) -> Self {
        let second = Self::new(service, TrackerSettings { buffer_size: None, ..settings });
        Self { other: Some((second.id, None)), ..Self::new(service, settings) }
    }

    /// The tracker as `protocol` has it. One that was made for a single protocol stays as it is.
    pub fn in_protocol(self, protocol: Protocol) -> Self {
        match self.other {
            Some((id, buffer_size)) if buffer_size.is_some() == (protocol == Protocol::V1) => {
                Self {
                    id,
                    settings: TrackerSettings { buffer_size, ..self.settings },
                    other: Some((self.id, self.settings.buffer_size)),
                }
            }
            _ => self,
        }
    }

    fn size(&self) -> usize {
        16 + 4 * self.settings.fields().count()
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.id.0);
        write_u32s(self.settings.fields(), out);
    }

    fn read(reader: &mut Reader, protocol: Protocol) -> Result<Self, WireError> {
        let id = Id(reader.array()?);
        let settings = TrackerSettings {
            ttl_ms: reader.u32()?,
            max_samples: reader.u32()?,
            buffer_size: (protocol == Protocol::V1).then(|| reader.u32()).transpose()?,
            min_samples: reader.u32()?,
        };
        Ok(Self { id, settings, other: None })
    }
}

impl Guard {
    pub fn new(tracker: Tracker, threshold_ms: u32) -> Self {
        Self { tracker, threshold_ms, latency_ms: 0 }
    }

    pub fn passes(&self) -> bool {
        self.latency_ms < self.threshold_ms
    }

    /// In bytes, on the wire.
    pub fn size(&self) -> usize {
        self.tracker.size() + 8
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        self.tracker.write(out);
        write_u32s([self.threshold_ms, self.latency_ms], out);
    }

    pub(crate) fn read(reader: &mut Reader, protocol: Protocol) -> Result<Self, WireError> {
        let tracker = Tracker::read(reader, protocol)?;
        Ok(Self { tracker, threshold_ms: reader.u32()?, latency_ms: reader.u32()? })
    }
}

impl Sample {
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        self.tracker.write(out);
        write_u32s([self.observed_ms], out);
    }

    pub(crate) fn read(reader: &mut Reader, protocol: Protocol) -> Result<Self, WireError> {
        Ok(Self { tracker: Tracker::read(reader, protocol)?, observed_ms: reader.u32()? })
    }
}

fn write_u32s(numbers: impl IntoIterator<Item = u32>, out: &mut Vec<u8>) {
    for number in numbers {
        out.extend_from_slice(&number.to_le_bytes());
    }
}
