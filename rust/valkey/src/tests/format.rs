//! Stores that exist hold these bytes, so they must never change.

use ratelimitly_proto::{Action, Effect, Id, Operation, Period, Periods, Rate, Request, Resource};
use ratelimitly_server::Job;
use ratelimitly_store::{Bucket, Marks, Override, Quota};
use redis::Commands;

use super::{START_MS, Store};
use crate::record::Record;

#[test]
fn a_record_of_version_1_opens_whole() {
    const SAMPLE: &str = "620a00000060ea0000000000000000004030750000000000c585317a42\
        7100d2496b80234b6b64000000000000205fa0f2410000000000001c4009000000\
        6d0080b5c685317a42001000c585317a42000000000000084004000000\
        6f0080b5c685317a420205000000282300000500636166c3a9\
        720500000028230000000000000000f03f01000000000000c585317a42";
    let (rate, other) = (Rate { limit: 10, window_ms: 60_000 }, Rate { limit: 5, window_ms: 9000 });
    let period = Period { start_s: 1_800_000_000, end_s: 1_800_086_400 };
    let (until_ms, bucket) = (START_MS + 7000, Bucket::new(other, 9001, START_MS));
    let record = Record {
        bucket: Bucket::new(rate, 150_000, START_MS),
        quota: Some(Quota { period, limit: 100, used: 5_000_000_000, top_up: 7, generation: 9 }),
        marks: Some(Marks {
            banned_until_ms: until_ms,
            kept_until_ms: START_MS + 1,
            reset_ms: 3,
            top_up: 4,
        }),
        overridden: Some(Override { until_ms, effect: Effect::Rate(other), bucket }),
        note: "café".into(),
    };
    let bytes = record.write();
    assert_eq!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), SAMPLE);
    assert_eq!(Record::read(&bytes).as_ref(), Some(&record));

    // The script changes the quota and the override's bucket, and writes the rest back as it was.
    let store = Store::start();
    let (mut client, mut job) = (store.connect("p".into()), Job::default());
    let resource = Resource::quota(b"q", 60, 100, Periods::only(period), 0);
    let key = format!("{{p}}:b:{}", resource.id);
    let record = Record { marks: record.marks.map(|it| Marks { top_up: 0, ..it }), ..record };
    let () = client.connection.set(&key, record.write()).unwrap();
    let operation = Some(Operation { id: Id([1; 16]), action: Action::Spend });
    job.request =
        Request { operation, ..Request::new(vec![], vec![Resource { tokens: 1, ..resource }]) };
    client.decide(&mut [job], START_MS);
    let quota = record.quota.map(|it| Quota { used: it.used + 1, ..it });
    let overridden =
        record.overridden.map(|it| Override { bucket: bucket.map(|it| it.spend(1)), ..it });
    let stored: Vec<u8> = client.connection.get(key).unwrap();
    assert_eq!(Record::read(&stored), Some(Record { quota, overridden, ..record }));
}
