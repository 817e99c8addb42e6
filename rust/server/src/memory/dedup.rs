//! Recent responses by request ID, so that a replay is answered without being charged again.

use std::collections::{BTreeMap, BTreeSet};

use ratelimitly_proto::RequestId;

/// Past either bound the response nearest its expiry is forgotten, and its replay would be charged.
pub(crate) const MAX_RESPONSES: usize = 200_000;
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Dedup {
    responses: BTreeMap<RequestId, Stored>,
    /// Each ID once, at its `kept_until_ms`.
    expiries: BTreeSet<(u64, RequestId)>,
    bytes: usize,
}

struct Stored {
    /// A copy that arrives before this is a replay.
    expiry_ms: u64,
    /// One TTL later, because that is how long such a copy may wait to be read.
    kept_until_ms: u64,
    /// `None` for a request that was dropped as late.
    pdu: Option<Box<[u8]>>,
}

impl Dedup {
    pub fn len(&self) -> usize {
        self.responses.len()
    }

    /// What [`Self::remember`] was given, if this request is a replay.
    pub fn recall(&self, id: RequestId, arrived_ms: u64) -> Option<Option<&[u8]>> {
        let stored = self.responses.get(&id)?;
        (stored.expiry_ms > arrived_ms).then_some(stored.pdu.as_deref())
    }

    pub fn remember(&mut self, id: RequestId, pdu: Option<&[u8]>, ttl_ms: u32, from_ms: u64) {
        // The ID may have come again after it expired.
        self.forget(id);
        let bytes = pdu.map_or(0, <[u8]>::len);
        while (self.len() >= MAX_RESPONSES || self.bytes + bytes > MAX_BYTES)
            && let Some(&(_, first)) = self.expiries.first()
        {
            self.forget(first);
        }
        let expiry_ms = from_ms + u64::from(ttl_ms);
        let kept_until_ms = expiry_ms + u64::from(ttl_ms);
        self.responses.insert(id, Stored { expiry_ms, kept_until_ms, pdu: pdu.map(Box::from) });
        self.expiries.insert((kept_until_ms, id));
        self.bytes += bytes;
    }

    /// Forgets up to `share` expired responses. Returns whether more may have expired.
    pub fn expire(&mut self, now_ms: u64, share: usize) -> bool {
        for _ in 0..share {
            match self.expiries.first() {
                Some(&(kept_until_ms, id)) if kept_until_ms <= now_ms => self.forget(id),
                _ => return false,
            }
        }
        true
    }

    fn forget(&mut self, id: RequestId) {
        if let Some(stored) = self.responses.remove(&id) {
            self.expiries.remove(&(stored.kept_until_ms, id));
            self.bytes -= stored.pdu.map_or(0, |pdu| pdu.len());
        }
    }
}
