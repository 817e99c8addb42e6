//! Calling the script, and what can go wrong.

use std::sync::{Arc, LazyLock};

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_proto::Id;
use redis::{Connection, ErrorKind, RedisError, RedisResult, Script};

use crate::address::{Node, Settings};
use crate::batch::Batch;

/// A store has no `require`, so the script starts with one.
static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    macro_rules! loaders {
        ($($name:literal),*) => {
            concat!($($name, " = function() ", include_str!(concat!("../lua/", $name, ".lua")), " end,"),*)
        };
    }
    let loaders = loaders!(
        "batch",
        "buckets",
        "charges",
        "entries",
        "keys",
        "listed",
        "operations",
        "records",
        "replies",
        "rules",
        "trackers"
    );
    Script::new(&format!(
        "local modules, loaders = {{}}
        local function require(name)
            modules[name] = modules[name] or loaders[name]()
            return modules[name]
        end
        loaders = {{ {loaders} }}
        return require('batch')"
    ))
});

/// Each has a message that names the node, and holds no password.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Waiting will not help.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Dropped(String),
    #[error("{0}")]
    Away(String),
}

pub(crate) struct Caller {
    settings: Arc<Settings>,
    rng: StdRng,
}

pub(crate) struct Called {
    /// By the store's clock.
    pub now_ms: u64,
    /// Tells this store and prefix from any other.
    pub id: Id,
    pub answers: Vec<Vec<u8>>,
}

impl Caller {
    pub fn new(settings: &Arc<Settings>) -> Self {
        Self { settings: settings.clone(), rng: rand::make_rng() }
    }

    /// An empty batch decides nothing, and fails as any other would. Only tests have a `clock_ms`.
    pub fn call(
        &mut self,
        connection: &mut Connection,
        batch: &Batch,
        clock_ms: Option<u64>,
    ) -> RedisResult<Called> {
        let mut call = SCRIPT.key(self.settings.key("format"));
        // No such key exists, so a Cluster that is moving the slot refuses the call before it starts.
        // Otherwise it would stop the script at the first key that it lacks, perhaps between two writes.
        call.key(self.settings.key("none"));
        batch.records.iter().for_each(|&id| _ = call.key(self.settings.record_key(id)));
        // The store takes this ID as its own, if it has none yet.
        let proposed_id = Id(self.rng.random());
        let clock = clock_ms.map(|ms| ms.to_string()).unwrap_or_default();
        call.arg(&batch.jobs).arg(proposed_id.to_string()).arg(clock).arg(batch.longest_ttl_ms);
        batch.ids.iter().for_each(|id| _ = call.arg(&id.0));
        let (now_ms, id, answers): (_, String, _) = call.invoke(connection)?;
        let id = parse_id(id.as_bytes()).ok_or((ErrorKind::Parse, "its format key is damaged"))?;
        Ok(Called { now_ms, id, answers })
    }
}

impl Error {
    pub(crate) fn of(error: &RedisError, node: &Node, settings: &Settings) -> Self {
        // A server that does not know AUTH repeats its arguments.
        let told = settings
            .password
            .iter()
            .fold(error.to_string(), |text, password| text.replace(&**password, "***"));
        let detail = error.detail().unwrap_or_default();
        let (kind, text): (fn(_) -> _, _) = match error.code() {
            _ if error.kind() == ErrorKind::AuthenticationFailed => (
                Self::Refused,
                "refuses the user or the password, wants none, or has too many clients".into(),
            ),
            Some("NOAUTH") => (
                Self::Refused,
                "needs a password; set RATELIMITLY_STORE_PASSWORD or --store-password-file".into(),
            ),
            Some("NOPERM") => (Self::Refused, format!("gives the user too few rights: {detail}")),
            Some("FORMAT") => (
                Self::Refused,
                format!(
                    "has version {detail} of our format, and this release reads version 1; run the newer release"
                ),
            ),
            _ if told.contains("DB index is out of range") => {
                (Self::Refused, "has no such database".into())
            }
            Some("READONLY") => (Self::Away, "is a replica, and takes no writes".into()),
            Some("OOM") => (Self::Away, "is full; raise its maxmemory".into()),
            _ if error.is_timeout() => (Self::Away, "does not answer".into()),
            _ if error.is_connection_dropped() => {
                (Self::Dropped, format!("cannot be reached: {told}"))
            }
            _ => (Self::Away, format!("fails: {told}")),
        };
        kind(format!("{node} {text}"))
    }

    pub(crate) fn is_lasting(&self) -> bool {
        matches!(self, Self::Refused(_))
    }
}

pub(crate) fn parse_id(hex: &[u8]) -> Option<Id> {
    Some(Id(u128::from_str_radix(str::from_utf8(hex).ok()?, 16).ok()?.to_be_bytes()))
}
