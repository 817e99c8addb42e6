//! Rules, labels, reports and options, and how scopes inherit them.

use ratelimitly_config::{Invalid, Scope, Status};
use ratelimitly_engine::Headers;

use crate::support::*;

#[test]
fn rules_keep_every_zone_in_order_and_each_guard_once() {
    let config = on_base((
        "scope s { ratelimitly guard=h zone=a; ratelimitly group=ab guard=g guard=h; ratelimitly guard=g; }
         scope t { ratelimitly guard=g guard=g; }",
        r#""scopes": {
            "s": {"rules": [{"zone": "a", "guards": ["h"]}, {"group": "ab", "guards": ["g", "h"]}, {"guards": ["g"]}]},
            "t": {"rules": [{"guards": ["g", "g"]}]}}"#,
    ));
    let [mixed, guard_only] = &config.scopes[..] else { panic!() };
    assert_eq!((&*mixed.zones, &*mixed.guards), (&[0, 1, 0, 1][..], &[1, 0][..]));
    assert_eq!((&*guard_only.zones, &*guard_only.guards), (&[][..], &[0][..]));
    assert_eq!(guard_only.report, None, "a guard implies no report");
}

#[test]
fn a_scope_names_nothing_by_default() {
    let scope = on_base(("scope s {}", r#""scopes": {"s": {}}"#)).scopes.remove(0);
    assert_eq!((scope.items(), scope.label.fixed(), scope.report), (0, Some(&b""[..]), None));
    assert_eq!((scope.headers, scope.dry_run, scope.invalid), (Headers::Off, false, Invalid::Fail));
    assert_eq!(scope.status, Status { limited: 429, shed: 429, unavailable: 429 });
}

#[test]
fn a_child_inherits_what_it_does_not_name_even_from_further_down_the_file() {
    let config = on_base((
        "scope p {
           scope q { scope r {} }
           scope s { ratelimitly guard=h; ratelimitly_label first; ratelimitly_label later; }
           scope t { ratelimitly off; ratelimitly_report off; ratelimitly_label ''; scope u {} }
           ratelimitly zone=a guard=g; ratelimitly_label top; ratelimitly_report t;
         }",
        r#""scopes": {
            "p": {"rules": [{"zone": "a", "guards": ["g"]}], "label": "top", "report": "t"},
            "q": {"inherits": "p"}, "r": {"inherits": "q"},
            "s": {"inherits": "p", "rules": [{"guards": ["h"]}], "label": "later"},
            "t": {"inherits": "p", "rules": {}, "report": false, "label": ""}, "u": {"inherits": "t"}}"#,
    ));
    let summary = |scope: &Scope| {
        let label = scope.label.fixed().unwrap().escape_ascii();
        format!("{} {:?} {:?} '{label}' {:?}", scope.name, scope.zones, scope.guards, scope.report)
    };
    assert_eq!(
        config.scopes.iter().map(summary).collect::<Vec<_>>(),
        [
            "p [0] [0] 'top' Some(0)",
            "q [0] [0] 'top' Some(0)",
            "r [0] [0] 'top' Some(0)",
            "s [] [1] 'later' Some(0)",
            "t [] [] '' None",
            "u [] [] '' None"
        ]
    );
}

#[test]
fn the_nearest_option_wins_and_statuses_are_inherited_one_by_one() {
    let config = on_base((
        "scope p { scope q { ratelimitly_headers legacy; ratelimitly_dry_run off; ratelimitly_invalid skip;
                             ratelimitly_status limited=400 shed=599; } }
         ratelimitly_headers ietf; ratelimitly_dry_run on; ratelimitly_invalid deny;
         ratelimitly_status shed=503 unavailable=502;",
        r#""headers": "ietf", "dry_run": true, "invalid": "deny", "status": {"shed": 503, "unavailable": 502},
           "scopes": {"p": {}, "q": {"inherits": "p", "headers": "legacy", "dry_run": false, "invalid": "skip",
                                     "status": {"limited": 400, "shed": 599}}}"#,
    ));
    let options = |scope: &Scope| {
        let Status { limited, shed, unavailable } = scope.status;
        (scope.headers, scope.dry_run, scope.invalid, [limited, shed, unavailable])
    };
    assert_eq!(options(&config.scopes[0]), (Headers::Ietf, true, Invalid::Deny, [429, 503, 502]));
    assert_eq!(
        options(&config.scopes[1]),
        (Headers::Legacy, false, Invalid::Skip, [400, 599, 502])
    );
}

#[test]
fn a_table_may_name_a_parent_in_any_order_but_not_in_a_circle() {
    let load = |scopes: &str| table(&format!(r#"{} "scopes": {{{scopes}}}"#, BASE.1));
    assert_eq!(
        load(r#""a": {"inherits": "z"}, "z": {"report": "t"}"#).unwrap().scopes[0].report,
        Some(0)
    );
    refused(load(r#""a": {"inherits": "a"}"#), "scopes.a: ", "inherits from itself");
    refused(
        load(r#""a": {"inherits": "b"}, "b": {"inherits": "a"}"#),
        "scopes.a: ",
        "inherits from itself",
    );
    refused(
        load(r#""api": {}, "b": {"inherits": "apy"}"#),
        "scopes.b.inherits: ",
        "did you mean \"api\"?",
    );
    refused(
        load(r#""a": {"rules": [{"guard": "g"}]}"#),
        "scopes.a.rules[1]: ",
        "did you mean \"guards\"?",
    );
}

#[test]
fn refuses_a_faulty_scope() {
    let label = "x".repeat(257);
    file(&format!("scope s {{ ratelimitly_label {}; }}", &label[1..])).unwrap();
    #[rustfmt::skip]
    let cases = [
        ("ratelimitly zone=a group=ab", r#""rules": [{"zone": "a", "group": "ab"}]"#, "rules[1]", "not both"),
        ("ratelimitly zone= group=ab", r#""rules": [{"zone": "", "group": "ab"}]"#, "rules[1]", "not both"),
        ("ratelimitly", r#""rules": [{"guards": []}]"#, "rules[1]", "needs a"),
        ("ratelimitly zone= guard=g", r#""rules": [{"zone": "", "guards": ["g"]}]"#, "rules[1].zone", "must not be empty"),
        ("ratelimitly group=", r#""rules": [{"group": ""}]"#, "rules[1].group", "must not be empty"),
        ("ratelimitly zone=a guard=", r#""rules": [{"zone": "a", "guards": [""]}]"#, "rules[1].guards[1]", "must not be empty"),
        ("ratelimitly zone=A", r#""rules": [{"zone": "A"}]"#, "rules[1].zone", "no zone \"A\""),
        ("ratelimitly group=a", r#""rules": [{"group": "a"}]"#, "rules[1].group", "no group \"a\""),
        ("ratelimitly guard=t", r#""rules": [{"guards": ["t"]}]"#, "rules[1].guards[1]", "no guard \"t\""),
        ("ratelimitly zone=a burst=1", r#""rules": [{"zone": "a", "burst": 1}]"#, "rules[1]", "unknown setting \"burst\""),
        ("ratelimitly_report g", r#""report": "g""#, "report", "no tracker \"g\""),
        (&format!("ratelimitly_label {label}"), &format!(r#""label": "{label}""#), "label", "is 257 bytes; the limit is 256"),
        ("ratelimitly_headers on", r#""headers": "on""#, "headers", "off, ietf, legacy"),
        ("ratelimitly_invalid open", r#""invalid": "open""#, "invalid", "fail, deny, skip"),
        ("ratelimitly_status shed=399", r#""status": {"shed": 399}"#, "status.shed", "from 400 to 599"),
        ("ratelimitly_status shed=600", r#""status": {"shed": 600}"#, "status.shed", "from 400 to 599"),
        ("ratelimitly_status limit=503", r#""status": {"limit": 503}"#, "status", "did you mean \"limited\"?"),
    ];
    for (directive, members, path, cause) in cases {
        let (directives, members) = (
            format!("scope s {{\n{directive}; }}"),
            format!(r#""scopes": {{"s": {{{members}}}}}"#),
        );
        both_refused(BASE, &[(&directives, &members, &format!("scopes.s.{path}"), cause)]);
    }
}

#[test]
fn refuses_faulty_scope_blocks() {
    for (directives, cause) in [
        ("scope s { ratelimitly zone=a zone=b; }", "\"zone\" is a duplicate"),
        ("scope s { ratelimitly group=ab group=ab; }", "\"group\" is a duplicate"),
        ("scope s { ratelimitly guards=g; }", "did you mean \"guard\"?"),
        ("scope s { ratelimitly_report t;\nratelimitly_report off; }", "is a duplicate"),
        ("scope s { ratelimitly_report off;\nratelimitly_report off; }", "is a duplicate"),
        ("scope s { ratelimitly zone=a;\nratelimitly off; }", "cannot share a scope with rules"),
        ("scope s { ratelimitly off;\nratelimitly zone=a; }", "cannot share a scope with rules"),
        ("scope s { scope t {} }\nscope t {}", "is a duplicate of f.conf:2"),
        ("scope s;", "needs a name and a { } block"),
        ("scope {}", "takes exactly one argument"),
        ("ratelimitly zone=a;", "it belongs in a scope"),
        ("scope s { ratelimitly_fail open; }", "it belongs at the top level"),
    ] {
        file_refused(&format!("{}\n{directives}", BASE.0), cause);
    }
}
