//! A request whose scopes are lists of items.

use std::convert::Infallible;

use ratelimitly_common::Cause;
use ratelimitly_decision::*;
use ratelimitly_proto::{Guard, Rate, Resource, Response, Tracker, TrackerSettings};

pub const A: Name = Name::Zone(0);
pub const B: Name = Name::Zone(1);
pub const C: Name = Name::Zone(2);
pub const G: Name = Name::Guard(0);

/// What the servers do about a scope.
#[derive(Clone, Copy)]
pub enum Servers<'a> {
    /// They answer, and deny these.
    Deny(&'a [Name]),
    Fail(Cause),
}

pub const GRANT: Servers = Servers::Deny(&[]);

#[derive(Default)]
pub struct Request {
    pub ledger: Ledger,
    /// The items of each datagram.
    pub sent: Vec<Vec<Name>>,
    /// The limit of each bucket that was charged under `fail local`.
    pub charged_locally: Vec<u32>,
    /// The limits of the buckets that `fail local` finds empty.
    pub empty_locally: Vec<u32>,
}

/// Zone `n` has a limit of `n + 1` and a window of `10 * (n + 1)` seconds.
pub fn item(name: Name) -> Item {
    let ask = match name {
        Name::Zone(index) => {
            let size = index as u32 + 1;
            let rate = Rate { limit: size, window_ms: 10_000 * size };
            Ask::Tokens { resource: Resource::new(b"bucket", rate, 1), local_rate: rate }
        }
        _ => {
            let settings =
                TrackerSettings { ttl_ms: 1, max_samples: 1, buffer_size: None, min_samples: 0 };
            Ask::Latency(Guard::new(Tracker::new(b"service", settings), 100))
        }
    };
    Item { retry_after: RetryAfter::Window, ..Item::open(name, ask) }
}

pub fn items(names: &[Name]) -> Vec<Item> {
    names.iter().copied().map(item).collect()
}

pub fn trial(name: Name) -> Item {
    Item { trial: true, ..item(name) }
}

pub fn check(scope: usize) -> Visit {
    Visit { scope, ..Visit::default() }
}

pub fn access(scope: usize) -> Visit {
    Visit { enforce: true, ..check(scope) }
}

pub fn dry_run(scope: usize) -> Visit {
    Visit { dry_run: true, ..access(scope) }
}

impl Request {
    /// Takes every step that a host would, and keeps the ledger as bytes in between.
    pub fn meet(&mut self, visit: Visit, items: Vec<Item>, servers: Servers) -> Decision {
        let mut plan = Plan { items, ..Plan::default() };
        self.ledger.recall(&mut plan, &visit);
        for part in plan.parts().collect::<Vec<_>>() {
            let asked: Vec<Item> = plan.open(part).cloned().collect();
            self.sent.push(asked.iter().map(|item| item.name).collect());
            match servers {
                Servers::Deny(denied) => plan.answer(part, &response(&asked, denied)),
                Servers::Fail(cause) => plan.fail(part, cause),
            }
        }
        let Ok(()) = fall_back(&mut plan, visit.fail, |charges| self.charge(charges));

        let (mut decision, mut bytes) = (Decision::default(), Vec::new());
        self.ledger.conclude(&plan, &visit, &mut decision);
        self.ledger.write(&mut bytes);
        self.ledger = Ledger::default();
        self.ledger.read(&bytes);
        decision
    }

    fn charge(&mut self, charges: &mut [Charge]) -> Result<(), Infallible> {
        for charge in charges.iter_mut() {
            charge.exhausted_s = self.empty_locally.contains(&charge.rate.limit).then_some(1);
        }
        if charges.iter().all(|charge| charge.exhausted_s.is_none()) {
            self.charged_locally.extend(charges.iter().map(|charge| charge.rate.limit));
        }
        Ok(())
    }
}

fn response(asked: &[Item], denied: &[Name]) -> Response {
    let mut response = Response::default();
    for item in asked {
        let denies = denied.contains(&item.name);
        match item.ask {
            Ask::Tokens { resource, .. } if denies => {
                response.usages.push(resource.answer(resource.rate.limit, 1));
            }
            Ask::Tokens { resource, .. } => response.usages.push(resource.answer(1, 0)),
            Ask::Latency(guard) => {
                response.guards.push(Guard { latency_ms: if denies { 500 } else { 5 }, ..guard });
            }
            Ask::Nothing { .. } => unreachable!("it is never open"),
        }
    }
    response
}
