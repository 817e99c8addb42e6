//! The rules of buckets, quotas, controls and trackers, for `ratelimitly serve`, `embedded` and
//! `fail local` alike.
//!
//! Nothing here keeps anything or reads a clock. A store brings its own [`Tables`], and has them
//! [`charge`]d for a request or gives them any other action to [`apply`].

mod actions;
mod bucket;
mod charge;
mod entry;
mod records;
mod room;
mod tables;
pub mod tracker;

pub use actions::{Applied, apply};
pub use bucket::Bucket;
pub use charge::{Answer, Charged, charge};
pub use records::{Marks, Override, Quota};
pub use room::least_used;
pub use tables::{Tables, in_force};
