//! Spellings from elsewhere, and `limit_req`'s arguments where they cannot stand.

use crate::support::*;

#[test]
fn each_is_refused_with_what_to_write_instead() {
    both_refused(
        BASE,
        &[
            ("ratelimitly_tenant t;", r#""tenant": "t""#, "the table", "dns_srv instead"),
            ("ratelimitly_timeout 1s;", r#""timeout": "1s""#, "the table", "single_round"),
            ("ratelimitly_status 503;", r#""status": 503"#, "status", "limited"),
        ],
    );
    for (arguments, members, path, advice) in [
        ("rate=10r/d", r#""rate": "10r/d""#, "zones.z.rate", "write r/24h"),
        ("rate=1r/s nodelay", r#""rate": "1r/s", "nodelay": true"#, "zones.z", "leave it out"),
        ("rate=1r/s delay=1", r#""rate": "1r/s", "delay": 1"#, "zones.z.delay", "needs a burst"),
        (
            "rate=1r/h burst=1193",
            r#""rate": "1r/h", "burst": 1193"#,
            "zones.z.burst",
            "within 1193h",
        ),
        (
            "rate=1r/s burst=1 delay=2",
            r#""rate": "1r/s", "burst": 1, "delay": 2"#,
            "zones.z.delay",
            "from 0 to 1",
        ),
        (
            "rate=1r/s burst=1 delay=0 lease=1s",
            r#""rate": "1r/s", "burst": 1, "delay": 0, "lease": "1s""#,
            "zones.z.delay",
            "cannot stand beside lease or credit",
        ),
        (
            "rate=1r/s burst=1 delay=0 credit=1",
            r#""rate": "1r/s", "burst": 1, "delay": 0, "credit": 1"#,
            "zones.z.delay",
            "cannot stand beside lease or credit",
        ),
    ] {
        let directive = format!("ratelimitly_zone z bucket=b {arguments};");
        let members = format!(r#""zones": {{"z": {{"bucket": "b", {members}}}}}"#);
        both_refused(("", ""), &[(&directive, &members, path, advice)]);
    }
    file_refused("ratelimitly_guard g service=s threshold=1s;", "a service belongs to a tracker");
}
