//! The configuration's contract, through the public API. One binary, since linking is the slow part.

mod connection;
mod definitions;
mod files;
mod limits;
mod manual;
mod modes;
mod nginx_conf;
mod notes;
mod properties;
mod quotas;
mod rendering;
mod scopes;
mod secrets;
mod shedding;
mod strangers;
mod support;
mod tokens;
mod warnings;
