//! Discovery for a command, which can simply wait for it.

use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use ratelimitly_client::{Discovery, Found, ServerList};

pub fn look_up(name: &str, resolvers: &[SocketAddr]) -> Result<Found> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime
        .block_on(async { Discovery::new(name, resolvers)?.look_up(&ServerList::default()).await })
        .map_err(|error| anyhow!("{error} (asked {resolvers:?})"))
}
