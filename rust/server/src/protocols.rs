//! Telling the two protocols apart. Nothing on the wire names the version, and only guards and
//! samples differ: they are four bytes longer in protocol 1.

use ratelimitly_proto::{Pdu, Protocol, Request, Sample};

use crate::stats::Dropped;

/// Reads a request in whichever protocol it is, and refuses it if that is not the `only` one.
pub(crate) fn read_request(
    pdu: Pdu,
    only: Option<Protocol>,
    into: &mut Request,
) -> Result<(), Dropped> {
    // The size alone does not tell, since a label can be as long as the guards' extra bytes. But a
    // guard's latency is 0 in a request, and the wrong protocol reads it from a threshold or an ID.
    let protocol = detect(|protocol| {
        pdu.read_request(protocol, into).is_ok()
            && into.blocks.guards.iter().all(|guard| guard.latency_ms == 0)
    })?;
    if into.blocks.guards.is_empty() { Ok(()) } else { require(only, protocol) }
}

/// Like [`read_request`]. A report has no label, so its size tells.
pub(crate) fn read_report(
    pdu: Pdu,
    only: Option<Protocol>,
    into: &mut Vec<Sample>,
) -> Result<(), Dropped> {
    let protocol = detect(|protocol| pdu.read_report(protocol, into).is_ok())?;
    if into.is_empty() { Ok(()) } else { require(only, protocol) }
}

fn detect(mut reads: impl FnMut(Protocol) -> bool) -> Result<Protocol, Dropped> {
    [Protocol::V2, Protocol::V1].into_iter().find(|&each| reads(each)).ok_or(Dropped::Malformed)
}

fn require(only: Option<Protocol>, found: Protocol) -> Result<(), Dropped> {
    if only.is_none_or(|only| only == found) { Ok(()) } else { Err(Dropped::Protocol) }
}
