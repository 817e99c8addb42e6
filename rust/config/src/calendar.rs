//! `period` and `period_start`: where a quota's periods begin and end.

use jiff::civil::{DateTime, Time, datetime};
use jiff::fmt::temporal::{DateTimeParser, Pieces};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use ratelimitly_proto::Periods;

const A_START: &str = "a timestamp such as 2026-01-31T00:00:00Z or 2026-01-15T00:00[Europe/Paris]";

/// Each stands for its usual length in seconds, which is part of a quota's ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Minute = 60,
    Hour = 3600,
    Day = 86_400,
    Week = 604_800,
    Month = 2_629_746,
    Year = 31_556_952,
}

/// The start of any one period, as the clocks of its place show it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Start {
    local: DateTime,
    zone: TimeZone,
}

impl Unit {
    pub const NAMES: [(&str, Self); 6] = [
        ("minute", Self::Minute),
        ("hour", Self::Hour),
        ("day", Self::Day),
        ("week", Self::Week),
        ("month", Self::Month),
        ("year", Self::Year),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, unit)| *unit == self).map_or("", |(name, _)| name)
    }
}

impl Start {
    /// A Monday that is also the first of a year.
    pub const DEFAULT: Self = Self { local: datetime(2001, 1, 1, 0, 0, 0, 0), zone: TimeZone::UTC };

    /// With neither an offset nor a zone it is in UTC, and with no time it is at midnight.
    pub fn parse(text: &[u8]) -> Result<Self, &'static str> {
        let read = || -> Result<_, jiff::Error> {
            let pieces = Pieces::parse(text)?;
            // As it is written, even if the clocks skipped that time on that day.
            let local = pieces.date().to_datetime(pieces.time().unwrap_or(Time::MIN));
            Ok(match (pieces.to_time_zone()?, pieces.to_numeric_offset()) {
                (Some(zone), Some(_)) => Self {
                    local: DateTimeParser::new().parse_zoned_datetime(text)?.datetime(),
                    zone,
                },
                (Some(zone), None) => Self { local, zone },
                (None, offset) => {
                    Self { local, zone: offset.map_or(TimeZone::UTC, TimeZone::fixed) }
                }
            })
        };
        // Year 1 or 9999 is a database's way to say "not set".
        read().ok().filter(|start| (1970..2100).contains(&start.local.year())).ok_or(A_START)
    }

    /// The two periods that meet nearest to `now`.
    pub fn periods(&self, unit: Unit, now: Timestamp) -> Periods {
        let (now_s, bound) = (now.as_second(), |number| self.bound_s(unit, number));
        let mut number = (now_s - bound(0)).div_euclid(unit as i64);
        let (mut start_s, mut end_s) = (bound(number), bound(number + 1));
        while now_s < start_s {
            (number, start_s, end_s) = (number - 1, bound(number - 1), start_s);
        }
        while end_s <= now_s {
            (number, start_s, end_s) = (number + 1, end_s, bound(number + 2));
        }
        let bounds_s = match now_s - start_s < end_s - now_s {
            true => [bound(number - 1), start_s, end_s],
            false => [start_s, end_s, bound(number + 2)],
        };
        let on_the_wire = |seconds: i64| seconds.clamp(0, u32::MAX.into()) as u32;
        Periods::new(bounds_s.map(on_the_wire), on_the_wire(now_s))
    }

    /// When the period with this number begins. Each is counted from the start, so that a short
    /// month does not move the later ones. Minutes and hours pay no heed to daylight saving.
    fn bound_s(&self, unit: Unit, number: i64) -> i64 {
        let (span, seconds) = match unit {
            Unit::Minute | Unit::Hour => (Ok(Span::new()), number * unit as i64),
            Unit::Day => (Span::new().try_days(number), 0),
            Unit::Week => (Span::new().try_weeks(number), 0),
            Unit::Month => (Span::new().try_months(number), 0),
            Unit::Year => (Span::new().try_years(number), 0),
        };
        let time = span.and_then(|span| self.zone.to_timestamp(self.local.checked_add(span)?));
        // Only a clock that is thousands of years out leaves the calendar.
        time.map_or(number * unit as i64, |time| time.as_second() + seconds)
    }
}
