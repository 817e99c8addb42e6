//! The variables that a scope needs, from the fields that a log has.

use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, anyhow};
use bstr::ByteSlice;
use indexmap::{IndexMap, IndexSet};
use percent_encoding::percent_decode;
use ratelimitly_config::{Config, Scope, Template, Variable, Variables, quoted};
use regex::bytes::Regex;

use super::format::{Fields, unescape};
use crate::Usage;

/// What is to be read from any log.
pub struct Wanted<'a> {
    /// Those in the configuration of the variables that the scope's zones use.
    pub slots: IndexSet<usize>,
    pub paths: Option<&'a Regex>,
    config: &'a Config,
    /// By `--var`, each with the variables of its template.
    given: IndexMap<String, (Template, IndexSet<Variable>)>,
}

/// How one log gives a variable.
pub enum Source {
    Field(usize),
    Given(Template, Vec<Source>),
    /// The text is what follows `arg_` or `cookie_`.
    Derived(Derive, Box<Source>, String),
}

type Derive = fn(value: &[u8], name: &[u8], out: &mut Vec<u8>);

/// A name, or the start of one; the variable that holds it too; and how nginx gets it from that.
const DERIVED: [(&str, &str, Derive); 11] = [
    ("binary_remote_addr", "remote_addr", binary_address),
    ("request_method", "request", word::<0>),
    ("request_uri", "request", word::<1>),
    ("server_protocol", "request", word::<2>),
    ("uri", "request_uri", path),
    ("document_uri", "request_uri", path),
    ("args", "request_uri", query),
    ("query_string", "request_uri", query),
    ("arg_", "args", member::<b'&'>),
    ("cookie_", "http_cookie", member::<b';'>),
    ("host", "http_host", host),
];

impl<'a> Wanted<'a> {
    pub fn new(
        config: &'a Config,
        scope: &Scope,
        variables: &[OsString],
        paths: Option<&'a Regex>,
    ) -> Result<Self> {
        let mut given = IndexMap::new();
        for variable in variables {
            let (name, value) =
                variable.as_bytes().split_once_str("=").ok_or(Usage("--var must be NAME=VALUE"))?;
            let (name, mut used) =
                (name.to_str_lossy().trim_start_matches('$').to_lowercase(), IndexSet::new());
            let template = Template::parse(value, &mut used)
                .map_err(|why| anyhow!("--var {} {why}", quoted(name.as_bytes())))?;
            let name = if name == "ratelimitly_client" { "remote_addr".into() } else { name };
            given.insert(name, (template, used));
        }
        let mut slots = config.slots(&zones_of(scope));
        slots.extend(scope.zones.iter().flat_map(|&zone| config.zones[zone].final_cost_slots()));
        Ok(Self { slots, paths, config, given })
    }

    /// One for each of the slots. The error is the name of a variable that `fields` lack.
    pub fn sources(&self, fields: &[String]) -> Result<Vec<Source>, String> {
        let name = |&slot: &usize| self.config.variables[slot].to_string();
        self.slots.iter().map(|slot| self.source(&name(slot)[1..], fields)).collect()
    }

    pub fn source(&self, name: &str, fields: &[String]) -> Result<Source, String> {
        self.find(name, fields, true)
    }

    /// The value of a `--var` uses the log's own variables alone.
    fn find(&self, name: &str, fields: &[String], may_be_given: bool) -> Result<Source, String> {
        if let Some((template, used)) = self.given.get(name).filter(|_| may_be_given) {
            let sources = used.iter().map(|it| self.find(&it.to_string()[1..], fields, false));
            return Ok(Source::Given(template.clone(), sources.collect::<Result<_, _>>()?));
        } else if let Some(index) = fields.iter().position(|field| field == name) {
            return Ok(Source::Field(index));
        }
        let derived = DERIVED.iter().find_map(|&(start, from, derive)| {
            let rest =
                name.strip_prefix(start).filter(|rest| rest.is_empty() || start.ends_with('_'))?;
            Some(Source::Derived(
                derive,
                self.find(from, fields, may_be_given).ok()?.into(),
                rest.into(),
            ))
        });
        derived.ok_or_else(|| name.into())
    }
}

/// The scope as it is replayed: enforced, and with nothing but its zones.
pub fn zones_of(scope: &Scope) -> Scope {
    Scope { zones: scope.zones.clone(), invalid: scope.invalid, ..Scope::default() }
}

impl Source {
    pub fn append(&self, line: &[u8], fields: &Fields, out: &mut Vec<u8>) {
        match self {
            Self::Field(index) => unescape(&line[fields[*index].clone()], out),
            Self::Given(template, sources) => {
                template.append(&mut InLine { sources, line, fields }, out, |_, _, _| {})
            }
            Self::Derived(derive, source, name) => {
                let mut whole = Vec::new();
                source.append(line, fields, &mut whole);
                derive(&whole, name.as_bytes(), out);
            }
        }
    }
}

struct InLine<'a> {
    sources: &'a [Source],
    line: &'a [u8],
    fields: &'a Fields,
}

impl Variables for InLine<'_> {
    fn append(&mut self, slot: usize, out: &mut Vec<u8>) {
        self.sources[slot].append(self.line, self.fields, out);
    }
}

fn binary_address(address: &[u8], _: &[u8], out: &mut Vec<u8>) {
    match address.to_str().unwrap_or_default().parse() {
        Ok(IpAddr::V4(address)) => out.extend(address.octets()),
        Ok(IpAddr::V6(address)) => out.extend(address.octets()),
        Err(_) => out.extend(address),
    }
}

fn word<const N: usize>(request: &[u8], _: &[u8], out: &mut Vec<u8>) {
    let word = request.split(|&byte| byte == b' ').filter(|word| !word.is_empty()).nth(N);
    let word = word.unwrap_or_default();
    // A client may send a whole URL.
    let after_scheme = word.strip_prefix(b"http://").or(word.strip_prefix(b"https://"));
    out.extend(
        after_scheme.map_or(word, |rest| rest.find_byte(b'/').map_or(b"/", |at| &rest[at..])),
    );
}

/// Decoded, and with `//`, `.` and `..` resolved.
fn path(uri: &[u8], _: &[u8], out: &mut Vec<u8>) {
    let (path, start) =
        (uri.split(|byte| b"?#".contains(byte)).next().unwrap_or_default(), out.len());
    let decoded = std::borrow::Cow::from(percent_decode(path));
    let mut is_folder = false;
    for step in decoded.split(|&byte| byte == b'/').skip(1) {
        is_folder = matches!(step, b"" | b"." | b"..");
        match step {
            b"" | b"." => {}
            b".." => out.truncate(start + out[start..].rfind_byte(b'/').unwrap_or(0)),
            _ => out.extend(b"/".iter().chain(step)),
        }
    }
    out.extend(is_folder.then_some(b'/'));
}

fn query(uri: &[u8], _: &[u8], out: &mut Vec<u8>) {
    out.extend(uri.split_once_str("?").unwrap_or_default().1);
}

fn member<const BETWEEN: u8>(list: &[u8], name: &[u8], out: &mut Vec<u8>) {
    let mut members = list.split(|&byte| byte == BETWEEN).filter_map(|it| it.split_once_str("="));
    let found = members.find(|(key, _)| key.trim_ascii().eq_ignore_ascii_case(name));
    out.extend(found.unwrap_or_default().1);
}

fn host(header: &[u8], _: &[u8], out: &mut Vec<u8>) {
    let with_port = header.rsplit_once_str(":").filter(|(_, port)| !port.contains(&b']'));
    let name = with_port.map_or(header, |(name, _)| name);
    out.extend(name.strip_suffix(b".").unwrap_or(name).to_ascii_lowercase());
}
