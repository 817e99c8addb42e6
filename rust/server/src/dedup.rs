//! Recent responses by request ID, so that a replay is answered without being charged again.

use std::collections::{BTreeMap, BTreeSet};

use ratelimitly_proto::RequestId;

/// Past either bound the response nearest its expiry is forgotten, and its replay would be charged.
pub(crate) const MAX_RESPONSES: usize = 200_000;
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Dedup {
    responses: BTreeMap<RequestId, Stored>,
    expiries: BTreeSet<(u64, RequestId)>,
    bytes: usize,
}

struct Stored {
    expiry_ms: u64,
    pdu: Box<[u8]>,
}

impl Dedup {
    pub fn len(&self) -> usize {
        self.responses.len()
    }

    pub fn recall(&self, id: RequestId, now_ms: u64) -> Option<&[u8]> {
        let stored = self.responses.get(&id)?;
        (stored.expiry_ms > now_ms).then_some(&stored.pdu)
    }

    pub fn remember(&mut self, id: RequestId, pdu: &[u8], expiry_ms: u64) {
        // The ID may have come again after it expired.
        self.forget(id);
        while (self.len() >= MAX_RESPONSES || self.bytes + pdu.len() > MAX_BYTES)
            && let Some(&(_, first)) = self.expiries.first()
        {
            self.forget(first);
        }
        self.responses.insert(id, Stored { expiry_ms, pdu: pdu.into() });
        self.expiries.insert((expiry_ms, id));
        self.bytes += pdu.len();
    }

    /// Forgets up to `share` expired responses. Returns whether more may have expired.
    pub fn expire(&mut self, now_ms: u64, share: usize) -> bool {
        for _ in 0..share {
            match self.expiries.first() {
                Some(&(expiry_ms, id)) if expiry_ms <= now_ms => self.forget(id),
                _ => return false,
            }
        }
        true
    }

    fn forget(&mut self, id: RequestId) {
        if let Some(stored) = self.responses.remove(&id) {
            self.expiries.remove(&(stored.expiry_ms, id));
            self.bytes -= stored.pdu.len();
        }
    }
}
