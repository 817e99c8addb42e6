//! Gradual shedding under a fake clock: hosts of two workers before a backend with a pool and a queue.

mod backends;
mod checks;
mod clients;
mod run;
mod targets;
mod world;
