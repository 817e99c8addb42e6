//! The ways to name a bucket on the command line.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bstr::ByteSlice;
use clap::{ArgGroup, Args};
use ratelimitly_config::{
    Config, Dynamic, Limit, MAX_NAME, Renderer, Start, Unit, Variables, Zone, parse_rate, quoted,
    suggestion,
};
use ratelimitly_proto::{Id, Rate, Resource};

use crate::Usage;

#[derive(Args)]
#[group(skip)]
#[command(group(ArgGroup::new("name").required(true).args(["zone", "id", "bucket"])))]
#[command(group(ArgGroup::new("size").multiple(true).args(["rate", "period"])))]
pub struct Bucket {
    /// The bucket of this zone
    #[arg(long, value_name = "NAME")]
    zone: Option<OsString>,
    /// The value of a variable in the zone's templates; give one for each
    #[arg(long = "var", value_name = "NAME=VALUE", conflicts_with_all = ["id", "bucket"])]
    variables: Vec<OsString>,
    /// The bucket with this ID, as `top`, `overrides` and the server's log show it
    #[arg(long, value_name = "HEX", value_parser = parse_id)]
    id: Option<Id>,
    /// The bucket as it renders, such as "v1|ip=192.0.2.1"
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "size")]
    bucket: Option<OsString>,
    /// With --bucket: it is a gateway plugin's key, and `top` shows it on this owner
    #[arg(long = "on", value_name = "OWNER", conflicts_with_all = ["zone", "id"])]
    owner: Option<OsString>,
    /// With --bucket: it is a quota with this period, and has no rate
    #[arg(long, value_parser = parse_period, conflicts_with_all = ["zone", "id", "burst"])]
    period: Option<Unit>,
    /// With --bucket: its rate, which is part of its identity
    #[arg(long, value_parser = |text: &str| parse_rate(text.as_bytes()).map_err(|rate| format!("must be {rate}")))]
    rate: Vec<Rate>,
    /// With --bucket: its burst, which is part of it too
    #[arg(long, value_name = "N", conflicts_with_all = ["zone", "id"])]
    burst: Option<u32>,
}

/// What a command must know of a quota.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    /// Its ID will do.
    Name,
    /// With its period.
    Size,
}

/// By their slots.
struct Given(BTreeMap<usize, Vec<u8>>);

impl Variables for &Given {
    fn append(&mut self, slot: usize, out: &mut Vec<u8>) {
        out.extend(self.0.get(&slot).into_iter().flatten());
    }
}

impl Bucket {
    pub fn is_a_zones(&self) -> bool {
        self.zone.is_some()
    }

    /// Takes a last `--rate` that does not belong to `--bucket`.
    pub fn take_other_rate(&mut self) -> Option<Rate> {
        (self.rate.len() > self.own_rates()).then(|| self.rate.pop())?
    }

    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.rate.len() == self.own_rates(),
            Usage("--rate belongs to --bucket, once, unless that has a --period")
        );
        let size = self.bucket.as_ref().map_or(1, |text| text.len());
        ensure!((1..=MAX_NAME).contains(&size), Usage("--bucket must be 1 to 1024 bytes"));
        ensure!(
            self.owner.is_none()
                || self.text().is_some_and(|text| text.len() <= LONGEST_OF_A_PLUGIN),
            Usage("a plugin hashes so long a key; name its bucket with --id")
        );
        Ok(())
    }

    fn own_rates(&self) -> usize {
        (self.bucket.is_some() && self.period.is_none()).into()
    }

    /// A plugin's is spelled as in `gateway/limiter.lua`.
    fn text(&self) -> Option<Vec<u8>> {
        let owner = self.owner.as_ref().map(|owner| owner.as_bytes());
        let start = owner.map(|owner| [format!("{}:", owner.len()).as_bytes(), owner].concat());
        Some([&start.unwrap_or_default(), self.bucket.as_ref()?.as_bytes()].concat())
    }

    pub fn resource(&self, config: &Config, needs: Needs) -> Result<Resource> {
        match (self.id, self.text(), self.period, &self.rate[..]) {
            (Some(id), ..) => Ok(Resource::by_id(id, 0)),
            (_, Some(text), Some(unit), _) => {
                Ok(Resource::by_id(Resource::quota_id(&text, unit as u32), 0))
            }
            (_, Some(text), _, &[rate]) => {
                let rate = self.burst.map_or(Some(rate), |burst| rate.with_burst(burst));
                Ok(Resource::new(
                    &text,
                    rate.ok_or(Usage("--burst must refill within 1193h at this rate"))?,
                    0,
                ))
            }
            _ => self.of_zone(config, needs),
        }
    }

    fn of_zone(&self, config: &Config, needs: Needs) -> Result<Resource> {
        let name = self.zone.as_deref().unwrap_or_default().as_bytes();
        let mut zone =
            config.zones.iter().find(|zone| zone.name == name).cloned().with_context(|| {
                let hint = suggestion(name, config.zones.iter().map(|zone| &zone.name));
                format!("there is no zone {}{hint}", quoted(name))
            })?;
        let given = self.given(config, &zone)?;
        let lacks_some =
            |zone: &Zone| names(config, zone).keys().any(|slot| !given.0.contains_key(slot));
        let is_sizeless = needs == Needs::Name && lacks_some(&zone);
        if let (Limit::Quota(quota), true) = (&mut zone.limit, is_sizeless) {
            (quota.size, quota.start) = (Dynamic::Fixed(1), Dynamic::Fixed(Start::DEFAULT));
        }
        ensure!(!lacks_some(&zone), "a variable is missing; {}", needed(config, &zone));

        let mut renderer = Renderer { config, variables: &given, scratch: &mut Default::default() };
        let resource = renderer.resource(&zone).map_err(|unusable| anyhow!("{unusable}"))?;
        let resource = resource.context("the zone's key is empty, so it has no bucket")?;
        ensure!(
            resource.rate.limit > 0 || resource.periods().is_some(),
            "a rate of zero has no bucket"
        );
        Ok(if is_sizeless { Resource::by_id(resource.id, 0) } else { resource })
    }

    fn given(&self, config: &Config, zone: &Zone) -> Result<Given> {
        let (names, mut given) = (names(config, zone), BTreeMap::new());
        for variable in &self.variables {
            let (name, value) =
                variable.as_bytes().split_once_str("=").ok_or(Usage("--var must be NAME=VALUE"))?;
            let name = name.trim_start_with(|it| it == '$').to_ascii_lowercase();
            let plain = if name == CLIENT.as_bytes() {
                &b"$remote_addr"[..]
            } else {
                &[b"$", &name[..]].concat()
            };
            let slot = config
                .variables
                .iter()
                .position(|variable| variable.to_string().as_bytes() == plain);
            match slot {
                Some(slot) if names.contains_key(&slot) => {
                    // As a shell makes it of a variable that is not set.
                    ensure!(
                        !value.is_empty(),
                        "--var {} is empty; if it is meant to be, name the bucket with --bucket or --id",
                        quoted(&name)
                    );
                    let is_new = given.insert(slot, as_nginx_has_it(&name, value)).is_none();
                    ensure!(is_new, "--var {} is given twice", quoted(&name));
                }
                // Such as that of its cost, which does no harm.
                Some(_) => {}
                None => bail!(
                    "no template has the variable {}; {}",
                    quoted(&name),
                    needed(config, zone)
                ),
            }
        }
        Ok(Given(given))
    }
}

const CLIENT: &str = "ratelimitly_client";
const LONGEST_OF_A_PLUGIN: usize = 512;

/// Of the variables that give the zone's bucket, by their slots.
fn names(config: &Config, zone: &Zone) -> BTreeMap<usize, String> {
    let templates = zone.bucket_templates().into_iter().flatten();
    let client = templates.clone().find_map(|template| template.client_slot());
    let name = |slot| {
        if Some(slot) == client {
            CLIENT.into()
        } else {
            config.variables[slot].to_string()[1..].into()
        }
    };
    templates.flat_map(|template| template.slots()).map(|slot| (slot, name(slot))).collect()
}

fn needed(config: &Config, zone: &Zone) -> String {
    let options: Vec<_> =
        names(config, zone).values().map(|name| format!("--var {name}=VALUE")).collect();
    let options = if options.is_empty() { "no --var".into() } else { options.join(" ") };
    format!("zone {} needs {options}", quoted(&zone.name))
}

/// Nobody can type `$binary_remote_addr`, so it is given as an address.
fn as_nginx_has_it(name: &[u8], value: &[u8]) -> Vec<u8> {
    match value
        .to_str()
        .ok()
        .and_then(|text| text.parse().ok())
        .filter(|_| name == b"binary_remote_addr")
    {
        Some(IpAddr::V4(address)) => address.octets().into(),
        Some(IpAddr::V6(address)) => address.octets().into(),
        None => value.into(),
    }
}

fn parse_period(text: &str) -> Result<Unit, String> {
    let unit = Unit::NAMES.into_iter().find(|&(name, _)| name == text).map(|(_, unit)| unit);
    unit.ok_or_else(|| format!("must be one of {}", Unit::NAMES.map(|(name, _)| name).join(", ")))
}

fn parse_id(text: &str) -> Result<Id, &'static str> {
    let is_hex = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let number = u128::from_str_radix(text, 16).ok().filter(|_| is_hex);
    number.map(|number| Id(number.to_be_bytes())).ok_or("must be 32 hexadecimal digits")
}
