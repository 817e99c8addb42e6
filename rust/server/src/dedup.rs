//! Recent responses by request ID, so that a replay is answered without being charged again.

use std::collections::VecDeque;

use foldhash::HashMap;
use ratelimitly_proto::RequestId;

/// Past either bound the oldest response is forgotten early, and its replay would be charged.
const MAX_RESPONSES: usize = 200_000;
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Dedup {
    responses: HashMap<RequestId, Stored>,
    /// In order of arrival, which is the order of `bytes`.
    order: VecDeque<(RequestId, Stored)>,
    bytes: VecDeque<u8>,
    /// How many bytes have left the front of `bytes`.
    forgotten: u64,
}

#[derive(Clone, Copy, PartialEq)]
struct Stored {
    expiry_ms: u64,
    start: u64,
    size: usize,
}

impl Dedup {
    pub fn len(&self) -> usize {
        self.order.len()
    }

    /// Appends the response PDU to `out`, if it is remembered.
    pub fn recall(&self, id: RequestId, now_ms: u64, out: &mut Vec<u8>) -> bool {
        let stored = self.responses.get(&id).filter(|stored| stored.expiry_ms > now_ms);
        if let Some(stored) = stored {
            let start = (stored.start - self.forgotten) as usize;
            out.extend(self.bytes.range(start..start + stored.size));
        }
        stored.is_some()
    }

    pub fn remember(&mut self, id: RequestId, pdu: &[u8], expiry_ms: u64) {
        while self.len() >= MAX_RESPONSES || self.bytes.len() + pdu.len() > MAX_BYTES {
            self.forget_oldest();
        }
        let stored =
            Stored { expiry_ms, start: self.forgotten + self.bytes.len() as u64, size: pdu.len() };
        self.responses.insert(id, stored);
        self.order.push_back((id, stored));
        self.bytes.extend(pdu);
    }

    pub fn expire(&mut self, now_ms: u64) {
        while self.next_expiry_ms().is_some_and(|expiry| expiry <= now_ms) {
            self.forget_oldest();
        }
    }

    pub fn next_expiry_ms(&self) -> Option<u64> {
        self.order.front().map(|(_, stored)| stored.expiry_ms)
    }

    fn forget_oldest(&mut self) {
        let Some((id, stored)) = self.order.pop_front() else { return };
        self.bytes.drain(..stored.size);
        self.forgotten += stored.size as u64;
        // The ID may have come again after it expired, and now name a newer response.
        if let Some(newer) = self.responses.remove(&id).filter(|&latest| latest != stored) {
            self.responses.insert(id, newer);
        }
    }
}
