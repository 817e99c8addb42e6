//! What the replies of one address, or their absence, mean.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use ratelimitly_common::ConnectionConfig;
use ratelimitly_proto::{Description, Protocol};

use super::Finding;
use super::probe::{Probe, Prober, Reply};

/// Longer than the horizon that any current key allows.
const PATIENCE: Duration = Duration::from_millis(2500);
/// Each question is asked this often, so that one lost datagram proves nothing.
const TRIES: usize = 3;
const NOTABLE_SKEW_S: i64 = 5;

/// What the configuration needs of a server, beyond plain requests.
#[derive(Clone, Copy)]
pub struct Uses {
    pub trackers: bool,
    pub operations: bool,
}

pub enum Examination {
    Answered(Vec<Finding>, Description),
    /// For a known reason.
    Unusable(String),
    Silent,
}

/// `id` is the server ID that DNS gave for the address.
pub fn examine(
    connection: &ConnectionConfig,
    id: Option<u64>,
    address: SocketAddr,
    uses: Uses,
) -> Examination {
    let run = || -> io::Result<_> {
        let mut prober = Prober::new(connection, address)?;
        let mut reply = prober.ask(&[Probe::default(); TRIES], PATIENCE)?;
        // A server that discovery has found is not ours, and is sent no operation.
        let asks_description = id.is_none();
        let describing = [Probe { asks_description, ..Probe::default() }; TRIES];
        if reply.is_none() {
            reply = prober.ask(&[&describing[..], &shifted_probes()].concat(), PATIENCE)?;
        }
        let Some(reply) = reply else {
            let strange =
                "what comes back does not authenticate: another key, or not a RateLimitly server";
            return Ok(match prober.strangers {
                0 => Examination::Silent,
                _ => Examination::Unusable(strange.into()),
            });
        };
        if reply.probe.shift_s != 0 {
            return Ok(Examination::Unusable(format!(
                "it answers only a shifted timestamp: {}; the key and the network are fine",
                skew(reply.clock_ahead_s)
            )));
        }
        let described = match asks_description {
            true => prober.ask(&describing, patience(reply.round_trip))?,
            false => None,
        };
        let description = described.and_then(|reply| reply.description);
        if let Some(fault) = description.as_ref().and_then(|it| it.fault.as_ref()) {
            return Ok(Examination::Unusable(format!(
                "it decides nothing, because its store {fault}"
            )));
        }
        let mut findings = judge_reply(connection, id, &reply);
        findings.push(judge_protocol(
            &mut prober,
            connection.protocol,
            reply.round_trip,
            uses.trackers,
        )?);
        if uses.operations && description.is_none() {
            findings.push(Finding::Fault("does not answer for zones with quota, ban or refund; run `ratelimitly serve` of this version there".into()));
        }
        let description = description.unwrap_or_default();
        findings.extend(description.warnings.iter().cloned().map(Finding::Warning));
        Ok(Examination::Answered(findings, description))
    };
    run().unwrap_or_else(|error| {
        Examination::Unusable(match error.kind() {
            ErrorKind::ConnectionRefused => {
                "the port is closed: nothing listens there, or a firewall rejects UDP".into()
            }
            _ => format!("cannot be sent to: {error}"),
        })
    })
}

fn judge_reply(connection: &ConnectionConfig, id: Option<u64>, reply: &Reply) -> Vec<Finding> {
    let round_trip = format!("round trip {:.2} ms", reply.round_trip.as_secs_f64() * 1000.0);
    let horizon = connection.policy.horizon_ms();
    let mut findings = vec![match reply.round_trip < connection.policy.horizon() {
        true => Finding::Fine(format!("{round_trip}, within the horizon of {horizon} ms")),
        false => Finding::Fault(format!(
            "{round_trip} is longer than the horizon of {horizon} ms; raise the policy's unit"
        )),
    }];
    if id.is_some_and(|id| id != reply.server_id) {
        findings.push(Finding::Fault(format!(
            "it replies as server {}, so its replies are dropped",
            reply.server_id
        )));
    }
    if !reply.matches {
        findings.push(Finding::Fault(
            "its reply does not answer the resource that was asked for".into(),
        ));
    }
    if reply.clock_ahead_s.abs() >= NOTABLE_SKEW_S {
        findings.push(Finding::Warning(skew(reply.clock_ahead_s)));
    }
    findings
}

fn judge_protocol(
    prober: &mut Prober,
    set: Option<Protocol>,
    round_trip: Duration,
    uses_trackers: bool,
) -> io::Result<Finding> {
    let mut speaks = |protocol| {
        let probes = [Probe { guard: Some(protocol), ..Probe::default() }; TRIES];
        let reply = prober.ask(&probes, patience(round_trip))?;
        io::Result::Ok(
            reply.is_some_and(|reply| reply.matches && reply.probe.guard == Some(protocol)),
        )
    };
    let ours = set.unwrap_or_default();
    let other = ours.other();
    let text = if speaks(ours)? {
        return Ok(Finding::Fine(format!("speaks protocol {}", ours as u8)));
    } else if speaks(other)? {
        if set.is_none() {
            return Ok(Finding::Fine(format!(
                "speaks protocol {}, which workers move to",
                other as u8
            )));
        }
        format!(
            "speaks protocol {0}, not {1}; set ratelimitly_protocol {0}",
            other as u8, ours as u8
        )
    } else {
        "answers plain requests, but guards in neither protocol".into()
    };
    Ok(match uses_trackers {
        true => Finding::Fault(text),
        false => {
            Finding::Warning(format!("{text} (it will matter once a guard or a report is used)"))
        }
    })
}

fn patience(round_trip: Duration) -> Duration {
    2 * round_trip + Duration::from_secs(1)
}

/// Timestamps that would suit a clock adrift by up to twenty minutes, or in a wrong time zone or day.
fn shifted_probes() -> Vec<Probe> {
    let steps = |size: i64, count: i64| (1..=count).flat_map(move |n| [n * size, -n * size]);
    steps(40, 30)
        .chain(steps(1800, 52))
        .map(|shift_s| Probe { shift_s, ..Probe::default() })
        .collect()
}

fn skew(server_ahead_s: i64) -> String {
    let direction = if server_ahead_s > 0 { "behind" } else { "ahead of" };
    format!("this host's clock is about {} s {direction} the server's", server_ahead_s.abs())
}
