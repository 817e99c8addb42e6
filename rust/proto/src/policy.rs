//! When a request is sent again, and when it is given up.

use std::time::Duration;

/// A valid request policy: rounds of transmission, then a final wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    unit_ms: u32,
    gap: Schedule,
    horizon_ms: u32,
    pub(crate) replays: u16,
    pub(crate) completion_delivery: bool,
}

/// The length of each round, in units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    Fixed(u32),
    Linear { initial: u32, step: u32, max: u32 },
    Exponential { initial: u32, factor: u32, max: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("the unit and the first replay_gap must be above zero")]
    Zero,
    #[error("the step of a linear replay_gap must be at least 1")]
    Step,
    #[error("the factor of an exponential replay_gap must be at least 2")]
    Factor,
    #[error("the initial replay_gap must not exceed its maximum")]
    Maximum,
    #[error("the horizon must not exceed 4294967295ms")]
    Horizon,
}

impl Policy {
    pub const DEFAULT_UNIT_MS: u32 = 20;

    pub fn standard(unit_ms: u32) -> Result<Self, PolicyError> {
        Self::custom(unit_ms, 1, Schedule::Fixed(1), 1, true)
    }

    pub fn single_round(unit_ms: u32) -> Result<Self, PolicyError> {
        Self::custom(unit_ms, 0, Schedule::Fixed(1), 0, false)
    }

    pub fn custom(
        unit_ms: u32,
        replays: u16,
        gap: Schedule,
        final_wait_units: u32,
        completion_delivery: bool,
    ) -> Result<Self, PolicyError> {
        match gap {
            Schedule::Linear { step: 0, .. } => return Err(PolicyError::Step),
            Schedule::Exponential { factor: 0 | 1, .. } => return Err(PolicyError::Factor),
            Schedule::Linear { initial, max, .. } | Schedule::Exponential { initial, max, .. }
                if initial > max =>
            {
                return Err(PolicyError::Maximum);
            }
            _ if unit_ms == 0 || gap.units(0) == 0 => return Err(PolicyError::Zero),
            _ => {}
        }
        let rounds: u64 = (0..=replays).map(|round| u64::from(gap.units(round))).sum();
        let horizon_ms = (rounds + u64::from(final_wait_units)).saturating_mul(unit_ms.into());
        let horizon_ms = horizon_ms.try_into().map_err(|_| PolicyError::Horizon)?;
        Ok(Self { unit_ms, gap, horizon_ms, replays, completion_delivery })
    }

    /// The longest a request can take. It is also the dedup TTL on the wire.
    pub fn horizon_ms(&self) -> u32 {
        self.horizon_ms
    }

    pub fn horizon(&self) -> Duration {
        Duration::from_millis(self.horizon_ms.into())
    }

    pub(crate) fn round(&self, round: u16) -> Duration {
        Duration::from_millis(u64::from(self.unit_ms) * u64::from(self.gap.units(round)))
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::standard(Self::DEFAULT_UNIT_MS).expect("the default policy is valid")
    }
}

impl Schedule {
    fn units(self, round: u16) -> u32 {
        match self {
            Self::Fixed(units) => units,
            Self::Linear { initial, step, max } => {
                initial.saturating_add(step.saturating_mul(round.into())).min(max)
            }
            Self::Exponential { initial, factor, max } => {
                initial.saturating_mul(factor.saturating_pow(round.into())).min(max)
            }
        }
    }
}
