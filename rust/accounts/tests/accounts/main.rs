//! Accounts under a fake clock: one worker step by step, and whole fleets.

mod fleet;
mod promises;
mod server;
mod traffic;
mod worker;
mod yields;
