//! `cache`, `lease` and `credit`: what a worker may decide by itself.

use ratelimitly_engine::Mode;

use crate::problem::Problem;
use crate::value::{Field, Value};

/// The `cache` of a zone that has a `lease` or `credit` and is given none.
const IMPLIED_CACHE_MS: u32 = 1000;

/// A zone's settings as they are written.
#[derive(Clone, Copy)]
pub(crate) struct ModeDraft {
    cache_ms: Option<u32>,
    lease_ms: u32,
    credit: u16,
    has_final_cost: bool,
    refunds: bool,
}

impl ModeDraft {
    pub const SETTINGS: [&str; 3] = ["cache", "lease", "credit"];

    pub fn read(zone: &Field) -> Result<Self, Problem> {
        Ok(Self {
            cache_ms: zone.optional("cache", read_cache)?,
            lease_ms: zone.optional("lease", |lease| lease.duration())?.unwrap_or(0),
            credit: zone.optional("credit", |credit| credit.number(1..=u16::MAX))?.unwrap_or(0),
            has_final_cost: zone.get("final_cost").is_some(),
            refunds: zone.optional("refund", |refund| refund.flag())?.unwrap_or(false),
        })
    }

    /// `top_cache_ms` is the top level's `cache`.
    pub fn finish(self, top_cache_ms: u32) -> Mode {
        let Self { cache_ms, lease_ms, credit, has_final_cost, refunds } = self;
        let implied = top_cache_ms == 0 && (lease_ms > 0 || credit > 0);
        let inherited = if implied { IMPLIED_CACHE_MS } else { top_cache_ms };
        Mode { cache_ms: cache_ms.unwrap_or(inherited), lease_ms, credit, has_final_cost, refunds }
    }
}

pub(crate) fn read_guard_mode(guard: &Field) -> Result<Mode, Problem> {
    Ok(Mode { cache_ms: guard.optional("cache", read_cache)?.unwrap_or(0), ..Mode::default() })
}

/// A duration, or 0 for `off`.
pub(crate) fn read_cache(field: &Field) -> Result<u32, Problem> {
    match field.value {
        Value::Bool(false) => Ok(0),
        Value::Text(text) if **text == *b"off" => Ok(0),
        _ => field.duration(),
    }
}
