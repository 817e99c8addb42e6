//! What one nginx worker runs, short of Lua: an engine for each store, joined to the clock, host
//! memory and the transport, and a configuration's scopes as one of its front ends.

mod memory;
mod metrics;
mod monitor;
mod one_vm;
mod scopes;
mod session;
mod times;
mod worker;

pub use metrics::Series;
pub use one_vm::OneVm;
pub use scopes::{Scopes, counters, log_lines};
pub use session::Session;
pub use times::Times;
pub use worker::{Next, SessionHandle, Worker};
