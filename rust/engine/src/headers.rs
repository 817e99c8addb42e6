//! The response headers that tell a client its quota.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Headers {
    #[default]
    Off,
    Ietf,
    Legacy,
}

/// What the headers say of one zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub zone: usize,
    pub limit: u32,
    pub window_s: u32,
    pub remaining: u32,
    /// The seconds until the bucket is full, under `retry_after refill`.
    pub full_s: Option<u32>,
    /// The seconds until it has one more token, likewise.
    pub more_s: Option<u32>,
    pub denied: bool,
}

type WriteParameters = fn(&Quota, &mut String);
type Number = fn(&Quota) -> u32;

/// Each is a list with a member for every zone.
const IETF: [(&str, WriteParameters); 2] = [
    ("RateLimit-Policy", |quota, list| {
        add_parameter(";q=", quota.limit, list);
        add_parameter(";w=", quota.window_s, list);
    }),
    ("RateLimit", |quota, list| {
        add_parameter(";r=", quota.remaining, list);
        if let Some(seconds) = quota.more_s {
            add_parameter(";t=", seconds, list);
        }
    }),
];

/// Each is of the tightest zone.
const LEGACY: [(&str, Number); 3] = [
    ("X-RateLimit-Limit", |quota| quota.limit),
    ("X-RateLimit-Remaining", |quota| quota.remaining),
    ("X-RateLimit-Reset", |quota| quota.full_s.unwrap_or(quota.window_s)),
];

impl Headers {
    pub const NAMES: [(&str, Self); 3] =
        [("off", Self::Off), ("ietf", Self::Ietf), ("legacy", Self::Legacy)];

    /// Gives `set` each header of this style, with no value if there is no quota. `zone_names` are
    /// in printable ASCII.
    pub fn write<E>(
        self,
        quotas: impl Iterator<Item = Quota> + Clone,
        zone_names: &[String],
        scratch: &mut String,
        mut set: impl FnMut(&'static str, Option<&str>) -> Result<(), E>,
    ) -> Result<(), E> {
        match self {
            Self::Off => Ok(()),
            Self::Ietf => {
                // A zone that has tokens must not seem to ask for a longer wait than `Retry-After`.
                let denied = quotas.clone().filter(|quota| quota.denied);
                let longest_s = denied.filter_map(|quota| quota.more_s).max().unwrap_or(u32::MAX);
                IETF.into_iter().try_for_each(|(name, add_parameters)| {
                    scratch.clear();
                    for mut quota in quotas.clone() {
                        quota.more_s.take_if(|seconds| *seconds > longest_s);
                        start_member(&zone_names[quota.zone], scratch);
                        add_parameters(&quota, scratch);
                    }
                    set(name, Some(&scratch[..]).filter(|list| !list.is_empty()))
                })
            }
            Self::Legacy => {
                let (tightest, mut digits) = (tightest(quotas), itoa::Buffer::new());
                LEGACY.into_iter().try_for_each(|(name, number)| {
                    set(name, tightest.map(|quota| digits.format(number(&quota))))
                })
            }
        }
    }
}

/// A zone that denied, then the one with least left, then the longest window.
fn tightest(quotas: impl Iterator<Item = Quota>) -> Option<Quota> {
    quotas.min_by_key(|quota| (!quota.denied, quota.remaining, Reverse(quota.window_s)))
}

/// Adds a zone's name to a list, as a string of a structured field.
fn start_member(name: &str, list: &mut String) {
    list.push_str(if list.is_empty() { "\"" } else { ", \"" });
    for character in name.chars() {
        if matches!(character, '"' | '\\') {
            list.push('\\');
        }
        list.push(character);
    }
    list.push('"');
}

fn add_parameter(key: &str, value: u32, list: &mut String) {
    list.push_str(key);
    list.push_str(itoa::Buffer::new().format(value));
}
