//! Tells the host's other workers when the servers last answered, and learns the same from them.

use std::time::Instant;

use ratelimitly_common::ConnectionConfig;
use ratelimitly_host::{LastReply, Memory, Moment};

use crate::exchange::Exchange;

/// For any reply, and for one with guards.
pub(crate) struct Neighbours([LastReply; 2]);

impl Neighbours {
    /// A reply under another key, or in another protocol, would prove nothing.
    pub fn new(memory: &Memory, config: &ConnectionConfig) -> Self {
        let name = (config.name(), &config.key, config.protocol.map(|protocol| protocol as u8));
        Self([false, true].map(|guarded| LastReply::new(memory, (&name, guarded))))
    }

    pub fn compare_notes<P: Clone>(&self, exchange: &mut Exchange<P>) {
        // In this order, a stall between the two makes a reply of ours seem older, not newer.
        let (moment, instant) = (Moment::now(), Instant::now());
        for (shared, own) in self.0.iter().zip(exchange.last_replies()) {
            own.inspect(|&own| shared.note(moment - instant.saturating_duration_since(own)));
        }
        let on_host = self.0.each_ref().map(|shared| instant.checked_sub(moment - shared.get()?));
        exchange.handle_replies_on_host(on_host);
    }
}
