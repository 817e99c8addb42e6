//! The front end for a configuration: it renders a scope's plan, and a request's final costs.

use ratelimitly_common::Cause;
use ratelimitly_config::{Config, GuardDef, Renderer, Scratch, Thresholds, Variables, quoted};
use ratelimitly_engine::{CheckId, Decision, Fail, Name, Plan, Report, RequestState, ScopeOptions};
use ratelimitly_host::{Counter, Moment, ZoneName};

use crate::metrics::{self, Series};
use crate::times::Times;
use crate::worker::{Next, SessionHandle, Worker};

pub struct Scopes {
    pub config: Config,
    pub session: SessionHandle,
    /// For each zone, among the busiest buckets.
    pub listed: Vec<Option<ZoneName>>,
    thresholds: Thresholds,
    /// The current request's state, loaded anew for each call from Lua.
    pub state: RequestState,
    plan: Plan,
    scratch: Scratch,
}

impl Scopes {
    pub fn new(config: Config, session: SessionHandle) -> Self {
        let (thresholds, (state, plan, scratch)) = (Thresholds::new(&config), Default::default());
        let listed = config.zones.iter().map(|zone| Some(ZoneName::new(&zone.name))).collect();
        Self { config, session, listed, thresholds, state, plan, scratch }
    }

    /// The options that the configuration gives a scope.
    pub fn options(&self, index: usize, upstreams_before: u32) -> ScopeOptions {
        let scope = &self.config.scopes[index];
        ScopeOptions {
            scope: index,
            dry_run: scope.dry_run,
            fail: self.config.fail,
            headers: scope.headers,
            report: scope.report.map(|tracker| Report { tracker, upstreams_before }),
            is_counted: true,
            ..ScopeOptions::default()
        }
    }

    pub fn begin(
        &mut self,
        worker: &mut Worker,
        options: ScopeOptions,
        variables: impl Variables,
        now: Moment,
    ) -> (CheckId, Next) {
        let (config, scratch) = (&self.config, &mut self.scratch);
        let mut renderer = Renderer { config, variables, scratch };
        renderer.plan(&config.scopes[options.scope], &mut self.plan);
        self.thresholds.note(config, &self.plan);
        let (check, next) = worker.begin(*self.session, &mut self.plan, options, &self.state, now);
        let spell = |zone: usize, text: &mut _| {
            config.zones[zone].spell(config, &mut renderer.variables, text)
        };
        worker.session(*self.session).engine.count_requests(check, &self.listed, spell, now);
        (check, next)
    }

    /// Begins to read a scope's buckets, or says what rendered unusable.
    pub fn begin_peek(
        &mut self,
        worker: &mut Worker,
        scope: usize,
        variables: impl Variables,
    ) -> Result<(CheckId, Next), String> {
        self.render_buckets(scope, variables)?;
        let options = ScopeOptions { peek: true, fail: Fail::Close, ..ScopeOptions::default() };
        let state = RequestState::default();
        Ok(worker.begin(*self.session, &mut self.plan, options, &state, Moment::now()))
    }

    /// Forgets the usage of a scope's buckets and lifts their bans, or says why it cannot.
    pub fn reset(
        &mut self,
        worker: &mut Worker,
        scope: usize,
        variables: impl Variables,
    ) -> Result<(), String> {
        self.render_buckets(scope, variables)?;
        Ok(worker.reset(*self.session, &self.plan)?)
    }

    /// Charges the final costs of a request that has ended, and reports its latency to a tracker.
    /// Adds to `problems` each value that rendered unusable. Returns whether anything was queued.
    pub fn complete(
        &mut self,
        worker: &mut Worker,
        status: u16,
        times: Option<Times>,
        variables: impl Variables,
        problems: &mut Vec<(Cause, String)>,
    ) -> bool {
        let (config, session) = (&self.config, *self.session);
        let mut renderer = Renderer { config, variables, scratch: &mut self.scratch };
        let (mut has_queued, mut unusable) = (false, Vec::new());
        if self.state.zones_to_charge().is_some() {
            let final_cost = |zone: usize| {
                let rendered = renderer.final_cost(&config.zones[zone]);
                rendered.inspect_err(|why| unusable.push((zone, why.to_string()))).ok()?
            };
            let now = Moment::now();
            worker.session(session).engine.complete(&mut self.state, status, final_cost, now);
            has_queued = worker.send_calls(session, now);
        }
        for (zone, why) in unusable {
            worker.count(
                Series::UnusableFinalCosts { zone: &config.zones[zone].name.to_string() },
                1,
            );
            problems.push((Cause::Invalid, why));
        }
        let Some((Report { tracker: index, .. }, times)) = self.state.report().zip(times) else {
            return has_queued;
        };
        let (tracker, visit) = (&config.trackers[index], self.state.visit());
        let timing = times.timing(tracker.source, self.thresholds.0[index], visit.waited());
        worker.session(session).engine.leave(visit, tracker.settings, &timing, Moment::now());
        match timing.reported.map(|latency| (renderer.tracker(tracker), latency)) {
            Some((Ok(tracker), latency)) => has_queued |= worker.report(session, tracker, latency),
            Some((Err(why), _)) => problems.push((Cause::Report, why.to_string())),
            None => {}
        }
        has_queued
    }

    /// The Prometheus text of the gradual guards.
    pub fn metrics(&self, worker: &mut Worker) -> String {
        let (engine, now) = (&worker.session(*self.session).engine, Moment::now());
        let load = |guard: &GuardDef| {
            Some((guard.name.to_string(), engine.load(guard.gradual()?.name, now)))
        };
        metrics::guards(&self.config.guards.iter().filter_map(load).collect::<Vec<_>>())
    }

    fn render_buckets(&mut self, scope: usize, variables: impl Variables) -> Result<(), String> {
        let (config, scratch) = (&self.config, &mut self.scratch);
        let rendered =
            Renderer { config, variables, scratch }.peeks(&config.scopes[scope], &mut self.plan);
        rendered.map_err(|unusable| unusable.to_string())
    }
}

/// The counters to which a scope's decision adds one.
pub fn counters(worker: &mut Worker, config: &Config, decision: &Decision) -> Vec<Counter> {
    let (scope, outcome) =
        (&config.scopes[decision.scope].name.to_string(), decision.outcome.name());
    let mut counters = Vec::new();
    if decision.counted {
        counters.extend(worker.counter(Series::Requests { scope, outcome }));
    }
    for denial in &decision.denials {
        let zone = &config.name_of(denial.name).to_string();
        counters.extend(worker.counter(Series::Denials { zone, enforced: denial.enforced }));
    }
    for cause in decision.failure.into_iter().chain(decision.dry_run_failure) {
        counters.extend(worker.counter(Series::Failures { cause: cause.name() }));
    }
    counters
}

/// What the error log is to say of a scope's decision.
pub fn log_lines(config: &Config, decision: &Decision) -> Vec<(Cause, String)> {
    let scope = format!("scope {}", quoted(&config.scopes[decision.scope].name));
    let mut lines = Vec::new();
    if let Some(denial) = decision.denials.first()
        && let Some(cause) = denial.outcome.logged_as()
    {
        let kind = if matches!(denial.name, Name::Guard(_)) { "guard" } else { "zone" };
        let name = quoted(config.name_of(denial.name));
        let dry_run = if denial.enforced { "" } else { ", dry run" };
        lines.push((cause, format!("{} ({scope}, {kind} {name}{dry_run})", cause.text())));
    }
    for cause in decision.failure.into_iter().chain(decision.dry_run_failure) {
        lines.push((cause, format!("{} ({scope})", cause.text())));
    }
    if let Some(why) = &decision.unusable {
        lines.push((Cause::Invalid, format!("{why} ({scope})")));
    }
    lines
}
