//! What loads, but can be seen to fail later.

use crate::support::*;

const QUIET: Both = (
    "ratelimitly_auth_key KEY; ratelimitly_server 127.0.0.1:1;",
    r#""auth_key": "KEY", "server": "127.0.0.1:1","#,
);

/// Both spellings load, with this one warning or with none.
#[track_caller]
fn warns(base: Both, (directives, members): Both, expected: Option<(&str, &str)>) {
    let from_file = file(&format!("{}\n{directives}", base.0)).unwrap().warnings;
    let from_table = table(&format!("{}{members}", base.1)).unwrap().warnings;
    let count = usize::from(expected.is_some());
    assert_eq!((from_file.len(), from_table.len()), (count, count), "{from_file:?} {from_table:?}");
    if let Some((path, cause)) = expected {
        says(&from_file[0].to_string(), "f.conf:2: ", cause);
        says(&from_table[0].to_string(), path, cause);
    }
}

#[test]
fn of_a_zone_that_will_fail() {
    let long = "x".repeat(1025) + "$a";
    for (bucket, rate, cause) in [
        ("b", "1r/60s", None),
        ("b", "1r/61s", Some("the window of 61000ms exceeds the key's quota of 60000ms")),
        (&long[1..], "1r/s", None),
        (&long, "1r/s", Some("always render to more than 1024 bytes")),
    ] {
        let directives = format!("ratelimitly_zone z bucket={bucket} rate={rate};");
        let members = format!(r#""zones": {{"z": {{"bucket": "{bucket}", "rate": "{rate}"}}}}"#);
        warns(QUIET, (&directives, &members), cause.map(|cause| ("zones.z: ", cause)));
    }
}

#[test]
fn of_a_buffer_over_quota() {
    for (size, cause) in [(32, None), (33, Some("buffer_size exceeds the key's quota of 32"))] {
        let directives =
            format!("ratelimitly_protocol 1; ratelimitly_tracker t service=s buffer_size={size};");
        let members = format!(
            r#""protocol": 1, "trackers": {{"t": {{"service": "s", "buffer_size": {size}}}}}"#
        );
        warns(QUIET, (&directives, &members), cause.map(|cause| ("trackers.t: ", cause)));
    }
}

#[test]
fn not_of_trackers_without_a_protocol() {
    let trackers = (
        "ratelimitly_tracker t service=s; ratelimitly_tracker u service=s;",
        r#""trackers": {"t": {"service": "s"}, "u": {"service": "s"}}"#,
    );
    warns(QUIET, trackers, None);
}

#[test]
fn of_a_large_request_but_not_again_in_each_child() {
    let long = "x".repeat(257) + "$a";
    for (count, label, cause) in [
        (16, "", None),
        (17, "", Some("17 resources and 0 guards is sent, but the official clients refuse")),
        (39, "", Some("39 resources and 0 guards is sent")),
        (40, "", Some("40 resources and 0 guards is too large for a datagram")),
        (39, &long[..19], Some("too large for a datagram")),
        (1, &long, Some("the label will always render to more than 256 bytes")),
    ] {
        let rules = "ratelimitly zone=a;".repeat(count);
        let directives = format!("scope s {{ {rules} ratelimitly_label '{label}'; scope t {{}} }}");
        let rules = vec![r#"{"zone": "a"}"#; count].join(",");
        let members = format!(
            r#""scopes": {{"s": {{"rules": [{rules}], "label": "{label}"}}, "t": {{"inherits": "s"}}}}"#
        );
        warns(BASE, (&directives, &members), cause.map(|cause| ("scopes.s: ", cause)));
    }
}

#[test]
fn of_a_host_name_in_the_resolver_of_nginx() {
    let warnings =
        file("ratelimitly_auth_key KEY;\nresolver dns.test 127.0.0.1;").unwrap().warnings;
    assert_eq!(warnings.len(), 1);
    says(&warnings[0].to_string(), "f.conf:2: resolver: \"dns.test\"", "skipped");
}
