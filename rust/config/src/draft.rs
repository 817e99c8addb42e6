//! A configuration while it is being read, in either spelling.

use std::path::Path;

use ratelimitly_engine::Fail;

use crate::connection::ConnectionDraft;
use crate::definitions::{Definitions, Registry, new_tracker, settle_buffer};
use crate::mode::read_cache;
use crate::model::Config;
use crate::notes::notes;
use crate::problem::Problem;
use crate::scopes::{self, MAX_SCOPES, ScopeDraft};
use crate::shed;
use crate::value::Field;
use crate::warnings::warnings;

#[derive(Default)]
pub(crate) struct Draft {
    pub connection: ConnectionDraft,
    pub defined: Definitions,
    pub scopes: Registry<ScopeDraft>,
    top: ScopeDraft,
    pub fail: Fail,
    cache_ms: u32,
    pub assumed: crate::Assumptions,
}

impl Draft {
    pub fn new(assumed: &crate::Assumptions) -> Self {
        let mut draft = Self { assumed: assumed.clone(), ..Self::default() };
        draft.connection.assumed_key = assumed.key();
        draft
    }

    /// The names that [`Self::set`] takes at the top level.
    pub fn settings() -> impl Iterator<Item = &'static str> {
        ConnectionDraft::SETTINGS.into_iter().chain(["fail", "cache"]).chain(ScopeDraft::OPTIONS)
    }

    /// Takes a setting of `scope`, or of the top level. A relative path starts at `folder`.
    pub fn set(
        &mut self,
        scope: Option<usize>,
        name: &str,
        field: &Field,
        folder: &Path,
    ) -> Result<(), Problem> {
        match scope {
            Some(scope) => self.scopes.0[scope].0.set(name, field, &mut self.defined),
            None if name == "fail" => field.choice(&Fail::NAMES).map(|fail| self.fail = fail),
            None if name == "cache" => read_cache(field).map(|cache_ms| self.cache_ms = cache_ms),
            None if ScopeDraft::OPTIONS.contains(&name) => {
                self.top.set(name, field, &mut self.defined)
            }
            None => self.connection.set(name, field, folder),
        }
    }

    /// Declares an empty scope and returns its index.
    pub fn scope(&mut self, name: &[u8], field: &Field) -> Result<usize, Problem> {
        if self.scopes.0.len() == MAX_SCOPES {
            return Err(field.problem(format!("there may be at most {MAX_SCOPES} scopes")));
        }
        self.scopes.define(name, ScopeDraft::default(), field)
    }

    pub fn scope_mut(&mut self, scope: usize) -> &mut ScopeDraft {
        &mut self.scopes.0[scope].0
    }

    pub fn add_rule(&mut self, scope: usize, rule: &Field) -> Result<(), Problem> {
        self.scopes.0[scope].0.add_rule(rule, &self.defined)
    }

    /// Runs the checks that need the whole configuration.
    pub fn finish(mut self) -> Result<Config, Problem> {
        let scopes = scopes::resolve(&self.top, &self.scopes)?;
        if let Some(user) =
            scopes.iter().position(|scope| scope.items() > 0 || scope.report.is_some())
        {
            self.connection.check_usable(&self.scopes.0[user].1)?;
        }

        for ((zone, place), mode) in self.defined.zones.0.values_mut().zip(&self.defined.zone_modes)
        {
            zone.mode = mode.finish(self.cache_ms);
            let (is_quota, ban_ms) =
                (zone.limit.quota().is_some(), zone.terms.map_or(0, |it| it.ban_ms));
            let refusal = self.connection.store_kind().refusal(is_quota, ban_ms, zone.mode);
            if let Some(why) = refusal.filter(|_| !self.assumed.any_store) {
                return Err(Problem::new(place, why));
            }
        }

        let (protocol, key) = (self.connection.protocol, self.connection.key_in_use());
        for (tracker, place) in self.defined.trackers.0.values_mut() {
            settle_buffer(&mut tracker.settings, protocol, key)
                .map_err(|why| Problem::new(place, why))?;
            tracker.fixed = tracker
                .service
                .fixed()
                .map(|service| new_tracker(service, tracker.settings, protocol));
        }

        shed::settle(&mut self.defined, &scopes)?;

        let notes =
            notes(&self.connection, &self.defined, &self.scopes, &scopes, self.fail, &self.assumed);
        let mut warnings = warnings(&self.connection, &self.defined, &self.scopes, &scopes);
        Ok(Config {
            memory: self.connection.memory,
            store: self.connection.finish(&mut warnings),
            fail: self.fail,
            zones: self.defined.zones.into_vec(),
            trackers: self.defined.trackers.into_vec(),
            guards: self.defined.guards.into_vec(),
            scopes,
            variables: self.defined.variables,
            warnings,
            notes,
        })
    }
}
