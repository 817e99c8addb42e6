//! The stated limits. The sizes that pass are large enough that quadratic work would never end.

use ratelimitly_config::syntax::{MAX_BYTES, MAX_DEPTH, MAX_INCLUDES, MAX_WORD, MAX_WORDS, expand};

use crate::support::*;

fn repeat(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect()
}

/// `load` passes at `limit` and is refused for `cause` just past it.
#[track_caller]
fn holds<T, E: ToString>(limit: usize, cause: &str, load: impl Fn(usize) -> Result<T, E>) {
    assert_eq!(load(limit).err().map(|error| error.to_string()), None);
    says(&load(limit + 1).err().expect(cause).to_string(), "", cause);
}

#[test]
fn bytes_count_each_time_a_file_is_included() {
    let main = "include half; include half;";
    holds((MAX_BYTES - main.len()) / 2, "together are over the limit of 16777216 bytes", |size| {
        load(&[("main.conf", main), ("half", &"#".repeat(size))])
    });
    says(
        &load(&[("main.conf", "#".repeat(MAX_BYTES + 1))]).unwrap_err(),
        "main.conf: ",
        "over the limit",
    );
    says(
        &load(&[("main.conf", "include /dev/zero;")]).unwrap_err(),
        "main.conf:1: ",
        "over the limit",
    );
}

#[test]
fn bytes_in_a_word() {
    holds(MAX_WORD, "over the limit of 4096 bytes", |size| {
        parse(format!("a '{}';", "x".repeat(size)))
    });
}

#[test]
fn words_count_across_files_but_not_in_maps() {
    holds(MAX_WORDS - 3, "more than 500000 words", |count| {
        load(&[("main.conf", "events {} include other;"), ("other", &"a;".repeat(count))])
    });
    file_refused(&format!("a {};", "$a".repeat(1000)).repeat(500), "words and variables");
    file(&format!("http {{ geo $a {{ {} }} }}", "a b;".repeat(MAX_WORDS))).unwrap();
}

#[test]
fn nesting() {
    holds(MAX_DEPTH, "nest more than 64 deep", |depth| {
        file(&(repeat(depth, |n| format!("scope s{n} {{")) + &"}".repeat(depth)))
    });
    holds(MAX_DEPTH, "more than 64 scopes", |depth| {
        let children = repeat(depth - 1, |n| format!(r#", "s{}": {{"inherits": "s{n}"}}"#, n + 1));
        table(&format!(r#""scopes": {{"s0": {{}}{children}}}"#))
    });
    file_refused(&"a {".repeat(1 << 20), "nest more than 64 deep");
}

#[test]
fn includes() {
    holds(MAX_INCLUDES, "more than 10000 includes", |count| {
        load(&[("main.conf", &"include empty;".repeat(count)[..]), ("empty", "")])
    });
    let folder = tempfile::TempDir::new().unwrap();
    for name in 0..101 {
        std::os::unix::fs::symlink(".", folder.path().join(name.to_string())).unwrap();
    }
    says(&expand(folder.path(), b"*/*/*/*/*/*").unwrap_err(), "", "more than 10000 names");

    let tenfold = |name: &str| format!("include {name};").repeat(10);
    let files = ["main.conf", "a", "b", "c", "d", "e", "f", "g", "h", "i"];
    let mut bomb: Vec<_> = files.windows(2).map(|pair| (pair[0], tenfold(pair[1]))).collect();
    bomb.push(("i", String::new()));
    says(&load(&bomb).unwrap_err(), "", "more than 10000 includes");
}

#[test]
fn scopes_and_their_items() {
    holds(16_384, "at most 16384 scopes", |count| {
        file(
            &(BASE.0.to_owned()
                + &repeat(count, |n| format!("scope s{n} {{ ratelimitly group=ab; }}"))),
        )
    });
    holds(256, "at most 256 zones and guards", |count| {
        file(&format!("{} scope s {{ {} }}", BASE.0, "ratelimitly zone=a;".repeat(count)))
    });
}

#[test]
fn many_definitions_and_long_lua() {
    let zones = repeat(50_000, |n| format!("ratelimitly_zone z{n} bucket=$v{n} rate=1r/s;\n"));
    let group = repeat(50_000, |n| format!(" zone=z{n}"));
    file_refused(&format!("{zones}ratelimitly_group g{group} zone=z;"), "no zone \"z\"");
    for code in ["[=", "{}", "[[]]", "--\n", "''", "="] {
        parse(format!("a_by_lua_block {{ [{} ]] }}", code.repeat(200_000))).unwrap();
    }
}
