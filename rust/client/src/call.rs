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
    /// No request's outcome depends on it. Such calls have a bound of their own.
    pub incidental: bool,
    /// The host's own note, which comes back untouched.
    pub tag: (usize, usize),
}

impl Call {
    pub(crate) fn is_guarded(&self) -> bool {
        !self.request.blocks.guards.is_empty()
    }
}

impl Default for Call {
    fn default() -> Self {
        Self {
            request: Request::default(),
            outcome: Err(Cause::NotRunning),
            response: Response::default(),
            incidental: false,
            tag: (0, 0),
        }
    }
}
