//! The engine under a fake clock: one worker step by step, and whole fleets.

mod final_costs;
mod fleet;
mod hosts;
mod promises;
mod server;
mod traffic;
mod waste;
mod worker;
mod yields;
