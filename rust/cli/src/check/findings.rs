//! What `check` has to say.

use std::fmt::Display;

use indexmap::IndexMap;
use ratelimitly_config::Problem;

use crate::input::{Loaded, Origin};
use crate::terminal;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    /// It works as it is written, but seldom as it was meant.
    Note,
    /// It may lose a limit, or could not be checked.
    Warning,
    /// nginx will not start, or a limit or a check is lost.
    Error,
}

/// Each by its level and a key. A file that is included in many places is spoken of once.
pub struct Findings(IndexMap<(Level, String), Problem>);

impl Findings {
    /// Starts with what loading the configuration found.
    pub fn of(loaded: &Loaded) -> Self {
        let mut findings = Self(IndexMap::new());
        let config = &loaded.config;
        for (level, problems) in [(Level::Note, &config.notes), (Level::Warning, &config.warnings)]
        {
            for problem in problems {
                match loaded.origin {
                    Origin::Table(call) => {
                        findings.add(
                            level,
                            &loaded.lua.calls[call].place,
                            format!("configure: {problem}"),
                        );
                    }
                    _ => drop(findings.0.insert((level, problem.to_string()), problem.clone())),
                }
            }
        }
        findings
    }

    pub fn add(&mut self, level: Level, place: impl Display, message: impl Display) {
        self.add_once(level, &message, place, &message);
    }

    /// Of the messages with one `topic` and `place`, only the first is kept.
    pub fn add_once(
        &mut self,
        level: Level,
        topic: impl Display,
        place: impl Display,
        message: impl Display,
    ) {
        let key = (level, format!("{place}: {topic}"));
        self.0.entry(key).or_insert_with(|| Problem::new(place, message));
    }

    pub fn count(&self, level: Level) -> usize {
        self.0.keys().filter(|key| key.0 == level).count()
    }

    /// The gravest come last, where they are seen.
    pub fn print(&mut self) {
        self.0.sort_by_cached_key(|key, _| key.0);
        for ((level, _), problem) in &self.0 {
            let kind = match level {
                Level::Note => "note",
                Level::Warning => "warning",
                Level::Error => "error",
            };
            terminal::eprint(format_args!("{kind}: {problem}"));
        }
    }
}
