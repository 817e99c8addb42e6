//! The script in a real store, by a clock that the tests set.

mod batches;
mod format;
mod rules;

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use ratelimitly_server::{Bounds, Job};
use redis::Connection;
use tempfile::TempDir;

use crate::address::Settings;
use crate::answers;
use crate::batch::Batch;
use crate::script::Caller;

const BOUNDS: Bounds = Bounds { buckets: 1000, trackers: 10, samples: 4 };
const START_MS: u64 = 1_800_000_000_000;

/// A real `redis-server`, or the program that `STORE_SERVER` names.
struct Store {
    process: Child,
    port: u16,
    _folder: TempDir,
}

impl Store {
    fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (program, folder) = (
            std::env::var("STORE_SERVER").unwrap_or("redis-server".into()),
            TempDir::new().unwrap(),
        );
        let process = Command::new(program)
            .args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()])
            .current_dir(&folder)
            .stdout(Stdio::null())
            .spawn()
            .expect("redis-server is needed");
        Self { process, port, _folder: folder }
    }

    fn connect(&self, prefix: String) -> Client {
        let address = format!("redis://127.0.0.1:{}", self.port).parse().unwrap();
        let settings = Settings { address, prefix, password: None, authorities: None };
        let connect = |_| {
            settings
                .connect(&settings.address.nodes[0])
                .map_err(|_| sleep(Duration::from_millis(20)))
                .ok()
        };
        let connection = (0..500).find_map(connect).expect("the store starts");
        connection.set_read_timeout(None).unwrap();
        Client { caller: Caller::new(&settings.into()), connection }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

struct Client {
    caller: Caller,
    connection: Connection,
}

impl Client {
    fn decide(&mut self, jobs: &mut [Job], now_ms: u64) {
        let mut batch = Batch::default();
        jobs.iter().for_each(|job| batch.add(job, now_ms, BOUNDS));
        let called = self.caller.call(&mut self.connection, &batch, Some(now_ms)).unwrap();
        let count = |answer: &Vec<u8>| match answer[..] {
            [b'A', .., count] => usize::from(count),
            _ => 1,
        };
        assert_eq!(called.answers.iter().map(count).sum::<usize>(), jobs.len());
        answers::finish(&mut Vec::from_iter(jobs), &called.answers);
    }
}
