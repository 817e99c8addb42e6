//! Reads `limit_req_zone` and `limit_req`, and gives each way in which a zone is used a zone of ours.

use std::collections::HashMap;

use bstr::ByteSlice;
use indexmap::IndexMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use ratelimitly_config::quoted;
use ratelimitly_config::syntax::Directive;
use ratelimitly_proto::Rate;

use crate::translate::blocks::Blocks;
use crate::translate::findings::Findings;

pub struct Limits<'a> {
    /// With the name of each, in the order of their first use.
    pub zones: IndexMap<Limit<'a>, String>,
    /// By the file and the place in it of each `limit_req`.
    uses: HashMap<(usize, usize), Limit<'a>>,
}

/// One `limit_req`, with its zone.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Limit<'a> {
    pub zone: Zone<'a>,
    pub burst: u32,
    /// `None` if nothing is ever delayed.
    pub delay: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Zone<'a> {
    pub name: &'a [u8],
    pub key: &'a [u8],
    pub rate: Rate,
}

impl<'a> Limits<'a> {
    pub fn read(blocks: &Blocks<'a>, findings: &mut Findings) -> Self {
        let mut defined = HashMap::new();
        for directive in blocks.http().all("limit_req_zone") {
            match zone(directive) {
                Ok(zone) => drop(defined.insert(zone.name, zone)),
                Err(why) => findings.refuse(directive, why),
            }
        }
        let mut limits = Self { zones: IndexMap::new(), uses: HashMap::new() };
        // Each zone's first use, and how many zones of ours it has.
        let mut seen = HashMap::new();
        for directive in blocks.iter().flat_map(|block| block.all("limit_req")) {
            let limit = match limit(directive, &defined) {
                Ok(limit) => limit,
                Err(why) => {
                    findings.refuse(directive, why);
                    continue;
                }
            };
            let (first, burst, count) =
                seen.entry(limit.zone.name).or_insert((directive, limit.burst, 0));
            if *burst != limit.burst {
                findings.warn(directive, counted_apart(&findings.document.place(first)));
            }
            limits.zones.entry(limit).or_insert_with(|| {
                *count += 1;
                // A plain name holds no "#", so these cannot clash.
                let number = if *count > 1 { format!("#{count}") } else { String::new() };
                plain(limit.zone.name) + &number
            });
            limits.uses.insert((directive.file, directive.span.start), limit);
        }
        limits
    }

    /// `None` for a `limit_req` that was refused.
    pub fn of(&self, directive: &Directive) -> Option<(&Limit<'a>, &String)> {
        self.zones.get_key_value(self.uses.get(&(directive.file, directive.span.start))?)
    }
}

/// A zone's name in letters that mean nothing in a template or a directive. Distinct ones stay so.
pub fn plain(name: &[u8]) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
    percent_encode(name, ESCAPED).to_string()
}

fn counted_apart(first: &str) -> String {
    format!(
        "has another burst than the use of this zone at {first}, so the two now count apart, and a \
         client gets the rate in each; give both the same burst to keep one count"
    )
}

fn zone(directive: &Directive) -> Result<Zone<'_>, String> {
    let (key, arguments) = directive.arguments().split_first().ok_or("needs a key")?;
    let mut zone = Zone { name: b"", key, rate: Rate { limit: 1, window_ms: 1000 } };
    for word in arguments {
        match word.split_once_str("=") {
            Some((b"zone", name)) => zone.name = name.split_str(":").next().unwrap_or_default(),
            Some((b"rate", rate)) => {
                let (limit, window_ms) = match rate.strip_suffix(b"r/m") {
                    Some(limit) => (limit, 60_000),
                    None => (rate.strip_suffix(b"r/s").unwrap_or(rate), 1000),
                };
                zone.rate = Rate { limit: number(limit, word)?, window_ms };
            }
            // The commercial nginx shares a zone among hosts with this.
            None if **word == *b"sync" => {}
            _ => return Err(unknown(word)),
        }
    }
    if zone.name.is_empty() || key.is_empty() {
        return Err("needs a key that is not empty, and zone=NAME:SIZE".into());
    }
    Ok(zone)
}

fn limit<'a>(directive: &Directive, zones: &HashMap<&[u8], Zone<'a>>) -> Result<Limit<'a>, String> {
    let (mut name, mut burst, mut delay) = (&b""[..], 0, 0);
    for word in directive.arguments() {
        match word.split_once_str("=") {
            Some((b"zone", zone)) => name = zone,
            Some((b"burst", count)) => burst = number(count, word)?,
            Some((b"delay", count)) => delay = number(count, word)?,
            None if **word == *b"nodelay" => delay = u32::MAX,
            _ => return Err(unknown(word)),
        }
    }
    let zone =
        *zones.get(name).ok_or_else(|| format!("no limit_req_zone is named {}", quoted(name)))?;
    if zone.rate.with_burst(burst).is_none() {
        return Err(
            "this burst takes over 1193h to refill, which no bucket can; make it smaller".into()
        );
    }
    Ok(Limit { zone, burst, delay: (delay < burst).then_some(delay) })
}

fn number(digits: &[u8], word: &[u8]) -> Result<u32, String> {
    let number = digits.to_str().ok().and_then(|digits| digits.parse().ok());
    let expected = || format!("{} needs a whole number from 1 to {}", quoted(word), u32::MAX);
    number.filter(|&number| number > 0).ok_or_else(expected)
}

fn unknown(word: &[u8]) -> String {
    format!("{} is not an argument that nginx knows; take it out", quoted(word))
}
