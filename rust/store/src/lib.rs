//! The rules of buckets and trackers, for `ratelimitly serve`, `embedded` and `fail local` alike.
//!
//! Nothing here keeps anything or reads a clock. A store brings its own tables, and [`charge`]s them.

mod bucket;
mod charge;
mod room;
pub mod tracker;

pub use bucket::Bucket;
pub use charge::{Answer, Buckets, charge};
pub use room::least_used;
