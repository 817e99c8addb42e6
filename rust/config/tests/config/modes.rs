//! `cache`, `lease` and `credit`.

use ratelimitly_engine::Mode;

use crate::support::*;

/// The mode of a zone with these settings, under a top level with those.
fn mode(top: Both, settings: Both) -> (u32, u32, u16) {
    let directives = format!("ratelimitly_zone z bucket=b rate=1r/s {}; {}", settings.0, top.0);
    let members =
        format!(r#"{} "zones": {{"z": {{{} "bucket": "b", "rate": "1r/s"}}}}"#, top.1, settings.1);
    let Mode { cache_ms, lease_ms, credit, .. } = both((&directives, &members)).zones[0].mode;
    (cache_ms, lease_ms, credit)
}

#[test]
fn a_zone_has_its_own_cache_or_the_top_levels_or_an_implied_one() {
    let none = ("", "");
    let top = ("ratelimitly_cache 3s;", r#""cache": "3s","#);
    let top_off = ("ratelimitly_cache off;", r#""cache": false,"#);
    let lease = ("lease=2s", r#""lease": "2s","#);
    let credit = ("credit=5", r#""credit": 5,"#);
    assert_eq!(mode(none, none), (0, 0, 0));
    assert_eq!(mode(top, none), (3000, 0, 0));
    assert_eq!(mode(top, ("cache=100ms", r#""cache": "100ms","#)), (100, 0, 0));
    assert_eq!(mode(top, ("cache=off", r#""cache": false,"#)), (0, 0, 0));
    assert_eq!(mode(none, lease), (1000, 2000, 0));
    assert_eq!(mode(top_off, credit), (1000, 0, 5));
    assert_eq!(mode(top, credit), (3000, 0, 5));
    assert_eq!(
        mode(none, ("lease=2s cache=off", r#""lease": "2s", "cache": "off","#)),
        (0, 2000, 0)
    );
}

#[test]
fn a_guard_has_only_its_own_cache() {
    let config = both((
        "ratelimitly_cache 1s; ratelimitly_tracker t service=s; \
         ratelimitly_guard a tracker=t threshold=1s; ratelimitly_guard b tracker=t threshold=1s cache=50ms;",
        r#""cache": "1s", "trackers": {"t": {"service": "s"}}, "guards": {
            "a": {"tracker": "t", "threshold": "1s"}, "b": {"tracker": "t", "threshold": "1s", "cache": "50ms"}}"#,
    ));
    assert_eq!([config.guards[0].mode.cache_ms, config.guards[1].mode.cache_ms], [0, 50]);
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (setting, member, cause) in [
        ("cache=on", r#""cache": "on""#, "is not a duration"),
        ("lease=0s", r#""lease": "0s""#, "is not a duration"),
        ("credit=0", r#""credit": 0"#, "from 1 to 65535"),
        ("credit=1s", r#""credit": "1s""#, "from 1 to 65535"),
    ] {
        let directives = format!("ratelimitly_zone z bucket=b rate=1r/s {setting};");
        let members = format!(r#""zones": {{"z": {{"bucket": "b", "rate": "1r/s", {member}}}}}"#);
        let path = format!("zones.z.{}", setting.split('=').next().unwrap());
        both_refused(("", ""), &[(&directives, &members, &path, cause)]);
    }
    refused(table(r#""cache": 1"#), "cache: ", "needs a unit");
    file_refused("scope s { ratelimitly_cache 1s; }", "belongs at the top level");
    file_refused(
        "ratelimitly_tracker t service=s; ratelimitly_guard g tracker=t threshold=1s lease=1s;",
        "unknown setting",
    );
}

#[test]
fn credit_that_no_request_fits_is_warned_of() {
    let zone = |credit| {
        format!("{} ratelimitly_zone z bucket=b rate=9r/s cost=5 credit={credit};", BASE.0)
    };
    assert_eq!(file(&zone(5)).unwrap().warnings, []);
    says(&file(&zone(4)).unwrap().warnings[0].to_string(), "f.conf:1: ", "less than the cost of 5");
}
