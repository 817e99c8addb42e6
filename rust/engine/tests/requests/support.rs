//! A request whose scopes are lists of rules.

use std::rc::Rc;
use std::time::Duration;

use ratelimitly_common::Cause;
use ratelimitly_engine::*;
use ratelimitly_host::{Host, Memory, Moment};
use ratelimitly_proto::{
    ApiKey, Auth, Guard, Id, Rate, Resource, Response, Tracker, TrackerSettings,
};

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
    pub state: RequestState,
    /// The rules of each datagram.
    pub sent: Vec<Vec<Name>>,
    /// How long after the first moment it comes.
    pub after: Duration,
    pub reports_to: Vec<Id>,
    /// Of the latest scope.
    pub delay: Option<Duration>,
}

pub fn host() -> Rc<Host> {
    Host::join(&Memory::new(Memory::MIN_SIZE, 1).unwrap()).into()
}

pub fn engine() -> Engine {
    let key = ApiKey::parse(ApiKey::spell_local(Auth::Aes, 1, &[1; 32]).as_bytes()).unwrap();
    Engine::new(host(), Id([1; 16]), &key)
}

pub fn plan(rules: Vec<Rule>) -> Plan {
    let mut plan = Plan::default();
    rules.into_iter().for_each(|rule| plan.push(rule));
    plan
}

/// Zone `n` has a limit of `n + 1` and a window of `10 * (n + 1)` seconds.
pub fn item(name: Name) -> Rule {
    let ask = match name {
        Name::Zone(index) => {
            let size = index as u32 + 1;
            let rate = Rate { limit: size, window_ms: 10_000 * size };
            Ask::Tokens { resource: Resource::new(b"bucket", rate, 1), local_rate: None }
        }
        _ => {
            let settings =
                TrackerSettings { ttl_ms: 1, max_samples: 1, buffer_size: None, min_samples: 0 };
            Ask::Latency(Guard::new(Tracker::new(b"service", settings), 100))
        }
    };
    Rule { retry_after: RetryAfter::Window, ..Rule::new(name, ask) }
}

pub fn items(names: &[Name]) -> Vec<Rule> {
    names.iter().copied().map(item).collect()
}

pub fn dry_zone(name: Name) -> Rule {
    Rule { dry_run: true, ..item(name) }
}

pub fn check(scope: usize) -> ScopeOptions {
    ScopeOptions { scope, ..ScopeOptions::default() }
}

pub fn access(scope: usize) -> ScopeOptions {
    ScopeOptions { enforce: true, ..check(scope) }
}

pub fn dry_run(scope: usize) -> ScopeOptions {
    ScopeOptions { dry_run: true, ..access(scope) }
}

impl Request {
    pub fn after_ms(ms: u64) -> Self {
        Self { after: Duration::from_millis(ms), ..Self::default() }
    }

    pub fn now(&self) -> Moment {
        Moment::BOOT + self.after
    }

    pub fn meet(&mut self, options: ScopeOptions, rules: Vec<Rule>, servers: Servers) -> Decision {
        self.meet_in(&mut engine(), options, rules, servers)
    }

    /// Keeps the state as bytes afterwards, as nginx does.
    pub fn meet_in(
        &mut self,
        engine: &mut Engine,
        options: ScopeOptions,
        rules: Vec<Rule>,
        servers: Servers,
    ) -> Decision {
        let (now, mut request) = (self.now(), ratelimitly_proto::Request::default());
        let mut plan = plan(rules);
        plan.reports_to.clone_from(&self.reports_to);
        let check = engine.begin(&mut plan, options, &self.state, now);
        while let Some(call) = engine.poll_call(&mut request) {
            let zones = request.blocks.resources.iter().map(zone_of);
            self.sent.push(zones.chain(request.blocks.guards.iter().map(|_| G)).collect());
            match servers {
                Servers::Deny(denied) => {
                    engine.handle_reply(call.tag, Ok(&response(&request, denied)), now)
                }
                Servers::Fail(cause) => engine.handle_reply(call.tag, Err(cause), now),
            }
        }
        let finished = engine.finish(check, &mut self.state, now).unwrap();

        self.delay = finished.delay;

        let mut bytes = Vec::new();
        std::mem::take(&mut self.state).write(&mut bytes);
        self.state.read(&bytes);
        finished.decision.clone()
    }
}

fn zone_of(resource: &Resource) -> Name {
    Name::Zone(resource.rate.limit as usize - 1)
}

fn response(request: &ratelimitly_proto::Request, denied: &[Name]) -> Response {
    let usages =
        request.blocks.resources.iter().map(|resource| match denied.contains(&zone_of(resource)) {
            true => resource.answer(resource.rate.limit, 1),
            false => resource.answer(1, 0),
        });
    let latency_ms = if denied.contains(&G) { 500 } else { 5 };
    let guards = request.blocks.guards.iter().map(|&guard| Guard { latency_ms, ..guard });
    Response::new(guards.collect(), usages.collect())
}
