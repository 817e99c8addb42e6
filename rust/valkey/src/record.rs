//! All that the store keeps under a bucket's ID. Its bytes are a stored format, which lua/records.lua
//! reads and writes too.
//!
//! Each part that it has is a letter and its fields, little-endian. `d` is a double, since the
//! script has no other numbers, and times are Unix milliseconds by the store's clock.
//!
//! | Part | Fields |
//! |---|---|
//! | `b`, its bucket | `u32` limit, `u32` window, `d` tokens used, `u32` parts of another, `d` updated |
//! | `q`, its quota | `u32` start and `u32` end in seconds, `u32` limit, `d` used, `d` top-up, `u32` generation |
//! | `m`, its marks | `d` banned until, `d` kept until, `d` reset, `u32` top-up |
//! | `o`, its override | `d` until, then [the effect and the note](write_effect) |
//! | `r`, the override's bucket | As `b` |

use bytes::{Buf, BufMut};
use ratelimitly_proto::{Effect, Period, Rate};
use ratelimitly_server::QUOTA_GRACE_MS;
use ratelimitly_store::{Bucket, Marks, Override, Quota};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Record {
    pub bucket: Option<Bucket>,
    pub quota: Option<Quota>,
    pub marks: Option<Marks>,
    pub overridden: Option<Override>,
    pub note: String,
}

/// Reads what the script has packed.
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl Record {
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (mut record, mut it) = (Self::default(), Reader(bytes));
        while let Some(tag) = it.byte() {
            match tag {
                b'b' => record.bucket = Some(it.bucket()?),
                b'q' => {
                    let (period, limit) =
                        (Period { start_s: it.u32()?, end_s: it.u32()? }, it.u32()?);
                    let (used, top_up, generation) = (it.double()?, it.double()?, it.u32()?);
                    record.quota = Some(Quota { period, limit, used, top_up, generation });
                }
                b'm' => {
                    let (banned_until_ms, kept_until_ms) = (it.double()?, it.double()?);
                    let (reset_ms, top_up) = (it.double()?, it.u32()?);
                    record.marks = Some(Marks { banned_until_ms, kept_until_ms, reset_ms, top_up });
                }
                b'o' => {
                    let (until_ms, kind, rate) = (it.double()?, it.byte()?, it.rate()?);
                    let effect = *[Effect::Block, Effect::Allow, Effect::Rate(rate)]
                        .get(usize::from(kind))?;
                    record.overridden = Some(Override { until_ms, effect, bucket: None });
                    record.note = str::from_utf8(it.sized()?).ok()?.into();
                }
                b'r' => record.overridden.as_mut()?.bucket = Some(it.bucket()?),
                _ => return None,
            }
        }
        Some(record)
    }

    pub fn write(&self) -> Vec<u8> {
        let mut out = Vec::new();
        write_bucket(b'b', self.bucket, &mut out);
        if let Some(Quota { period, limit, used, top_up, generation }) = self.quota {
            out.push(b'q');
            write_u32s([period.start_s, period.end_s, limit], &mut out);
            write_doubles([used, top_up], &mut out);
            out.put_u32_le(generation);
        }
        if let Some(marks) = self.marks {
            out.push(b'm');
            write_doubles([marks.banned_until_ms, marks.kept_until_ms, marks.reset_ms], &mut out);
            out.put_u32_le(marks.top_up);
        }
        if let Some(Override { until_ms, effect, bucket }) = self.overridden {
            out.push(b'o');
            write_doubles([until_ms], &mut out);
            write_effect(effect, &self.note, &mut out);
            write_bucket(b'r', bucket, &mut out);
        }
        out
    }

    /// Drops the parts that have expired, and returns when the rest will have.
    pub fn keep_live(&mut self, now_ms: u64) -> u64 {
        fn keep<T: Copy>(part: &mut Option<T>, now_ms: u64, expiry_ms: fn(T) -> u64) -> u64 {
            *part = part.filter(|&part| now_ms < expiry_ms(part));
            part.map_or(0, expiry_ms)
        }
        keep(&mut self.bucket, now_ms, Bucket::full_at_ms)
            .max(keep(&mut self.quota, now_ms, |it| it.period.end_ms() + QUOTA_GRACE_MS))
            .max(keep(&mut self.marks, now_ms, Marks::expiry_ms))
            .max(keep(&mut self.overridden, now_ms, |it| it.until_ms))
    }
}

impl<'a> Reader<'a> {
    pub fn byte(&mut self) -> Option<u8> {
        self.0.try_get_u8().ok()
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.0.try_get_u32_le().ok()
    }

    pub fn double(&mut self) -> Option<u64> {
        Some(self.0.try_get_f64_le().ok()? as u64)
    }

    /// Bytes that follow their number.
    pub fn sized(&mut self) -> Option<&'a [u8]> {
        let size = self.0.try_get_u16_le().ok()?;
        self.0.split_off(..size.into())
    }

    fn rate(&mut self) -> Option<Rate> {
        Some(Rate { limit: self.u32()?, window_ms: self.u32()? })
    }

    fn bucket(&mut self) -> Option<Bucket> {
        let (rate, tokens, parts) = (self.rate()?, self.double()?, self.u32()?);
        Bucket::new(
            rate,
            tokens.saturating_mul(rate.window_ms.into()).saturating_add(parts.into()),
            self.double()?,
        )
    }
}

/// A byte, which is 0 to block, 1 to allow and 2 for a rate; a `u32` limit and window; and the
/// note after its size as a `u16`.
pub(crate) fn write_effect(effect: Effect, note: &str, out: &mut Vec<u8>) {
    let (kind, rate) = match effect {
        Effect::Block => (0, Rate::default()),
        Effect::Allow => (1, Rate::default()),
        Effect::Rate(rate) => (2, rate),
    };
    out.push(kind);
    write_u32s([rate.limit, rate.window_ms], out);
    out.put_u16_le(note.len() as u16);
    out.extend(note.as_bytes());
}

pub(crate) fn write_u32s<const N: usize>(numbers: [u32; N], out: &mut Vec<u8>) {
    numbers.into_iter().for_each(|number| out.put_u32_le(number));
}

pub(crate) fn write_doubles<const N: usize>(numbers: [u64; N], out: &mut Vec<u8>) {
    numbers.into_iter().for_each(|number| out.put_f64_le(number as f64));
}

fn write_bucket(tag: u8, bucket: Option<Bucket>, out: &mut Vec<u8>) {
    let Some((Rate { limit, window_ms }, spent, updated_ms)) = bucket.map(Bucket::parts) else {
        return;
    };
    out.push(tag);
    write_u32s([limit, window_ms], out);
    write_doubles([spent / u64::from(window_ms)], out);
    out.put_u32_le((spent % u64::from(window_ms)) as u32);
    write_doubles([updated_ms], out);
}
