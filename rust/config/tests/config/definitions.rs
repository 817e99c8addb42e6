//! Zones, trackers, guards and groups.

use ratelimitly_config::{Config, Dynamic, Invalid, Source};
use ratelimitly_proto::{Rate, TrackerSettings};

use crate::support::*;

/// A definition named `x` in both spellings, from its `name=value` arguments.
fn define(kind: &str, arguments: &[&str]) -> (String, String) {
    let pairs = arguments.iter().map(|argument| argument.split_once('=').unwrap());
    let members: Vec<_> = pairs
        .map(|(name, value)| match value.parse::<i64>() {
            Ok(number) if !["ttl", "threshold", "rate"].contains(&name) => {
                format!("{name:?}: {number}")
            }
            _ => format!("{name:?}: {value:?}"),
        })
        .collect();
    let words: Vec<_> = arguments.iter().map(|argument| format!("{argument:?}")).collect();
    (
        format!("ratelimitly_{kind} x {};", words.join(" ")),
        format!(r#""{kind}s": {{"x": {{{}}}}}"#, members.join(", ")),
    )
}

fn defined(base: Both, kind: &str, arguments: &[&str]) -> Config {
    let (directives, members) = define(kind, arguments);
    both((&format!("{}{directives}", base.0), &format!("{}{members}", base.1)))
}

/// Each case is the arguments, the faulty one if there is one, and the cause.
fn refuses(base: Both, kind: &str, cases: &[(&[&str], &str, &str)]) {
    for (arguments, faulty, cause) in cases {
        let (directives, members) = define(kind, arguments);
        let path = format!("{kind}s.x.{faulty}");
        both_refused(base, &[(&directives, &members, path.trim_end_matches('.'), cause)]);
    }
}

const NONE: Both = ("", "");
const TRACKED: Both =
    ("ratelimitly_tracker t service=s;", r#""trackers": {"t": {"service": "s"}},"#);

#[test]
fn a_zone_has_the_id_that_rl_nginx_pins_and_costs_one_token() {
    let (bucket, rate) = ("bucket=boundary:known-bucket", "rate=10000r/s");
    for arguments in [[bucket, rate], [rate, bucket]] {
        let zone = defined(NONE, "zone", &arguments).zones.remove(0);
        let block = zone.fixed.unwrap();
        assert_eq!(block.id.to_string(), "98300f8a73dd010d75b92ce8d2298cc7");
        assert_eq!((block.tokens, zone.local_rate, zone.invalid), (1, None, None));
    }
}

#[test]
fn a_zone_takes_our_additions() {
    let arguments = ["bucket=b", "rate=1r/s", "cost=65535", "local_rate=5r/m", "invalid=skip"];
    let zone = defined(NONE, "zone", &arguments).zones.remove(0);
    assert_eq!((zone.fixed.unwrap().tokens, zone.invalid), (65535, Some(Invalid::Skip)));
    assert_eq!(zone.local_rate, Some(Dynamic::Fixed(Rate { limit: 5, window_ms: 60_000 })));
}

#[test]
fn rates() {
    for (rate, limit, window_ms) in [
        ("10r/s", 10, 1000),
        ("100r/2s", 100, 2000),
        ("1r/0s", 1, 1000),
        ("007r/01m", 7, 60_000),
        ("4294967295r/h", u32::MAX, 3_600_000),
        ("1r/4294967s", 1, 4_294_967_000),
        ("1r/71582m", 1, 4_294_920_000),
        ("1r/1193h", 1, 4_294_800_000),
    ] {
        let config = defined(NONE, "zone", &["bucket=b", &format!("rate={rate}")]);
        assert_eq!(config.zones[0].limit.fixed_rate(), Some(Rate { limit, window_ms }));
    }
    #[rustfmt::skip]
    let faulty = [
        "", "10", "r/s", "0r/s", "4294967296r/s", "+1r/s", "-1r/s", "1.5r/s", "1 r/s", "1r/s ", "1/s", "1R/S",
        "1r/", "1r/5", "1r/ms", "1r/d", "1r/+2s", "1r/4294968s", "1r/71583m", "1r/1194h",
    ];
    for rate in faulty {
        refuses(NONE, "zone", &[(&["bucket=b", &format!("rate={rate}")], "rate", "is not a rate")]);
    }
}

#[test]
fn durations() {
    for (duration, ms) in [
        ("1", 1000),
        ("1ms", 1),
        ("1m30s", 90_000),
        ("1m30", 90_000),
        ("1h 30m", 5_400_000),
        ("0s5ms", 5),
        ("1w1d1h1m1s1ms", 694_861_001),
        ("4294967295ms", u32::MAX),
    ] {
        let tracker = defined(NONE, "tracker", &["service=s", &format!("ttl={duration}")]);
        let guard = defined(TRACKED, "guard", &["tracker=t", &format!("threshold={duration}")]);
        assert_eq!(
            (tracker.trackers[0].settings.ttl_ms, guard.guards[0].threshold_ms.fixed()),
            (ms, Some(ms))
        );
    }
    for duration in [
        "",
        "0",
        "0ms",
        "ms",
        "1s1m",
        "1s1s",
        "1.5s",
        "-1s",
        "1y",
        "1M",
        "1 s",
        "1S",
        "4294967296ms",
        "4294968",
        "8w",
    ] {
        refuses(
            NONE,
            "tracker",
            &[(&["service=s", &format!("ttl={duration}")], "ttl", "is not a duration")],
        );
        refuses(
            TRACKED,
            "guard",
            &[(&["tracker=t", &format!("threshold={duration}")], "threshold", "is not a duration")],
        );
    }
}

#[test]
fn refuses_faulty_zones() {
    let long = format!("bucket={}", "x".repeat(1025));
    defined(NONE, "zone", &[&long[..long.len() - 1], "rate=1r/s"]);
    #[rustfmt::skip]
    refuses(NONE, "zone", &[
        (&["rate=1r/s"], "", "\"bucket\" is missing"),
        (&["bucket=b"], "", "\"rate\" is missing"),
        (&["bucket=", "rate=1r/s"], "bucket", "must not be empty"),
        (&[&long, "rate=1r/s"], "bucket", "is 1025 bytes; the limit is 1024"),
        (&["bucket=a$", "rate=1r/s"], "bucket", "without a variable name"),
        (&["bucket=${}", "rate=1r/s"], "bucket", "without a variable name"),
        (&["bucket=b", "rate=${a"], "rate", "without its \"}\""),
        (&["bucket=b", "rate=1r/s", "brust=5"], "", "unknown setting \"brust\""),
        (&["bucket=b", "rate=1r/s", "cost=0"], "cost", "unless the zone has a final_cost"),
        (&["bucket=b", "rate=1r/s", "cost=4294967296"], "cost", "to 4294967295"),
        (&["bucket=b", "rate=1r/s", "final_cost=some"], "final_cost", "to 4294967295"),
        (&["bucket=b", "rate=1r/s", "local_rate=fast"], "local_rate", "is not a rate"),
        (&["bucket=b", "rate=1r/s", "invalid=allow"], "invalid", "fail, deny, skip"),
    ]);
}

#[test]
fn tracker_settings_and_their_defaults() {
    let v1 = ("ratelimitly_auth_key KEY;", r#""auth_key": "KEY","#);
    let v2 = (
        "ratelimitly_auth_key KEY; ratelimitly_protocol 2;",
        r#""auth_key": "KEY", "protocol": 2,"#,
    );
    let all = [
        "service=s",
        "ttl=5s",
        "max_samples=4294967295",
        "buffer_size=7",
        "min_sample_threshold=0",
        "source=upstream",
    ];
    for (base, arguments, (ttl_ms, max_samples, buffer_size, min_samples), source) in [
        (v1, &all[..1], (30_000, 128, Some(32), 8), Source::Request),
        (v2, &all[..1], (30_000, 128, None, 8), Source::Request),
        (v1, &all[..], (5000, u32::MAX, Some(7), 0), Source::Upstream),
    ] {
        let tracker = defined(base, "tracker", arguments).trackers.remove(0);
        let settings = TrackerSettings { ttl_ms, max_samples, buffer_size, min_samples };
        assert_eq!(
            (tracker.settings, tracker.fixed.unwrap().settings, tracker.source),
            (settings, settings, source)
        );
    }
    refuses(
        v2,
        "tracker",
        &[(&["service=s", "buffer_size=7"], "", "does not exist in protocol 2")],
    );
}

#[test]
fn refuses_faulty_trackers_and_guards() {
    let long = format!("service={}", "x".repeat(1025));
    defined(NONE, "tracker", &[&long[..long.len() - 1]]);
    #[rustfmt::skip]
    refuses(NONE, "tracker", &[
        (&["ttl=1s"], "", "\"service\" is missing"),
        (&["service="], "service", "must not be empty"),
        (&[&long], "service", "is 1025 bytes; the limit is 1024"),
        (&["service=s", "max_samples=0"], "max_samples", "from 1 to 4294967295"),
        (&["service=s", "max_samples=4294967296"], "max_samples", "from 1 to 4294967295"),
        (&["service=s", "buffer_size=0"], "buffer_size", "from 1 to 4294967295"),
        (&["service=s", "buffer_size=4294967296"], "buffer_size", "from 1 to 4294967295"),
        (&["service=s", "min_sample_threshold=-1"], "min_sample_threshold", "from 0 to 4294967295"),
        (&["service=s", "min_sample_threshold=4294967296"], "min_sample_threshold", "from 0 to"),
        (&["service=s", "source=client"], "source", "request, upstream"),
        (&["service=s", "max_sample=1"], "", "did you mean \"max_samples\"?"),
    ]);
    #[rustfmt::skip]
    refuses(TRACKED, "guard", &[
        (&["threshold=1s"], "", "\"tracker\" is missing"),
        (&["tracker=t"], "", "\"threshold\" is missing"),
        (&["tracker=", "threshold=1s"], "tracker", "must not be empty"),
        (&["tracker=T", "threshold=1s"], "tracker", "no tracker \"T\" is defined"),
        (&["tracker=t", "threshold=1s", "ttl=1s"], "", "unknown setting \"ttl\""),
    ]);
}

#[test]
fn refuses_faulty_names_and_groups() {
    #[rustfmt::skip]
    both_refused(BASE, &[
        ("ratelimitly_zone a=b bucket=b rate=1r/s;", r#""zones": {"a=b": {"bucket": "b", "rate": "1r/s"}}"#, "zones.a=b", "without \"=\""),
        ("ratelimitly_tracker a=b service=s;", r#""trackers": {"a=b": {"service": "s"}}"#, "trackers.a=b", "without \"=\""),
        ("ratelimitly_tracker off service=s;", r#""trackers": {"off": {"service": "s"}}"#, "trackers.off", "is reserved"),
        ("ratelimitly_guard a=b tracker=t threshold=1;", r#""guards": {"a=b": {"tracker": "t", "threshold": "1"}}"#, "guards.a=b", "without \"=\""),
        ("ratelimitly_group zone=a;", r#""groups": {"a=b": ["a"]}"#, "groups.a=b", "without \"=\""),
        ("ratelimitly_group '' zone=a;", r#""groups": {"": ["a"]}"#, "groups.", "not empty"),
        ("ratelimitly_group x;", r#""groups": {"x": []}"#, "groups.x", "needs at least one zone"),
        ("ratelimitly_group x zone=;", r#""groups": {"x": [""]}"#, "groups.x[1]", "must not be empty"),
        ("ratelimitly_group x zone=a zone=ab;", r#""groups": {"x": ["a", "ab"]}"#, "groups.x[2]", "no zone \"ab\""),
    ]);
}

#[test]
fn refuses_what_only_a_file_can_get_wrong() {
    for (directives, cause) in [
        ("ratelimitly_zone a bucket=b rate=1r/s;", "is a duplicate of f.conf:1"),
        ("ratelimitly_tracker t service=s;", "is a duplicate of f.conf:1"),
        ("ratelimitly_guard g tracker=t threshold=1s;", "is a duplicate of f.conf:1"),
        ("ratelimitly_group ab zone=a;", "is a duplicate of f.conf:1"),
        ("ratelimitly_zone x bucket=b bucket=b rate=1r/s;", "\"bucket\" is a duplicate"),
        ("ratelimitly_tracker x service=s ttl=1 ttl=1;", "\"ttl\" is a duplicate"),
        ("ratelimitly_guard x tracker=t tracker=t threshold=1;", "\"tracker\" is a duplicate"),
        ("ratelimitly_zone x y bucket=b rate=1r/s;", "\"y\" is not NAME=VALUE"),
        (
            "ratelimitly_zone x bucket=b rate=1r/s ratelimitly_fail open;",
            "is a \";\" or a quote missing?",
        ),
        ("ratelimitly_zone x bucket=\"b\" rate=1r/s;", "write \"bucket=...\""),
        ("ratelimitly_tracker x service='a b';", "write \"service=...\""),
        ("ratelimitly_group x zone=a guard=g;", "\"guard=g\" is not zone=NAME"),
        (
            "ratelimitly_group x zone=z; ratelimitly_zone z bucket=b rate=1r/s;",
            "no zone \"z\" is defined before",
        ),
        (
            "ratelimitly_guard x tracker=u threshold=1; ratelimitly_tracker u service=s;",
            "no tracker \"u\" is defined before",
        ),
        (
            "scope s { ratelimitly zone=z; } ratelimitly_zone z bucket=b rate=1r/s;",
            "no zone \"z\" is defined before",
        ),
    ] {
        file_refused(&format!("{}\n{directives}", BASE.0), cause);
    }
}

#[test]
fn names_keep_their_case_and_each_kind_has_its_own() {
    let text = "ratelimitly_zone A bucket=b rate=1r/s; ratelimitly_group a zone=A; scope a { ratelimitly group=a; }";
    assert_eq!(*file(&format!("{}{text}", BASE.0)).unwrap().scopes[0].zones, [2]);
}
