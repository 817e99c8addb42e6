//! The RateLimitly protocol: keys, IDs, datagrams and one request's delivery.
//!
//! Nothing here opens a socket, reads a clock or draws a random number; the caller passes those in.
//! `docs/protocol.md` describes the bytes.

mod blocks;
mod decision;
mod delivery;
mod envelope;
mod id;
mod key;
mod operation;
mod pdu;
mod policy;
mod reader;
mod response;
mod terms;
mod trailer;

pub use blocks::{Guard, Protocol, Rate, Resource, Sample, Tracker, TrackerSettings, Usage};
pub use decision::{Mismatch, Verdict};
pub use delivery::{Delivery, MAX_SERVERS, Reception, ServerSet, Step};
pub use envelope::{Envelope, Header, MAX_DATAGRAM, Nonce, RequestId};
pub use id::Id;
pub use key::{ApiKey, Auth, KeyError, KeyQuotas};
pub use operation::{Action, Effect, Operation};
pub use pdu::{Blocks, Pdu, Request};
pub use policy::{Policy, PolicyError, Schedule};
pub use reader::WireError;
pub use response::Response;
pub use terms::{Period, Periods, Terms};
pub use trailer::{Description, InForce, Progress, Restriction, Status};
