//! One request on its way from the host to the servers and back.

use ratelimitly_common::Cause;
use ratelimitly_proto::{Request, Response, Verdict};

/// Calls are boxed and recycled, so that a request in steady state allocates nothing.
#[derive(Debug)]
pub struct Call {
    pub request: Request,
    pub outcome: Result<Verdict, Cause>,
    /// With a verdict: the answer to each block of the request, in the same order.
    pub response: Response,
    /// The host's own notes, which come back untouched.
    pub ticket: u64,
    pub items: Vec<usize>,
    pub detailed: bool,
}

impl Default for Call {
    fn default() -> Self {
        Self {
            request: Request::default(),
            outcome: Err(Cause::NotRunning),
            response: Response::default(),
            ticket: 0,
            items: Vec::new(),
            detailed: false,
        }
    }
}
