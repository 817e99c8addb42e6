//! The configuration: one model, spelled as a file of directives or as a table.
//!
//! Both spellings are lowered to [`Value`]s and handed to one draft, so that each rule lives in one
//! place. `docs/configuration.md` describes the settings.

mod address;
mod assumptions;
mod burst;
mod calendar;
mod connection;
mod definitions;
mod directives;
mod draft;
mod grammar;
mod instead;
mod keys;
pub mod library;
mod mask;
mod mode;
mod model;
mod notes;
mod problem;
mod recent;
mod render;
mod resolvers;
mod scopes;
mod shed;
pub mod syntax;
mod table;
mod template;
mod terms;
mod thresholds;
mod value;
mod warnings;

pub use assumptions::Assumptions;
pub use calendar::{Start, Unit};
pub use directives::is_ours;
pub use grammar::{
    Address, duration as parse_duration, long_duration as parse_long_duration, rate as parse_rate,
    server as parse_server,
};
pub use keys::{read_key_file, read_key_variable};
pub use mask::mask;
pub use model::{
    Config, ErrorPages, GuardDef, Invalid, Limit, MAX_NAME, Scope, Source, Status, TrackerDef, Zone,
};
pub use notes::NEWER_KEY;
pub use problem::{Problem, printable, quoted, suggestion};
pub use render::{Renderer, Scratch, Unusable};
pub use shed::Shed;
pub use template::{Dynamic, Template, Variable, Variables};
pub use terms::Quota;
pub use thresholds::Thresholds;
pub use value::Value;
