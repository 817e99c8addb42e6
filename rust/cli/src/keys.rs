//! `keygen` and `key`, and where every command gets its key.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_config::{read_key_file, read_key_variable};
use ratelimitly_proto::{ApiKey, Auth};
use zeroize::Zeroizing;

use crate::{Usage, terminal};

const KEY_VARIABLE: &str = "RATELIMITLY_AUTH_KEY";

#[derive(Args)]
pub struct KeySource {
    /// Read the key from this file instead of RATELIMITLY_AUTH_KEY
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Keygen {
    /// How datagrams are authenticated
    #[arg(long, value_enum, default_value_t = Kind::Aes)]
    auth: Kind,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// Encrypted with AES-256-GCM
    Aes,
    /// The secret travels in clear
    Cookie,
}

impl KeySource {
    pub fn read(&self) -> Result<ApiKey> {
        match &self.key_file {
            Some(path) => Ok(read_key_file(path)?),
            None => from_environment(),
        }
    }
}

pub fn from_environment() -> Result<ApiKey> {
    let key = read_key_variable(KEY_VARIABLE.as_ref());
    key.ok_or(Usage("give --key-file or set RATELIMITLY_AUTH_KEY"))?.context(KEY_VARIABLE)
}

impl Keygen {
    pub fn run(&self) -> Result<()> {
        let auth = match self.auth {
            Kind::Aes => Auth::Aes,
            Kind::Cookie => Auth::Cookie,
        };
        let mut rng: StdRng = rand::make_rng();
        let key = ApiKey::spell_local(auth, rng.random(), &Zeroizing::new(rng.random()));
        // Written directly, since `terminal` would leave copies of it in freed memory.
        Ok(writeln!(stdout(), "{}", *key)?)
    }
}

pub fn describe(source: &KeySource) -> Result<()> {
    let key = source.read()?;
    let quotas = key.quotas;
    let cap = |ms: Option<u64>| ms.map_or("unlimited".into(), |ms| ms.to_string());
    let facts = [
        ("auth", key.auth.name().into()),
        ("format", key.format.to_string()),
        ("key_id", key.id.to_string()),
        ("dns_srv", key.default_dns_name()),
        ("rate_buckets_max", quotas.buckets.to_string()),
        ("latency_services_max", quotas.services.to_string()),
        ("metrics_labels_max", quotas.labels.to_string()),
        ("latency_buffer_size_max", quotas.buffer_size.to_string()),
        ("dedup_ttl_ms_max", cap(quotas.horizon_ms.map(u64::from))),
        ("rate_window_size_ms_max", cap(quotas.window_ms)),
    ];
    for (name, value) in facts {
        terminal::print(format_args!("{name:<24} {value}"))?;
    }
    Ok(())
}
