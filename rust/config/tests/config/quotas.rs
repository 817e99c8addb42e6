//! `quota`, `period`, `period_start`, `ban` and `refund`.

use std::path::Path;

use jiff::Timestamp;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_config::syntax::Document;
use ratelimitly_config::{Config, Start, Unit};
use ratelimitly_proto::{ApiKey, Auth, Period, Periods, Resource};

const OWN: &str = "ratelimitly_server 127.0.0.1:7080;";

fn problem(server: &str, zone: &str) -> Option<String> {
    let key = ApiKey::spell_local(Auth::Aes, 1, &[1; 32]);
    let text =
        format!("ratelimitly_auth_key {}; {server} ratelimitly_zone z bucket=b {zone};", *key);
    let document = Document::parse(Path::new("test.conf"), text.into_bytes().into()).unwrap();
    Config::from_document(&document).err().map(|problem| problem.to_string())
}

fn period(start: &str, unit: Unit, now: &str) -> [String; 2] {
    let start =
        if start.is_empty() { Start::DEFAULT } else { Start::parse(start.as_bytes()).unwrap() };
    let Period { start_s, end_s } =
        start.periods(unit, format!("{now}Z").parse().unwrap()).current();
    [start_s, end_s]
        .map(|seconds| Timestamp::from_second(seconds.into()).unwrap().to_string()[..16].into())
}

#[test]
fn periods_follow_the_calendar() {
    use Unit::*;
    let (last, paris, night) = (
        "2026-01-31T00:00:00Z",
        "2026-01-15T00:00[Europe/Paris]",
        "2026-03-29T02:30[Europe/Paris]",
    );
    #[rustfmt::skip]
    let cases = [
        ("", Minute, "2028-05-05T10:20:59", "2028-05-05T10:20", "2028-05-05T10:21"),
        ("", Hour, "2028-05-05T10:00", "2028-05-05T10:00", "2028-05-05T11:00"),
        ("", Day, "2028-02-29T23:59:59", "2028-02-29T00:00", "2028-03-01T00:00"),
        ("", Week, "2028-05-07T23:00", "2028-05-01T00:00", "2028-05-08T00:00"),
        ("", Month, "2028-12-31T23:00", "2028-12-01T00:00", "2029-01-01T00:00"),
        (last, Month, "2027-02-27T12:00", "2027-01-31T00:00", "2027-02-28T00:00"),
        (last, Month, "2027-03-30T12:00", "2027-02-28T00:00", "2027-03-31T00:00"),
        (last, Month, "2028-02-28T12:00", "2028-01-31T00:00", "2028-02-29T00:00"),
        (last, Month, "2025-05-01T12:00", "2025-04-30T00:00", "2025-05-31T00:00"),
        (last, Week, "2028-05-07T23:00", "2028-05-06T00:00", "2028-05-13T00:00"),
        ("2028-02-29", Month, "2029-03-01T00:00", "2029-02-28T00:00", "2029-03-29T00:00"),
        ("2026-01-01T00:00+05:30", Month, "2028-03-31T20:00", "2028-03-31T18:30", "2028-04-30T18:30"),
        ("2026-01-01 00:00:00+05:30", Hour, "2028-03-31T20:00", "2028-03-31T19:30", "2028-03-31T20:30"),
        ("2026-01-14T23:00Z[Europe/Paris]", Month, "2028-07-01T00:00", "2028-06-14T22:00", "2028-07-14T22:00"),
        (paris, Day, "2028-03-26T12:00", "2028-03-25T23:00", "2028-03-26T22:00"),
        (paris, Day, "2028-10-29T12:00", "2028-10-28T22:00", "2028-10-29T23:00"),
        (paris, Hour, "2028-10-29T01:30", "2028-10-29T01:00", "2028-10-29T02:00"),
        // A time that the clocks skip, and one that they show twice.
        (night, Day, "2028-03-26T12:00", "2028-03-26T01:30", "2028-03-27T00:30"),
        (night, Day, "2028-10-29T01:45", "2028-10-29T00:30", "2028-10-30T01:30"),
    ];
    for (start, unit, now, from, until) in cases {
        assert_eq!(period(start, unit, now), [from, until], "{start} {unit:?} at {now}");
    }
}

#[test]
fn a_store_whose_clock_is_up_to_30_s_off_finds_its_own_period_among_a_hosts() {
    let mut rng = StdRng::seed_from_u64(1);
    let zones = ["UTC", "Europe/Paris", "America/Santiago", "Australia/Lord_Howe", "Pacific/Apia"];
    for _ in 0..3000 {
        let (day, hour) = (rng.random_range(1..=31), rng.random_range(0..24));
        let start = format!(
            "2026-01-{day:02}T{hour:02}:30:17[{}]",
            zones[rng.random_range(0..zones.len())]
        );
        let (start, unit) =
            (Start::parse(start.as_bytes()).unwrap(), Unit::NAMES[rng.random_range(0..5)].1);
        let at = |now_s: u32| start.periods(unit, Timestamp::from_second(now_s.into()).unwrap());
        let near_s = at(rng.random_range(1_700_000_000..2_100_000_000)).current().end_s;
        let host_s = near_s - 60 + rng.random_range(0..120);
        let store_s = host_s - 29 + rng.random_range(0..=58);
        assert_eq!(
            at(host_s).at(u64::from(store_s) * 1000),
            Some(at(store_s).current()),
            "{start:?} {unit:?} {host_s}"
        );
    }
}

#[test]
fn a_start_that_is_no_timestamp_is_refused() {
    for text in [
        "",
        "soon",
        "1767225600",
        "2026-02-30",
        "2026-01-15T00:00[Mars/Olympus]",
        "2026-01-15T00:00+09:00[Europe/Paris]",
        "0001-01-01",
    ] {
        assert!(Start::parse(text.as_bytes()).is_err(), "{text}");
    }
}

/// It names stored counts, so it must never change. Python's hashlib gave the same.
#[test]
fn a_quotas_id_is_made_of_its_bucket_and_its_unit_alone() {
    for (size, periods) in [(5, Periods::new([0, 60, 120], 0)), (0, Periods::new([7, 8, 9], 8))] {
        let id = Resource::quota(b"plan|acme", Unit::Month as u32, size, periods, 1).id;
        assert_eq!(id.to_string(), "1e032ea7d466ba3a7186153a9d807930");
    }
}

#[test]
fn what_would_be_inexact_or_cannot_be_honoured_is_refused_at_load() {
    let embedded = "ratelimitly_server embedded;";
    for (server, zone, expected) in [
        (OWN, "quota=5", "needs a period"),
        (OWN, "quota=5 period=decade", "minute"),
        (OWN, "quota=-5 period=day", "quota"),
        (OWN, "quota=5 period=day period_start=Monday", "a timestamp such as"),
        (OWN, "quota=5 period=day rate=1r/s", "cannot stand beside quota"),
        (OWN, "quota=5 period=day burst=3", "cannot stand beside quota"),
        (OWN, "rate=1r/s period=day", "belongs to a quota"),
        (OWN, "quota=5 period=day credit=1", "beside quota, which it would make inexact"),
        (OWN, "rate=1r/s ban=1m credit=1", "beside ban"),
        (OWN, "rate=1r/s final_cost=$a refund=on credit=1", "beside refund"),
        (OWN, "rate=1r/s ban=1m lease=1s", "could have a client banned within its limit"),
        (OWN, "quota=5 period=day cost=0 final_cost=$a", "use cost=1 with refund=on"),
        (OWN, "rate=1r/s refund=on", "needs a final_cost"),
        (embedded, "quota=5 period=day", "quota needs a state file"),
        (
            "",
            "quota=5 period=day",
            "quota is unknown to the RateLimitly service; run `ratelimitly serve`",
        ),
        ("", "rate=1r/s ban=1m", "ban is unknown to the RateLimitly service"),
        ("", "rate=1r/s final_cost=$a refund=on", "or to embedded"),
    ] {
        let found = problem(server, zone).unwrap_or_default();
        assert!(found.contains(expected), "{zone}: {found}");
    }
    assert_eq!(
        problem(
            OWN,
            "quota=0 period=day lease=1s cache=2s final_cost=$a refund=on local_rate=1r/s"
        ),
        None
    );
    assert_eq!(problem(embedded, "rate=1r/s final_cost=$a refund=on ban=1h"), None);
    assert_eq!(problem("", "rate=1r/s refund=off"), None);
}
