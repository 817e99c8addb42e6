//! Includes, key files, and files as people save them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use ratelimitly_config::{Config, read_key_file};

use crate::support::*;

fn names(config: Config) -> Vec<String> {
    config.scopes.iter().map(|scope| scope.name.to_string()).collect()
}

#[test]
fn a_glob_takes_visible_files_in_order_and_may_match_none() {
    for (pattern, expected) in [
        ("d/*.conf", &["B", "a", "c"][..]),
        ("./d/?.conf", &["B", "a", "c"]),
        ("d/../d/[ab].conf", &["a"]),
        ("d/[!a].conf", &["B", "c"]),
        ("d/[^a].conf", &["B", "c"]),
        ("d/.*.conf", &["hidden"]),
        ("*/*/*.conf", &["deep"]),
        ("**/a.conf", &["a"]),
        ("absent/*.conf", &[]),
    ] {
        let config = load(&[
            ("main.conf", &format!("include {pattern};")[..]),
            ("d/c.conf", "scope c {}"),
            ("d/a.conf", "scope a {}"),
            ("d/B.conf", "scope B {}"),
            ("d/.h.conf", "scope hidden {}"),
            ("d/a.conf~", "scope backup {}"),
            ("d/e/a.conf", "scope deep {}"),
        ]);
        assert_eq!(names(config.unwrap()), expected, "{pattern}");
    }
}

#[test]
fn a_glob_copes_with_odd_names_around_it() {
    let folder = folder(&[(".a[1]*/main.conf", "include *.inc;"), (".a[1]*/a.inc", "scope a {}")]);
    let inner = folder.path().join(".a[1]*");
    std::fs::write(inner.join(OsStr::from_bytes(b"caf\xe9.txt")), "").unwrap();
    std::fs::write(inner.join(OsStr::from_bytes(b"caf\xe9.inc")), "scope b {}").unwrap();
    assert_eq!(names(Config::from_file(&inner.join("main.conf")).unwrap()), ["a", "b"]);
}

#[test]
fn a_path_starts_at_its_own_file_but_in_nginx_conf_at_the_main_one() {
    let inner = ("d/inner.conf", "include last.conf; ratelimitly_auth_key_file api.key;");
    for (main, files) in [
        ("include d/inner.conf;", ["d/last.conf", "d/api.key"]),
        ("http { include d/inner.conf; }", ["last.conf", "api.key"]),
    ] {
        let config = load(&[("main.conf", main), inner, (files[0], ""), (files[1], KEY)]);
        assert_eq!(config.unwrap().connection().unwrap().key.id, 4242);
    }
    let folder = folder(&[("api.key", KEY)]);
    let config = Config::from_table(&value(r#""auth_key_file": "api.key""#), folder.path());
    assert_eq!(config.unwrap().connection().unwrap().key.id, 4242);
}

#[test]
fn an_included_file_stands_where_its_include_does() {
    let main = format!("{} scope a {{ include rule; include rule; }}", BASE.0.replace("KEY", KEY));
    let config = load(&[("main.conf", &main[..]), ("rule", "ratelimitly zone=b;")]);
    assert_eq!(*config.unwrap().scopes[0].zones, [1, 1]);

    for (main, other, place, cause) in [
        ("include other;", "\n\nratelimitly_fail x;", "other:3: ", "is not one of"),
        (
            "ratelimitly_policy standard; include other;",
            "ratelimitly_policy standard;",
            "other:1: ",
            "duplicate",
        ),
        ("scope a { include other;", "}", "main.conf:1: ", "never closed"),
        ("scope a { include other; }", "}", "other:1: ", "unexpected \"}\""),
        ("\ninclude absent;", "", "main.conf:2: ", "absent: cannot be read"),
        ("include .;", "", "main.conf:1: ", "cannot be read"),
        ("include a b;", "", "main.conf:1: ", "exactly one argument"),
        ("include other;", "include other;", "other:1: ", "does a file include itself?"),
    ] {
        says(&load(&[("main.conf", main), ("other", other)]).unwrap_err(), place, cause);
    }
}

const SAVED: [fn(&str) -> Vec<u8>; 8] = [
    |text| text.into(),
    |text| text.replace('\n', "\r\n").into(),
    |text| text.replace('\n', "\r").into(),
    |text| format!("\u{feff}{text}").into(),
    |text| text.replace(' ', "\t").into(),
    |text| text.trim_end().into(),
    |text| format!("  {}\n\n", text.replace('\n', " \t\n")).into(),
    |text| text.replace('#', "#\u{1}").bytes().map(|b| if b == 1 { 0xe9 } else { b }).collect(),
];

#[test]
fn files_mean_the_same_however_they_were_saved() {
    let load = |save: fn(&str) -> Vec<u8>, rate: &str| {
        load(&[
            (
                "main.conf",
                save(
                    "# Limits\nratelimitly_auth_key_file api.key;\ninclude zones;\nscope s {\n ratelimitly zone=a; # it's one\n}\n",
                ),
            ),
            (
                "zones",
                save(&format!("# Zones\nratelimitly_zone a\n bucket=$host rate={rate};\n# End\n")),
            ),
            ("api.key", save(&format!("{KEY}\n"))),
        ])
    };
    let clean = load(SAVED[0], "1r/s").unwrap();
    assert_eq!(*clean.scopes[0].zones, [0]);
    for save in SAVED {
        assert_eq!(meaning(&load(save, "1r/s").unwrap()), meaning(&clean));
        says(&load(save, "fast").unwrap_err(), "zones:2: ", "is not a rate");
    }
}

#[test]
fn says_what_is_wrong_with_a_key_file() {
    let utf16: Vec<u8> =
        format!("\u{feff}{KEY}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, cause) in [
        (b" \n".to_vec(), "the file is empty"),
        (utf16, "is UTF-16; save it as UTF-8"),
        (format!("{KEY}\n{KEY}\n").into(), "is not Bech32"),
        (vec![b'q'; 4097], "over the limit of 4096 bytes"),
    ] {
        let folder = folder(&[("api.key", bytes)]);
        let path = folder.path().join("api.key");
        refused(read_key_file(&path), &format!("{}: ", path.display()), cause);
    }
}
