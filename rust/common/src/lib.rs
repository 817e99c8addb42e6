//! What the configuration, the client and the decision all speak of, so that none needs another.

mod cause;
mod connection_config;
mod redact;

pub use cause::Cause;
pub use connection_config::{ConnectionConfig, Servers, Store};
pub use redact::redact;
