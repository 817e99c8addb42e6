//! The largest batch, and for how long a reply is remembered.

use ratelimitly_proto::{Rate, Request, RequestId, Resource};
use ratelimitly_server::{Answer, Job, Outcome, unix_ms};
use redis::Commands;

use super::{Client, START_MS, Store};

const SPAN_MS: u64 = 2000;
/// What the script adds to a key's life under a test's clock.
const GRACE_MS: u64 = 3_600_000;

/// Each bucket has one token.
fn job(id: u32, buckets: impl IntoIterator<Item = u32>, ttl_ms: u32) -> Job {
    let rate = Rate { limit: 1, window_ms: 3_600_000 };
    let resources = buckets.into_iter().map(|name| Resource::new(&name.to_le_bytes(), rate, 1));
    let mut job = Job::default();
    (job.id, job.ttl_ms) = (RequestId(u128::from(id).to_le_bytes()), ttl_ms);
    job.request = Request::new(vec![], resources.collect());
    job
}

#[track_caller]
fn expect(client: &mut Client, jobs: impl IntoIterator<Item = Job>, now_ms: u64, answer: Answer) {
    let mut jobs = Vec::from_iter(jobs);
    client.decide(&mut jobs, now_ms);
    for job in jobs {
        assert_eq!(job.outcome, Outcome::Answered(answer), "{:?} at {now_ms}", job.id);
    }
}

#[test]
fn a_batch_may_name_more_records_than_lua_passes_to_one_command() {
    let store = Store::start();
    let mut client = store.connect("p".into());
    let full = (0..crate::BATCH_SIZE as u32).map(|id| job(id, id * 40..id * 40 + 40, 300));
    expect(&mut client, full, START_MS, Answer::Granted);
    // Each asks for 39 new buckets, and last for one that is empty.
    let again = (0..crate::BATCH_SIZE as u32)
        .map(|n| job(1000 + n, (20_000 + n * 39..).take(39).chain([n * 40 + 39]), 300));
    expect(&mut client, again, START_MS, Answer::Limited);
}

#[test]
fn a_reply_is_known_for_two_seconds_or_twice_its_ttl_whenever_it_was_given() {
    let store = Store::start();
    for (ttl_ms, kept_ms) in [(1, 2000), (300, 2000), (1001, 2002), (30_000, 60_000)] {
        for first_ms in [0, 1, 1000, 1999].map(|ms| START_MS + ms) {
            let (prefix, before_ms) = (format!("{ttl_ms} {first_ms}"), unix_ms());
            let key = format!("{{{prefix}}}:r:{}", first_ms / SPAN_MS);
            let mut client = store.connect(prefix);
            expect(&mut client, [job(1, [1], ttl_ms)], first_ms, Answer::Granted);
            let expiry_ms: u64 = client.connection.pexpire_time(key).unwrap();
            assert!(expiry_ms >= before_ms + GRACE_MS + kept_ms, "{ttl_ms} at {first_ms}");
            expect(&mut client, [job(1, [1], ttl_ms)], first_ms + kept_ms, Answer::Replayed);
        }
    }
}

#[test]
fn the_first_batch_of_a_span_frees_only_replies_that_nobody_can_ask_for() {
    let store = Store::start();
    for (life_ms, is_kept) in [(499, false), (60_000, true)] {
        let mut client = store.connect(life_ms.to_string());
        let key = format!("{{{life_ms}}}:r:{}", START_MS / SPAN_MS - 2);
        let () = client.connection.hset(&key, "id", "answer").unwrap();
        let () = client.connection.pexpire(&key, life_ms).unwrap();
        expect(&mut client, [job(1, [1], 300)], START_MS, Answer::Granted);
        assert_eq!(client.connection.exists(&key), Ok(is_kept));
    }
}
