//! `doctor`: tells apart the faults that all look like timeouts.

mod examine;
mod probe;

use std::net::SocketAddr;
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ratelimitly_client::{Server, ServerList};
use ratelimitly_common::{ConnectionConfig, Servers, redact};
use ratelimitly_config::NEWER_KEY;
use ratelimitly_proto::{ApiKey, Description};

use crate::input::{Input, NO_KEY};
use crate::store::short;
use crate::{dns, terminal};
use examine::{Examination, Uses, examine};

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    input: Input,
}

#[derive(Clone)]
enum Finding {
    Fine(String),
    Warning(String),
    Fault(String),
}

/// What came of one address of one server.
struct Endpoint {
    id: Option<u64>,
    address: SocketAddr,
    examination: Examination,
}

/// Prints findings as they come, and counts the faults.
#[derive(Default)]
struct Report {
    faults: usize,
}

impl Doctor {
    pub fn run(&self) -> Result<()> {
        let config = self.input.config()?;
        let store = config.store.as_ref().context(NO_KEY)?;
        let mut report = Report::default();
        for warning in &config.warnings {
            report.add("config", Finding::Warning(warning.to_string()))?;
        }
        let Some(connection) = store.connection() else {
            return report
                .add("server", Finding::Fine("embedded, so there is nothing to reach".into()));
        };
        let key = &connection.key;
        report.add(
            "key",
            Finding::Fine(format!("{}, format {}, ID {}", key.auth.name(), key.format, key.id)),
        )?;

        let servers = find_servers(connection, &mut report)?;
        let uses = Uses {
            trackers: config
                .scopes
                .iter()
                .any(|scope| !scope.guards.is_empty() || scope.report.is_some()),
            operations: config.zones.iter().any(|zone| zone.terms.is_some()),
        };
        let endpoints = examine_all(connection, &servers, uses)?;
        for endpoint in &endpoints {
            let id = endpoint.id.map_or_else(String::new, |id| format!("{id} at "));
            let subject = format!("server {id}{}", endpoint.address);
            for finding in endpoint.findings(&endpoints, key) {
                report.add(&subject, finding)?;
            }
        }
        compare_counts(&endpoints).map_or(Ok(()), |finding| report.add("copies", finding))?;
        ensure!(report.faults == 0, "faults found: {}", report.faults);
        Ok(())
    }
}

impl Endpoint {
    /// What a failure means depends on how the others fared.
    fn findings(&self, all: &[Self], key: &ApiKey) -> Vec<Finding> {
        let answered = || {
            all.iter().filter(|endpoint| matches!(endpoint.examination, Examination::Answered(..)))
        };
        let trouble = match &self.examination {
            Examination::Answered(findings, _) => return findings.clone(),
            Examination::Unusable(why) => why.clone(),
            Examination::Silent if answered().next().is_none() => unanswered(key),
            Examination::Silent => "no reply, although the key and the clock work elsewhere. \
                Suspects: this server is down; UDP to this address is blocked"
                .into(),
        };
        // One working address is enough for a server: many hosts have no route to the other family.
        match answered().any(|endpoint| endpoint.id == self.id) {
            true => vec![Finding::Warning(trouble)],
            false => vec![Finding::Fault(trouble)],
        }
    }
}

impl Report {
    fn add(&mut self, subject: &str, finding: Finding) -> Result<()> {
        self.faults += usize::from(matches!(finding, Finding::Fault(_)));
        let (mark, text) = match finding {
            Finding::Fine(text) => ("ok", text),
            Finding::Warning(text) => ("warning", text),
            Finding::Fault(text) => ("FAULT", text),
        };
        Ok(terminal::print(format_args!("{mark:<8} {subject}: {}", redact(&text)))?)
    }
}

/// Side by side, since a silent address takes seconds.
fn examine_all(
    connection: &ConnectionConfig,
    servers: &ServerList,
    uses: Uses,
) -> Result<Vec<Endpoint>> {
    thread::scope(|threads| {
        let mut running = Vec::new();
        for &Server { id, ref addresses } in servers.iter() {
            for &address in addresses {
                running.push(threads.spawn(move || Endpoint {
                    id,
                    address,
                    examination: examine(connection, id, address, uses),
                }));
            }
        }
        running.into_iter().map(|thread| thread.join().ok().context("a probe panicked")).collect()
    })
}

/// `None` unless several addresses have told the ID of their counts.
fn compare_counts(endpoints: &[Endpoint]) -> Option<Finding> {
    let told = endpoints.iter().filter_map(|endpoint| match endpoint.examination {
        Examination::Answered(_, Description { counts, primary, .. }) => {
            let place = primary.map(|primary| format!(" on the primary {}", short(primary)));
            Some((endpoint.address, short(counts?) + &place.unwrap_or_default()))
        }
        _ => None,
    });
    let told: Vec<_> = told.collect();
    let [(_, first), _, ..] = &told[..] else { return None };
    if told.iter().all(|(_, id)| id == first) {
        return Some(Finding::Fine(format!("{} addresses share the counts {first}", told.len())));
    }
    let each: Vec<_> = told.iter().map(|(address, id)| format!("{address} has {id}")).collect();
    Some(Finding::Fault(format!(
        "they do not share one store, so each counts by itself ({}); give all the same --store and --store-prefix",
        each.join(", ")
    )))
}

fn unanswered(key: &ApiKey) -> String {
    let text = "no reply, and a server never answers what it cannot authenticate. \
        Suspects: a wrong or revoked key; UDP blocked in either direction; the server is down; \
        a clock that is wrong by more than the shifts that were tried";
    if key.format == 2 { format!("{text}; {NEWER_KEY}") } else { text.into() }
}

/// Empty if DNS failed, which is then in the report.
fn find_servers(connection: &ConnectionConfig, report: &mut Report) -> Result<ServerList> {
    match dns::look_up(&connection.servers) {
        Ok(found) => {
            match &connection.servers {
                Servers::Discovered { name, .. } => {
                    let count = found.servers.len();
                    report.add("dns", Finding::Fine(format!("servers of {name}: {count}")))?
                }
                servers if servers.dns_name().is_none() => {}
                servers => report
                    .add("dns", Finding::Fine(format!("{servers} is at {}", found.servers)))?,
            }
            for target in found.unresolved {
                report.add("dns", Finding::Fault(format!("the target {target} has no address")))?;
            }
            Ok(found.servers)
        }
        Err(error) => {
            report.add("dns", Finding::Fault(error.to_string()))?;
            Ok(ServerList::default())
        }
    }
}
