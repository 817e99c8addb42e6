//! `doctor`: tells apart the faults that all look like timeouts.

mod examine;
mod probe;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ratelimitly_client::ServerList;
use ratelimitly_common::{Connection, Servers, redact};
use ratelimitly_config::syntax::Document;
use ratelimitly_config::{Config, NEWER_KEY};
use ratelimitly_proto::ApiKey;

use crate::dns;
use examine::{Examination, Needs, examine};

#[derive(Args)]
pub struct Doctor {
    /// A directive file, or a whole rl-nginx nginx.conf
    file: PathBuf,
}

#[derive(Clone)]
enum Finding {
    Fine(String),
    Warning(String),
    Fault(String),
}

/// Prints findings as they come, and counts the faults.
#[derive(Default)]
struct Report {
    faults: usize,
}

impl Doctor {
    pub fn run(&self) -> Result<()> {
        let config = Config::from_document(&Document::read(&self.file)?)?;
        let connection = config.connection.as_deref().context("the configuration has no key")?;
        let mut report = Report::default();
        for warning in &config.warnings {
            report.add("config", Finding::Warning(warning.to_string()))?;
        }
        let key = &connection.key;
        report.add(
            "key",
            Finding::Fine(format!("{}, format {}, ID {}", key.auth.name(), key.format, key.id)),
        )?;

        let servers = find_servers(connection, &mut report)?;
        let needs = &Needs::of(&config);
        let examinations = thread::scope(|threads| {
            let endpoints = servers
                .iter()
                .flat_map(|server| server.addresses.iter().map(|&address| (server.id, address)));
            let running: Vec<_> = endpoints
                .map(|(id, address)| {
                    (id, address, threads.spawn(move || examine(connection, id, address, needs)))
                })
                .collect();
            running
                .into_iter()
                .map(|(id, address, thread)| Some((id, address, thread.join().ok()?)))
                .collect::<Option<Vec<_>>>()
        });
        let examinations = examinations.context("an examination panicked")?;

        let answered = |id: Option<Option<u64>>| {
            examinations.iter().any(|(own, _, examination)| {
                id.is_none_or(|id| id == *own) && matches!(examination, Examination::Answered(_))
            })
        };
        for (id, address, examination) in &examinations {
            let subject = format!(
                "server {}{address}",
                id.map_or_else(String::new, |id| format!("{id} at "))
            );
            let trouble = match examination {
                Examination::Answered(findings) => {
                    findings
                        .iter()
                        .try_for_each(|finding| report.add(&subject, finding.clone()))?;
                    continue;
                }
                Examination::Unusable(why) => why.clone(),
                Examination::Silent if answered(None) => {
                    "no reply, although the key and the clock work elsewhere. \
                    Suspects: this server is down; UDP to this address is blocked"
                        .into()
                }
                Examination::Silent => unanswered(key),
            };
            // One working address is enough for a server: many hosts have no route to the other family.
            let finding = if answered(Some(*id)) {
                Finding::Warning(trouble)
            } else {
                Finding::Fault(trouble)
            };
            report.add(&subject, finding)?;
        }
        ensure!(report.faults == 0, "faults found: {}", report.faults);
        Ok(())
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
        Ok(writeln!(stdout(), "{mark:<8} {subject}: {}", redact(&text))?)
    }
}

fn unanswered(key: &ApiKey) -> String {
    let text = "no reply, and a server never answers what it cannot authenticate. \
        Suspects: a wrong or revoked key; UDP blocked in either direction; the server is down; \
        a clock that is wrong by more than the shifts that were tried";
    if key.format == 2 { format!("{text}; {NEWER_KEY}") } else { text.into() }
}

/// Empty if DNS failed, which is then in the report.
fn find_servers(connection: &Connection, report: &mut Report) -> Result<ServerList> {
    match dns::look_up(&connection.servers) {
        Ok(found) => {
            match &connection.servers {
                Servers::Fixed(_) => {}
                Servers::Named { host, port, .. } => report
                    .add("dns", Finding::Fine(format!("{host}:{port} is at {}", found.servers)))?,
                Servers::Discovered { name, .. } => {
                    let count = found.servers.len();
                    report.add("dns", Finding::Fine(format!("servers of {name}: {count}")))?
                }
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
