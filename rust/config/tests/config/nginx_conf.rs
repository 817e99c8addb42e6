//! A whole rl-nginx `nginx.conf`: contexts, and other modules' directives.

use ratelimitly_common::Servers;
use ratelimitly_config::Config;

use crate::support::*;

fn http(body: &str) -> String {
    format!("events {{}} http {{ {}\n{body} }}", BASE.0)
}

#[test]
fn each_directive_stands_only_in_its_contexts() {
    let contexts = [
        ("main", "events {} @"),
        ("events", "events { @ }"),
        ("stream", "events {} stream { server { @ } }"),
        ("http", "http { BASE @ }"),
        ("upstream", "http { BASE upstream u { @ } }"),
        ("server", "http { BASE server { @ } }"),
        ("location", "http { BASE server { location / { @ } } }"),
        ("location", "http { BASE server { location / { location /a { @ } } } }"),
        ("if", "http { BASE server { location / { if ($a) { @ } } } }"),
        ("limit_except", "http { BASE server { location / { limit_except GET { @ } } } }"),
    ];
    #[rustfmt::skip]
    let kinds: [(&[&str], &[&str]); 3] = [
        (&["http"], &[
            "_dns_srv a", "_dns_resolver ::1", "_resolver ::1", "_policy standard", "_fail open", "_bind ::1",
            "_debug on", "_breaker on", "_zone z bucket=b rate=1r/s", "_tracker u service=s",
            "_guard i tracker=t threshold=1", "_group x zone=a",
        ]),
        (&["server", "location"], &[" zone=a", "_report t", "_label x"]),
        (&["http", "server", "location"], &["_headers ietf", "_status shed=503", "_dry_run on", "_invalid deny"]),
    ];
    for (allowed, directives) in kinds {
        for (directive, (context, text)) in directives.iter().flat_map(|d| contexts.map(|c| (d, c)))
        {
            let text =
                text.replace("BASE", BASE.0).replace('@', &format!("\nratelimitly{directive};"));
            if allowed.contains(&context) {
                file(&text).unwrap();
            } else {
                file_refused(&text, "is not allowed here");
            }
        }
    }
    file_refused("http { server { ratelimitly_auth_key KEY; } }", "it belongs in http");
}

#[test]
fn locations_inherit_through_blocks_that_name_nothing() {
    let config = file(&http(
        "server {
           location /a { location /a/b { ratelimitly_label x; } }
           location /c { ratelimitly zone=b; ratelimitly_report off; }
           ratelimitly zone=a; ratelimitly_report t;
         }
         server { location / { ratelimitly_label y; } }",
    ));
    let scopes: Vec<_> =
        config.unwrap().scopes.iter().map(|scope| (scope.zones.to_vec(), scope.report)).collect();
    assert_eq!(scopes, [(vec![0], Some(0)), (vec![0], Some(0)), (vec![1], None), (vec![], None)]);
}

#[test]
fn passes_over_what_belongs_to_other_modules() {
    for foreign in [
        "map $a $b { ratelimitly 1; include absent.map; '' 2; ~^a{ 3; } }",
        "geo $a { ratelimitly_zone 1; } types { text/x ratelimitly; }",
        r#"server { location ~ "^/a{2}$" { if ($a = "}") { return 200 'ratelimitly;'; } } }"#,
        r#"init_by_lua_block { t = { "}", '}', "\"}", '\\', a = { } } ratelimitly_fail = #t; }"#,
        "log_by_lua_block { -- it's }\n --[[ } \n ' ]] --[==[ ]] } ]==] s = [[}]] .. [=[ ]] } ]=] x = a[b[1]] - -1 }",
        "server { set_by_lua_block $a {return '{'} }",
        "scope a b c;",
    ] {
        let text = http(&format!("{foreign}\nratelimitly_fail closed;"));
        file_refused(&text, "\"closed\" is not one of");
    }
}

#[test]
fn refuses_what_nginx_would() {
    for (body, cause) in [
        ("server { ratelimitly off; }", "\"off\" is not NAME=VALUE"),
        ("ratelimitly_timeout 5ms;", "unknown directive"),
        ("server { RateLimitly zone=a; }", "unknown directive \"RateLimitly\""),
        ("server { \u{a0}ratelimitly zone=a; }", r#"unknown directive "\xc2\xa0ratelimitly""#),
        ("resolver ::1; resolver ::1;", "is a duplicate"),
        ("init_by_lua_block { s = [[ }", "Lua code is never closed"),
    ] {
        file_refused(&http(body), cause);
    }
}

#[test]
fn only_the_resolver_of_http_counts() {
    let text = "stream { resolver 127.0.0.2; } http { ratelimitly_auth_key KEY; ratelimitly_dns_srv a.test;
                resolver 127.0.0.3; server { resolver 127.0.0.4; } }";
    let resolvers = vec!["127.0.0.3:53".parse().unwrap()];
    assert_eq!(
        file(text).unwrap().connection().unwrap().servers.clone(),
        Servers::Discovered { name: "a.test".into(), resolvers }
    );
}

#[test]
fn configure_points_at_translate() {
    let folder = folder(&[("nginx.conf", "events {}")]);
    refused(Config::from_file(&folder.path().join("nginx.conf")), "", "`ratelimitly translate`");
}
