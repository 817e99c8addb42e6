//! What one nginx worker runs, short of Lua: an engine for each set of servers, joined to the clock
//! and the transport, and a configuration's scopes as one of its front ends.

mod one_vm;
mod scopes;
mod session;
mod worker;

pub use one_vm::OneVm;
pub use scopes::{Scopes, log_lines};
pub use session::Session;
pub use worker::{Next, SessionHandle, Worker};
