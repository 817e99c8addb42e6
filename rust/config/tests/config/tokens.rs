//! nginx's tokens.

use crate::support::*;

#[test]
fn splits_words_as_nginx_does() {
    let cases: &[(&str, &[&str])] = &[
        ("a\tb\r\n c ;", &["a", "b", "c"]),
        (r#"a "b c;{}#" 'd"e' "";"#, &["a", "b c;{}#", "d\"e", ""]),
        (r#"a "\"\'\\\t\r\n" \"b;"#, &["a", "\"'\\\t\r\n", "\"b"]),
        (r"a \d\$ b\;c d\ e;", &["a", r"\d\$", r"b\;c", r"d\ e"]),
        ("a # b; 'c\n d#e;", &["a", "d#e"]),
        (r#"a b="c d" e}f;"#, &["a", "b=\"c", "d\"", "e}f"]),
        ("a ${b}c x${d};", &["a", "${b}c", "x${d}"]),
        ("a $b{}", &["a", "$b"]),
        (r#"if ($a = "b"){}"#, &["if", "($a", "=", "b", ")"]),
        ("'a' \"b\nc\"{}", &["a", "b\nc"]),
        ("a é\0;", &["a", "é\0"]),
    ];
    for (text, expected) in cases {
        let document = parse(text).unwrap();
        let [directive] = &document.directives[..] else { panic!("{text}") };
        let words: Vec<_> =
            directive.words.iter().map(|word| str::from_utf8(word).unwrap()).collect();
        assert_eq!(words, *expected, "{text}");
    }
}

#[test]
fn names_the_line_where_a_fault_starts() {
    for (text, line, cause) in [
        ("a;\n;", 2, "unexpected \";\""),
        ("a;\r\n\r\n}", 3, "unexpected \"}\""),
        ("# a\n{", 2, "unexpected \"{\""),
        ("a 'b\nc';\nd\ne", 3, "does not end with \";\""),
        ("a {\nb\n}", 2, "does not end with \";\""),
        ("a;\u{a0}", 1, r#"the directive "\xc2\xa0" does not end"#),
        ("a b\\", 1, "does not end with \";\""),
        ("\na {\nb {}\n", 2, "never closed with \"}\""),
        ("a\n\"b;\nc;\n", 2, "quote is never closed"),
        ("\na 'b'c;", 2, "unexpected \"c\" after a closing quote"),
        ("a_by_lua_block {\n\n}\n}", 4, "unexpected \"}\""),
    ] {
        refused(parse(text).map(drop), &format!("f.conf:{line}: "), cause);
    }
}
