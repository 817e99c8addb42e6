//! Tokens that the host has spent and not paid for: on credit, or as a final cost.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ratelimitly_host::{Moment, SeatId};
use ratelimitly_proto::{Rate, Resource};

use crate::rule::Mode;

/// The most tokens in one payment. The official clients send no more than 16 blocks.
pub(super) const MAX_PAYMENT: u32 = 16 * Resource::BLOCK_TOKENS;

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Debt {
    /// Whether or not a payment is on its way.
    tokens: u64,
    /// While the debt is lapsing: the refill before this moment has been accounted for.
    counted: Moment,
    /// When it last rose from nothing.
    arose: Moment,
    /// Who is owed.
    servers: u32,
    /// One worker at a time makes a payment, of so many tokens.
    payer: SeatId,
    repaying: u32,
    /// That of the latest request.
    credit: u16,
    has_final_costs: u8,
    /// A payment was denied for lack of tokens, and the debt is still unpaid.
    is_in_default: u8,
}

impl Debt {
    pub fn new(servers: u32) -> Self {
        Self { servers, ..Self::zeroed() }
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.credit = mode.credit;
        self.has_final_costs |= u8::from(mode.has_final_cost);
    }

    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    pub fn servers(&self) -> u32 {
        self.servers
    }

    pub fn is_owed_to(&self, servers: u32) -> bool {
        self.tokens > 0 && self.servers == servers
    }

    pub fn credit(&self) -> u16 {
        self.credit
    }

    pub fn note_final_cost(&mut self) {
        self.has_final_costs = 1;
    }

    pub fn has_final_costs(&self) -> bool {
        self.has_final_costs != 0
    }

    pub fn may_arise(&self) -> bool {
        self.credit > 0 || self.has_final_costs()
    }

    /// Whether more is owed than credit alone can have run up.
    pub fn is_in_arrears(&self) -> bool {
        self.has_final_costs() && self.tokens > self.credit.into()
    }

    pub fn is_in_default(&self) -> bool {
        self.is_in_default != 0
    }

    pub fn set_in_default(&mut self, is_in_default: bool) {
        self.is_in_default = (is_in_default && self.tokens > 0).into();
    }

    pub fn add(&mut self, tokens: u32, now: Moment) {
        if self.tokens == 0 {
            self.arose = now;
        }
        self.tokens += u64::from(tokens);
    }

    /// Forgives it if it began before then, and returns whether it did.
    pub fn forgive_from_before(&mut self, then: Moment) -> bool {
        let is_older = self.tokens > 0 && self.arose <= then;
        self.reduce(if is_older { self.tokens } else { 0 });
        is_older
    }

    pub fn reduce(&mut self, tokens: u64) {
        self.tokens = self.tokens.saturating_sub(tokens);
        self.set_in_default(self.is_in_default());
    }

    pub fn is_being_paid(&self) -> bool {
        self.repaying > 0
    }

    /// What no payment is on its way for.
    pub fn unsent(&self) -> u64 {
        self.tokens.saturating_sub(self.repaying.into())
    }

    pub fn begin_payment(&mut self, tokens: u32, payer: SeatId) {
        if tokens > 0 {
            (self.repaying, self.payer) = (tokens, payer);
        }
    }

    pub fn end_payment(&mut self) {
        (self.repaying, self.payer) = Default::default();
    }

    /// The payment of a worker that has died is one that got no answer.
    pub fn forget_payer_unless(&mut self, is_alive: impl FnOnce(SeatId) -> bool) {
        if self.is_being_paid() && !is_alive(self.payer) {
            self.end_payment();
        }
    }

    /// While the bucket `overflows`, forgives final costs by what it has refilled since the previous call.
    pub fn lapse(&mut self, overflows: bool, rate: Rate, now: Moment) {
        if !overflows || !self.is_in_arrears() {
            self.counted = Moment::LONG_AGO;
        } else if self.counted == Moment::LONG_AGO {
            self.counted = now;
        } else {
            let refilled = ((now - self.counted).as_secs_f64() * rate.per_second()).floor();
            self.counted = self.counted + Duration::from_secs_f64(refilled / rate.per_second());
            self.reduce((self.tokens - u64::from(self.credit)).min(refilled as u64));
        }
    }
}
