//! Makes the client's datagrams.

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_common::ConnectionConfig;
use ratelimitly_proto::{Envelope, Header, Pdu, Request, RequestId, Sample};

use super::Now;

pub(super) struct Sealer {
    pub envelope: Envelope,
    key_id: u64,
    dedup_ttl_ms: u32,
    rng: StdRng,
}

impl Sealer {
    pub fn new(config: &ConnectionConfig, rng: StdRng) -> Self {
        let (key, dedup_ttl_ms) = (&config.key, config.policy.horizon_ms());
        Self { envelope: Envelope::new(key), key_id: key.id, dedup_ttl_ms, rng }
    }

    pub fn new_id(&mut self) -> RequestId {
        RequestId::from_random(self.rng.random::<u128>().to_le_bytes())
    }

    /// Every transmission has its own timestamp and nonce.
    pub fn request(&mut self, id: RequestId, request: &Request, now: Now, out: &mut Vec<u8>) {
        let ttl = self.dedup_ttl_ms;
        self.seal(id, now, out, |out| Pdu::write_request(request, ttl, out));
    }

    pub fn report(&mut self, sample: Sample, now: Now, out: &mut Vec<u8>) {
        let id = self.new_id();
        self.seal(id, now, out, |out| Pdu::write_report(&[sample], out));
    }

    fn seal(
        &mut self,
        request_id: RequestId,
        now: Now,
        out: &mut Vec<u8>,
        pdu: impl FnOnce(&mut Vec<u8>),
    ) {
        let header =
            Header { sender: self.key_id, request_id, unix_ms: now.unix_ms, keep_port: false };
        let mut nonce = [0; 12];
        self.rng.fill(&mut nonce);
        self.envelope.seal(&header, &nonce, out, pdu);
    }
}
