//! `serve`.

use std::io::{Write, stdout};
use std::net::SocketAddr;

use anyhow::{Context, Result};
use clap::Args;
use ratelimitly_proto::Protocol;
use ratelimitly_server::{Decider, Listener};

use crate::keys::KeySource;

#[derive(Args)]
pub struct Serve {
    /// The one address to listen on; port 0 takes any free port
    #[arg(long, value_name = "IP:PORT")]
    listen: SocketAddr,
    /// The protocol version, 1 or 2
    #[arg(long, value_name = "N", default_value = "1", value_parser = crate::protocol)]
    protocol: Protocol,
    /// The ID in replies, which an SRV target s-<ID> must match
    #[arg(long, value_name = "N", default_value_t = 1)]
    server_id: u64,
    #[command(flatten)]
    key: KeySource,
}

impl Serve {
    pub fn run(&self) -> Result<()> {
        let decider = Decider::new(self.key.read()?, self.protocol, self.server_id);
        let listener = Listener::bind(self.listen)
            .with_context(|| format!("cannot listen on {}", self.listen))?;
        let (address, protocol) = (listener.local_addr(), self.protocol as u8);
        writeln!(
            stdout(),
            "listening on {address} (protocol {protocol}, server ID {})",
            self.server_id
        )?;
        Err(listener.serve(decider)).context("cannot wait for datagrams")
    }
}
