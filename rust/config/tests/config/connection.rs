//! The key, discovery, the policy and the other settings of the top level.

use std::path::Path;

use ratelimitly_common::{ConnectionConfig, Servers, Store};
use ratelimitly_config::library;
use ratelimitly_engine::Fail;
use ratelimitly_proto::{Policy, Protocol, Schedule};

use crate::support::*;

const KEYED: Both = ("ratelimitly_auth_key KEY;", r#""auth_key": "KEY","#);

fn keyed(directives: &str, members: &str) -> ConnectionConfig {
    let config = both((&format!("{}{directives}", KEYED.0), &format!("{}{members}", KEYED.1)));
    ConnectionConfig::clone(config.connection().unwrap())
}

fn discovered(name: &str, resolvers: &[&str]) -> Servers {
    let resolvers = resolvers.iter().map(|address| address.parse().unwrap()).collect();
    Servers::Discovered { name: name.into(), resolvers }
}

#[test]
fn has_the_defaults_of_rl_nginx() {
    let ConnectionConfig { key, servers, protocol, policy, bind, breaker, debug } = keyed("", "");
    assert_eq!((key.id, protocol, bind, breaker, debug), (4242, None, None, false, false));
    assert_eq!((policy, policy.horizon_ms()), (Policy::standard(20).unwrap(), 60));
    assert_eq!(both(KEYED).fail, Fail::Open);
    let Servers::Discovered { name, resolvers } = servers else { panic!("{servers:?}") };
    assert_eq!(name, "c-4242.p0.ratelimitly.com");
    assert!(!resolvers.is_empty() && resolvers.iter().all(|resolver| resolver.port() == 53));
}

#[test]
fn takes_each_setting() {
    let ConnectionConfig { servers, protocol, bind, breaker, debug, .. } = keyed(
        "ratelimitly_server [::1]:9; ratelimitly_protocol 2; ratelimitly_bind ::1;
         ratelimitly_breaker on; ratelimitly_debug on; ratelimitly_dns_srv unused.test;",
        r#""server": "[::1]:9", "protocol": 2, "bind": "::1", "breaker": true, "debug": true"#,
    );
    assert_eq!(servers, Servers::Fixed("[::1]:9".parse().unwrap()));
    assert_eq!(
        (protocol, bind, breaker, debug),
        (Some(Protocol::V2), "::1".parse().ok(), true, true)
    );
    let other = keyed(
        "ratelimitly_bind 127.0.0.2; ratelimitly_debug off;",
        r#""bind": "127.0.0.2", "debug": false"#,
    );
    assert_eq!((other.bind, other.debug), ("127.0.0.2".parse().ok(), false));
}

#[test]
fn the_later_fail_policy_wins() {
    for (name, fail) in [("open", Fail::Open), ("close", Fail::Close), ("local", Fail::Local)] {
        let directives = format!("ratelimitly_fail close; ratelimitly_fail {name};");
        assert_eq!(both((&directives, &format!(r#""fail": "{name}""#))).fail, fail);
    }
}

#[test]
fn our_resolvers_come_before_those_of_nginx_and_the_name_is_not_validated() {
    for directives in [
        "ratelimitly_dns_resolver 127.0.0.1:5353 [::1];",
        "ratelimitly_resolver 127.0.0.1:5353 ::1 valid=5s;",
        "resolver 127.0.0.1:5353 [::1]:53 valid=5s ipv6=off;",
        "resolver 127.0.0.9; ratelimitly_dns_resolver 127.0.0.1:5353 [::1];",
        "ratelimitly_dns_resolver 127.0.0.1:5353 [::1]; resolver 127.0.0.9;",
    ] {
        let connection = keyed(
            &format!("ratelimitly_dns_srv 'not a..name'; {directives}"),
            r#""dns_srv": "not a..name", "dns_resolver": ["127.0.0.1:5353", "[::1]"]"#,
        );
        assert_eq!(connection.servers, discovered("not a..name", &["127.0.0.1:5353", "[::1]:53"]));
    }
}

#[test]
fn named_policies_have_fixed_shapes() {
    let standard = |unit| Policy::custom(unit, 1, Schedule::Fixed(1), 1, true).unwrap();
    let single = |unit| Policy::custom(unit, 0, Schedule::Fixed(1), 0, false).unwrap();
    for (arguments, members, policy) in [
        ("standard", r#""kind": "standard""#, standard(20)),
        ("standard unit=1", r#""unit": "1""#, standard(1000)),
        ("single_round", r#""kind": "single_round""#, single(20)),
        (
            "single_round unit=4294967295ms",
            r#""kind": "single_round", "unit": "4294967295ms""#,
            single(u32::MAX),
        ),
    ] {
        let directives = format!("ratelimitly_policy {arguments};");
        assert_eq!(keyed(&directives, &format!(r#""policy": {{{members}}}"#)).policy, policy);
    }
}

/// A custom policy in both spellings, with one argument changed or, given `None`, left out.
fn custom(changed: &str, to: Option<&str>) -> (String, String) {
    let (mut directives, mut members) = (String::new(), String::new());
    for (name, value) in [
        ("unit", "10ms"),
        ("replays", "3"),
        ("replay_gap", "fixed:1"),
        ("final_wait_units", "2"),
        ("completion_delivery", "on"),
    ] {
        let Some(value) = (if name == changed { to } else { Some(value) }) else { continue };
        directives += &format!(" {name}={value}");
        members += &match value {
            "on" | "off" => format!(r#", "{name}": {}"#, value == "on"),
            _ if value.parse::<f64>().is_ok() => format!(r#", "{name}": {value}"#),
            _ => format!(r#", "{name}": "{value}""#),
        };
    }
    (
        format!("ratelimitly_policy custom{directives};"),
        format!(r#""policy": {{"kind": "custom"{members}}}"#),
    )
}

#[test]
fn a_custom_horizon_is_the_unit_times_the_rounds_and_the_final_wait() {
    for (name, value, horizon_ms) in [
        ("replay_gap", "fixed:2", 10 * (2 + 2 + 2 + 2 + 2)),
        ("replay_gap", "linear:1:2:6", 10 * (1 + 3 + 5 + 6 + 2)),
        ("replay_gap", "exponential:1:3:20", 10 * (1 + 3 + 9 + 20 + 2)),
        ("replays", "0", 10 * (1 + 2)),
        ("replays", "65535", 10 * (65536 + 2)),
        ("final_wait_units", "0", 10 * 4),
    ] {
        let (directives, members) = custom(name, Some(value));
        assert_eq!(keyed(&directives, &members).policy.horizon_ms(), horizon_ms, "{directives}");
    }
    let (directives, members) = custom("completion_delivery", Some("off"));
    assert_eq!(
        Ok(keyed(&directives, &members).policy),
        Policy::custom(10, 3, Schedule::Fixed(1), 2, false)
    );
}

#[test]
fn refuses_a_faulty_custom_policy() {
    for name in ["unit", "replays", "replay_gap", "final_wait_units", "completion_delivery"] {
        let (directives, members) = custom(name, None);
        both_refused(
            KEYED,
            &[(&directives, &members, "policy", &format!("\"{name}\" is missing"))],
        );
    }
    for (name, value, path, cause) in [
        ("unit", "0ms", "policy.unit", "is not a duration"),
        ("unit", "4294967296ms", "policy.unit", "is not a duration"),
        ("unit", "1y", "policy.unit", "is not a duration"),
        ("unit", "2w", "policy", "the horizon must not exceed 4294967295ms"),
        ("replays", "65536", "policy.replays", "from 0 to 65535"),
        ("replays", "-1", "policy.replays", "from 0 to 65535"),
        ("replays", "1.5", "policy.replays", "a whole number"),
        ("final_wait_units", "4294967296", "policy.final_wait_units", "from 0 to 4294967295"),
        ("final_wait_units", "4294967295", "policy", "the horizon must not exceed"),
        ("replay_gap", "fixed:0", "policy", "must be above zero"),
        ("replay_gap", "linear:0:1:2", "policy", "must be above zero"),
        ("replay_gap", "exponential:0:2:2", "policy", "must be above zero"),
        ("replay_gap", "linear:1:0:2", "policy", "at least 1"),
        ("replay_gap", "exponential:1:1:2", "policy", "at least 2"),
        ("replay_gap", "linear:3:1:2", "policy", "must not exceed its maximum"),
        ("replay_gap", "exponential:3:2:2", "policy", "must not exceed its maximum"),
        ("replay_gap", "linear:1:1", "policy.replay_gap", "is not fixed:UNITS"),
        ("replay_gap", "fixed:1:", "policy.replay_gap", "is not fixed:UNITS"),
        ("replay_gap", "fixed:+1", "policy.replay_gap", "is not fixed:UNITS"),
        ("replay_gap", "random:1", "policy.replay_gap", "is not fixed:UNITS"),
    ] {
        let (directives, members) = custom(name, Some(value));
        both_refused(KEYED, &[(&directives, &members, path, cause)]);
    }
}

#[test]
fn the_horizon_must_fit_the_quota_once_a_scope_uses_the_key() {
    let policy = |unit: &str| {
        (
            format!("ratelimitly_policy single_round unit={unit};"),
            format!(r#""policy": {{"kind": "single_round", "unit": "{unit}"}}"#),
        )
    };
    let used = (
        &format!("{} scope s {{ ratelimitly zone=a; }}", BASE.0)[..],
        &format!(r#"{} "scopes": {{"s": {{"rules": [{{"zone": "a"}}]}}}},"#, BASE.1)[..],
    );
    let (fits, over) = (policy("2000ms"), policy("2001ms"));
    both((&format!("{}{}", used.0, fits.0), &format!("{}{}", used.1, fits.1)));
    on_base((&over.0, &over.1));
    let cause = "the horizon of 2001ms exceeds the key's dedup_ttl_ms_max of 2000ms";
    both_refused(used, &[(&over.0, &over.1, "policy", cause)]);

    let short =
        "rl-aes1q2fpqqqqqqqqqqqqqypqxpq9qcrsszg2pvxq6rs0zqg3yyc5z5tpwxqergd3c8g7ruqqqzqgg526cd";
    refused(file(&used.0.replace("KEY", short)), "the default policy: ", "60ms exceeds");
}

#[test]
fn only_a_rule_or_a_report_needs_a_key() {
    let defined = (
        "ratelimitly_zone a bucket=a rate=1r/s; ratelimitly_tracker t service=s;",
        r#""zones": {"a": {"bucket": "a", "rate": "1r/s"}}, "trackers": {"t": {"service": "s"}},"#,
    );
    let idle = both((
        &format!("{} scope s {{ ratelimitly_label x; ratelimitly_report off; }}", defined.0),
        &format!(r#"{} "scopes": {{"s": {{"label": "x", "report": false}}}}"#, defined.1),
    ));
    assert!(idle.connection().is_none());
    #[rustfmt::skip]
    both_refused(defined, &[
        ("scope s { ratelimitly zone=a; }", r#""scopes": {"s": {"rules": [{"zone": "a"}]}}"#, "scopes.s", "needs a key"),
        ("scope s { ratelimitly_report t; }", r#""scopes": {"s": {"report": "t"}}"#, "scopes.s", "or set server to embedded"),
    ]);
}

#[test]
fn embedded_needs_no_key_and_is_bound_by_none() {
    let rules = (
        "ratelimitly_server embedded; ratelimitly_policy standard unit=1h;
         ratelimitly_zone a bucket=a rate=1r/1000h; scope s { ratelimitly zone=a; }",
        r#""server": "embedded", "policy": {"kind": "standard", "unit": "1h"},
           "zones": {"a": {"bucket": "a", "rate": "1r/1000h"}}, "scopes": {"s": {"rules": [{"zone": "a"}]}}"#,
    );
    for (directives, members) in [("", ""), KEYED] {
        let config = both((&format!("{directives}{}", rules.0), &format!("{members}{}", rules.1)));
        assert_eq!((config.store, config.warnings), (Some(Store::Embedded), vec![]));
    }
}

#[test]
fn memory_is_a_size_as_nginx_spells_it() {
    let spelled = |size| (format!("ratelimitly_memory {size};"), format!(r#""memory": "{size}""#));
    for (size, bytes) in
        [("1m", 1 << 20), ("1536K", 3 << 19), ("16g", 16 << 30), ("1048576", 1 << 20)]
    {
        let (directives, members) = spelled(size);
        assert_eq!(both((&directives, &members)).memory, Some(bytes));
    }
    for size in ["1023k", "17g", "32", "32mb", "m", "-1m", "1.5m", "99999999999999999g"] {
        let (directives, members) = spelled(size);
        both_refused(("", ""), &[(&directives, &members, "memory", "from 1m to 16g")]);
    }
}

#[test]
fn refuses_faulty_values() {
    #[rustfmt::skip]
    both_refused(("", ""), &[
        ("ratelimitly_auth_key KEYq;", r#""auth_key": "KEYq""#, "auth_key", "checksum is wrong"),
        ("ratelimitly_auth_key '';", r#""auth_key": """#, "auth_key", "is not Bech32"),
        ("ratelimitly_auth_key a12uel5l;", r#""auth_key": "a12uel5l""#, "auth_key", "must start with rl-aes or rl-cookie"),
        ("ratelimitly_auth_key KEY; ratelimitly_auth_key_file k;", r#""auth_key": "KEY", "auth_key_file": "k""#, "auth_key_file", "already a key"),
        ("ratelimitly_auth_key_file absent;", r#""auth_key_file": "absent""#, "auth_key_file", "absent: cannot be read"),
        ("ratelimitly_fail closed;", r#""fail": "closed""#, "fail", "\"closed\" is not one of: open, close, local"),
        ("ratelimitly_bind localhost;", r#""bind": "localhost""#, "bind", "is not an IPv4 or IPv6 address"),
        ("ratelimitly_bind 127.0.0.1:80;", r#""bind": "127.0.0.1:80""#, "bind", "is not an IPv4 or IPv6 address"),
        ("ratelimitly_server 127.0.0.1;", r#""server": "127.0.0.1""#, "server", "an IP address and a port"),
        ("ratelimitly_server 127.0.0.1:0;", r#""server": "127.0.0.1:0""#, "server", "an IP address and a port"),
        ("ratelimitly_server limits;", r#""server": "limits""#, "server", "a host name and a port"),
        ("ratelimitly_server 127.0.0.256:1;", r#""server": "127.0.0.256:1""#, "server", "a host name and a port"),
        ("ratelimitly_server ::1:7080;", r#""server": "::1:7080""#, "server", "a host name and a port"),
        ("ratelimitly_server a..test:1;", r#""server": "a..test:1""#, "server", "a host name and a port"),
        ("ratelimitly_server udp://a:1;", r#""server": "udp://a:1""#, "server", "a host name and a port"),
        ("ratelimitly_auth_key KEY; ratelimitly_auth_key_env K;", r#""auth_key": "KEY", "auth_key_env": "K""#, "auth_key_env", "already a key"),
        ("ratelimitly_protocol 3;", r#""protocol": 3"#, "protocol", "from 1 to 2"),
        ("ratelimitly_dns_resolver ::1 dns.test;", r#""dns_resolver": ["::1", "dns.test"]"#, "dns_resolver[2]", "\"dns.test\" is not an IP address"),
        ("ratelimitly_dns_resolver valid=1s;", r#""dns_resolver": []"#, "dns_resolver", "needs at least one address"),
        ("ratelimitly_policy fast;", r#""policy": {"kind": "fast"}"#, "policy.kind", "standard, single_round, custom"),
        ("ratelimitly_policy standard replays=2;", r#""policy": {"replays": 2}"#, "policy.replays", "belongs to the custom policy"),
        ("ratelimitly_policy standard units=1s;", r#""policy": {"units": "1s"}"#, "policy", "did you mean \"unit\"?"),
        ("ratelimitly_policy custom replay=1;", r#""policy": {"kind": "custom", "replay": 1}"#, "policy", "did you mean \"replays\"?"),
    ]);
}

#[test]
fn refuses_a_second_occurrence() {
    for (first, second) in [
        ("auth_key KEY", "auth_key KEY"),
        ("dns_srv a", "dns_srv a"),
        ("dns_resolver ::1", "resolver ::1"),
        ("policy standard", "policy single_round"),
        ("bind ::1", "bind ::1"),
        ("debug off", "debug on"),
        ("debug on", "debug off"),
        ("server [::1]:1", "server [::1]:1"),
        ("protocol 2", "protocol 2"),
    ] {
        file_refused(&format!("ratelimitly_{first};\nratelimitly_{second};"), "is a duplicate");
    }
}

#[test]
fn refuses_faulty_directives() {
    for (directives, cause) in [
        ("ratelimitly_debug yes;", "\"yes\" is not one of: on, off"),
        ("ratelimitly_debug;", "needs at least one argument"),
        ("ratelimitly_fail open close;", "takes exactly one argument"),
        ("ratelimitly_fail open {}", "takes no block"),
        ("ratelimitly_policy standard unit=1s unit=1s;", "\"unit\" is a duplicate"),
        ("ratelimitly_policy standard kind=custom;", "unknown argument \"kind\""),
        ("ratelimitly_polcy standard;", "did you mean \"ratelimitly_policy\"?"),
        ("ratelimitly_rule zone=a;", "unknown directive"),
        ("listen 80;", "unknown directive \"listen\""),
        ("server { }", "a directive file has \"scope NAME { }\" in its place"),
    ] {
        file_refused(directives, cause);
    }
}

#[test]
fn a_table_of_the_wrong_shape_is_misuse() {
    for (members, path, cause) in [
        (r#""auth_keyfile": "k""#, "the table", "did you mean \"auth_key_file\"?"),
        (r#""debug": "on""#, "debug", "must be true or false"),
        (r#""fail": true"#, "fail", "must be a string"),
        (r#""protocol": true"#, "protocol", "must be a number"),
        (r#""dns_resolver": "::1""#, "dns_resolver", "must be a list"),
        (r#""policy": "standard""#, "policy", "must be a table"),
        (r#""zones": [{}]"#, "zones", "must be a table with named fields"),
        (r#""policy": {"unit": 20}"#, "policy.unit", "write \"20ms\" or \"20s\""),
        (r#""trackers": {"t": {"service": "s", "ttl": 5}}"#, "trackers.t.ttl", "needs a unit"),
        (
            r#""guards": {"g": {"tracker": "t", "threshold": 5}}"#,
            "guards.g.threshold",
            "needs a unit",
        ),
    ] {
        refused(table(members), path, cause);
        assert!(table(members).unwrap_err().misuse, "{members}");
    }
    assert!(!table(r#""fail": "closed""#).unwrap_err().misuse);
}

#[test]
fn the_library_takes_connection_settings_alone() {
    let read = |members| {
        library::read_settings(&value(members), Path::new(""))
            .map(|read| read.store.connection().unwrap().clone())
    };
    let connection = read(r#""auth_key": "KEY", "dns_srv": "a.test", "dns_resolver": ["::1"]"#);
    assert_eq!(connection.unwrap().servers, discovered("a.test", &["[::1]:53"]));
    refused(read(""), "the client", "needs a key");
    refused(read(r#""auth_key": "KEY", "zones": {}"#), "the table", "unknown setting \"zones\"");
    refused(read(r#""auth_key": "KEY", "policy": {"unit": "1s"}"#), "policy", "3000ms exceeds");
}
