//! The front end for a configuration: it renders a scope's plan, and a request's final costs.

use std::time::Instant;

use ratelimitly_common::Cause;
use ratelimitly_config::{Config, Renderer, Scratch, Thresholds, Variables, quoted};
use ratelimitly_engine::{
    CheckId, Decision, Fail, HostCounts, Name, Plan, Report, RequestState, ScopeOptions,
};

use crate::worker::{Next, SessionHandle, Worker};

pub struct Scopes {
    pub config: Config,
    pub session: SessionHandle,
    pub thresholds: Thresholds,
    /// The current request's state, loaded anew for each call from Lua.
    pub state: RequestState,
    plan: Plan,
    scratch: Scratch,
}

impl Scopes {
    pub fn new(config: Config, session: SessionHandle) -> Self {
        let (thresholds, (state, plan, scratch)) = (Thresholds::new(&config), Default::default());
        Self { config, session, thresholds, state, plan, scratch }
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
        now: Instant,
    ) -> (CheckId, Next) {
        let (config, scratch) = (&self.config, &mut self.scratch);
        Renderer { config, variables, scratch }.plan(&config.scopes[options.scope], &mut self.plan);
        self.thresholds.note(config, &self.plan);
        worker.begin(*self.session, &mut self.plan, options, &self.state, now)
    }

    /// Begins to read a scope's buckets, or says what rendered unusable.
    pub fn begin_peek(
        &mut self,
        worker: &mut Worker,
        scope: usize,
        variables: impl Variables,
    ) -> Result<(CheckId, Next), String> {
        let (config, scratch) = (&self.config, &mut self.scratch);
        let rendered =
            Renderer { config, variables, scratch }.peeks(&config.scopes[scope], &mut self.plan);
        rendered.map_err(|unusable| unusable.to_string())?;
        let options = ScopeOptions { peek: true, fail: Fail::Close, ..ScopeOptions::default() };
        let state = RequestState::default();
        Ok(worker.begin(*self.session, &mut self.plan, options, &state, Instant::now()))
    }

    /// Charges the final costs of a request that has ended, and reports its latency to a tracker.
    /// Gives `problem` each value that rendered unusable, with its zone if it is a final cost.
    pub fn complete(
        &mut self,
        worker: &mut Worker,
        status: u16,
        latency: Option<(usize, f64)>,
        variables: impl Variables,
        counts: &mut impl HostCounts,
        mut problem: impl FnMut(Option<usize>, String),
    ) {
        let (config, session, now) = (&self.config, *self.session, Instant::now());
        let mut renderer = Renderer { config, variables, scratch: &mut self.scratch };
        let final_cost = |zone: usize| {
            let rendered = renderer.final_cost(&config.zones[zone]);
            rendered.inspect_err(|why| problem(Some(zone), why.to_string())).unwrap_or(0)
        };
        worker.session(session).engine.complete(&mut self.state, status, final_cost, counts, now);
        worker.send_calls(session, now);

        if let Some((tracker, latency_ms)) = latency {
            match renderer.tracker(&config.trackers[tracker]) {
                Ok(tracker) => worker.report(session, tracker, latency_ms),
                Err(why) => problem(None, why.to_string()),
            }
        }
    }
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
