//! The thread that saves, so that no request waits for the disk.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{Changes, StateError, StateFile};
use crate::{Clock, Memory, Stamp, lock};

/// A change is on disk within this and the time of two saves.
pub(super) const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Saver {
    stop: Sender<()>,
    thread: JoinHandle<LastSave>,
    saving: Arc<Mutex<Saving>>,
}

/// How saving is going.
#[derive(Clone, Debug)]
pub struct Saving {
    /// When the latest save succeeded, or else when the server started.
    pub saved: Instant,
    pub failures: u64,
    /// Why the latest save failed, if it did.
    pub error: Option<String>,
}

/// The last save could not go into the file, so a new one was written with every count.
#[derive(Debug)]
pub struct Rewritten {
    pub cause: StateError,
    /// Where the file that was in its place has gone.
    pub displaced: Option<PathBuf>,
}

type LastSave = Result<Option<Rewritten>, StateError>;

impl Saving {
    fn new() -> Self {
        Self { saved: Instant::now(), failures: 0, error: None }
    }
}

impl Saver {
    pub fn start(mut file: StateFile, memory: Arc<Memory>, clock: Clock) -> Self {
        let (stop, stopped) = mpsc::channel();
        let saving = Arc::new(Mutex::new(Saving::new()));
        let shared = saving.clone();
        let thread = thread::spawn(move || {
            let unsaved = keep_saving(&memory, clock, &stopped, &shared, |changes, stamp| {
                file.save(changes, stamp)
            });
            save_last(file, &memory, clock, unsaved)
        });
        Self { stop, thread, saving }
    }

    pub fn saving(&self) -> Saving {
        lock(&self.saving).clone()
    }

    /// Saves for the last time. The server grants nothing after that.
    pub fn finish(self) -> LastSave {
        drop(self.stop);
        self.thread.join().unwrap_or(Err(StateError::Panicked))
    }
}

/// Returns the changes that are still unsaved when it is told to stop.
fn keep_saving(
    memory: &Memory,
    clock: Clock,
    stopped: &Receiver<()>,
    saving: &Mutex<Saving>,
    mut save: impl FnMut(&Changes, Stamp) -> Result<(), StateError>,
) -> Changes {
    let (mut unsaved, mut pause) = (Changes::default(), PAUSE);
    let mut copied_since = None;
    while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
        let result = catching_panics(|| {
            let began_ms = clock.now().monotonic_ms;
            let stamp = gather(memory, clock, &mut unsaved);
            save(&unsaved, stamp).inspect(|()| memory.lock().note_saved(began_ms))
        });
        if matches!(result, Err(StateError::BeingCopied)) && !is_overdue(&mut copied_since) {
            continue;
        }
        copied_since = copied_since.filter(|_| result.is_err());
        pause = if result.is_ok() { PAUSE } else { PAUSE_AFTER_FAILURE };
        let was_saved = result.is_ok() && !mem::take(&mut unsaved).is_empty();
        let mut saving = lock(saving);
        saving.failures += u64::from(result.is_err());
        saving.error = result.err().map(|error| error.to_string());
        if was_saved {
            saving.saved = Instant::now();
        }
    }
    unsaved
}

/// A backup that holds up the saves for this long is their failure.
fn is_overdue(since: &mut Option<Instant>) -> bool {
    since.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(30)
}

fn save_last(mut file: StateFile, memory: &Memory, clock: Clock, mut unsaved: Changes) -> LastSave {
    memory.lock().close();
    let closed = catching_panics(|| {
        let stamp = gather(memory, clock, &mut unsaved);
        file.close(&unsaved, stamp)
    });
    let Err(cause) = closed else { return Ok(None) };
    let displaced = catching_panics(|| file.rewrite(memory.lock().records(), clock.stamp()))?;
    Ok(Some(Rewritten { cause, displaced }))
}

/// Adds the latest changes to `unsaved`, and returns a time that none of them is after.
fn gather(memory: &Memory, clock: Clock, unsaved: &mut Changes) -> Stamp {
    let latest = memory.lock().take_changes();
    let stamp = clock.stamp();
    let earlier = mem::replace(unsaved, latest);
    unsaved.include(earlier, stamp.monotonic_ms);
    stamp
}

/// A panic is a failed save like any other: it is counted, and the next save tries again.
fn catching_panics<T>(work: impl FnOnce() -> Result<T, StateError>) -> Result<T, StateError> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(StateError::Panicked))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use ratelimitly_proto::*;

    use super::*;
    use crate::records::Kind;
    use crate::{Arrival, Decider};

    fn memory_with_a_change() -> (Arc<Memory>, Clock) {
        let key = ApiKey::parse(ApiKey::spell_local(Auth::Aes, 1, &[1; 32]).as_bytes()).unwrap();
        let (envelope, clock) = (Envelope::new(&key), Clock::resume(Stamp::default()));
        let now = clock.now();
        let memory = Arc::new(Memory::restored(Default::default(), now));
        let decider = Decider::with_storage(memory.clone(), vec![key], None, 1);
        let (mut request, mut datagram) = (Request::default(), Vec::new());
        request.blocks.resources.push(Resource::new(
            b"a",
            Rate { limit: 1, window_ms: 1 << 30 },
            1,
        ));
        let request_id = RequestId([0; 16]);
        let header = Header { sender: 1, request_id, unix_ms: now.unix_ms, keep_port: false };
        envelope.seal(&header, &[0; 12], &mut datagram, |out| Pdu::write_request(&request, 9, out));
        let arrival = Arrival { from: Ipv4Addr::LOCALHOST.into(), waited_ms: 0 };
        assert!(decider.handle(&mut datagram, arrival, now).is_some());
        (memory, clock)
    }

    #[test]
    fn a_panic_is_a_failed_save_whose_changes_are_in_the_next() {
        let (memory, clock) = memory_with_a_change();
        let (stop, stopped) = mpsc::channel();
        let (saving, mut sizes) = (Mutex::new(Saving::new()), Vec::new());
        let unsaved = keep_saving(&memory, clock, &stopped, &saving, |changes, _| {
            sizes.push(changes.of(Kind::Buckets).0.count());
            assert!(sizes.len() > 1, "the first save panics");
            stop.send(()).unwrap();
            assert_eq!(lock(&saving).error, Some(StateError::Panicked.to_string()));
            Ok(())
        });
        let Saving { failures, error, .. } = lock(&saving).clone();
        assert_eq!((sizes, failures, error, unsaved.is_empty()), (vec![1, 1], 1, None, true));
    }
}
