//! No message shows a key, or a piece of one, wherever it stands and however it is damaged.

use ratelimitly_common::redact;
use ratelimitly_proto::{ApiKey, Auth};

use crate::support::*;

/// `@` is where the key goes.
#[rustfmt::skip]
const DIRECTIVES: &[&str] = &[
    "@", "@;", "'@';", "@ {}", "ratelimitly_auth_key @", "ratelimitly_auth_key '@;", "ratelimitly_auth_key@;",
    "ratelimitly_auth_key=@;", "ratelimitly_auth_key @ x;", "ratelimitly_auth_key_file @;",
    "ratelimitly_auth_key_file '@';", "include '@';", "ratelimitly_fail '@';", "ratelimitly_bind 'x\n@';",
    "ratelimitly_dns_resolver ::1\nratelimitly_auth_key @;", "ratelimitly_dns_resolver @;", "ratelimitly_policy @;",
    "ratelimitly_zone '@';", "ratelimitly_zone z @;", "ratelimitly_zone z '@=1';", "ratelimitly_zone z @='1';",
    "ratelimitly_zone z 'bucket=@$' rate=1r/s;", "ratelimitly_zone z bucket=b 'rate=@';", "ratelimitly_group g @;",
    "scope s { ratelimitly_report '@'; }", "scope '@' {} scope '@' {}",
];
#[rustfmt::skip]
const MEMBERS: &[&str] = &[
    r#""auth_key": "@x""#, r#""auth_key_file": "@""#, r#""@": true"#, r#""server": "@""#, r#""zones": {"@": {}}"#,
    r#""dns_resolver": ["@"]"#, r#""scopes": {"s": {"inherits": "@"}}"#,
];

#[track_caller]
fn assert_hides(message: &str, key: &str) {
    let message = message.to_lowercase();
    // The last 12 characters, which hold nothing secret, cannot be told from a name on their own.
    let data = &key[key.find('1').unwrap() + 1..key.len() - 5];
    let shown = (0..=data.len() - 8).find(|&at| message.contains(&data[at..at + 8]));
    assert_eq!(shown, None, "{message}");
}

fn damaged(key: &str) -> Vec<String> {
    let mut forms = vec![key.into(), key.to_uppercase(), key.replacen("rl", "Rl", 1)];
    forms.extend([key.replacen('-', "_", 1), key[3..].into(), key[20..].into(), key[..25].into()]);
    for at in (12..key.len() - 1).step_by(5) {
        let (head, tail) = key.split_at(at);
        forms.extend(
            [" ", "\n", "\r\n  ", "-", ".", "b", "é"].map(|stray| format!("{head}{stray}{tail}")),
        );
        forms.push(format!("{head}{}", &tail[1..]));
    }
    forms
}

#[test]
fn no_error_shows_a_key() {
    for auth in [Auth::Aes, Auth::Cookie] {
        let secret = std::array::from_fn(|i| (i as u8).wrapping_mul(73));
        let key = ApiKey::spell_local(auth, 0x1234_5678_9abc_def0, &secret);
        for form in damaged(&key) {
            for directives in DIRECTIVES {
                let text = directives.replace('@', &form);
                let message = match text.starts_with("include") {
                    true => load(&[("main.conf", text)]).unwrap_err(),
                    false => file(&text).unwrap_err().to_string(),
                };
                assert_hides(&message, &key);
            }
            let json = serde_json::to_string(&form).unwrap();
            for members in MEMBERS {
                let problem = table(&members.replace('@', json.trim_matches('"'))).unwrap_err();
                assert_hides(&format!("{problem} {problem:?}"), &key);
            }
        }
    }
}

#[test]
fn the_second_half_of_a_wrapped_key_is_hidden_on_its_own() {
    for length in 13..70 {
        assert_eq!(redact(&KEY[KEY.len() - length..]), "<hidden>");
    }
}

#[test]
fn debug_output_shows_no_secret() {
    let shown = format!("{:?}", on_base(("", "")));
    assert_hides(&shown, KEY);
    assert!(!shown.contains("29, 30, 31"), "{shown}");
}

#[test]
fn ordinary_text_stays_readable() {
    for text in [
        "/etc/nginx/conf.d/10-rl-aes.conf:3: ratelimitly_zone \"per_ip_v2\": \"99999999999999999999r/s\"",
        "c-18446744073709551615.p0.ratelimitly.com, searchrequestrate, 4294967295ms, café",
    ] {
        assert_eq!(redact(text), text);
    }
    assert_eq!(redact(&format!("{KEY}: no such file")), "rl-<hidden>: no such file");
}
