//! The small grammars of values.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use bstr::ByteSlice;
use ratelimitly_host::Memory;
use ratelimitly_proto::{Rate, Schedule};

/// Parses bytes, or says what they should have been.
pub(crate) type Grammar<T> = fn(&[u8]) -> Result<T, &'static str>;

#[derive(Clone, Debug)]
pub enum Address {
    Embedded,
    Ip(SocketAddr),
    Host(String, u16),
}

/// Digits and nothing else: no sign, no spaces.
pub(crate) fn decimal<T: FromStr>(text: &[u8]) -> Option<T> {
    text.iter().all(u8::is_ascii_digit).then(|| parse(text))?
}

/// A rate that is written in a configuration, where zero can only be a slip.
pub fn rate(text: &[u8]) -> Result<Rate, &'static str> {
    rate_or_zero(text).and_then(|rate| if rate.limit > 0 { Ok(rate) } else { Err(A_RATE) })
}

/// A rate that comes with a request. Zero admits nothing, as for a customer who is suspended.
pub(crate) fn rate_or_zero(text: &[u8]) -> Result<Rate, &'static str> {
    let read = || {
        let (limit, period) = text.split_once_str("r/")?;
        let (unit, count) = period.split_last()?;
        let unit_ms = match unit {
            b's' => SECOND,
            b'm' => MINUTE,
            b'h' => HOUR,
            _ => return None,
        };
        let count: u32 = if count.is_empty() { 1 } else { decimal(count)? };
        Some(Rate { limit: decimal(limit)?, window_ms: count.max(1).checked_mul(unit_ms)? })
    };
    read().ok_or(match text.last() {
        Some(b'd' | b'w') if text.contains_str("r/") => {
            "a rate: a window is in s, m or h, so write r/24h for a day and r/168h for a week"
        }
        _ => A_RATE,
    })
}

/// A duration in milliseconds, as nginx reads one.
pub fn duration(text: &[u8]) -> Result<u32, &'static str> {
    (long_duration(text).ok().and_then(|ms| ms.try_into().ok()))
        .ok_or("a duration such as 250ms, 30s or 1m30s (from 1ms to 4294967295ms)")
}

/// The same, of up to ten years.
pub fn long_duration(text: &[u8]) -> Result<u64, &'static str> {
    milliseconds(text)
        .filter(|ms| (1..=3650 * u64::from(DAY)).contains(ms))
        .ok_or("a duration such as 30m, 12h or 7d (from 1ms to 3650d)")
}

/// The size of host memory in bytes, as nginx reads a size.
pub(crate) fn memory(text: &[u8]) -> Result<usize, &'static str> {
    let (digits, shift) = match text.split_last() {
        Some((b'k' | b'K', digits)) => (digits, 10),
        Some((b'm' | b'M', digits)) => (digits, 20),
        Some((b'g' | b'G', digits)) => (digits, 30),
        _ => (text, 0),
    };
    let bytes = decimal::<usize>(digits).and_then(|number| number.checked_mul(1 << shift));
    bytes
        .filter(|bytes| (Memory::MIN_SIZE..=Memory::MAX_SIZE).contains(bytes))
        .ok_or("a size such as 32m (from 1m to 16g)")
}

/// A number too large for any bucket is the largest cost, so that it is refused like one.
pub(crate) fn tokens(text: &[u8]) -> Result<u32, &'static str> {
    let is_number = !text.is_empty() && text.iter().all(u8::is_ascii_digit);
    is_number.then(|| decimal(text).unwrap_or(u32::MAX)).ok_or("a whole number")
}

pub(crate) fn cost(text: &[u8]) -> Result<u32, &'static str> {
    tokens(text).ok().filter(|&cost| cost > 0).ok_or("a whole number above 0")
}

pub(crate) fn final_cost(text: &[u8]) -> Result<Option<u32>, &'static str> {
    (!text.is_empty()).then(|| tokens(text)).transpose()
}

pub(crate) fn quota(text: &[u8]) -> Result<u32, &'static str> {
    decimal(text).ok_or("a whole number from 0 to 4294967295")
}

pub(crate) fn schedule(text: &[u8]) -> Result<Schedule, &'static str> {
    let mut parts = text.split_str(":");
    let kind = parts.next();
    match (kind, parts.map(decimal).collect::<Option<Vec<u32>>>().as_deref()) {
        (Some(b"fixed"), Some(&[units])) => Ok(Schedule::Fixed(units)),
        (Some(b"linear"), Some(&[initial, step, max])) => {
            Ok(Schedule::Linear { initial, step, max })
        }
        (Some(b"exponential"), Some(&[initial, factor, max])) => {
            Ok(Schedule::Exponential { initial, factor, max })
        }
        _ => Err("fixed:UNITS, linear:INITIAL:STEP:MAX or exponential:INITIAL:FACTOR:MAX"),
    }
}

pub(crate) fn ip(text: &[u8]) -> Result<IpAddr, &'static str> {
    match text {
        [b'[', inner @ .., b']'] => parse(inner).map(IpAddr::V6),
        _ => parse(text),
    }
    .ok_or("an IPv4 or IPv6 address")
}

pub fn server(text: &[u8]) -> Result<Address, &'static str> {
    if text == b"embedded" {
        return Ok(Address::Embedded);
    }
    let host_and_port = || {
        let (host, port) = text.rsplit_once_str(":")?;
        let port = decimal(port).filter(|&port| port != 0)?;
        Some(Address::Host(host_name(host)?, port))
    };
    ip_and_port(text).map(Address::Ip).or_else(host_and_port).ok_or(
        "an IP address and a port, or a host name and a port, such as [::1]:7080 or limits:7080, or embedded",
    )
}

fn ip_and_port(text: &[u8]) -> Option<SocketAddr> {
    parse(text).filter(|address: &SocketAddr| address.port() != 0)
}

/// Compose allows `_` in a service's name. A last label of digits is a mistyped address.
fn host_name(text: &[u8]) -> Option<String> {
    let is_label = |label: &[u8]| {
        (1..=63).contains(&label.len())
            && !label.starts_with(b"-")
            && label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
    };
    let name = text.strip_suffix(b".").unwrap_or(text);
    let is_numeric = name.rsplit_str(".").next()?.iter().all(u8::is_ascii_digit);
    (name.len() <= 253 && name.split_str(".").all(is_label) && !is_numeric).then(|| parse(text))?
}

pub(crate) fn name_server(text: &[u8]) -> Result<SocketAddr, &'static str> {
    ip_and_port(text)
        .or_else(|| ip(text).ok().map(|ip| (ip, 53).into()))
        .ok_or("an IP address with an optional port, such as 127.0.0.1:5353 or [::1]")
}

const A_RATE: &str =
    "a rate such as 100r/s, 5r/10m or 1000r/h (1 to 4294967295 requests, in at most 1193h)";

const SECOND: u32 = 1000;
const MINUTE: u32 = 60 * SECOND;
const HOUR: u32 = 60 * MINUTE;
const DAY: u32 = 24 * HOUR;

fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    text.to_str().ok()?.parse().ok()
}

fn milliseconds(mut text: &[u8]) -> Option<u64> {
    const UNITS: [(&str, u32); 6] =
        [("ms", 1), ("s", SECOND), ("m", MINUTE), ("h", HOUR), ("d", DAY), ("w", 7 * DAY)];
    let (mut total, mut previous) = (0u64, u32::MAX);
    while !text.is_empty() {
        let (digits, rest) = text.split_at(text.iter().take_while(|b| b.is_ascii_digit()).count());
        let (scale, rest) = match UNITS.iter().find(|(unit, _)| rest.starts_with_str(unit)) {
            Some(&(unit, scale)) if scale < previous => (scale, &rest[unit.len()..]),
            // A last number with no unit is seconds; spaces may trail it where seconds may stand.
            None if rest.is_empty() => (SECOND, rest),
            None if previous > SECOND && rest.iter().all(|&b| b == b' ') => (SECOND, rest),
            _ => return None,
        };
        total = total.checked_add(decimal::<u64>(digits)?.checked_mul(scale.into())?)?;
        previous = scale;
        text = &rest[rest.iter().take_while(|&&b| b == b' ').count()..];
    }
    Some(total)
}
