//! `peek`: a bucket's usage, with nothing charged.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use ratelimitly_client::{Connection, Transport};
use ratelimitly_common::{Cause, Store};
use ratelimitly_config::{MAX_NAME, parse_rate};
use ratelimitly_proto::{Rate, Resource, Usage};

use crate::input::{Input, NO_KEY};
use crate::{dns, terminal};

/// Nothing is charged, so a lost datagram can simply be followed by another.
const TRIES: usize = 3;

#[derive(Args)]
pub struct Peek {
    #[command(flatten)]
    input: Input,
    /// The bucket as it renders, such as "v1|ip=192.0.2.1"
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    bucket: OsString,
    /// The zone's rate, which is part of the bucket's identity
    #[arg(long, value_parser = |text: &str| parse_rate(text.as_bytes()).map_err(|rate| format!("must be {rate}")))]
    rate: Rate,
    /// The zone's burst, which is part of it too
    #[arg(long, value_name = "N")]
    burst: Option<u32>,
}

impl Peek {
    pub fn run(&self) -> Result<()> {
        let bucket = self.bucket.as_bytes();
        ensure!(
            (1..=MAX_NAME).contains(&bucket.len()),
            crate::Usage("--bucket must be 1 to 1024 bytes")
        );
        let rate = self.burst.map_or(Some(self.rate), |burst| self.rate.with_burst(burst));
        let rate = rate.ok_or(crate::Usage("--burst must refill within 1193h at this rate"))?;
        let Store::Servers(config) = self.input.config()?.store.context(NO_KEY)? else {
            bail!(
                "the server is embedded, so only that nginx has the counts; call peek() from its Lua"
            );
        };
        let servers = dns::look_up(&config.servers)?.servers;

        let (mut transport, connection) =
            (Transport::default(), Connection::new(config, servers, None));
        let resource = Resource::new(bucket, rate, 1);
        let mut answer = read(&mut transport, &connection, resource);
        for _ in 1..TRIES {
            answer = answer.or_else(|_| read(&mut transport, &connection, resource));
        }
        let used = answer.map_err(|cause| anyhow!("{}: {}", cause.name(), cause.text()))?.used;
        let remaining = rate.limit.saturating_sub(used);
        terminal::print(format_args!("used      {used}"))?;
        Ok(terminal::print(format_args!("remaining {remaining}"))?)
    }
}

fn read(
    transport: &mut Transport,
    connection: &Connection,
    resource: Resource,
) -> Result<Usage, Cause> {
    let mut call = transport.new_call();
    call.request.blocks.resources = vec![resource, Resource::never_granted()];
    transport.submit(connection, call)?;
    transport.flush();
    let mut answer = None;
    loop {
        transport.collect(|call| answer = Some(call.outcome.map(|_| call.response.usages[0])));
        match answer {
            Some(answer) => return answer,
            None if !transport.is_running() => return Err(Cause::NotRunning),
            None => thread::sleep(Duration::from_millis(1)),
        }
    }
}
