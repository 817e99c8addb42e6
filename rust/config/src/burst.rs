//! `burst` and `delay`, with the meaning that they have in nginx's `limit_req`.

use ratelimitly_engine::Mode;
use ratelimitly_proto::Rate;

use crate::problem::Problem;
use crate::value::Field;

pub(crate) const TOO_SLOW: &str = "a rate at which the burst refills within 1193h";

/// Reads a zone's `burst`. Those of its `rates` that are known must suit it.
pub(crate) fn read_burst(
    zone: &Field,
    rates: impl IntoIterator<Item = Rate>,
) -> Result<Option<u32>, Problem> {
    zone.optional("burst", |field| {
        let burst = field.number(0..=u32::MAX - 1)?;
        match rates.into_iter().all(|rate| rate.with_burst(burst).is_some()) {
            true => Ok(burst),
            false => Err(field.problem(format!("needs {TOO_SLOW}"))),
        }
    })
}

pub(crate) fn read_delay(
    zone: &Field,
    burst: Option<u32>,
    mode: Mode,
) -> Result<Option<u32>, Problem> {
    zone.optional("delay", |field| match burst {
        None => Err(field.problem("needs a burst, which is how many requests may be waiting")),
        Some(_) if mode.lease_ms > 0 || mode.credit > 0 => Err(field.problem(
            "cannot stand beside lease or credit: only the servers know a request's place in the \
             queue; cache can",
        )),
        Some(burst) => field.number(0..=burst),
    })
}

/// The bucket that a rate and a burst put on the wire.
pub(crate) fn scale(rate: Rate, burst: Option<u32>) -> Option<Rate> {
    burst.map_or(Some(rate), |burst| rate.with_burst(burst))
}
