//! The cryptography that one decision costs: `cargo bench -p ratelimitly-proto`.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use ratelimitly_proto::*;

const RATE: Rate = Rate { limit: 100, window_ms: 1000 };

fn ids(c: &mut Criterion) {
    c.bench_function("id/bucket", |b| {
        b.iter(|| Resource::new(black_box(b"ip=192.0.2.1"), RATE, 1))
    });
    let settings =
        TrackerSettings { ttl_ms: 30_000, max_samples: 128, buffer_size: None, min_samples: 8 };
    c.bench_function("id/tracker", |b| b.iter(|| Tracker::new(black_box(b"inventory"), settings)));
}

fn datagrams(c: &mut Criterion) {
    let mut request = Request::default();
    request.blocks.resources.push(Resource::new(b"ip=192.0.2.1", RATE, 1));
    let header = Header { sender: 1, request_id: RequestId([7; 16]), unix_ms: 0, keep_port: false };

    for auth in [Auth::Aes, Auth::Cookie] {
        let key = ApiKey::parse(ApiKey::spell_local(auth, 1, &[9; 32]).as_bytes()).unwrap();
        let envelope = Envelope::new(&key);
        let seal = |out: &mut Vec<u8>| {
            out.clear();
            envelope.seal(&header, &[3; 12], out, |out| Pdu::write_request(&request, 60, out));
        };
        let (mut sealed, mut copy) = (Vec::new(), Vec::new());
        seal(&mut sealed);
        c.bench_function(&format!("seal/{}", auth.name()), |b| {
            b.iter(|| seal(black_box(&mut copy)))
        });
        c.bench_function(&format!("open/{}", auth.name()), |b| {
            b.iter(|| {
                copy.clone_from(&sealed);
                envelope.open(black_box(&mut copy)).unwrap().0
            })
        });
    }
}

criterion_group!(benches, ids, datagrams);
criterion_main!(benches);
