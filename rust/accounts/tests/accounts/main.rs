//! Accounts under a fake clock: one worker step by step, and whole fleets.

mod bills;
mod fleet;
mod promises;
mod server;
mod traffic;
mod waste;
mod worker;
mod yields;
