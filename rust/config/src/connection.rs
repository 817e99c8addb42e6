//! Reads the settings that say where the counts are, and how to reach the servers.

use std::cell::LazyCell;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use ratelimitly_common::{ConnectionConfig, Servers, Store};
use ratelimitly_proto::{ApiKey, Policy, Protocol};

use crate::grammar::{self, Address};
use crate::keys;
use crate::problem::Problem;
use crate::resolvers::Resolvers;
use crate::terms::StoreKind;
use crate::value::Field;

const NO_STORE: &str = "needs a key: set auth_key, auth_key_file or auth_key_env; or set server to \
    embedded, to count on this host alone";

#[derive(Default)]
pub(crate) struct ConnectionDraft {
    pub key: Option<ApiKey>,
    /// Takes the place of a key in a file or a variable, which is then not read.
    pub assumed_key: Option<ApiKey>,
    pub key_place: String,
    pub protocol: Option<Protocol>,
    pub memory: Option<usize>,
    /// nginx's own `resolver`, which counts where `dns_resolver` is absent.
    pub nginx_resolvers: Option<Resolvers>,
    dns_srv: Option<String>,
    resolvers: Option<Resolvers>,
    servers: Vec<Address>,
    /// With its place, to name if the key's quota turns out too small.
    policy: Option<(Policy, String)>,
    bind: Option<IpAddr>,
    breaker: bool,
    debug: bool,
}

impl ConnectionDraft {
    pub const SETTINGS: [&str; 12] = [
        "auth_key",
        "auth_key_file",
        "auth_key_env",
        "dns_srv",
        "dns_resolver",
        "server",
        "memory",
        "protocol",
        "policy",
        "bind",
        "breaker",
        "debug",
    ];

    /// Takes one of [`Self::SETTINGS`]. A relative path starts at `folder`.
    pub fn set(&mut self, name: &str, field: &Field, folder: &Path) -> Result<(), Problem> {
        match name {
            "auth_key" | "auth_key_file" | "auth_key_env" if self.key.is_some() => {
                return Err(field.problem(
                    "there is already a key; give auth_key, auth_key_file or auth_key_env, once",
                ));
            }
            "auth_key" => {
                self.key = Some(ApiKey::parse(field.text()?).map_err(|e| field.problem(e))?)
            }
            "auth_key_file" => {
                self.key = Some(keys::from_file(field, folder, self.assumed_key.take())?)
            }
            "auth_key_env" => self.key = Some(keys::from_variable(field, self.assumed_key.take())?),
            // Not validated: a wrong name shows at run time, as a failed look-up.
            "dns_srv" => self.dns_srv = Some(String::from_utf8_lossy(field.text()?).into_owned()),
            "dns_resolver" => self.resolvers = Some(Resolvers::read_strictly(field)?),
            "server" => self.servers = read_servers(field)?,
            "memory" => self.memory = Some(field.parse(grammar::memory)?),
            "protocol" => {
                self.protocol = Some([Protocol::V1, Protocol::V2][field.number(1..=2)? - 1])
            }
            "policy" => self.policy = Some((read_policy(field)?, field.to_string())),
            "bind" => self.bind = Some(field.parse(grammar::ip)?),
            "breaker" => self.breaker = field.flag()?,
            "debug" => self.debug = field.flag()?,
            _ => return Err(field.misuse("is not a connection setting")),
        }
        if name.starts_with("auth_key") {
            self.key_place = field.to_string();
        }
        Ok(())
    }

    /// Checks what only matters once something uses the connection; `user` is the place of one such.
    pub fn check_usable(&self, user: &str) -> Result<(), Problem> {
        let key = match &self.key {
            _ if self.is_embedded() => return Ok(()),
            Some(key) => key,
            None => return Err(Problem::new(user, NO_STORE)),
        };
        let (policy, place) = match &self.policy {
            Some((policy, place)) => (*policy, &place[..]),
            None => (Policy::default(), "the default policy"),
        };
        match (policy.horizon_ms(), key.quotas.horizon_ms) {
            (horizon, Some(quota)) if horizon > quota => Err(Problem::new(
                place,
                format!(
                    "the horizon of {horizon}ms exceeds the key's dedup_ttl_ms_max of {quota}ms"
                ),
            )),
            _ => Ok(()),
        }
    }

    pub fn is_embedded(&self) -> bool {
        matches!(self.servers[..], [Address::Embedded])
    }

    pub fn store_kind(&self) -> StoreKind {
        match self.servers[..] {
            [Address::Embedded] => StoreKind::Embedded,
            [] => StoreKind::Service,
            _ => StoreKind::OwnServer,
        }
    }

    /// The key whose quotas hold. `embedded` may be given one, for the day that it is left out.
    pub fn key_in_use(&self) -> Option<&ApiKey> {
        self.key.as_ref().filter(|_| !self.is_embedded())
    }

    /// `None` if it has neither a key nor `embedded`.
    pub fn finish(self, warnings: &mut Vec<Problem>) -> Option<Store> {
        if self.is_embedded() {
            return Some(Store::Embedded);
        }
        let key = self.key?;
        let resolvers = LazyCell::new(|| {
            let chosen = self.resolvers.or(self.nginx_resolvers).unwrap_or_default().or_system();
            warnings.extend(chosen.skipped.iter().map(|entry| Problem::new(entry, "skipped")));
            chosen
        });
        let copies = self.servers.into_iter().filter_map(|address| match address {
            Address::Embedded => None,
            Address::Ip(address) => Some(Servers::Fixed(address)),
            Address::Host(host, port) => {
                let names = resolvers.search.names_of(&host);
                Some(Servers::Named { names, host, port, resolvers: resolvers.addresses.clone() })
            }
        });
        let mut copies: Vec<_> = copies.collect();
        let servers = match copies.len() {
            0 => {
                let name = self.dns_srv.unwrap_or_else(|| key.default_dns_name());
                Servers::Discovered { name, resolvers: resolvers.addresses.clone() }
            }
            1 => copies.remove(0),
            _ => Servers::Copies(copies),
        };
        Some(Store::Servers(Arc::new(ConnectionConfig {
            key,
            servers,
            protocol: self.protocol,
            policy: self.policy.map(|(policy, _)| policy).unwrap_or_default(),
            bind: self.bind,
            breaker: self.breaker,
            debug: self.debug,
        })))
    }
}

fn read_servers(field: &Field) -> Result<Vec<Address>, Problem> {
    let Ok(items) = field.items() else { return Ok(vec![field.parse(grammar::server)?]) };
    let servers: Vec<_> =
        items.map(|item| item.parse(grammar::server)).collect::<Result<_, _>>()?;
    if !(1..=Servers::MAX_ADDRESSES).contains(&servers.len()) {
        return Err(field.problem(format!("must list 1 to {} servers", Servers::MAX_ADDRESSES)));
    } else if servers.len() > 1 && servers.iter().any(|it| matches!(it, Address::Embedded)) {
        return Err(
            field.problem("cannot list embedded beside a server; for outages, set fail to local")
        );
    }
    Ok(servers)
}

fn read_policy(field: &Field) -> Result<Policy, Problem> {
    const CUSTOM: [&str; 4] = ["replays", "replay_gap", "final_wait_units", "completion_delivery"];
    type Named = fn(u32) -> Result<Policy, ratelimitly_proto::PolicyError>;
    let kinds: [(_, Option<Named>); 3] = [
        ("standard", Some(Policy::standard)),
        ("single_round", Some(Policy::single_round)),
        ("custom", None),
    ];

    let policy = match field.optional("kind", |kind| kind.choice(&kinds))?.unwrap_or(kinds[0].1) {
        Some(named) => {
            if let Some(extra) = CUSTOM.iter().find_map(|key| field.get(key)) {
                return Err(extra.misuse("belongs to the custom policy; the others take only unit"));
            }
            field.only(&["kind", "unit"])?;
            named(
                field.optional("unit", |unit| unit.duration())?.unwrap_or(Policy::DEFAULT_UNIT_MS),
            )
        }
        None => {
            field.only(&[&["kind", "unit"][..], &CUSTOM].concat())?;
            Policy::custom(
                field.require("unit")?.duration()?,
                field.require("replays")?.number(0..=u16::MAX)?,
                field.require("replay_gap")?.parse(grammar::schedule)?,
                field.require("final_wait_units")?.number(0..=u32::MAX)?,
                field.require("completion_delivery")?.flag()?,
            )
        }
    };
    policy.map_err(|error| field.problem(error))
}
