//! The times in a log.

use bstr::ByteSlice;
use jiff::Timestamp;

/// The variables that may hold a line's time, the most precise first.
pub const NAMES: [&str; 6] =
    ["msec", "time_iso8601", "time_local", "time", "timestamp", "@timestamp"];

/// The year 2100.
const END_MS: u64 = 4_102_444_800_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time {
    pub unix_ms: u64,
    /// The log tells only the second.
    pub is_whole: bool,
}

/// Keeps the latest time, which the next line mostly has too.
#[derive(Default)]
pub struct Times {
    text: Vec<u8>,
    time: Option<Time>,
}

impl Times {
    /// Takes any of nginx's three spellings, or a number of milliseconds.
    pub fn parse(&mut self, text: &[u8]) -> Option<Time> {
        if self.text != text {
            text.clone_into(&mut self.text);
            self.time = parse(text).filter(|time| time.unix_ms < END_MS);
        }
        self.time
    }
}

/// Of seconds such as `0.012`.
pub fn milliseconds(text: &[u8]) -> Option<u64> {
    let seconds: f64 = text.to_str().ok()?.parse().ok()?;
    (seconds >= 0.0).then(|| (seconds * 1e3).round() as u64)
}

fn parse(text: &[u8]) -> Option<Time> {
    let is_whole = !text.contains(&b'.');
    let unix_ms = match milliseconds(text) {
        Some(us) if us >= END_MS * 100 => {
            return Some(Time { unix_ms: us / 1000, is_whole: false });
        }
        Some(ms) => ms,
        None => {
            let time = Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text).ok();
            time.or_else(|| text.to_str().ok()?.parse().ok())?.as_millisecond().try_into().ok()?
        }
    };
    // A smaller number is some other field.
    (unix_ms >= 100_000_000_000).then_some(Time { unix_ms, is_whole })
}
