//! Properties of the grammars and the reader, on a fixed seed.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use ratelimitly_common::redact;
use ratelimitly_config::Config;
use ratelimitly_proto::{ApiKey, Auth, Rate};

use crate::support::*;

/// Numbers of every size, so that both sides of each limit are met.
fn number() -> impl Strategy<Value = u64> {
    (any::<u64>(), 30..64).prop_map(|(number, shift)| number >> shift)
}

fn quote(word: &[u8], quote: u8) -> Vec<u8> {
    let escaped = word.iter().flat_map(|&byte| {
        (byte == quote || byte == b'\\').then_some(b'\\').into_iter().chain([byte])
    });
    [quote].into_iter().chain(escaped).chain([quote]).collect()
}

#[rustfmt::skip]
const PIECES: &[&str] = &[
    " ", " ", " ", "\n", ";", ";", "{", "}", "\"", "'", "\\", "#", "$", "${", "=", "--", "[[", "]]", "\0", "é", "a", "off",
    "http ", "server ", "scope ", "map ", "a_by_lua_block ", "ratelimitly ", "ratelimitly_zone z ", "ratelimitly_label ",
    "ratelimitly_policy ", "bucket=", "rate=1r/s", "zone=a", "guard=g",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_rate_is_read_exactly_or_refused(
        limit in number(),
        period in number(),
        (unit, unit_ms) in select(&[("s", 1000), ("m", 60_000), ("h", 3_600_000)]),
    ) {
        let expected = u32::try_from(limit).ok().filter(|&limit| limit > 0)
            .zip(u32::try_from(period.max(1) * unit_ms).ok())
            .map(|(limit, window_ms)| Rate { limit, window_ms });
        let config = file(&format!("ratelimitly_zone z bucket=b rate={limit}r/{period}{unit};"));
        prop_assert_eq!(config.ok().map(|config| config.zones[0].limit.fixed_rate().unwrap()), expected);
    }

    #[test]
    fn a_duration_is_the_sum_of_its_parts_in_falling_order(
        parts in vec((number().prop_map(|n| n >> 8), 0..6usize, 0..3usize), 1..4),
    ) {
        let units = [("w", 604_800_000), ("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
        let text: String =
            parts.iter().map(|&(count, unit, gap)| format!("{count}{}{:gap$}", units[unit].0, "")).collect();
        let total: u64 = parts.iter().map(|&(count, unit, _)| count * units[unit].1).sum();
        let falling = parts.is_sorted_by(|a, b| a.1 < b.1);
        let expected = u32::try_from(total).ok().filter(|&ms| ms > 0 && falling);
        let config = file(&format!("ratelimitly_tracker t service=s 'ttl={text}';"));
        prop_assert_eq!(config.ok().map(|config| config.trackers[0].settings.ttl_ms), expected);
    }

    #[test]
    fn a_template_without_a_dollar_is_its_bytes(mut bytes in vec(any::<u8>(), 0..=256)) {
        bytes.retain(|&byte| byte != b'$');
        let text = [b"scope s { ratelimitly_label ", &quote(&bytes, b'"')[..], b"; }"].concat();
        let config = Config::from_document(&parse(text).unwrap()).unwrap();
        prop_assert_eq!(config.scopes[0].label.fixed(), Some(&bytes[..]));
    }

    #[test]
    fn quoted_words_come_back_with_their_lines_and_spans(
        directives in vec(vec((vec(any::<u8>(), 0..12), select(&b"\"'"[..])), 1..4), 0..5),
        gap in select(&[" ", "\t", "\r\n", " # it's a \"comment; {\n"]),
    ) {
        let (mut text, mut expected) = (Vec::new(), Vec::new());
        for words in directives {
            let start = text.len();
            let line = 1 + text.iter().filter(|&&byte| byte == b'\n').count();
            for (word, mark) in &words {
                text.extend(quote(word, *mark).into_iter().chain(gap.bytes()));
            }
            text.push(b';');
            expected.push((line, start..text.len(), words.into_iter().map(|word| word.0).collect::<Vec<_>>()));
        }
        let read: Vec<_> = parse(text).unwrap().directives.into_iter()
            .map(|d| (d.line, d.span, d.words.iter().map(|word| word.to_vec()).collect::<Vec<_>>()))
            .collect();
        prop_assert_eq!(read, expected);
    }

    #[test]
    fn any_text_loads_or_is_refused_in_one_line_that_names_one_of_its_own(pieces in vec(select(PIECES), 0..24)) {
        let text = format!("{}{}", BASE.0, pieces.concat());
        if let Err(problem) = file(&text) {
            let message = problem.to_string();
            let line: usize = message.split(':').nth(1).unwrap().parse().unwrap();
            prop_assert!((1..=text.lines().count()).contains(&line), "{}", message);
            prop_assert!(!message.contains(char::is_control), "{}", message);
        }
    }

    #[test]
    fn any_key_is_hidden_in_any_text(id: u64, secret: [u8; 32], before: String, after: String) {
        let key = ApiKey::spell_local(Auth::Aes, id, &secret);
        let shown = redact(&format!("{before}{}{after}", *key));
        prop_assert!((7..key.len() - 8).all(|at| !shown.contains(&key[at..at + 8])), "{}", shown);
    }
}
