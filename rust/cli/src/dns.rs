//! Discovery for a command, which can simply wait for it.

use anyhow::{Result, anyhow};
use ratelimitly_client::{Discovery, Found, ServerList};
use ratelimitly_common::Servers;

#[tokio::main(flavor = "current_thread")]
pub async fn look_up(servers: &Servers) -> Result<Found> {
    let found = async { Discovery::new(servers)?.look_up(&ServerList::default()).await };
    found.await.map_err(|error| anyhow!("{error} (asked {:?})", servers.resolvers()))
}
