//! All that outlasts a restart: a table for each kind of record.

use ratelimitly_proto::Id;
use ratelimitly_store::{Bucket, Marks, Override, Quota};
use strum::{EnumCount, VariantArray};

use crate::expiring::Expires;
use crate::table::{AnyTable, Table};

/// A quota is kept for this long after its period, in case the clock steps back into that.
pub const QUOTA_GRACE_MS: u64 = 60_000;

#[derive(Debug, Default)]
pub(crate) struct Records {
    pub buckets: Table<Bucket>,
    pub quotas: Table<Quota>,
    pub marks: Table<Marks>,
    pub overrides: Table<(Override, Box<str>)>,
    /// Of the operations that charge, and of all the others.
    pub charges: Table<Receipt>,
    pub operations: Table<Receipt>,
}

/// Names one of the tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray)]
pub enum Kind {
    Buckets,
    Quotas,
    Marks,
    Overrides,
    Charges,
    Operations,
}

/// A value of any of them, on its way to or from the state file.
#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Bucket(Bucket),
    Quota(Quota),
    Marks(Marks),
    Override(Box<(Override, Box<str>)>),
    Receipt(Receipt),
}

/// Shows that an operation has taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// When, by the server's own time and by the wall clock.
    pub made_ms: u64,
    pub unix_ms: u64,
    pub expiry_ms: u64,
    pub is_cancelled: bool,
}

impl Records {
    pub fn table(&self, kind: Kind) -> &dyn AnyTable {
        match kind {
            Kind::Buckets => &self.buckets,
            Kind::Quotas => &self.quotas,
            Kind::Marks => &self.marks,
            Kind::Overrides => &self.overrides,
            Kind::Charges => &self.charges,
            Kind::Operations => &self.operations,
        }
    }

    /// In the order of [`Kind`].
    pub fn tables_mut(&mut self) -> [&mut dyn AnyTable; Kind::COUNT] {
        let Self { buckets, quotas, marks, overrides, charges, operations } = self;
        [buckets, quotas, marks, overrides, charges, operations]
    }

    /// Takes a record of the state file in place of any earlier one, without noting a change.
    pub fn load(&mut self, kind: Kind, id: Id, record: Record, saved_ms: u64) {
        let is_live = !record.has_expired(saved_ms);
        match record {
            Record::Bucket(it) => self.buckets.load(id, is_live.then_some(it)),
            Record::Quota(it) => self.quotas.load(id, is_live.then_some(it)),
            Record::Marks(it) => self.marks.load(id, is_live.then_some(it)),
            Record::Override(it) => self.overrides.load(id, is_live.then_some(*it)),
            Record::Receipt(it) if kind == Kind::Charges => {
                self.charges.load(id, is_live.then_some(it))
            }
            Record::Receipt(it) => self.operations.load(id, is_live.then_some(it)),
        }
    }
}

impl Record {
    /// By the server's own time, which says nothing of a quota.
    pub fn has_expired(&self, now_ms: u64) -> bool {
        now_ms
            >= match self {
                Self::Bucket(it) => it.expiry_ms(),
                Self::Quota(_) => u64::MAX,
                Self::Marks(it) => it.expiry_ms(),
                Self::Override(it) => it.expiry_ms(),
                Self::Receipt(it) => it.expiry_ms(),
            }
    }
}

/// What a [`Table`] can hold.
pub(crate) trait Value: Expires {
    fn record(&self) -> Record;
}

macro_rules! value {
    ($type:ty, |$it:ident| expires: $expiry:expr, record: $record:expr) => {
        impl Expires for $type {
            fn expiry_ms(&self) -> u64 {
                let $it = self;
                $expiry
            }
        }

        impl Value for $type {
            fn record(&self) -> Record {
                let $it = self;
                $record
            }
        }
    };
}

value!(Bucket, |it| expires: it.full_at_ms(), record: Record::Bucket(*it));
value!(Quota, |it| expires: it.period.end_ms() + QUOTA_GRACE_MS, record: Record::Quota(*it));
value!(Marks, |it| expires: Marks::expiry_ms(*it), record: Record::Marks(*it));
value!((Override, Box<str>), |it| expires: it.0.until_ms, record: Record::Override(it.clone().into()));
value!(Receipt, |it| expires: it.expiry_ms, record: Record::Receipt(*it));
