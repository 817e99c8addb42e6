//! The lists as lines. The bucket comes last, so that no length of it can hide an ID.

use std::cmp::Reverse;

use clap::ValueEnum;
use ratelimitly_host::{Busiest, Busy};

pub const HEAD: &str = "  REQ/S REQUESTS  REFUSED  ID                               BUCKET";

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Sort {
    #[default]
    Requests,
    Refused,
}

/// Its text is not yet escaped.
pub struct Line {
    pub text: String,
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Zone,
    Served,
    Refused,
}

impl Sort {
    pub fn apply(self, busiest: &mut Busiest) {
        let first = |busy: &Busy| if self == Self::Refused { busy.refused } else { 0 };
        for list in busiest.zones.values_mut() {
            list.sort_by_key(|busy| Reverse((first(busy), busy.requests)));
        }
    }
}

/// Each zone's name, and then up to so many `rows`.
pub fn lines(busiest: &Busiest, rows: usize) -> Vec<Line> {
    let mut lines = Vec::new();
    for (zone, list) in &busiest.zones {
        lines.push(Line { text: format!("zone {zone}"), kind: Kind::Zone });
        for Busy { bucket, id, requests, refused, per_second } in list.iter().take(rows) {
            lines.push(Line {
                text: format!("{per_second:7.1} {requests:8} {refused:8}  {id} {bucket}"),
                kind: if *refused > 0 { Kind::Refused } else { Kind::Served },
            });
        }
    }
    if lines.is_empty() {
        let text = "no zone has had a request in the last minute".into();
        lines.push(Line { text, kind: Kind::Served });
    }
    lines
}
