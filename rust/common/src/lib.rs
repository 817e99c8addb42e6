//! What the configuration, the client and the decision all speak of, so that none needs another.

mod cause;
mod connection;
mod redact;

pub use cause::Cause;
pub use connection::{Connection, Servers};
pub use redact::redact;
